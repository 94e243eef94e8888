"""The segtrain command."""

from pathlib import Path

import click

from segrun.commands import add_quiet_flag, create_command, print_warning
from segrun.errors import OptionError
from segrun.options import DEFAULT_SIZE
from segrun.system import find_unused_path, import_optional, quote_path

_DEFAULT_EPOCH_COUNT = 30
_BYTES_PER_MB = 1e6


@create_command
@click.argument("data_path", metavar="DATA", type=Path)
@click.option(
    "--model",
    "model_path",
    required=True,
    type=Path,
    metavar="FILE",
    help="A .pt to fine-tune, or an architecture .yaml to train from scratch.",
)
@click.option("-o", "--output", type=Path, metavar="FILE", help="Default: a new trained[-N].pt.")
@click.option(
    "--epochs",
    "epoch_count",
    type=click.IntRange(1),
    default=_DEFAULT_EPOCH_COUNT,
    metavar="N",
    help=f"Passes over the data. Default: {_DEFAULT_EPOCH_COUNT}.",
)
@click.option("--imgsz", metavar="N|HxW", help=f"Default: the checkpoint's, or {DEFAULT_SIZE}.")
@add_quiet_flag
def main(
    data_path: Path, model_path: Path, output: Path | None, epoch_count: int, imgsz: str | None
) -> None:
    """Train or fine-tune a YOLOv5-seg model on DATA: YOLO, COCO or LabelMe labels.

    Examples:
        segtrain data.yaml --model model.pt --epochs 10
        segtrain instances.json --model architecture.yaml --imgsz 320 -o parts.pt
    """
    output = output or find_unused_path(Path("trained.pt"))
    if output.resolve() in (model_path.resolve(), data_path.resolve()) or output.is_dir():
        raise OptionError(f"-o {output} is an input or a directory. Name a new file.")
    import_optional("torch", "export")
    from segexport.train.trainer import train_model

    if output.exists():
        size_mb = output.stat().st_size / _BYTES_PER_MB
        print_warning(f"The first epoch will replace {output} ({size_mb:.1f} MB).")
    train_model(data_path, model_path, output, epoch_count, imgsz)
    click.echo(f"Wrote {output}. Next:\n  segexport {quote_path(str(output))}")
