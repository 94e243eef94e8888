"""Recognizes fsspec URLs, and removes their credentials, without importing fsspec."""

import re

# fsspec chains file systems with "::", as in simplecache::s3://bucket/key.
_PROTOCOL = re.compile(r"(?:[a-z_]+::)*([a-z][a-z0-9+_]+)://", re.IGNORECASE)
_CHAIN_SEPARATOR = re.compile(r"(::)(?=\w+://)")
_LOGIN = re.compile(
    r"""(?<=://)
    (?!(?:[^/?\#:@]*|\[[\da-f:]+\])(?::\d+)?(?:[/?\#]|$))  # A host and a port are no login.
    (?:[^/:]*:[^@]*@(?:[^?]*@)?  # Users do not escape an @ or a / in a password.
    |[^/?]*@)""",
    re.IGNORECASE | re.VERBOSE,
)
_HTTP_QUERY = re.compile(r"\?.*", re.DOTALL)
# In other URLs, a question mark without a parameter after it is a wildcard.
_QUERY = re.compile(r"\?[^/=]*=.*", re.DOTALL)


def get_protocol(location: str) -> str | None:
    """Return the lowercase protocol of a URL, such as "s3", or None for a path."""
    match = _PROTOCOL.match(location)
    return match[1].lower() if match else None


def remove_credentials(location: str) -> str:
    """Return a file's URL without its login and its query. A path is returned unchanged."""
    if not get_protocol(location):
        return location
    elements = []
    for element in _CHAIN_SEPARATOR.split(location):
        query = _HTTP_QUERY if get_protocol(element) in ("http", "https") else _QUERY
        elements.append(query.sub("", _LOGIN.sub("", element, count=1)))
    return "".join(elements)
