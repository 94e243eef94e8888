"""The mask AP of each precision."""

import json
import tempfile
from pathlib import Path

from benchmarks import assets
from benchmarks.peers import run_offline
from benchmarks.report import Table
from tests.support import BIN

# The export variant and the device of each column.
_COLUMNS = {
    "FP32": ("fp32", "cpu"),
    "FP16 weights": ("fp16", "cpu"),
    "INT8, cpu": ("int8", "cpu"),
    "INT8, openvino": ("int8", "openvino"),
}


def _compute_mask_ap(model: Path, device: str) -> float:
    options = ["--model", model, "--device", device, "--data", assets.COCO_LABELS, "--json"]
    with tempfile.TemporaryDirectory() as directory:
        output = run_offline([BIN / "segeval", *options], cwd=Path(directory))
    return json.loads(output)["mask_ap"]


def measure_accuracy(smoke: bool) -> Table:
    columns = dict(list(_COLUMNS.items())[:1]) if smoke else _COLUMNS
    yield ["Model", *columns]
    for model_name in [assets.DEFAULT_MODEL] if smoke else assets.TRAINED_MODELS:
        row = [model_name]
        for variant, device in columns.values():
            mask_ap = _compute_mask_ap(assets.get_export(model_name, variant), device)
            row.append(f"{100 * mask_ap:.1f}")
        yield row
