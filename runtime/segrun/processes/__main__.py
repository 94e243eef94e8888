"""The program of a worker process. Its arguments are the two descriptors of its `Channel`."""

import gc
import logging
import os
import signal
import sys
import threading
from contextlib import closing, suppress

import cv2

from segrun.processes.channel import Channel, MessageType
from segrun.processes.proxy import ProxySession
from segrun.segmenter import Segmenter


class _ForwardingHandler(logging.Handler):
    """Sends log messages to the parent, which filters and escapes them like its own."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._channel.send(
                (MessageType.LOG, (record.name, record.levelno, self.format(record)))
            )


def _interrupt_at_end_of_input() -> None:
    """Standard input ends when the parent stops this worker, or dies."""
    os.read(sys.stdin.fileno(), 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _serve_calls(channel: Channel) -> None:
    attributes, defaults, log_level = channel.receive()
    logger = logging.getLogger("segrun")
    logger.addHandler(_ForwardingHandler(channel))
    logger.setLevel(log_level)
    model = None
    while True:
        function, arguments = channel.receive()
        try:
            model = model or Segmenter(ProxySession(channel, attributes), threads=1, **defaults)
            with closing(function(model, *arguments)) as values:
                for value in values:
                    channel.send((MessageType.VALUE, value))
        except Exception as error:
            channel.send((MessageType.ERROR, error))
        else:
            channel.send((MessageType.END, None))


def main() -> None:
    cv2.setNumThreads(1)
    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        threading.Thread(target=_interrupt_at_end_of_input, daemon=True).start()
        _serve_calls(Channel(*map(int, sys.argv[1:])))
    signal.signal(signal.SIGINT, signal.SIG_IGN)


if __name__ == "__main__":
    main()
