"""Startup, authentication, overload, slow clients and shutdown."""

import socket
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from segrun import OptionError
from segrun.serve.access import validate_token
from segrun.serve.limits import Limits
from tests.serve.server_process import read_response, start_server
from tests.support import SCENE, run_command, write_boxes_graph

JPEG = SCENE.read_bytes()


@pytest.mark.parametrize("ip", ["0.0.0.0", "::", "192.0.2.1"])
def test_only_loopback_needs_no_token(ip):
    with pytest.raises(OptionError, match="Set SEGSERVE_TOKEN"):
        validate_token(ip, None, no_auth=False)
    with pytest.raises(OptionError, match="empty"):
        validate_token(ip, " ", no_auth=False)
    with pytest.raises(OptionError, match="contradicts"):
        validate_token(ip, "secret", no_auth=True)
    assert validate_token(ip, "secret\n", no_auth=False) == "secret"
    assert validate_token(ip, None, no_auth=True) is None
    assert validate_token("::1", None, no_auth=False) is None


def test_startup_errors(monkeypatch):
    def read_error(*flags, status):
        return run_command("segserve", "--model", "no.onnx", *flags, status=status).stderr

    monkeypatch.delenv("SEGSERVE_TOKEN", raising=False)
    assert "Give --model" in run_command("segserve", status=2).stderr
    assert "--no-auth" in read_error("--host", "0.0.0.0", status=2)
    assert "Cannot read no.onnx" in read_error("--port", 0, status=1)
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        assert "Cannot listen" in read_error("--port", occupied.getsockname()[1], status=1)
    Path("segrun.toml").write_text("track = true")
    assert "track does not apply" in read_error("--config", "segrun.toml", status=2)


def test_the_token_protects_all_but_health_and_the_page(sample, model):
    with start_server(sample, token="secret") as server:
        assert server.get_body("/health") == {"status": "ok"}
        for path in ("/", "/docs"):
            assert model.names[0] not in server.get_body(path)
        for path in ("/segment", "/model", "/metrics", "/openapi.json", "/health/"):
            request = ("POST", path, JPEG) if path == "/segment" else ("GET", path)
            _, _, headers = server.send_request(*request)
            assert headers["WWW-Authenticate"] == "Bearer"
            for credentials in ("", "secret", "Basic secret", "Bearer secre", "Bearer sécret"):
                assert server.send_request(*request, Authorization=credentials)[0] == 401
            status, _, _ = server.send_request(*request, Authorization="Bearer secret")
            assert status == (404 if path == "/health/" else 200)


def test_a_full_queue_rejects_requests_and_sigterm_drains_it(sample, model):
    with start_server(sample, "--queue", 3) as server, ExitStack() as stack:
        clients = [
            stack.enter_context(server.start_upload(JPEG, unsent_byte_count=1)) for _ in range(3)
        ]
        server.wait_for_queue_length(3)
        # The rejection does not wait for the upload.
        with server.start_upload(JPEG, unsent_byte_count=len(JPEG)) as excess_client:
            status, _, headers = read_response(excess_client)
        assert (status, headers["Retry-After"]) == (503, "1")
        assert server.get_body("/health") == {"status": "ok"}

        clients.pop().close()
        server.wait_for_queue_length(2)
        assert server.post_image(JPEG)[0] == 200

        idle_client = stack.enter_context(server.open_connection())
        server.wait_for_queue_length(2)
        server.process.terminate()
        assert idle_client.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.open_connection()
        for client in clients:
            client.sendall(JPEG[-1:])
            assert read_response(client)[:2] == (200, model(JPEG).to_dict())
        server.process.wait(20)


def test_requests_of_disconnected_clients_are_cancelled(sample):
    with start_server(sample, "--threads", 1) as server:
        with server.start_upload(JPEG, "tile=128&imgsz=1280") as slow_request:
            server.wait_for_queue_length(1)
            with server.start_upload(JPEG), server.start_upload(JPEG):
                server.wait_for_queue_length(3)
            assert read_response(slow_request)[0] == 200
        assert server.read_metric("segserve_requests_total", route="/segment", status="499") == 2
        assert server.read_metric("segserve_batch_size_sum") == 1


@pytest.mark.slow
def test_slow_and_excess_clients_are_disconnected():
    noise = np.random.default_rng(0).normal(size=(160, 160))
    names = [f"class{index}" for index in range(300)]
    graph = write_boxes_graph("large-responses.onnx", [[0, 0, 640, 640]] * 300, noise, names)
    limits = Limits(max_request_count=2, timeout_seconds=3)
    flags = ("--queue", limits.max_request_count, "--timeout", limits.timeout_seconds)
    with start_server(graph, *flags) as server, ExitStack() as stack:
        idle_client = stack.enter_context(server.open_connection())
        incomplete_header_client = stack.enter_context(server.open_connection())
        incomplete_header_client.sendall(b"POST /segment HTTP/1.1\r\n")
        incomplete_body_client = stack.enter_context(server.start_upload(JPEG, unsent_byte_count=1))
        assert read_response(incomplete_body_client)[0] == 408
        assert idle_client.recv(1) == b""
        assert incomplete_header_client.recv(1) == b""

        clients = [
            stack.enter_context(server.open_connection())
            for _ in range(limits.max_connection_count + 1)
        ]
        assert read_response(clients[-1])[0] == 503
        assert clients[0].recv(1) == b""
        assert clients[-2].recv(1) == b""

        non_reading_client = stack.enter_context(server.start_upload(JPEG))
        non_reading_client.recv(1, socket.MSG_PEEK)
        time.sleep(2 * limits.timeout_seconds)
        with pytest.raises(Exception, match=r"IncompleteRead|reset"):
            read_response(non_reading_client)


def test_a_model_failure_is_a_500_and_one_log_line():
    # Only a mask with a wide margin reaches the NaN.
    logits = np.ones((16, 16))
    logits[8, 0] = np.nan
    graph = write_boxes_graph("nan.onnx", [[20, 20, 45, 45]], logits)
    with start_server(graph, log_pattern=".*NaN or infinite.*\n") as server:
        assert server.post_image(JPEG, "mask_margin=0.9")[0] == 500
        assert server.post_image(JPEG)[0] == 200
