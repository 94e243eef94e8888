"""segserve against ultralytics behind FastAPI: JPEGs in, records with RLE out."""

import json
import time
from collections import defaultdict

import cv2
import numpy as np

from benchmarks import assets
from benchmarks.configurations import compute_input_size
from benchmarks.http_load import Response, send_requests, start_server
from benchmarks.peers import PEERS_BIN, WORKERS_DIRECTORY
from benchmarks.report import Table
from benchmarks.timing import IDLE_DELAY_SECONDS
from segrun import Segmenter
from tests.support import BIN

_CLIENT_COUNTS = (1, 8)
_FILE_COUNT = 48
_WARM_UP_FILE_COUNT = 8
# Symmetric, so that a linear drift in the machine's speed cancels out.
_RUN_ORDER = ("segserve", "peer", "peer", "segserve")
_MAX_INSTANCE_COUNT_DEVIATION = 0.1


def _encode_jpegs(size: assets.Size, count: int) -> list[bytes]:
    paths = assets.list_landscape_images(assets.COCO_IMAGES)[:count]
    images = (assets.read_resized_image(path, size) for path in paths)
    return [cv2.imencode(".jpg", image)[1].tobytes() for image in images]


def _check_responses(responses: dict[str, list[Response]], expected_records: list[dict]) -> None:
    """segserve must return the library's records, and the peer about as many instances."""
    for response in responses["segserve"]:
        assert json.loads(response.body) == expected_records[response.file_index]
    segserve_count, peer_count = (
        sum(len(json.loads(response.body)["instances"]) for response in responses[name])
        for name in ("segserve", "peer")
    )
    assert abs(peer_count / segserve_count - 1) < _MAX_INSTANCE_COUNT_DEVIATION


def _format_latency(responses: list[Response]) -> str:
    latencies_ms = [1000 * response.latency_seconds for response in responses]
    median, p99 = np.percentile(latencies_ms, (50, 99))
    return f"{median:.0f} / {p99:.0f}"


def _compare_servers(
    ports: dict[str, int], files: list[bytes], client_count: int, expected_records: list[dict]
) -> list[str]:
    seconds = defaultdict(float)
    responses = defaultdict(list)
    for name in _RUN_ORDER:
        time.sleep(IDLE_DELAY_SECONDS)
        start_time = time.perf_counter()
        responses[name] += send_requests(ports[name], files, client_count)
        seconds[name] += time.perf_counter() - start_time
    _check_responses(responses, expected_records)
    rates = {name: len(responses[name]) / seconds[name] for name in ports}
    return [
        f"{rates['segserve']:.1f}",
        f"{rates['peer']:.1f}",
        f"{rates['segserve'] / rates['peer']:.2f}x",
        _format_latency(responses["segserve"]),
        _format_latency(responses["peer"]),
    ]


def measure_server(smoke: bool) -> Table:
    yield ["Image", "Clients", "segserve, /s", "Peer, /s", "Speedup", "segserve, ms", "Peer, ms"]
    model = assets.get_export(assets.DEFAULT_MODEL)
    segmenter = Segmenter(model, "cpu")
    command = [BIN / "segserve", "--model", model, "--device", "cpu", "--port"]
    peer_script = WORKERS_DIRECTORY / "ultralytics_server.py"
    for size in (assets.VGA, assets.FULL_HD):
        files = _encode_jpegs(size, 2 if smoke else _FILE_COUNT)
        expected_records = [segmenter(file).to_dict() for file in files]
        input_size = compute_input_size(size)
        peer_model = assets.get_peer_export(assets.DEFAULT_MODEL, "openvino", input_size)
        peer_command = [PEERS_BIN / "python", peer_script, peer_model]
        with start_server(command) as segserve_port, start_server(peer_command) as peer_port:
            ports = {"segserve": segserve_port, "peer": peer_port}
            for port in ports.values():
                send_requests(port, files[:_WARM_UP_FILE_COUNT], max(_CLIENT_COUNTS))
            for client_count in _CLIENT_COUNTS:
                cells = _compare_servers(ports, files, client_count, expected_records)
                yield [assets.format_size(size), str(client_count), *cells]
