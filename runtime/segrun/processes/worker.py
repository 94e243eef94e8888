"""Starts a worker process, calls functions in it, and runs its images on the device."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

from segrun.processes import WorkerDiedError
from segrun.processes.channel import Channel, MessageType, create_memory_file
from segrun.processes.proxy import SESSION_ATTRIBUTES
from segrun.segmenter import Segmenter

# Time to complete the open recordings.
_EXIT_TIMEOUT_SECONDS = 10


class WorkerProcess:
    """A process that starts at the first call, and again at the first call after it has died.

    It is a new interpreter, so it inherits no device state and never imports the caller's script.
    One thread at a time may call it, and any thread may stop it.
    """

    def __init__(self, model: Segmenter) -> None:
        self._predictor = model.create_pipeline().predictor
        self._defaults = model.defaults
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._is_stopped = False
        self._lock = threading.Lock()

    def call[Value](
        self, function: Callable[..., Generator[Value, None, None]], *arguments: object
    ) -> Generator[Value, None, None]:
        """Yield the values of `function(model, *arguments)`, where `model` has one thread.

        Everything that is passed must be picklable. Raises what `function` raises, or
        `WorkerDiedError`. A call that is abandoned ends the process.
        """
        is_complete = False
        try:
            channel = self._start_process()
            channel.send((function, arguments))
            while (message := self._receive_outcome(channel))[0] is MessageType.VALUE:
                yield message[1]
            is_complete = True
        except (EOFError, OSError) as error:
            process = self._process
            cause = _describe_exit_status(process) if process else error
            raise WorkerDiedError(f"A worker process died ({cause}).") from error
        finally:
            if not is_complete:
                self._end_process()
        if message[0] is MessageType.ERROR:
            raise message[1]

    def stop(self) -> None:
        """Interrupt the process, without waiting. Calls then raise `WorkerDiedError`."""
        with self._lock:
            self._is_stopped = True
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def close(self) -> None:
        """Stop the process, and wait until it has exited."""
        self.stop()
        self._end_process()

    def _start_process(self) -> Channel:
        if self._process and self._process.poll() is not None:
            self._end_process()
        with self._lock:
            if self._is_stopped:
                raise WorkerDiedError("The worker process was stopped.")
            if self._channel:
                return self._channel
            memory_descriptor = create_memory_file()
            parent_socket, child_socket = socket.socketpair()
            channel = self._channel = Channel(parent_socket.detach(), memory_descriptor)
            with child_socket:
                descriptors = (child_socket.fileno(), memory_descriptor)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "segrun.processes", *map(str, descriptors)],
                    stdin=subprocess.PIPE,
                    pass_fds=descriptors,
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C must reach only the parent.
                )
        attributes = {name: getattr(self._predictor.session, name) for name in SESSION_ATTRIBUTES}
        channel.send((attributes, self._defaults, logging.getLogger("segrun").getEffectiveLevel()))
        return channel

    def _end_process(self) -> None:
        with self._lock:
            if self._process:
                _wait_for_exit(self._process)
            if self._channel:
                self._channel.close()
            self._process = self._channel = None

    def _receive_outcome(self, channel: Channel) -> tuple[MessageType, Any]:
        """Serve the worker's requests until it sends a value, an error or the end of its call."""
        while True:
            message_type, content = channel.receive()
            if message_type in (MessageType.VALUE, MessageType.ERROR, MessageType.END):
                return message_type, content
            if message_type is MessageType.LOG:
                logger_name, level, text = content
                logging.getLogger(logger_name).log(level, "%s", text)
            else:
                self._serve_request(channel, message_type, content)

    def _serve_request(self, channel: Channel, message_type: MessageType, arguments: Any) -> None:
        image_session = self._predictor.image_session
        value: object
        with ExitStack() as stack:
            try:
                if message_type is MessageType.INFER:
                    value = stack.enter_context(image_session.infer_images(*arguments))
                elif message_type is MessageType.PLAN_BATCHES:
                    value = image_session.plan_batches(*arguments)
                else:
                    value = image_session.session.run(*arguments)
            except Exception as error:
                channel.send((MessageType.ERROR, error))
            else:
                channel.send((MessageType.VALUE, value), message_type is MessageType.INFER)


def _wait_for_exit(process: subprocess.Popen[bytes]) -> int:
    """Interrupt `process`, kill it if it does not exit in time, and return its exit status."""
    if process.stdin:
        process.stdin.close()
    try:
        return process.wait(_EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def _describe_exit_status(process: subprocess.Popen[bytes]) -> str:
    status = _wait_for_exit(process)
    return f"signal {-status}" if status < 0 else f"exit status {status}"
