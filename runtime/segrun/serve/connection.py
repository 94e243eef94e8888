"""An HTTP protocol for uvicorn that limits the number of connections and their idle time."""

import asyncio
import json
from typing import ClassVar, override

from uvicorn.protocols.http.h11_impl import H11Protocol

from segrun.serve.limits import Limits

_TOO_MANY_CONNECTIONS_RESPONSE = (
    "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    "Content-Type: application/json\r\n\r\n" + json.dumps({"detail": "Too many connections."})
).encode()


class _LimitedProtocol(H11Protocol):
    """uvicorn has no timeout for a request's headers, or for a response that is not read."""

    limits: ClassVar[Limits]
    _timer: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()
        if len(self.connections) > self.limits.max_connection_count:
            transport.write(_TOO_MANY_CONNECTIONS_RESPONSE)
            transport.close()

    @override
    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _restart_timer(self) -> None:
        self._cancel_timer()
        if self in self.connections:
            self._timer = self.loop.call_later(self.limits.timeout_seconds, self._handle_timeout)

    def _handle_timeout(self) -> None:
        is_response_pending = self.cycle is not None and not self.cycle.response_complete
        if is_response_pending and not self.transport.get_write_buffer_size():
            self._restart_timer()  # The delay is the server's, not the client's.
        else:
            self.transport.abort()


def create_protocol_class(limits: Limits) -> type[H11Protocol]:
    """Return a protocol class that enforces `limits`. uvicorn creates its instances."""
    return type("LimitedProtocol", (_LimitedProtocol,), {"limits": limits})
