#!/usr/bin/env bash
# Installs the Debian packages that the tests and the benchmarks use.
set -euo pipefail

packages=(
    chromium firefox-esr      # The pages and the web sample.
    cmake g++ libstb-dev      # The C++ sample.
    ffmpeg                    # Video files as other programs write them.
    iproute2                  # Network namespaces, for the tests that start Ray.
    libgl1 libglib2.0-0       # The peers' OpenCV wheel.
    time                      # Peak memory.
)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${packages[@]}"
fi
