"""The OpenAPI description under schemathesis, the Dockerfile and the Triton configuration."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import onnx
import pytest

from tests.serve.server_process import build_environment, start_server, start_server_command
from tests.support import ROOT, SAMPLE, SCENE, find_free_port, run_command

# Random bytes never reach the model, so half of the bodies are replaced with a real image.
SCHEMATHESIS_HOOKS = """
import base64
from pathlib import Path
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if len(str(case.body)) % 2:
        return
    file = Path("small.jpg").read_bytes()
    if case.media_type == "application/octet-stream":
        case.body = file
    elif case.media_type == "application/json":
        case.body = {"image": base64.b64encode(file).decode()}
"""
SCHEMATHESIS_CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
)
TRITON_TYPES = {
    onnx.TensorProto.UINT8: "TYPE_UINT8",
    onnx.TensorProto.INT32: "TYPE_INT32",
    onnx.TensorProto.FLOAT: "TYPE_FP32",
}


@pytest.mark.slow
def test_schemathesis_finds_no_failure(sample, scene):
    cv2.imwrite("small.jpg", scene[:200, :200])
    Path("hooks.py").write_text(SCHEMATHESIS_HOOKS)
    with start_server(sample, "--imgsz", 96, token="secret") as server:
        report = run_command(
            *("schemathesis", "run", f"{server.url}/openapi.json"),
            *("--header", "Authorization: Bearer secret"),
            *("--checks", ",".join(SCHEMATHESIS_CHECKS)),
            *("--max-examples", 500, "--seed", 1, "--workers", 1),
            env=build_environment() | {"SCHEMATHESIS_HOOKS": "hooks.py", "NO_PROXY": "127.0.0.1"},
        ).stdout
        metrics = server.get_body("/metrics", Authorization="Bearer secret")
    response_counts = dict(re.findall(r'total{route="/segment",status="(\d+)"} (\d+)', metrics))
    print(report, response_counts)
    for status in ("200", "400", "422"):
        assert int(response_counts[status]) >= 20
    assert 'status="5' not in metrics


def test_the_triton_configuration_matches_the_standalone_file(exported):
    graph = onnx.load(exported(SAMPLE, standalone=True)).graph
    expected = []
    for tensor in (*graph.input, *graph.output):
        tensor_type = tensor.type.tensor_type
        dimensions = [dimension.dim_value or -1 for dimension in tensor_type.shape.dim]
        expected.append((tensor.name, TRITON_TYPES[tensor_type.elem_type], str(dimensions)))
    manual = (ROOT / "docs/deploy.md").read_text()
    assert re.findall(r'{name: "(\w+)", data_type: (\w+), dims: (\[.*?\])}', manual) == expected


@pytest.mark.slow
def test_the_dockerfile_commands(sample, model):
    """Runs them without a container engine, with the test's own directories, port and host."""
    dockerfile = (ROOT / "Dockerfile").read_text()
    dockerfile = dockerfile.replace("8000", str(find_free_port())).replace("/models/", "")
    dockerfile = dockerfile.replace("/source", str(Path("source").resolve()))
    instructions = dict(re.findall(r"^([A-Z]+) (.*)", dockerfile, re.MULTILINE))
    user_id, _, _ = instructions["USER"].partition(":")
    assert int(user_id) > 0

    Path("source").mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        copy_path = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy_path(ROOT / name, f"source/{name}")
    shutil.copy(sample, "model.onnx")
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    bin_directory = Path("env/bin").resolve()
    environment = build_environment() | {"PYTHONPATH": ""}
    run_options = {"bin_directory": bin_directory, "env": environment}
    argument_name, argument_default = instructions["ARG"].split("=")
    install_command = instructions["RUN"].replace(f"${argument_name}", argument_default)
    run_command(*shlex.split(install_command), **run_options)

    start_command = json.loads(instructions["ENTRYPOINT"]) + json.loads(instructions["CMD"])
    health_command = json.loads(instructions["HEALTHCHECK"].partition("CMD ")[2])
    assert "SEGSERVE_TOKEN" in run_command(*start_command, status=2, **run_options).stderr
    command = [bin_directory / start_command[0], *start_command[1:], "--host", "127.0.0.1"]
    with start_server_command(command, environment | {"SEGSERVE_TOKEN": "secret"}) as server:
        run_command(*health_command, **run_options)
        assert "<form" in server.get_body("/")
        status, record = server.post_image(SCENE.read_bytes(), Authorization="Bearer secret")
        assert status == 200
        assert [instance["name"] for instance in record["instances"]] == model(SCENE).labels
    health_check = subprocess.run(
        [bin_directory / health_command[0], *health_command[1:]], capture_output=True
    )
    assert health_check.returncode != 0
