#!/usr/bin/env bash
# Installs lavapipe, Mesa's software Vulkan driver, on which the tests run WebGPU without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

# From conda-forge, because Debian 12's is too old for WebGPU.
if [ ! -e .venv-vulkan/ready ]; then
    rm -rf .venv-vulkan
    micromamba create -y -q -p "$PWD/.venv-vulkan" -c conda-forge 'mesa-lavapipe>=26.2' libvulkan-loader
    touch .venv-vulkan/ready
fi
