"""Operating system services: files, CPUs and installed packages."""

from segrun.system import telemetry as _telemetry  # noqa: F401
from segrun.system.cpus import count_usable_cpus
from segrun.system.extras import import_optional
from segrun.system.files import atomic_write, find_unused_path, get_cache_directory, quote_path
from segrun.system.storage_urls import remove_credentials

__all__ = [
    "atomic_write",
    "count_usable_cpus",
    "find_unused_path",
    "get_cache_directory",
    "import_optional",
    "quote_path",
    "remove_credentials",
]
