"""--ray, on a real cluster in a network namespace that has only loopback.

Outside such a namespace, one test runs this file inside a new one, and the others are skipped.
"""

import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest

from segrun.job.cluster import WorkerSpec, process_on_cluster
from segrun.job.events import InputDone
from segrun.job.processor import InputProcessor
from segrun.outputs import WriterOptions
from segrun.sources import find_inputs
from tests.s3_server import start_s3_server
from tests.support import BIN, ROOT, SCENE, parse_records, run_command, write_video

pytestmark = pytest.mark.slow

IMAGE_COUNT = 100
TIMEOUT_SECONDS = 240
NODE_OPTIONS = {"node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}
IS_ISOLATED = sys.platform == "linux" and [
    name for name, status in psutil.net_if_stats().items() if status.isup
] == ["lo"]


@pytest.mark.skipif(IS_ISOLATED, reason="the other tests run directly")
@pytest.mark.skipif(sys.platform != "linux", reason="network namespaces need Linux")
def test_this_file_in_a_network_namespace():
    script = 'ip link set lo up && exec "$@"'
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", script, "-"]
    selection = ["-m", "slow", "-k", "not test_this_file", __file__]
    command = [*isolate, sys.executable, "-m", "pytest", "-q", *selection]
    completed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert "skipped" not in completed.stdout


@pytest.fixture
def cluster(monkeypatch):
    """A head without CPUs, as an autoscaling cluster has before its first worker machine."""
    if not IS_ISOLATED:
        pytest.skip("it runs in test_this_file_in_a_network_namespace")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # This is the process that requests cloud metadata, and the tests do not need it.
    monkeypatch.setattr(Node, "start_api_server", lambda *_, **__: None)
    head_options = NODE_OPTIONS | {"num_cpus": 0, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head_options)
    try:
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster
    finally:
        cluster.shutdown()


def wait_until(condition, process):
    """Return the first true value of `condition()`, while `process` is running."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def find_workers(title_prefix):
    """Return the processes of this test's cluster whose title starts with `title_prefix`."""
    workers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # It may have exited meanwhile.
            if "".join(process.cmdline()).startswith(title_prefix):
                workers.append(process)
    return workers


def test_a_growing_cluster_equals_a_local_run_even_when_a_worker_is_killed(cluster, sample, scene):
    Path("in").mkdir()
    for index in range(IMAGE_COUNT):
        cv2.imwrite(f"in/{index:03}.jpg", np.roll(scene, 4 * index, 1))
    Path("in/050.jpg").write_text("damaged")
    write_video("in/clip.mp4", [scene] * 3)
    arguments = ["in", "--model", str(sample), "--threads", "1", "--save", "overlay,json,csv"]
    run_command("segrun", *arguments, "--device", "cpu", "-o", "local", status=1)

    command = [BIN / "segrun", *arguments, "-o", "distributed", "--ray", cluster.address]
    process = subprocess.Popen(command)
    try:
        # An actor that no machine can hold is the demand to which an autoscaler responds.
        wait_until(lambda: cluster.global_state.actor_table(None), process)
        cluster.add_node(num_cpus=1, **NODE_OPTIONS)
        cluster.add_node(num_cpus=1, **NODE_OPTIONS)
        wait_until(Path("distributed/results.jsonl").exists, process)
        wait_until(lambda: find_workers("ray::ClusterWorker.process_batch"), process)[0].kill()
        assert process.wait(TIMEOUT_SECONDS) == 1
    finally:
        process.kill()
        process.wait()

    last_overlay = f"overlay/{IMAGE_COUNT - 1:03}.jpg"
    for name in ("results.jsonl", "results.csv", last_overlay, "overlay/clip.mp4"):
        assert Path("distributed", name).read_bytes() == Path("local", name).read_bytes()
    assert len(parse_records(Path("distributed/results.jsonl").read_text())) == IMAGE_COUNT + 3
    completed = run_command(
        "segrun", *arguments, "--device", "cpu", "-o", "distributed", "--resume", status=1
    )
    assert f"{IMAGE_COUNT} done before" in completed.stderr


def test_workers_read_a_bucket_without_a_shared_input_path(cluster, sample, scene, monkeypatch):
    Path("in").mkdir()
    for index in range(10):
        cv2.imwrite(f"in/{index}.jpg", np.roll(scene, 4 * index, 1))
    flags = ["--device", "cpu", "--threads", "1", "--json"]
    expected = run_command("segrun", "in", "--model", sample, *flags).stdout
    shutil.copy(sample, "in/model.onnx")
    with start_s3_server() as server:
        url = server.upload_directory("in", "in")
        shutil.rmtree("in")
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        cluster.add_node(num_cpus=1, **NODE_OPTIONS)
        flags += ["--model", f"{url}/model.onnx", "--ray", cluster.address]
        assert run_command("segrun", url, *flags).stdout.replace(url, "in") == expected


def test_workers_share_a_gpu_and_keep_their_reservations(cluster, sample):
    """Ray's GPUs are only counters, so the reservations are real while the model is on the CPU."""
    import ray

    cluster.add_node(num_cpus=4, num_gpus=1, **NODE_OPTIONS)
    spec = WorkerSpec(sample, device="cpu", threads=1, workers_per_gpu=2)
    processor = InputProcessor({}, Path(), (), WriterOptions())
    inputs = list(find_inputs(SCENE)) * 32
    with closing(process_on_cluster(cluster.address, spec, processor, inputs)) as stream:
        events = [next(stream)]
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while ray.available_resources().get("GPU"):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert ray.available_resources()["CPU"] == 2  # Two workers fill the GPU.
        events.extend(stream)
    assert sum(isinstance(event, InputDone) for event in events) == len(inputs)
