#!/usr/bin/env bash
# Installs MediaMTX, the RTSP server for the tests of live sources.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv-rtsp/bin/mediamtx ] || micromamba create -q -y -p "$PWD/.venv-rtsp" -c conda-forge mediamtx
