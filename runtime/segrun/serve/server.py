"""Runs the application under uvicorn, and shuts it down gracefully."""

import signal
import socket
from contextlib import ExitStack

import uvicorn

from segrun.commands import print_status
from segrun.processes import count_worker_processes
from segrun.processes.worker import WorkerProcess
from segrun.segmenter import Segmenter
from segrun.serve.connection import create_protocol_class
from segrun.serve.limits import Limits
from segrun.serve.metrics import Metrics
from segrun.serve.middleware import RequestMiddleware
from segrun.serve.routes import PAGE_PATHS, build_app
from segrun.serve.segmentation import configure_process
from segrun.serve.workers import WorkerPool


def run_server(
    model: Segmenter, listener: socket.socket, limits: Limits, token: str | None
) -> None:
    """Serve on the bound `listener` until SIGTERM or Ctrl-C, then finish the accepted requests."""
    configure_process()
    metrics = Metrics(model.names.values())
    with ExitStack() as stack:
        process_count = count_worker_processes(model, limits.max_request_count)
        processes = [WorkerProcess(model) for _ in range(process_count)]
        pool = WorkerPool(model.create_pipeline(), limits, metrics, processes)
        stack.callback(pool.shutdown)
        pool.warm_up()
        app = build_app(model, pool, has_token=token is not None)
        known_paths = {*app.openapi()["paths"], *PAGE_PATHS}
        config = uvicorn.Config(
            RequestMiddleware(app, known_paths, token, limits.timeout_seconds, metrics),
            http=create_protocol_class(limits),
            ws="none",
            lifespan="off",
            timeout_keep_alive=limits.timeout_seconds,
            log_level="error",
            access_log=False,
            server_header=False,
        )
        server = uvicorn.Server(config)

        def request_exit(*_: object) -> None:
            server.should_exit = True

        # uvicorn raises the signal again after its shutdown, which must not fail the command.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(signal_number, request_exit)
            stack.callback(signal.signal, signal_number, previous_handler)
        listener.listen()
        print_status(
            f"Serving on {_format_url(listener)} ({model.device}). Open it to try an image."
        )
        server.run([listener])


def _format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
