"""Runs a real segserve on loopback, and provides a minimal client for it."""

import http.client
import json
import os
import re
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tests.support import BIN

TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.01


@dataclass
class Server:
    process: subprocess.Popen
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send_request(self, method, path, body=None, **headers):
        """Return the status, the decoded body and the headers."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        with closing(connection):
            connection.request(method, path, body, headers)
            return decode_response(connection.getresponse())

    def get_body(self, path, **headers):
        status, body, _ = self.send_request("GET", path, **headers)
        assert status == 200
        return body

    def post_image(self, body, query="", **headers):
        """Return the status and the decoded body."""
        return self.send_request("POST", f"/segment?{query}", body, **headers)[:2]

    def open_connection(self):
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)

    def start_upload(self, body, query="", unsent_byte_count=0):
        """Return a connection on which a request has been sent, except for its last bytes."""
        client = self.open_connection()
        head = f"POST /segment?{query} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall(head.encode() + body[: len(body) - unsent_byte_count])
        return client

    def read_metric(self, name, **labels):
        families = text_string_to_metric_families(self.get_body("/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)
        )

    def wait_for_queue_length(self, expected_length):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.read_metric("segserve_queue") != expected_length:
            assert time.monotonic() < deadline
            time.sleep(POLL_INTERVAL_SECONDS)


def decode_response(response):
    body = response.read()
    content_type = response.headers["Content-Type"]
    if "json" in content_type:
        body = json.loads(body)
    elif content_type.startswith("text/"):
        body = body.decode()
    return response.status, body, response.headers


def read_response(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return decode_response(response)


def build_environment(token=None):
    environment = dict(os.environ)
    environment.pop("SEGSERVE_TOKEN", None)
    if token is not None:
        environment["SEGSERVE_TOKEN"] = token
    return environment


@contextmanager
def start_server_command(command, environment, log_pattern=""):
    """Yield a `Server`. On SIGTERM it must exit with 0, with a log that matches `log_pattern`."""
    arguments = [str(argument) for argument in command]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            first_line = process.stderr.readline()
            match = re.match(r"Serving on http://127.0.0.1:(\d+)", first_line)
            assert match, first_line
            yield Server(process, int(match[1]))
            process.terminate()
            _, log = process.communicate(timeout=TIMEOUT_SECONDS)
            assert process.returncode == 0, log
            assert re.fullmatch(log_pattern, log), log
        finally:
            process.kill()


def start_server(model_path, *flags, token=None, log_pattern=""):
    model_flags = ["--model", model_path] if model_path else []
    command = [BIN / "segserve", *model_flags, "--port", 0, "--device", "cpu", *flags]
    return start_server_command(command, build_environment(token), log_pattern)
