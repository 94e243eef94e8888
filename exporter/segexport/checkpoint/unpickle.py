"""Reads a file that torch.save wrote, without importing or calling anything that it references.

Tensors and built-in containers are restored. Every other object becomes a `PickledObject`.
"""

import io
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from segexport.checkpoint.unsupported import DETECTRON2_MESSAGE, is_detectron2_pickle
from segexport.errors import CheckpointError
from segexport.network.limits import TooLargeError, check_weight_count

type PickledValue = Any
"""Unvalidated data from a file. `load_checkpoint` reports the errors that a wrong type causes."""

_STORAGE_DTYPES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
}
# torch.save does not compress, and weights that were zipped afterwards shrink little.
_MAX_COMPRESSION_RATIO = 50
_HEADER_BYTES = 256
# The pickled magic number with which torch.save began its files before torch 1.6.
_LEGACY_HEADER = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_LEGACY_LENGTH_BYTES = 8


class PickledObject:
    """An inert placeholder for an instance of the class `qualified_name`, or a call of it.

    `args` holds the arguments and list items, and `state` the attributes and dictionary items.
    The methods are those that the unpickler calls.
    """

    qualified_name: ClassVar[str]
    args: tuple[PickledValue, ...]
    state: dict[PickledValue, PickledValue]

    def __new__(cls, *args: object, **_: object) -> Self:
        instance = super().__new__(cls)
        instance.args = args
        instance.state = {}
        return instance

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.state.update(state)

    def __setitem__(self, key: object, value: object) -> None:
        self.state[key] = value

    def extend(self, items: Iterable[object]) -> None:
        self.args += tuple(items)

    def add(self, item: object) -> None:
        self.args += (item,)

    def __call__(self, *args: object) -> Self:
        return type(self)(*self.args, *args)


def unpickle_checkpoint(path: Path) -> tuple[object, set[str]]:
    """Return the file's content, and the qualified names that became `PickledObject`s.

    Raises OSError, TooLargeError, or CheckpointError if it is not an intact PyTorch checkpoint.
    """
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if header.startswith(b"version https://git-lfs"):
        raise CheckpointError("it is a Git LFS pointer, not the weights. Run: git lfs pull")
    if not header:
        raise CheckpointError("the file is empty")
    if is_detectron2_pickle(header):
        raise CheckpointError(DETECTRON2_MESSAGE)
    if not header.startswith((b"PK", _LEGACY_HEADER)):
        raise CheckpointError("it is not a PyTorch checkpoint")
    try:
        return _unpickle_archive(path) if header.startswith(b"PK") else _unpickle_legacy_file(path)
    except (CheckpointError, TooLargeError):
        raise
    except Exception as error:  # A corrupt pickle can raise nearly anything.
        raise CheckpointError(
            f"the file is truncated or damaged ({error}). Copy or download it again"
        ) from error


def _unpickle_archive(path: Path) -> tuple[object, set[str]]:
    with zipfile.ZipFile(path) as archive:
        entry_names = {name.partition("/")[2]: name for name in archive.namelist()}
        if "constants.pkl" in entry_names:
            raise CheckpointError("it is a TorchScript export. Give the training checkpoint")
        if "data.pkl" not in entry_names:
            raise CheckpointError("it is a zip archive, but not a PyTorch checkpoint")
        uncompressed_bytes = sum(entry.file_size for entry in archive.infolist())
        if uncompressed_bytes > _MAX_COMPRESSION_RATIO * path.stat().st_size:
            raise zipfile.BadZipFile(f"it claims to hold {uncompressed_bytes:,} bytes")
        prefix = entry_names["data.pkl"].removesuffix("data.pkl")
        unpickler = _InertUnpickler(
            archive.read(f"{prefix}data.pkl"),
            lambda key, _: bytearray(archive.read(f"{prefix}data/{key}")),
        )
        return unpickler.load(), unpickler.global_names


def _unpickle_legacy_file(path: Path) -> tuple[object, set[str]]:
    """Before torch 1.6, a file was five pickles, and then each storage's length and bytes.

    The pickles are a magic number, a version, the platform, the content and the storages' keys.
    """
    file = io.BytesIO(path.read_bytes())
    pickles = [_read_pickle(file) for _ in range(5)]
    remaining_bytes = len(file.getvalue()) - file.tell()

    def allocate_storage(_: str, byte_count: int) -> bytearray:
        nonlocal remaining_bytes
        remaining_bytes -= _LEGACY_LENGTH_BYTES + byte_count
        if remaining_bytes < 0:
            raise EOFError("its weights end early")
        return bytearray(byte_count)

    unpickler = _InertUnpickler(pickles[3], allocate_storage)
    content = unpickler.load()
    keys = _InertUnpickler(pickles[4], allocate_storage).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("its list of weights is incomplete")
    for key in keys:
        file.seek(_LEGACY_LENGTH_BYTES, io.SEEK_CUR)
        file.readinto(unpickler.storages[key])
    return content, unpickler.global_names


def _read_pickle(file: io.BytesIO) -> bytes:
    """Return the bytes of the pickle that starts at the position of `file`, and move past it."""
    start = file.tell()
    for _ in pickletools.genops(file):
        pass
    return file.getvalue()[start : file.tell()]


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, load_storage: Callable[[str, int], bytearray]) -> None:
        """`load_storage` receives a storage's key, and its declared size in bytes."""
        _validate_opcodes(data)
        super().__init__(io.BytesIO(data))
        self.load_storage = load_storage
        self.global_names: set[str] = set()
        self.storages: dict[str, bytearray] = {}

    def find_class(self, module_name: str, name: str) -> object:
        module_name = module_name.replace("__builtin__", "builtins")
        module_name = module_name.replace("numpy._core", "numpy.core")
        qualified_name = f"{module_name}.{name}"
        # Each call returns a new lambda, because a pickle can set attributes on what it receives.
        match qualified_name:
            case "collections.OrderedDict":
                return OrderedDict
            case "builtins.set":
                return set
            case "_codecs.encode":
                return lambda text, _: text.encode("latin1")
            case "numpy.core.multiarray.scalar":
                return lambda *args: _rebuild_numpy_scalar(*args)
            case "torch._utils._rebuild_tensor_v2":
                return lambda *args: _rebuild_tensor(*args)
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case "dill._dill._load_type":
                return lambda type_name: self.find_class("builtins", type_name)
        if module_name == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        self.global_names.add(qualified_name)
        return type("PickledObject", (PickledObject,), {"qualified_name": qualified_name})

    def persistent_load(self, persistent_id: PickledValue) -> object:
        if persistent_id[0] == "module":  # Before torch 1.6, a layer's class came with its source.
            return persistent_id[1]
        _, dtype, key, _, element_count, *_ = persistent_id
        if key not in self.storages:
            self.storages[key] = self.load_storage(key, element_count * dtype.itemsize)
        data = self.storages[key]
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


def _validate_opcodes(data: bytes) -> None:
    """Reject lengths and memo indices beyond `data`, for which the unpickler would allocate."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(data):
            raise pickle.UnpicklingError("a memo index is out of range")


def _rebuild_tensor(
    storage: torch.Tensor, offset: int, shape: Sequence[int], strides: Sequence[int], *_: object
) -> torch.Tensor:
    tensor = storage.as_strided(shape, strides, offset)
    check_weight_count(tensor.numel())
    return tensor


def _rebuild_numpy_scalar(dtype: PickledObject, data: bytes) -> object:
    type_code = dtype.args[0]
    if type_code.startswith("U"):
        return data.decode("utf-32-le")
    is_numeric = type_code[0] in "biufc"
    # Dates, structures and objects are never used, and their type code does not describe them.
    return np.frombuffer(data, type_code).item() if is_numeric else None
