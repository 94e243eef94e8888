"""Starts servers on loopback, and loads them through raw sockets, which use little CPU."""

import asyncio
import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.peers import OFFLINE_VARIABLES
from tests.support import find_free_port, wait_for_port

_LOAD_TIMEOUT_SECONDS = 200
_REQUEST_HEAD = b"POST /segment HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@dataclass(frozen=True)
class Response:
    file_index: int
    body: bytes
    latency_seconds: float


@contextmanager
def start_server(command: list[Any]) -> Iterator[int]:
    """Run `command` with a free port as its last argument. Yield the port once it listens."""
    port = find_free_port()
    environment = os.environ | OFFLINE_VARIABLES
    environment.pop("SEGSERVE_TOKEN", None)
    arguments = [*map(str, command), str(port)]
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for_port(port, process)
            yield port
        finally:
            process.terminate()


def send_requests(port: int, files: list[bytes], client_count: int) -> list[Response]:
    """Post each file once. A client sends its next request when it has received a response."""
    pending_files = enumerate(files)
    responses = []

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for file_index, file in pending_files:
            start_time = time.perf_counter()
            writer.write(_REQUEST_HEAD % len(file) + file)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            responses.append(Response(file_index, body, time.perf_counter() - start_time))
        writer.close()

    async def run_clients() -> None:
        async with asyncio.timeout(_LOAD_TIMEOUT_SECONDS), asyncio.TaskGroup() as group:
            for _ in range(client_count):
                group.create_task(run_client())

    asyncio.run(run_clients())
    return responses
