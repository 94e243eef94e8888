"""The page on which a person tries an image and reads the API. It loads no other resource."""

import secrets
from collections.abc import Mapping

import jinja2
from starlette.responses import HTMLResponse

from segrun.serve.schema import QUERY_OPTIONS

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("segrun.serve"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
    "img-src blob: data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)


def render_page(openapi: Mapping[str, object], has_token: bool) -> HTMLResponse:
    """Return the page. It needs no token, so it must not contain anything about the model."""
    nonce = secrets.token_urlsafe()
    html = _TEMPLATES.get_template("page.html").render(
        paths=openapi["paths"],
        options=QUERY_OPTIONS,
        has_token=has_token,
        nonce=nonce,
    )
    policy = _CONTENT_SECURITY_POLICY.format(nonce=nonce)
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})
