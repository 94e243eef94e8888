"""The package as users install it, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest

from tests.support import ROOT, SAMPLE, SCENE, parse_records, run_subprocess, write_video

PACKAGE_DIRECTORIES = ("exporter", "runtime")


@pytest.fixture(autouse=True)
def _hide_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="session")
def run_uv():
    """Runs uv with the user's cache, which the tests' own XDG_CACHE_HOME would hide."""
    return partial(run_subprocess, "uv", "--cache-dir", get_uv_cache_directory())


def get_uv_cache_directory():
    environment = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
    return run_subprocess("uv", "cache", "dir", env=environment).stdout.strip()


@pytest.fixture(scope="session")
def wheel(run_uv, tmp_path_factory):
    # From a copy, because setuptools reuses the files of earlier builds.
    source = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for name in PACKAGE_DIRECTORIES:
        ignore = shutil.ignore_patterns("*.egg-info", "__pycache__")
        shutil.copytree(ROOT / name, source / name, ignore=ignore)
    output_directory = tmp_path_factory.mktemp("wheel")
    options = ["--wheel", "--no-build-isolation", "--python", sys.executable]
    run_uv("build", *options, "--out-dir", output_directory, source)
    shutil.rmtree(source)
    [path] = output_directory.glob("*.whl")
    return path


@pytest.fixture
def install(run_uv, monkeypatch):
    """Creates the environment `env`. Returns a function that installs packages into it."""
    monkeypatch.setenv("UV_CACHE_DIR", get_uv_cache_directory())
    run_uv("venv", "--python", sys.executable, "env")
    return partial(run_uv, "pip", "install", "--python", "env/bin/python")


def run_installed(*arguments, **options):
    return run_subprocess(*arguments, bin_directory=Path("env/bin").resolve(), **options)


def assert_exports_and_runs_the_sample(expected_labels):
    location = run_installed("python", "-c", "import segrun; print(segrun.__file__)").stdout
    assert Path(location.strip()).is_relative_to(Path("env").resolve())
    run_installed("segexport", shutil.copy(SAMPLE, "."))
    run_installed("segrun", SCENE, "--model", "parts.onnx", "-o", "out")
    [record] = parse_records(Path("out/results.jsonl").read_text())
    assert sorted(instance["name"] for instance in record["instances"]) == sorted(expected_labels)
    assert Path("out/overlay", SCENE.name).exists()


def test_the_wheel_has_every_file_of_the_packages(wheel):
    source_files = {
        path.relative_to(ROOT / name).as_posix()
        for name in PACKAGE_DIRECTORIES
        for path in (ROOT / name).rglob("*")
        if path.is_file() and not re.search("egg-info|__pycache__", str(path))
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == source_files


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_exports_and_runs_the_sample(install, wheel, model, origin):
    url = wheel.as_uri() if origin == "wheel" else f"git+{ROOT.as_uri()}"
    install(f"segexport[cpu,export] @ {url}")
    assert_exports_and_runs_the_sample(model(SCENE).labels)


def get_install_hint(extra, *arguments):
    """Run a command that needs the missing `extra`. Return the command that its error suggests."""
    message = run_installed(*arguments, status=1).stderr
    *_, hint = message.partition(f'"{extra}" extra. Run: ')
    assert hint, message
    return shlex.split(hint.splitlines()[0])


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_base_install_says_how_to_get_each_extra(
    installer, install, wheel, data, sample, model, scene
):
    if installer == "pip":
        install("pip")
        run_installed("pip", "install", "--no-compile", wheel)
    else:
        install(wheel)
    installed_names = " ".join(path.name for path in Path("env").glob("lib/*/site-packages/*"))
    assert not re.search("opencv|onnxruntime", installed_names)

    run_subprocess(*get_install_hint("cpu", "segrun", SCENE, "--model", sample))
    options = ["--model", sample, "--json", "-o", "out", "--save", "yolo"]
    [record] = parse_records(run_installed("segrun", SCENE, *options).stdout)
    assert [instance["name"] for instance in record["instances"]] == model(SCENE).labels

    commands = {
        "export": ["segexport", SAMPLE],
        "eval": ["segeval", "--model", sample, "--data", "out/yolo"],
        "serve": ["segserve", "--model", sample],
        "video": ["segrun", write_video("a.mp4", [scene]), "--model", sample],
        "tiff": ["segrun", data / "awkward/webp-cog.tif", "--model", sample],
        "heif": ["segrun", data / "image-formats/arrow.heic", "--model", sample],
        "openvino": ["segrun", SCENE, "--model", sample, "--device", "openvino"],
        "ray": ["segrun", SCENE, "--model", sample, "--ray", "auto"],
    }
    for extra, command in commands.items():
        get_install_hint(extra, *command)


@pytest.mark.slow
def test_the_documented_install_keeps_the_packages_of_a_training_environment(
    install, run_uv, wheel, model
):
    pinned = {"opencv-python==4.13.0.90", "numpy==2.3.5", "torch==2.16.0"}
    install(*pinned, "pip")

    page = (ROOT / "docs/install.md").read_text()
    [script] = re.findall(r"## Beside ultralytics.*?```sh\n(.*?)```", page, re.DOTALL)
    script = script.replace('".[', f'"{wheel}[')
    environment = os.environ | {"PIP_COMPILE": "0"}
    subprocess.run(["bash", "-ec", f". env/bin/activate\n{script}"], check=True, env=environment)

    packages = set(run_uv("pip", "freeze", "--python", "env/bin/python").stdout.split())
    assert pinned <= packages
    assert sum("opencv" in package for package in packages) == 1
    assert_exports_and_runs_the_sample(model(SCENE).labels)
