"""Reads a request's body, and extracts the image file from it. Nothing is written to disk."""

import asyncio
import base64
import json
import re

from fastapi import HTTPException, Request
from python_multipart.multipart import MultipartParser, parse_options_header

from segrun.errors import InputError
from segrun.serve.limits import Limits

_JSON_OBJECT_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,100}\{")
_DATA_URL_PREFIX = re.compile(rb"\Adata:[^,]{0,200};base64,")
_JSON_SHAPE_MESSAGE = (
    'A JSON body must be {"image": "<base64>"} and nothing else. Options go in the query.'
)


async def read_body(request: Request, limits: Limits) -> bytes:
    """Return the body. Raises `PayloadTooLargeError`, or `HTTPException` 408 on a timeout."""
    limits.check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.timeout_seconds):
            async for chunk in request.stream():
                body += chunk
                limits.check_body_size(len(body))
    except TimeoutError as error:
        message = f"The upload took over {limits.timeout_seconds} s."
        raise HTTPException(408, message, {"Connection": "close"}) from error
    return bytes(body)


def extract_file(body: bytes, content_type: str) -> bytes:
    """Return the file in a multipart or JSON body, or any other body unchanged.

    Raises `InputError` if a multipart or JSON body does not contain exactly one file.
    """
    if content_type.lower().startswith("multipart/"):
        return _extract_multipart_file(body, content_type)
    # Clients often omit or mistake the content type, and no image format starts with a brace.
    if _JSON_OBJECT_START.match(body):
        return _extract_base64_file(body)
    return body


def _extract_base64_file(body: bytes) -> bytes:
    # Millions of tiny values would take many times the body's size in memory. A valid body has
    # no container but the object, and no comma but that of a data URL.
    if b"[" in body or any(body.find(symbol) != body.rfind(symbol) for symbol in (b"{", b",")):
        raise InputError(_JSON_SHAPE_MESSAGE)
    try:
        document = json.loads(body)
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from error
    if list(document) != ["image"] or not isinstance(document["image"], str):
        raise InputError(_JSON_SHAPE_MESSAGE)
    try:
        encoded = _DATA_URL_PREFIX.sub(b"", document["image"].encode("ascii"))
        # The base64 command wraps its output into lines.
        return base64.b64decode(encoded.replace(b"\r", b"").replace(b"\n", b""), validate=True)
    except ValueError as error:
        raise InputError('"image" is not valid base64.') from error


def _extract_multipart_file(body: bytes, content_type: str) -> bytes:
    file = bytearray()
    has_part = False
    is_complete = False

    def begin_part() -> None:
        nonlocal has_part
        if has_part:
            raise InputError(
                "A multipart body must contain one file and nothing else. Options go in the query."
            )
        has_part = True

    def append_data(data: bytes, start: int, end: int) -> None:
        file.extend(data[start:end])

    def end_body() -> None:
        nonlocal is_complete
        is_complete = True

    try:
        _, parameters = parse_options_header(content_type)
        parser = MultipartParser(
            parameters[b"boundary"],
            {"on_part_begin": begin_part, "on_part_data": append_data, "on_end": end_body},
        )
        parser.write(body)
    except (KeyError, ValueError) as error:
        raise InputError("The multipart body is damaged, or has no boundary.") from error
    if not (has_part and is_complete):
        raise InputError("The multipart body is empty or truncated.")
    return bytes(file)
