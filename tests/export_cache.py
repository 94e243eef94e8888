"""Exports that the test processes share, and that stay valid until the exporter changes."""

import hashlib
import os
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from tests.support import ROOT

CACHE_DIRECTORY = Path(os.environ.get("SEG_TEST_CACHE", ROOT / "build/test-exports"))
# The code and the libraries that determine the content of an exported file.
_SOURCE_PATTERNS = ("exporter/**/*.py", "runtime/segrun/model/*.py")
_UNRELATED_PACKAGES = {"evaluate", "train", "tune"}
_LIBRARIES = ("numpy", "onnx", "onnx-ir", "onnxruntime", "onnxscript", "onnxsim", "torch")


@cache
def hash_exporter():
    digest = hashlib.sha256()
    for pattern in _SOURCE_PATTERNS:
        for path in sorted(ROOT.glob(pattern)):
            if path.parent.name not in _UNRELATED_PACKAGES:
                digest.update(path.read_bytes())
    for library in _LIBRARIES:
        versions = [each.version for each in metadata.distributions(name=library)]
        digest.update(repr(versions).encode())
    return digest.digest()


def export_cached(checkpoint, options):
    """Return the path of `checkpoint` exported with `options`. Callers must not modify it."""
    checkpoint = Path(checkpoint)
    description = repr((checkpoint.name, sorted(options.items()))).encode()
    key = hashlib.sha256(hash_exporter() + checkpoint.read_bytes() + description).hexdigest()
    directory = CACHE_DIRECTORY / key
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            # Importing torch takes seconds, which a cache hit saves.
            from segexport.export import export_model
            from segexport.options import ExportOptions

            temporary_directory = Path(tempfile.mkdtemp(dir=CACHE_DIRECTORY))
            export_model(checkpoint, ExportOptions(**options), temporary_directory)
            temporary_directory.rename(directory)
    [path] = directory.iterdir()
    return path
