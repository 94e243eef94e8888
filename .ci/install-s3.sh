#!/usr/bin/env bash
# Installs SeaweedFS, the S3 server for the tests of remote inputs.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv-s3/bin/weed ] || micromamba create -q -y -p "$PWD/.venv-s3" -c conda-forge seaweedfs
