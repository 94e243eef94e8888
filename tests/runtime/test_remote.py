"""Lists of sources, and fsspec URLs. The slow tests use a real S3 server."""

import gc
import logging
import shutil
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest

from segrun import ModelError, Segmenter
from segrun.job.source_lists import expand_source_lists
from segrun.model_file import fetch_model
from segrun.options import read_config, write_config
from segrun.sources import downloads, find_inputs
from segrun.system import remove_credentials, storage_requests
from tests.s3_server import ACCESS_KEY, BUCKET, SECRET_KEY, start_s3_server
from tests.support import (
    ALL_OUTPUT_FORMATS,
    BIN,
    SCENE,
    find_free_port,
    parse_records,
    read_output_files,
    run_command,
    write_video,
)

TIMEOUT_SECONDS = 240


def read_records(directory):
    return parse_records(Path(directory, "results.jsonl").read_text())


def copy_scene(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SCENE, path)


@pytest.fixture
def download_directory(monkeypatch):
    directory = Path("downloads").absolute()
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.mark.parametrize(
    "content",
    [
        b"a b.jpg\ncaf\xc3\xa9.jpg\n",
        b"\xef\xbb\xbfa b.jpg\r\n\r\ncaf\xc3\xa9.jpg",
        b'"a b.jpg"\r  caf\xc3\xa9.jpg\t\r',
    ],
)
def test_a_list_is_read_as_editors_save_it(content):
    Path("list.txt").write_bytes(content)
    assert expand_source_lists(["0", "@list.txt"]) == ("0", "a b.jpg", "café.jpg")


def test_existing_names_are_not_interpreted():
    copy_scene("@photo.jpg", " padded.jpg")
    Path("list.txt").write_text(" padded.jpg\n@list.txt\n")
    expected = ("@photo.jpg", " padded.jpg", "@list.txt")
    assert expand_source_lists(["@photo.jpg", "@list.txt"]) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"\n \n", "no sources"), ("a.jpg".encode("utf-16"), "UTF-8")],
)
def test_an_unusable_list_is_an_error(sample, content, cause):
    if content:
        Path("list.txt").write_bytes(content)
    assert cause in run_command("segrun", "@list.txt", "--model", sample, status=1).stderr


def test_standard_input_lists_sources_in_order(sample):
    copy_scene("a.jpg", "b.jpg")
    arguments = ["-", "--model", sample, "--json"]
    completed = run_command("segrun", *arguments, input="b.jpg\nc.jpg\na.jpg\n", status=1)
    records = parse_records(completed.stdout)
    assert [record["source"] for record in records] == ["b.jpg", "c.jpg", "a.jpg"]
    assert ["error" in record for record in records] == [False, True, False]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://bucket/day=1/12:30/a@2x?.png", "s3://bucket/day=1/12:30/a@2x?.png"),
        ("s3://key:se/cr+et@bucket/a.jpg", "s3://bucket/a.jpg"),
        ("sftp://me:p@ss@host:22/a.jpg", "sftp://host:22/a.jpg"),
        ("az://container/a.jpg?sv=1&sig=a/b", "az://container/a.jpg"),
        ("zip://a.jpg::ftp://me:secret@host/a.zip", "zip://a.jpg::ftp://host/a.zip"),
        ("https://host:9000/m.onnx?user=a@b.com&sig=SECRET", "https://host:9000/m.onnx"),
        ("https://me:SECRET@host/m.onnx?user=a@b.com&sig=SECRET", "https://host/m.onnx"),
        ("https://SECRET@host/a@2x.onnx?SECRET", "https://host/a@2x.onnx"),
        ("ftp://me:p?a=b@host/a.jpg", "ftp://host/a.jpg"),
        ("sftp://host:22/a/img@2x.png", "sftp://host:22/a/img@2x.png"),
        ("sftp://[::1]:22/img@2x.png", "sftp://[::1]:22/img@2x.png"),
        ("zip://a?.jpg::https://host/a.zip?SECRET", "zip://a?.jpg::https://host/a.zip"),
        ("simplecache::s3://key:SECRET@bucket/a.jpg", "simplecache::s3://bucket/a.jpg"),
        ("photos/me:secret@a.jpg", "photos/me:secret@a.jpg"),
    ],
)
def test_credentials_are_removed(url, expected):
    assert remove_credentials(url) == expected


def test_a_configuration_file_gets_no_credentials():
    write_config("segrun.toml", {"model": "ftp://me:secret@host/model.onnx"})
    assert read_config("segrun.toml") == {"model": "ftp://host/model.onnx"}


@pytest.mark.parametrize("source", ["in", "in/", "in/*.jpg", "in/**/*.jpg", "in/a*", "in/b.jpg"])
def test_a_url_selects_the_files_that_a_path_does(source):
    copy_scene("in/b.jpg", "in/a/c.jpg", "in/a.jpg", "in/a/.hidden/d.jpg", "in/out/e.jpg")
    Path("in/out/.segrun-output").touch()
    Path("in/notes.txt").touch()
    location = f"{Path.cwd()}/{source}"
    expected = sorted(f"file://{item.source}" for item in find_inputs(location))
    assert sorted(item.source for item in find_inputs(f"file://{location}")) == expected


@pytest.mark.parametrize(
    ("content", "sidecar_name", "expects_sidecar"),
    [
        (b"ftrt", "m.engine.json", True),
        (b"ftrt", "other", False),
        (b'\2\0\0\0{"', "m.engine.json", False),
    ],
)
def test_only_a_bare_engine_fetches_its_metadata(content, sidecar_name, expects_sidecar):
    Path("in").mkdir()
    Path("in/m.engine").write_bytes(content)
    Path("in", sidecar_name).write_text("{}")
    shutil.make_archive("models", "zip", "in")
    engine = fetch_model("zip://m.engine::models.zip")
    assert Path(engine).read_bytes() == content
    assert Path(f"{Path(engine)}.json").exists() == expects_sidecar


def test_an_archive_is_a_source(sample):
    copy_scene("in/a.jpg", "in/nested/b.jpg")
    shutil.make_archive("photos", "zip", "in")
    run_command("segrun", "zip://::photos.zip", "--model", sample, "-o", "out")
    sources = [record["source"] for record in read_records("out")]
    assert sources == ["zip://a.jpg::photos.zip", "zip://nested/b.jpg::photos.zip"]
    assert Path("out/overlay/nested/b.jpg").exists()


@pytest.mark.parametrize(("file_count", "expected_count"), [(100, 16), (3, 3)])
def test_downloads_are_bounded_and_deleted(
    file_count, expected_count, download_directory, monkeypatch
):
    monkeypatch.setattr(downloads, "MAX_PENDING_BYTES", file_count * SCENE.stat().st_size)
    copy_scene(*(f"in/{index}.jpg" for index in range(40)))
    inputs = iter(list(find_inputs(f"file://{Path.cwd()}/in")))
    downloaded = downloads.download_ahead(inputs)
    assert Path(next(downloaded).path).read_bytes() == SCENE.read_bytes()
    # One more input has been taken, and waits for capacity.
    assert inputs.__length_hint__() == 40 - expected_count - 1
    for _ in downloaded:
        assert len(list(download_directory.iterdir())) <= expected_count + 10
    del _
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while any(download_directory.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_model_is_downloaded_after_transient_errors(sample, model, download_directory, caplog):
    statuses = [503, 500]

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if statuses:
                self.send_error(statuses.pop())
            else:
                super().do_GET()

    handler = partial(Handler, directory=sample.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base_url = f"http://me:SECRET@127.0.0.1:{server.server_port}"
        try:
            with caplog.at_level(logging.WARNING):
                remote_model = Segmenter(f"{base_url}/{sample.name}?signature=SECRET", "cpu")
            with pytest.raises(ModelError, match=r"//127\.0\.0\.1:\d+/absent\.onnx: it does not"):
                Segmenter(f"{base_url}/absent.onnx")
        finally:
            server.shutdown()
    assert remote_model(SCENE).to_dict() == model(SCENE).to_dict()
    assert "HTTP status 500" in caplog.text
    assert "SECRET" not in caplog.text
    del remote_model
    gc.collect()
    assert not any(download_directory.iterdir())


@pytest.fixture(scope="module")
def shared_server():
    with start_s3_server() as server:
        yield server


@pytest.fixture
def server(shared_server, monkeypatch):
    for name, value in shared_server.environment.items():
        monkeypatch.setenv(name, value)
    type(shared_server.filesystem).clear_instance_cache()
    return shared_server


@pytest.mark.slow
def test_a_bucket_gives_the_outputs_of_a_directory_and_resumes(
    server, sample, scene, edge_case_directory
):
    copy_scene("in/day=1/a b.jpg", "in/day=1/a@2x.jpg", "in/.hidden.jpg")
    write_video("in/clip.mp4", [scene] * 2)
    Path("in/damaged.jpg").write_bytes(SCENE.read_bytes()[:5000])
    for path in edge_case_directory.glob("world-file.*"):
        shutil.copy(path, "in")
    url = server.upload_directory("in", "in")
    server.filesystem.put_file(str(sample), f"{BUCKET}/model.onnx")
    flags = ["--save", ALL_OUTPUT_FORMATS, "--device", "cpu", "--max-det", 3, "--imgsz", 192]
    run_command("segrun", "in", "--model", sample, *flags, "-o", "local", status=1)
    command = ["segrun", url, "--model", f"s3://{BUCKET}/model.onnx", *flags, "-o", "remote"]
    run_command(*command, status=1)

    expected = read_output_files("local")
    assert b'"unit": "m"' in expected["geojson/world-file.geojson"]
    actual = read_output_files("remote")
    assert actual.keys() == expected.keys()
    for name, content in actual.items():
        assert content.replace(url.encode(), b"in") == expected[name], name

    server.filesystem.put_file(str(SCENE), f"{BUCKET}/in/damaged.jpg")
    server.filesystem.put_file(str(SCENE), f"{BUCKET}/in/other/a b.jpg")
    Path("remote/overlay/day=1/a b.jpg").unlink()
    assert "3 done before" in run_command(*command, "--resume").stderr
    assert len(read_records("remote")) == 7
    assert Path("remote/overlay/day=1/a b.jpg").exists()

    server.filesystem.pipe(f"{BUCKET}/in/other/a b.jpg", SCENE.read_bytes()[:-1] + b"\0")
    assert "is not the file" in run_command(*command, "--resume", status=2).stderr


@pytest.mark.slow
def test_failures_affect_one_input_and_reveal_no_credentials(server, sample, monkeypatch):
    copy_scene("in/a.jpg")
    url = server.upload_directory("in", "listed")
    sources = [f"{url}/absent.jpg", f"s3://{ACCESS_KEY}:{SECRET_KEY}@{BUCKET}/a.jpg", f"{url}/*"]
    server.filesystem.pipe(f"{BUCKET}/list.txt", "\n".join(sources).encode())
    arguments = [f"@s3://{BUCKET}/list.txt", "--model", sample, "-o", "out"]
    messages = run_command("segrun", *arguments, status=1).stderr
    assert ["error" in record for record in read_records("out")] == [True, True, False]
    assert f"{url}/absent.jpg: it does not exist" in messages

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET_KEY}-wrong")
    type(server.filesystem).clear_instance_cache()
    messages += run_command("segrun", url, "--model", sample, "-o", "denied", status=1).stderr
    assert "access is denied" in messages
    saved = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    for secret in (ACCESS_KEY, SECRET_KEY):
        assert secret not in messages
        assert secret.encode() not in saved


@pytest.mark.slow
def test_an_object_deleted_after_the_listing_fails_alone(server, model):
    copy_scene("in/a.jpg", "in/b.jpg")
    url = server.upload_directory("in", "deleted")
    inputs = list(find_inputs(url))
    server.filesystem.rm(f"{url}/a.jpg")
    errors = []
    results = list(model.stream(inputs, on_error=errors.append))
    assert [result.source for result in results] == [f"{url}/b.jpg"]
    assert list(map(str, errors)) == [f"Cannot read {url}/a.jpg: it does not exist."]


def test_retries_end_and_are_suspended_while_a_server_is_down(monkeypatch, caplog):
    monkeypatch.setattr(storage_requests, "RETRY_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(storage_requests, "_retry_suspension_ends", {})
    clock = iter(range(0, 1000, 40))
    monkeypatch.setattr(storage_requests, "time", type("Clock", (), {"monotonic": clock.__next__}))
    monkeypatch.setattr(storage_requests, "_FIRST_RETRY_DELAY_SECONDS", 0)
    for _ in range(2):
        with pytest.raises(ModelError, match="Connection refused"):
            Segmenter(f"ftp://me:SECRET@127.0.0.1:{find_free_port()}/model.onnx")
    assert next(clock) == 160  # Three attempts, and then one.
    assert "SECRET" not in caplog.text


@pytest.mark.slow
def test_1000_images_survive_a_restart_of_the_server(server, sample, scene):
    Path("in").mkdir()
    thumbnail = cv2.resize(scene, (128, 96))
    for index in range(1000):
        cv2.imwrite(f"in/{index:03}.jpg", np.roll(thumbnail, index, 1))
    url = server.upload_directory("in", "many")
    flags = ["--model", sample, "--device", "cpu", "--threads", "1", "--imgsz", "96", "--json"]
    expected = run_command("segrun", "in", *flags).stdout
    assert expected.count('"class_id"') > 1000

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([BIN / "segrun", url, *flags], **pipes) as process:
        try:
            # The records fill the pipe, so the run cannot finish before the server is killed.
            first_record = process.stdout.readline()
            server.kill()
            with ThreadPoolExecutor(1) as pool:
                other_records = pool.submit(process.stdout.read)
                assert any(line.startswith("Retrying s3://") for line in process.stderr)
                server.start()
                actual = first_record + other_records.result(TIMEOUT_SECONDS)
            assert process.wait(TIMEOUT_SECONDS) == 0, process.stderr.read()
        finally:
            process.kill()
    assert actual.replace(url, "in") == expected
