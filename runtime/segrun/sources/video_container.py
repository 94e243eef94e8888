"""Opens video files and URLs with PyAV, and checks that a file is complete."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from segrun.errors import InputError
from segrun.sources.discovery import Input
from segrun.system import import_optional

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

CONTAINER_TICKS_PER_SECOND = 1_000_000
"""The unit of a container's `start_time` and `duration`."""
DEFAULT_FRAME_RATE = 25

_NETWORK_TIMEOUT_SECONDS = 10
_DEFAULT_TLS_PORTS = {"https": 443, "rtsps": 322, "rtmps": 443}
_FORMATS_WITH_DECLARED_DURATION = ("avi", "matroska", "mov", "flv", "mxf")
_DURATION_TOLERANCE_SECONDS = 1.0
_AVI_TOLERANCE_FRAMES = 2
_TRANSPORT_STREAM_PACKET_BYTES = (188, 192, 204)
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_FILE_SIZE_FIELD = slice(24, 32)
_ASF_MAX_HEADER_BYTES = 1 << 20


@contextmanager
def open_container(item: Input, format_name: str | None = None) -> Iterator["InputContainer"]:
    """Open a file or URL, as `format_name` or as the format that FFmpeg detects.

    FFmpeg's errors, also those in the `with` block, are raised as `InputError`.
    """
    av = import_optional("av", "video")
    # Each option applies to one format or protocol, which is unknown until the input is open.
    warnings.filterwarnings("ignore", category=av.UnusedOptionWarning, module=__name__)
    options = {
        "rtsp_flags": "prefer_tcp",
        # Concatenated MPEG-TS recordings stay one stream, even if their stream ids differ.
        "merge_pmt_versions": "1",
    }
    if ca_file := os.environ.get("SSL_CERT_FILE"):
        options["ca_file"] = ca_file
    if item.is_live:
        location = item.location
        timeout = _NETWORK_TIMEOUT_SECONDS
    else:
        # In a relative path, FFmpeg would parse the text before a colon as a protocol.
        location = str(Path(item.path).absolute())
        timeout = None
    try:
        with av.open(
            location, format=format_name, container_options=options, timeout=timeout
        ) as container:
            yield container
    except av.FFmpegError as error:
        if isinstance(error, av.ExitError):
            cause = f"no response for {_NETWORK_TIMEOUT_SECONDS} seconds"
        else:
            cause = _diagnose_tls_failure(location) or error.strerror
        # Not chained: FFmpeg's error contains the URL, with its secrets.
        raise InputError(f"Cannot read {item.source}: {cause}.") from None


def _diagnose_tls_failure(location: str) -> str | None:
    """Return why the TLS handshake with a URL's host fails, or None if that is not the cause.

    FFmpeg reports every TLS failure as "Input/output error".
    """
    default_port = _DEFAULT_TLS_PORTS.get(location.partition(":")[0].lower())
    if default_port is None:
        return None
    import socket
    import ssl

    ca_file = os.environ.get("SSL_CERT_FILE") or None
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError:
        return f"SSL_CERT_FILE ({ca_file}) is not a readable file of PEM certificates"
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg does not apply these checks.
    try:
        url = urlsplit(location)
        address = (url.hostname, url.port or default_port)
        with socket.create_connection(address, _NETWORK_TIMEOUT_SECONDS) as connection:
            context.wrap_socket(connection, server_hostname=url.hostname).close()
    except ssl.SSLCertVerificationError as error:
        return (
            f"its TLS certificate is not trusted ({error.verify_message.rstrip('.')}). To trust "
            "a camera's own certificate, set SSL_CERT_FILE to a PEM file that contains it"
        )
    except ssl.SSLError as error:
        return f"the TLS handshake failed ({error.reason})"
    except (OSError, ValueError):
        pass  # FFmpeg's message describes a connection failure or a malformed URL.
    return None


def check_truncation(
    container: "InputContainer", stream: "VideoStream", item: Input, end_time: float
) -> None:
    """Raise `InputError` if a file that was read to its end is shorter than its headers declare.

    `end_time` is the end of its last packet, in seconds on the container's clock.
    """
    declared_seconds = (container.duration or 0) / CONTAINER_TICKS_PER_SECOND
    tolerance_seconds = _DURATION_TOLERANCE_SECONDS
    if container.format.name == "avi":
        declared_seconds = float(stream.frames * stream.time_base)
        tolerance_seconds = _AVI_TOLERANCE_FRAMES / float(stream.guessed_rate or DEFAULT_FRAME_RATE)
    if (
        container.format.name.startswith(_FORMATS_WITH_DECLARED_DURATION)
        and end_time < declared_seconds - tolerance_seconds
    ):
        raise InputError(
            f"{item.source} is cut off after {end_time:.1f} of its {declared_seconds:.1f} seconds."
        )
    if _has_missing_bytes(container, item):
        raise InputError(f"{item.source} is cut off after {container.size} bytes.")


def _has_missing_bytes(container: "InputContainer", item: Input) -> bool:
    file_size = container.size
    if not file_size or file_size < 0:
        return False
    if container.format.name == "mpegts":
        return all(file_size % size for size in _TRANSPORT_STREAM_PACKET_BYTES)
    if container.format.name.startswith("mov"):
        streams = (*container.streams.video, *container.streams.audio)
        last_entries = [stream.index_entries[-1] for stream in streams if len(stream.index_entries)]
        return any(entry.pos + entry.size > file_size for entry in last_entries)
    # FFmpeg reports no duration for a truncated ASF file.
    if container.format.name == "asf" and not item.is_live:
        with Path(item.path).open("rb") as file:
            header = file.read(_ASF_MAX_HEADER_BYTES)
        properties = header.partition(_ASF_FILE_PROPERTIES_GUID)[2]
        return int.from_bytes(properties[_ASF_FILE_SIZE_FIELD], "little") > file_size
    return False
