#!/usr/bin/env bash
# Installs onnxruntime for C++ and for the web, which samples/cpp and samples/web use.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ ! -d .venv-cpp/include/onnxruntime ]; then
    micromamba create -q -y -p "$PWD/.venv-cpp" -c conda-forge 'onnxruntime-cpp=*=*cpu'
fi
npm install --prefix samples/web --no-package-lock --silent
