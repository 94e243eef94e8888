"""Runs commands for tests, in this process or in a subprocess."""

import gc
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import cv2

from segrun import launch

BIN = Path(sys.executable).parent
OWN_COMMANDS = ("segexport", "segrun", "segeval", "segserve", "segtrain")
OWN_DEPRECATION = re.compile(r"/seg(run|export)/\S+\.py:\d+: \w*(Deprecation|Future)Warning")
WARNINGS_HIDDEN_BY_DEFAULT = (DeprecationWarning, PendingDeprecationWarning, ResourceWarning)


def run_command(name, *arguments, status=0, **options):
    """Run a command, check its exit status, and return a `CompletedProcess` with text streams.

    Our own commands run in this process, which saves their imports. `run_subprocess` takes over
    for other programs, when `options` are given, for Ray, and outside the main thread.
    """
    argv = [name, *map(str, arguments)]
    is_main_thread = threading.current_thread() is threading.main_thread()
    if options or name not in OWN_COMMANDS or "--ray" in argv or not is_main_thread:
        return run_subprocess(*argv, status=status, **options)
    completed = subprocess.CompletedProcess(argv, returncode=0)
    with (
        _restore_process_state(),
        _capture_stream(completed, "stdout", 1),
        _capture_stream(completed, "stderr", 2),
    ):
        completed.returncode = _call_entry_point(argv)
        if completed.returncode:
            gc.collect()  # Tracebacks hold open files, which a process would close on exit.
    return _check_outcome(completed, status)


def run_subprocess(name, *arguments, status=0, bin_directory=BIN, **options):
    """Like `run_command`, always in a new process. `options` go to `subprocess.run`."""
    argv = [str(bin_directory / name), *map(str, arguments)]
    completed = subprocess.run(argv, capture_output=True, text=True, **options)
    return _check_outcome(completed, status)


def _check_outcome(completed, expected_status):
    assert completed.returncode == expected_status, completed.stderr
    assert "Traceback" not in completed.stderr, completed.stderr
    assert not OWN_DEPRECATION.search(completed.stderr), completed.stderr
    return completed


def _call_entry_point(argv):
    """Return the exit status. Warnings go to standard error, as they would outside pytest."""
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(sys, "argv", argv):
        try:
            getattr(launch, argv[0])()
            exit_code = 0
        except SystemExit as error:
            exit_code = error.code or 0
    for warning in caught:
        if not issubclass(warning.category, WARNINGS_HIDDEN_BY_DEFAULT):
            location = (warning.filename, warning.lineno)
            sys.stderr.write(warnings.formatwarning(warning.message, warning.category, *location))
    if isinstance(exit_code, str):
        print(exit_code, file=sys.stderr)
        return 1
    return exit_code


@contextmanager
def _capture_stream(completed, name, descriptor):
    """Store in `completed` what Python, native code and child processes write to a stream."""
    original_descriptor = os.dup(descriptor)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as capture_file:
        os.dup2(capture_file.fileno(), descriptor)
        options = {"buffering": 1, "encoding": "utf-8", "errors": "backslashreplace"}
        try:
            with (
                open(descriptor, "w", closefd=False, **options) as stream,
                mock.patch.object(sys, name, stream),
            ):
                yield
        finally:
            os.dup2(original_descriptor, descriptor)
            os.close(original_descriptor)
        capture_file.seek(0)
        setattr(completed, name, capture_file.read())


@contextmanager
def _restore_process_state():
    """Undo what a command changes for its whole process."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch("gc.freeze"))
        # click derives the program's name from this module's package, if it has one.
        stack.enter_context(mock.patch.object(sys.modules["__main__"], "__package__", None))
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        for logger in map(logging.getLogger, ("segrun", "segexport")):
            stack.callback(logger.setLevel, logger.level)
            stack.callback(setattr, logger, "handlers", list(logger.handlers))
            stack.callback(setattr, logger, "propagate", logger.propagate)
        yield
