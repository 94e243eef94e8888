"""Runs the scripts in workers/, each in its library's environment and offline."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PEERS_BIN = ROOT / ".venv-peers/bin"
WORKERS_DIRECTORY = Path(__file__).parent / "workers"
OFFLINE_VARIABLES = {
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLOv5_AUTOINSTALL": "false",
    "HF_HUB_OFFLINE": "1",
    "YOLO_VERBOSE": "false",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",  # Disables NNCF's telemetry.
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
}
MAX_LOG_CHARACTERS = 3000


def get_peer_version(package: str) -> str:
    [site_packages] = PEERS_BIN.parent.glob("lib/python*/site-packages")
    [distribution] = metadata.distributions(name=package, path=[str(site_packages)])
    return distribution.version


def build_worker_command(library: str, function_name: str, **options: Any) -> list[str]:
    """Return the command line that calls a function of workers/`library`_worker.py."""
    python = sys.executable if library == "segrun" else PEERS_BIN / "python"
    script = WORKERS_DIRECTORY / f"{library}_worker.py"
    return [str(python), str(script), function_name, json.dumps(options, default=str)]


def run_offline(command: list[Any], cwd: Path | None = None) -> str:
    """Return the command's standard output. Raises RuntimeError with its log if it fails."""
    arguments = list(map(str, command))
    completed = subprocess.run(
        arguments, cwd=cwd, env=os.environ | OFFLINE_VARIABLES, capture_output=True, text=True
    )
    if completed.returncode:
        raise RuntimeError(f"{arguments} failed:\n{completed.stderr[-MAX_LOG_CHARACTERS:]}")
    return completed.stdout


def run_worker(library: str, function_name: str, **options: Any) -> None:
    run_offline(build_worker_command(library, function_name, **options))
