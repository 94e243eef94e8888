#!/usr/bin/env bash
# Tests the package on the oldest NumPy, OpenCV, onnxruntime and torch that it allows.
set -euo pipefail
cd "$(dirname "$0")/.."

uv=${UV:-uv}
environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
extras=(cpu dev export heif maskrcnn openvino remote serve tiff track video)

"$uv" venv --quiet "$environment"
"$uv" pip install --quiet --python "$environment" --resolution lowest-direct --only-binary :all: \
    -r pyproject.toml "${extras[@]/#/--extra=}"
"$uv" pip install --quiet --python "$environment" --no-deps --editable .
"$uv" pip freeze --quiet --python "$environment" | grep -E '^(numpy|onnxruntime|opencv.*|torch)=='

if [ $# -eq 0 ]; then
    set -- tests/runtime tests/serve tests/test_stored.py tests/exporter/test_{int8,segeval}.py
fi
PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 "$environment/bin/pytest" -q -n 2 --dist worksteal "$@"
