"""The segserve command."""

import os

import click

from segrun.commands import (
    Decorator,
    add_prediction_flags,
    add_quiet_flag,
    create_command,
    group_flags,
)
from segrun.errors import OptionError
from segrun.options import ImageOptions
from segrun.segmenter import Segmenter
from segrun.serve.access import TOKEN_VARIABLE, bind_socket, resolve_address, validate_token
from segrun.serve.limits import Limits
from segrun.system import import_optional

_SERVE_MODULES = ("fastapi", "jinja2", "prometheus_client", "python_multipart", "uvicorn")
_MAX_LIMIT = 2**40


def _add_limit_flag(flag: str, field_name: str, description: str) -> Decorator:
    default = getattr(Limits, field_name)
    return click.option(
        flag,
        field_name,
        type=_IntegerRange(1, _MAX_LIMIT),
        default=default,
        metavar="N",
        help=f"{description} Default: {default}.",
    )


class _IntegerRange(click.ParamType[int]):
    """Like `click.IntRange`, but `--help` does not print the bounds."""

    name = "integer"

    def __init__(self, minimum: int, maximum: int) -> None:
        self._range = click.IntRange(minimum, maximum)

    def convert(self, value: int, param: click.Parameter | None, ctx: click.Context | None) -> int:
        return self._range.convert(value, param, ctx)


@create_command
@add_prediction_flags(ImageOptions)
@group_flags("Server")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
@click.option(
    "--port",
    type=_IntegerRange(0, 65535),
    default=8000,
    metavar="N",
    help="The port to listen on, or 0 for any free one. Default: 8000.",
)
@click.option("--no-auth", is_flag=True, help=f"Serve other machines without {TOKEN_VARIABLE}.")
@add_quiet_flag
@group_flags("Limits")
@_add_limit_flag("--queue", "max_request_count", "Requests in progress; the next gets a 503.")
@_add_limit_flag("--timeout", "timeout_seconds", "Seconds to upload an image or read a response.")
@_add_limit_flag("--max-bytes", "max_body_bytes", "Maximum size of a request body.")
@_add_limit_flag("--max-pixels", "max_pixel_count", "Maximum number of pixels in an image.")
@_add_limit_flag("--max-imgsz", "max_imgsz", "Maximum imgsz of a request.")
@_add_limit_flag("--max-tiles", "max_tile_count", "Maximum number of tiles per image.")
def main(
    model: str | None,
    device: str,
    threads: int | None,
    options: ImageOptions,
    host: str,
    port: int,
    no_auth: bool,
    **limits: int,
) -> None:
    """Serve a model over HTTP: POST an image to /segment, or open the URL in a browser.

    Detection and image options become the defaults of each request. If SEGSERVE_TOKEN is set,
    clients must send it as a bearer token.

    Examples:
        segserve --model model.onnx --conf 0.4
        SEGSERVE_TOKEN=secret segserve --config segrun.toml --host 0.0.0.0
        curl --data-binary @photo.jpg http://127.0.0.1:8000/segment
    """
    if not model:
        raise OptionError("Give --model, or a --config file that names one.")
    for module_name in _SERVE_MODULES:
        import_optional(module_name, "serve")
    from segrun.serve.server import run_server

    address = resolve_address(host, port)
    token = validate_token(address.ip, os.environ.get(TOKEN_VARIABLE), no_auth)
    # Binding comes first, so that a port in use fails before the model is loaded.
    with (
        bind_socket(address) as listener,
        Segmenter(model, device, threads, **options) as segmenter,
    ):
        run_server(segmenter, listener, Limits(**limits), token)
