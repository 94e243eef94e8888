"""Maps errors to HTTP statuses and responses."""

import logging

from starlette.responses import JSONResponse

from segrun.errors import InputError, OptionError, SegrunError
from segrun.serve.limits import PayloadTooLargeError

log = logging.getLogger(__name__)

CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a client that disconnected. It appears only in the metrics."""

STATUS_DESCRIPTIONS = {
    400: "The body is not exactly one readable image.",
    401: "The token is missing or wrong.",
    408: "The upload timed out.",
    413: "The body or the image exceeds a limit.",
    422: "An option is unknown or out of range, or the model cannot honour it.",
    503: "The queue is full. Retry after the seconds in Retry-After.",
}
# A subclass precedes its base class.
_CLIENT_ERROR_STATUSES = {PayloadTooLargeError: 413, InputError: 400, OptionError: 422}


def create_error_response(error: Exception) -> JSONResponse:
    """Return the response to `error`. A server error is logged, and not shown to the client."""
    for error_type, status in _CLIENT_ERROR_STATUSES.items():
        if isinstance(error, error_type):
            return JSONResponse({"detail": str(error)}, status)
    is_bug = not isinstance(error, SegrunError)
    log.error("%s", error, exc_info=error if is_bug else None)
    return JSONResponse({"detail": "The server failed on this image. Its log has the cause."}, 500)
