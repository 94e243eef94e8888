"""Fuzzes the checkpoint loader: anything but a CheckpointError is a defect. It needs atheris.

python -m tests.fuzz.checkpoint -max_total_time=600 -rss_limit_mb=3000 -timeout=20
"""

import pickletools
import struct
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["segexport"]):
    from segexport import checkpoint

from segexport.errors import CheckpointError
from segexport.train.architecture import build_network
from tests.exporter.pickles import create_library_model, save_library_checkpoint

ARCHITECTURE = """{depth_multiple: 1, width_multiple: 1, anchors: [[8, 8]],
backbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 4]], [-1, 1, SPPF, [8]]],
head: [[[-1, 1], 1, Concat, [1]], [[3], 1, Segment, [1, 1, 2, 8]]]}"""
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
PATH = Path(TEMPORARY_DIRECTORY.name, "a.pt")


def generate_seeds():
    """Yield a tiny model in each format: its bytes, entries, pickle name and pickle opcodes."""
    PATH.write_text(ARCHITECTURE)
    network = build_network(PATH, 3)
    for write in (
        lambda: checkpoint.save_checkpoint(
            checkpoint.Checkpoint(network, [*"abc"], (8, 8), "", 8), PATH
        ),
        lambda: save_library_checkpoint(
            {"model": create_library_model(network), "opt": {"imgsz": 64}}, PATH
        ),
    ):
        write()
        with zipfile.ZipFile(PATH) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        name = next(name for name in entries if name.endswith("data.pkl"))
        starts = [start for *_, start in pickletools.genops(entries[name])]
        opcodes = [entries[name][a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
        yield PATH.read_bytes(), entries, name, opcodes


def load_mutant(data):
    """`data` picks a seed and edits it, since random bytes would never make a valid pickle."""
    provider = atheris.FuzzedDataProvider(data)
    file_bytes, entries, name, opcodes = provider.PickValueInList(SEEDS)
    if provider.ConsumeIntInRange(0, 15) == 15:
        index, patch = provider.ConsumeIntInRange(0, len(file_bytes)), provider.ConsumeBytes(8)
        PATH.write_bytes(file_bytes[:index] + patch + file_bytes[index + len(patch) :])
    else:
        opcodes = list(opcodes)
        value_indices = [i for i, opcode in enumerate(opcodes) if opcode[:1] in b"KMJGXNh)\x88\x89"]
        for _ in range(provider.ConsumeIntInRange(1, 3)):
            index = provider.PickValueInList(value_indices)
            match provider.ConsumeIntInRange(0, 4):
                case 0:
                    opcodes[index] = b"J" + struct.pack("<i", provider.ConsumeInt(1))
                case 1:
                    opcodes[index] = b"J" + struct.pack("<i", provider.ConsumeInt(4))
                case 2:
                    opcodes[index] = b"G" + struct.pack(">d", provider.ConsumeFloat())
                case 3:
                    opcodes[index] = opcodes[provider.PickValueInList(value_indices)]
                case 4:
                    index = provider.ConsumeIntInRange(0, len(opcodes) - 1)
                    opcodes[index] = provider.ConsumeBytes(provider.ConsumeIntInRange(0, 12))
        with zipfile.ZipFile(PATH, "w") as archive:
            for key, content in (entries | {name: b"".join(opcodes)}).items():
                archive.writestr(key, content)
    with suppress(CheckpointError):
        checkpoint.load_checkpoint(PATH)


if __name__ == "__main__":
    torch.manual_seed(0)
    SEEDS = list(generate_seeds())
    atheris.Setup([*sys.argv, "-max_len=64", "-len_control=0"], load_mutant)
    atheris.Fuzz()
