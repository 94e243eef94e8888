"""ASGI middleware for all routes: authentication, request metrics and draining unread bodies."""

import asyncio
import hmac
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from segrun.serve.metrics import Metrics
from segrun.serve.statuses import STATUS_DESCRIPTIONS

# A browser cannot send a token when it opens a page. The page contains nothing about the model.
_PUBLIC_PATHS = ("/", "/docs", "/health")


@dataclass(frozen=True)
class RequestMiddleware:
    """Wraps `app`. `known_paths` are those that may become metric labels."""

    app: ASGIApp
    known_paths: Collection[str]
    token: str | None
    timeout_seconds: float
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Labels are never freed, so arbitrary paths must not become labels.
        route = scope["path"] if scope["path"] in self.known_paths else "other"
        start_time = time.monotonic()
        is_body_read = False

        async def receive_message() -> Message:
            nonlocal is_body_read
            message = await receive()
            is_body_read = not message.get("more_body")
            return message

        async def drain_body() -> None:
            while not is_body_read:
                await receive_message()

        async def send_message(message: Message) -> None:
            if status := message.get("status"):
                self.metrics.record_response(route, status, time.monotonic() - start_time)
            elif not is_body_read and not message.get("more_body"):
                # Closing while the client still sends would reset it, and lose the response.
                await send({**message, "more_body": True})
                remaining_seconds = start_time + self.timeout_seconds - time.monotonic()
                with suppress(TimeoutError):
                    await asyncio.wait_for(drain_body(), remaining_seconds)
                message = {**message, "body": b""}
            await send(message)

        app = self.app
        if scope["path"] not in _PUBLIC_PATHS and not self._is_authorized(Headers(scope=scope)):
            content = {"detail": STATUS_DESCRIPTIONS[401]}
            app = JSONResponse(content, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive_message, send_message)

    def _is_authorized(self, headers: Headers) -> bool:
        if self.token is None:
            return True
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        is_equal = hmac.compare_digest(credentials.strip().encode(), self.token.encode())
        return scheme.lower() == "bearer" and is_equal
