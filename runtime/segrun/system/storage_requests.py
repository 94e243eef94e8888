"""Sends requests to fsspec file systems, retries them, and describes their failures."""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from segrun.errors import SegrunError
from segrun.system.extras import import_optional
from segrun.system.storage_urls import get_protocol

log = logging.getLogger(__name__)

RETRY_TIMEOUT_SECONDS = 60.0
_FIRST_RETRY_DELAY_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 4.0
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, ImportError, TypeError, ValueError)
_PERMANENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.EISDIR)
# Cloud SDKs derive these errors from Exception, so only their names identify them.
_PERMANENT_NAME_PARTS = ("Credential", "Validation", "NotFound", "BadZip", "error_perm")


class StorageError(SegrunError):
    """A request failed. The message completes "Cannot read URL: ", and has no credentials."""


class MissingFileError(StorageError):
    """The file system has no file at the URL."""


class _Connection(threading.local):
    """Each thread's most recent file system. Those of FTP, SFTP and archives cannot be shared."""

    _url: str | None = None
    _filesystem: Any = None
    _root = ""

    def open_filesystem(self, url: str) -> tuple[Any, str]:
        """Return the file system of `url`, and the path of `url` in it."""
        if url != self._url:
            self._filesystem, self._root = import_optional("fsspec", "remote").url_to_fs(url)
            self._url = url
        return self._filesystem, self._root

    def reset(self, is_broken: bool = False) -> None:
        # Only the asynchronous file systems reconnect by themselves.
        if is_broken and self._filesystem is not None and not self._filesystem.async_impl:
            self._filesystem.clear_instance_cache()
        self._url = None
        self._filesystem = None


_connection = _Connection()
# By protocol, the time until which requests are not retried, because one has just timed out.
# Otherwise each file on a server that stays down would take `RETRY_TIMEOUT_SECONDS` to fail.
_retry_suspension_ends: dict[str | None, float] = {}


def reset_connection() -> None:
    """Make this thread's next request reopen its file system, whose index may be stale."""
    _connection.reset()


def send_request[Response](
    url: str, source: str, request: Callable[[Any, str], Response], cancelled: threading.Event
) -> Response:
    """Call `request(filesystem, path)`, with exponential backoff after transient errors.

    `source` names the request in a warning. Raises `StorageError` or `MissingExtraError`.
    """
    import_optional("fsspec", "remote")
    protocol = get_protocol(url)
    deadline = None
    delay_seconds = _FIRST_RETRY_DELAY_SECONDS
    while True:
        try:
            response = request(*_connection.open_filesystem(url))
        except Exception as error:  # Each file system raises its own client's exceptions.
            cause = _describe_error(error)
            error_type = MissingFileError if isinstance(error, FileNotFoundError) else StorageError
            is_permanent = _is_permanent(error)
        else:
            _retry_suspension_ends.pop(protocol, None)
            return response
        # Raised outside the handler, so that the original exception is not its context.
        if is_permanent or cancelled.is_set():
            raise error_type(cause)
        _connection.reset(is_broken=True)
        now = time.monotonic()
        if now < _retry_suspension_ends.get(protocol, 0) or (deadline and now >= deadline):
            _retry_suspension_ends[protocol] = now + RETRY_TIMEOUT_SECONDS
            raise error_type(cause)
        if deadline is None:
            deadline = now + RETRY_TIMEOUT_SECONDS
            log.warning("Retrying %s for up to %g s: %s.", source, RETRY_TIMEOUT_SECONDS, cause)
        if cancelled.wait(delay_seconds):
            raise error_type(cause)
        delay_seconds = min(2 * delay_seconds, _MAX_RETRY_DELAY_SECONDS)


def _get_http_status(error: Exception) -> int | None:
    status = getattr(error, "status", None)
    return status if isinstance(status, int) else None


def _is_permanent(error: Exception) -> bool:
    return (
        isinstance(error, _PERMANENT_ERRORS)
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
        or _get_http_status(error) in (400, 401, 403, 404, 410)
        or any(part in type(error).__name__ for part in _PERMANENT_NAME_PARTS)
    )


def _describe_error(error: Exception) -> str:
    """Name the cause without the client's message, which may quote a password or a header."""
    if isinstance(error, ImportError):
        return str(error).rstrip(".")  # fsspec names the package to install.
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    if isinstance(error, PermissionError):
        return "access is denied. Check the credentials"
    if status := _get_http_status(error):
        return f"the server answered with HTTP status {status}"
    if isinstance(error, OSError) and error.errno in errno.errorcode:
        return os.strerror(error.errno or 0)
    return f"the request failed with {type(error).__name__}"
