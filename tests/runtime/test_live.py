"""Cameras and URLs, served on loopback: concurrency, reconnection, interruption and TLS."""

import http.server
import shutil
import signal
import ssl
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from segrun import InputError
from segrun.job.processor import InputProcessor
from segrun.outputs import images
from segrun.outputs.base import WriterOptions
from segrun.sources import DecodeOptions, find_inputs, video_container
from segrun.sources.live import read_live_frames
from tests.rtsp_cameras import start_rtsp_cameras
from tests.support import BIN, SCENE, parse_records, read_csv_rows, run_command, write_video

PART_HEADER = "--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {}\r\n\r\n"
SHORT_STREAM_FRAME_COUNT = 150
WAIT_TIMEOUT_SECONDS = 120


class CameraHandler(http.server.SimpleHTTPRequestHandler):
    """Serves the working directory, and MJPEG streams that require a login.

    /short sends 150 gray frames and disconnects. /stall sends them and stays silent. /dying sends
    them once, and then refuses connections. /scene sends the sample image, moving, for 30 seconds.
    /sizeless/NAME sends a file without its size.
    """

    def do_GET(self):
        route, _, file_name = self.path[1:].partition("?")[0].partition("/")
        with suppress(OSError):
            if route == "sizeless":
                self.send_response(200)
                self.end_headers()
                self.wfile.write(Path(file_name).read_bytes())
            elif route not in ("short", "stall", "dying", "scene"):
                super().do_GET()
            elif not self.headers["Authorization"]:
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                self.end_headers()
            elif self.server.is_dead:
                self.send_error(503)
            else:
                self.server.is_dead = route == "dying"
                self.send_stream(route)

    def send_stream(self, route):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
        self.end_headers()
        if route == "scene":
            scene = cv2.resize(cv2.imread(str(SCENE)), (320, 240))
            for index in range(3000):
                self.send_frame(np.roll(scene, index, 1), 0.01)
            return
        for index in range(SHORT_STREAM_FRAME_COUNT):
            self.send_frame(np.full((49, 65, 3), index, np.uint8), 0.004)
        if route == "stall":
            self.server.is_closed.wait(WAIT_TIMEOUT_SECONDS)

    def send_frame(self, image, interval_seconds):
        jpeg = cv2.imencode(".jpg", image)[1].tobytes()
        self.wfile.write(PART_HEADER.format(len(jpeg)).encode() + jpeg + b"\r\n")
        time.sleep(interval_seconds)

    def log_message(self, *_):
        pass


@contextmanager
def start_server(tls_context=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        server.is_closed = threading.Event()
        server.is_dead = False
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.is_closed.set()
            server.shutdown()


@pytest.fixture
def server_url():
    with start_server() as port:
        yield f"http://admin:hunter2@127.0.0.1:{port}"


def read_complete_records():
    path = Path("out/results.jsonl")
    return parse_records(path.read_text().rpartition("\n")[0]) if path.exists() else []


@contextmanager
def start_segrun(*arguments, until):
    """Start segrun with `-o out`, and yield its process once `until(last_record)` is true."""

    def reset_signal_handlers():  # A shell's background jobs inherit SIG_IGN for these.
        for signal_number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, signal.SIG_DFL)

    command = [BIN / "segrun", *map(str, arguments), "-o", "out"]
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=reset_signal_handlers
    ) as process:
        try:
            while not any(map(until, read_complete_records()[-1:])):
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def list_frame_times(path):
    """Return the times of the frames that can be decoded from a possibly truncated file."""
    times = []
    with av.open(str(path)) as container, suppress(av.FFmpegError):
        times.extend(frame.time for frame in container.decode(video=0))
    return times


def open_frames(url, **options):
    [item] = find_inputs(url)
    return closing(read_live_frames(item, DecodeOptions(**options), threading.Event()))


def test_a_slow_consumer_gets_the_newest_frames_across_a_reconnection(model, server_url, caplog):
    results = []
    started = time.monotonic()
    with closing(model.stream(f"{server_url}/short")) as stream:
        for result in islice(stream, 100):
            expected_gray = result.frame % SHORT_STREAM_FRAME_COUNT
            assert abs(int(result.image[0, 0, 0]) - expected_gray) <= 2
            results.append(result)
            if result.gap:
                break
            time.sleep(0.1)
    indices = [result.frame for result in results]
    assert indices == sorted(set(indices))
    assert indices[-1] >= SHORT_STREAM_FRAME_COUNT
    assert (np.diff([result.time for result in results]) > 0).all()
    assert results[-1].to_dict()["gap"] >= 0.25
    assert results[-1].time < time.monotonic() - started
    assert "is back, after a gap" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("route", ["dying", "stall"])
def test_end_applies_while_a_camera_is_down(server_url, monkeypatch, route):
    # Longer than the test's timeout: the deadline must not depend on the read timing out.
    monkeypatch.setattr(video_container, "_NETWORK_TIMEOUT_SECONDS", 1000)
    started = time.monotonic()
    with open_frames(f"{server_url}/{route}", end=2) as frames:
        times = [frame.time for frame in frames]
    assert 0 < max(times) < 2
    assert 2 <= time.monotonic() - started < WAIT_TIMEOUT_SECONDS


def test_cameras_and_files_are_read_round_robin(model, server_url):
    errors = []
    sources = [f"{server_url}/scene?a", f"{server_url}/absent", f"{server_url}/scene?b", SCENE]
    with closing(model.stream(sources, on_error=errors.append, track=True)) as stream:
        assert any(result.source == str(SCENE) for result in islice(stream, 1000))
        counts = Counter(result.source for result in islice(stream, 30))
    assert len(counts) == 2
    assert min(counts.values()) >= 10
    [error] = errors
    assert "404" in str(error)


@pytest.mark.parametrize("name", ["clip.mkv", "clip.ts"])
def test_a_video_file_over_http_loses_no_frame(model, server_url, scene, name):
    write_video(name, [scene[:96, :96]] * 40)
    indices = []
    for result in model.stream([f"{server_url}/{name}?key={key}" for key in "ab"], imgsz=64):
        indices.append(result.frame)
        time.sleep(0.003)
    assert indices == [*range(40)] * 2


@pytest.mark.parametrize(
    "path", ["a.jpg", "a.png", "a.webp", "snapshot", "sizeless/snapshot", "sizeless/a.tif"]
)
def test_an_image_over_http_gives_the_same_record_as_from_disk(model, server_url, scene, path):
    name = Path(path).name
    cv2.imencode(Path(name).suffix or ".jpg", scene)[1].tofile(name)
    [result] = islice(model.stream(f"{server_url}/{path}"), 2)
    assert result.to_dict() | {"source": name} == model(name).to_dict()


def test_a_heic_over_http_gives_the_same_record_as_from_disk(model, server_url, data):
    shutil.copy(data / "image-formats/arrow.heic", "a.heic")
    [result] = islice(model.stream(f"{server_url}/a.heic"), 2)
    assert result.to_dict() | {"source": "a.heic"} == model("a.heic").to_dict()


def test_a_file_without_a_size_is_not_replayed_endlessly(model, server_url, scene):
    write_video("clip.ts", [scene] * 10)
    with pytest.raises(InputError, match="Download it first"):
        list(islice(model.stream(f"{server_url}/sizeless/clip.ts"), 11))


def test_a_playlist_without_an_end_is_live(server_url, scene):
    write_video("clip.ts", [scene] * 10)
    Path("a.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n" + "#EXTINF:1,\nclip.ts\n" * 9)
    with open_frames(f"{server_url}/a.m3u8") as frames:
        assert next(frames).live is not None


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_a_self_signed_certificate_needs_ssl_cert_file(scene, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out camera.pem -subj /CN=camera -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain("camera.pem", "key.pem")
    write_video("clip.mkv", [scene[:96, :96]] * 3)

    def count_frames(url):
        with open_frames(url) as frames:
            return len(list(frames))

    with start_server(tls_context) as port:
        address = f"127.0.0.1:{port}/clip.mkv"
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        for scheme in ("https", "rtsps"):
            with pytest.raises(InputError, match=r"not trusted \(self.signed.*SSL_CERT_FILE"):
                count_frames(f"{scheme}://{address}")
        monkeypatch.setenv("SSL_CERT_FILE", "absent.pem")
        with pytest.raises(InputError, match=r"SSL_CERT_FILE \(absent.pem\) is not a readable"):
            count_frames(f"https://{address}")
        monkeypatch.setenv("SSL_CERT_FILE", "camera.pem")
        assert count_frames(f"https://{address}") == 3


def test_urls_that_differ_only_in_a_secret_are_both_read(sample, server_url, scene):
    write_video("clip.mkv", [scene] * 2)
    urls = [f"{server_url}/clip.mkv?key={key}" for key in "aba"]
    completed = run_command("segrun", *urls, "--model", sample, "--json")
    queries = [record["source"].partition("?")[2] for record in parse_records(completed.stdout)]
    assert queries == ["***", "***", "***#2", "***#2"]


def test_interrupting_a_file_over_http_is_a_failure(sample, server_url, scene):
    write_video("clip.ts", [scene[:96, :96]] * 900)
    with start_segrun(f"{server_url}/clip.ts", "--model", sample, until=bool) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT_TIMEOUT_SECONDS) == 1


def test_interrupting_a_stalled_stream_succeeds_and_saves_no_secret(sample, server_url):
    url = f"{server_url}/stall/hunter2?jwt=hunter2"
    arguments = (url, "--model", sample, "--save", "overlay,json,csv")
    with start_segrun(*arguments, until=lambda record: record["frame"] >= 148) as process:
        time.sleep(1)  # Until the last frame is written and the read has stalled.
        process.send_signal(signal.SIGINT)
        # The read itself would time out after ten seconds.
        stderr = process.communicate(timeout=7)[1]
    assert process.returncode == 0
    assert "frames dropped" in stderr
    assert "hunter2" not in stderr
    for path in Path("out").rglob("*"):
        assert "hunter2" not in str(path)
        if path.is_file():
            assert b"hunter2" not in path.read_bytes()
    [recording] = Path("out/overlay").glob("*.mp4")
    assert len(list_frame_times(recording)) == len(read_csv_rows("out/results.csv"))


@pytest.mark.parametrize("failure", ["SIGKILL", "SIGHUP", "full disk"])
def test_a_recording_survives_a_crash_and_its_tables_can_be_completed(sample, server_url, failure):
    arguments = [f"{server_url}/scene", "--model", sample, "--track", "--max-det", 2]
    arguments += ["--save", "overlay,json,csv,tracks"]
    if failure == "full disk":
        resource = pytest.importorskip("resource")

        def limit_file_size():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

        completed = run_command(
            "segrun", *arguments, "-o", "out", status=1, preexec_fn=limit_file_size
        )
        assert "too large" in completed.stderr
    else:
        with start_segrun(*arguments, until=lambda record: record["time"] > 3.5) as process:
            process.send_signal(getattr(signal, failure))
            expected_status = 0 if failure == "SIGHUP" else -signal.SIGKILL
            assert process.wait(WAIT_TIMEOUT_SECONDS) == expected_status
    records = read_complete_records()
    [recording] = Path("out/overlay").glob("*.mp4")
    recorded_seconds = records[-1]["time"] - records[0]["time"]
    assert list_frame_times(recording)[-1] > max(recorded_seconds - 2, 1)
    run_command("segrun", "--resume", "-o", "out")
    instance_count = sum(len(record["instances"]) for record in records)
    assert len(read_csv_rows("out/results.csv")) == instance_count
    assert read_csv_rows("out/tracks.csv")


def test_a_recording_is_split_into_segments(model, server_url, monkeypatch):
    monkeypatch.setattr(images, "MAX_SEGMENT_SECONDS", 1)
    inputs = [replace(item, name="camera") for item in find_inputs(f"{server_url}/scene")]
    processor = InputProcessor({"end": 2.5}, Path(), ("overlay",), WriterOptions())
    events = list(processor.process_inputs(model, inputs))
    segments = [list_frame_times(path) for path in Path("overlay").glob("*.mp4")]
    assert Path("overlay/camera.0002.mp4").exists()
    assert sum(map(len, segments)) == sum(hasattr(event, "record") for event in events)
    assert max(map(max, segments)) < 1


@pytest.mark.slow
def test_four_rtsp_cameras_of_which_one_reboots(model):
    with (
        start_rtsp_cameras(4) as cameras,
        closing(model.stream(cameras.urls, track=True)) as stream,
    ):
        sources = [item.source for url in cameras.urls for item in find_inputs(url)]

        def count_sources(result_count):
            return Counter(result.source for result in islice(stream, result_count))

        assert any(len(count_sources(20)) == 4 for _ in range(100))
        assert min(count_sources(80).values()) >= 12
        cameras.stop(0)
        count_sources(40)
        assert set(count_sources(30)) == set(sources[1:])
        cameras.start(0)
        reconnected = next(result for result in islice(stream, 3000) if result.gap)
        assert reconnected.source == sources[0]
        assert reconnected.frame > 20
        counts = count_sources(80)
        assert len(counts) == 4
        assert min(counts.values()) >= 12
