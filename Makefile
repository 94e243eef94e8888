# Only used to install uv, so any version will do. uv finds the Python in .python-version.
PYTHON ?= python3
LOCAL_UV := .venv-uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
BIN := .venv/bin

DEMO_EXTRAS := cpu export video
DEV_EXTRAS := $(DEMO_EXTRAS) dev heif maskrcnn openvino ray remote serve tiff track webgpu
GPU_EXTRAS := gpu tensorrt export video track dev
SYNC := $(UV) sync --quiet --frozen
# One thread per test process, or their torch thread pools compete for the cores.
# uv compiles no bytecode, so without a cache every test subprocess would compile torch again.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-newest-peers test-versions test-gpu lint lock bench bench-gpu \
	sample programs uv install install-dev install-peers install-gpu install-gpu-wheels

demo: install
	$(BIN)/segexport samples/parts.pt
	$(BIN)/segrun samples/pictures/belt-2.jpg --model samples/parts.onnx

test: install-dev
	$(PYTEST)

test-slow: install-dev install-peers install-gpu-wheels programs
	$(PYTEST) -m 'slow or peers' --dist loadfile

# test-slow has covered the locked releases, so this runs tests only if there are newer ones.
LIST_PEERS := $(UV) pip freeze --quiet --python .venv-peers | grep -E '^(ultralytics|rfdetr)=='
test-newest-peers: install-dev install-peers
	$(UV) pip install --quiet --python .venv-peers -P ultralytics -P rfdetr ultralytics 'rfdetr[onnx]'
	@if $(LIST_PEERS) | grep -vxFf tests/peers/requirements.txt; then \
		$(PYTEST) -m peers --dist loadfile tests/peers --ignore tests/peers/test_labelling_tools.py; \
	else echo "The locked peers are the newest."; fi

test-versions: uv
	UV=$(UV) tests/versions.sh

test-gpu: install-gpu
	.venv-gpu/bin/pytest -m gpu tests/gpu

lint: install-dev
	$(UV) lock --quiet --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Upgrades everything. Raise the lower bounds in pyproject.toml to match.
lock: uv
	$(UV) lock --upgrade
	$(UV) pip compile --quiet --universal --upgrade --no-header --no-annotate --python-version 3.14 \
		tests/peers/requirements.in -o tests/peers/requirements.txt

# SECTIONS selects tables, as in: make bench SECTIONS="library commands"
bench: install-dev install-peers
	$(BIN)/python -m benchmarks $(SECTIONS)

bench-gpu: install-gpu install-peers
	.venv-gpu/bin/python -m benchmarks --device cuda

sample: install
	$(BIN)/python samples/make_scenes.py build/scenes/train --count 1000 --seed 1
	$(BIN)/python samples/make_scenes.py build/scenes/val --count 100 --seed 2
	$(BIN)/segtrain build/scenes/train/data.yaml --model samples/parts.yaml --epochs 20 --imgsz 320 -o samples/parts.pt
	$(BIN)/segexport samples/parts.pt
	$(BIN)/segeval --model samples/parts.onnx --data build/scenes/val/data.yaml

# The programs that the slow tests run. Their scripts need apt, micromamba and npm.
programs:
	for script in .ci/install-*.sh; do bash $$script || exit; done

uv: $(filter $(LOCAL_UV),$(UV))

$(LOCAL_UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

install: uv
	$(SYNC) --inexact $(addprefix --extra ,$(DEMO_EXTRAS))

install-dev: uv
	$(SYNC) $(addprefix --extra ,$(DEV_EXTRAS))

# The peers are AGPL or GPL and need another OpenCV wheel, so they have their own environment.
# yolov5's declared dependencies are obsolete: requirements.in lists those that it imports.
install-peers: uv
	$(UV) venv --quiet --allow-existing .venv-peers
	$(UV) pip install --quiet --python .venv-peers -r tests/peers/requirements.txt -e '.[export]'
	$(UV) pip install --quiet --python .venv-peers --no-deps yolov5==7.0.14

install-gpu: uv
	UV_PROJECT_ENVIRONMENT=.venv-gpu $(SYNC) --inexact $(addprefix --extra ,$(GPU_EXTRAS))

# For the tests without a GPU. TensorRT-RTX has TensorRT's parser and builder, and needs none.
install-gpu-wheels: uv
	UV_PROJECT_ENVIRONMENT=.venv-gpu $(SYNC) --inexact --extra gpu
	$(UV) pip install --quiet --python .venv-gpu onnx-ir tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings
