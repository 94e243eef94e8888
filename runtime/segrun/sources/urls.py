"""Recognizes URLs, and keeps their secrets out of messages, records and file names."""

import re

# One slash is accepted because pathlib collapses two into one.
_URL = re.compile(r"([a-z][a-z0-9+]+:/+)(.*)", re.IGNORECASE | re.DOTALL)
# A shell may leave a space or a quote before a URL.
_QUOTED_URL = re.compile(r"""([\s'"<]+[a-z][a-z0-9+]+:/+)(.*)""", re.IGNORECASE | re.DOTALL)
# Cameras accept passwords in the query, under any name, and as parameters in the path.
_PARAMETERS = re.compile(r"(?<=[?#=;]).*", re.DOTALL)
_HOST = re.compile(r"[^/?#=;]*")
_PORT_AND_PATH = re.compile(r":\d+/")
# Formats that are only served as files. MPEG-TS, FLV, MJPEG and playlists may be live.
_FILE_PATH = re.compile(
    r"/[^?#=;]*\.(jpe?g|png|webp|tiff?|bmp|gif|avif|hei[cf]|jp2|mp4|m4v|mov|mkv|webm|avi|onnx)"
    r"([?#].*)?",
    re.IGNORECASE | re.DOTALL,
)
_MASK = "***"
_HASH_DIGITS = 8


def is_url(text: str) -> bool:
    """Return whether `text` starts with a URL scheme."""
    return bool(_URL.match(text))


def redact_url(text: str) -> str:
    """Return `text` without its secrets if it is a URL, and otherwise unchanged.

    The HTTP URL of an image or video file keeps its path, and loses its password and query. Any
    other URL may be live, with a stream key as its path, and becomes its host and a short hash.
    """
    match = _URL.match(text) or _QUOTED_URL.match(text)
    if not match:
        return text
    scheme: str = match[1]
    login, address = _split_login(match[2])
    address = _PARAMETERS.sub(_MASK, address, count=1)
    host: str = _HOST.findall(address)[0]
    path = address.removeprefix(host)
    if _PORT_AND_PATH.search(login):
        host = _MASK  # The @ may be in the path, with part of a key after it.
    elif scheme.lower().startswith("http") and _FILE_PATH.fullmatch(path):
        if not login:
            return scheme + address
        user, colon, _ = login.partition(":")
        return f"{scheme}{user}:{_MASK}@{address}" if colon else f"{scheme}{_MASK}@{address}"
    if not path.strip("/"):
        return scheme + host
    import hashlib  # Loads OpenSSL, which only a URL should cost.

    # The hash omits passwords and parameters: short ones could be found from it by brute force.
    digest = hashlib.sha256(path.encode(errors="replace")).hexdigest()
    return f"{scheme}{host}/{_MASK}{digest[:_HASH_DIGITS]}"


def _split_login(text: str) -> tuple[str, str]:
    """Split the text after the scheme into `user:password`, possibly empty, and the rest."""
    # At the last @, because users do not escape an @ or a / in a password.
    login, at_sign, address = text.rpartition("@")
    if not at_sign or (":" not in login and "/" in login):
        return "", text
    if re.search("[/?].*=", login):
        # The @ may be in a parameter, so all that follows the first colon may be secret.
        user, colon, _ = login.partition(":")
        return "", f"{user}:{_MASK}" if colon else _MASK
    return login, address
