"""Opens an ONNX file that is given to segexport, and refuses what cannot be done with it."""

from dataclasses import replace
from pathlib import Path

from segexport.errors import ExportError
from segexport.options import ExportOptions
from segrun.backends import Session, open_session
from segrun.errors import ModelError, OptionError
from segrun.model import END_TO_END, ModelInfo, RfDetr, Yolo, read_model_info
from segrun.options import parse_size
from segrun.pipeline import round_size_to_stride
from segrun.system import count_usable_cpus, quote_path


def open_onnx_source(path: Path) -> tuple[Session, ModelInfo]:
    """Open the file on the CPU. Raises ExportError if it is no model that segrun runs."""
    try:
        session = open_session(path, "cpu", count_usable_cpus())
        return session, read_model_info(session)
    except (ModelError, OSError) as error:
        raise ExportError(f"Cannot use {path}: {error}.") from error


def changes_graph(options: ExportOptions) -> bool:
    """Return whether `options` requests more of an ONNX file than an engine of the same graph."""
    return replace(options, batch=None, static=False, format="onnx") != ExportOptions()


def validate_conversion(path: Path, info: ModelInfo, options: ExportOptions) -> None:
    """Raises OptionError or ExportError unless `options` can apply to the file of `info`."""
    if options.trust:
        raise OptionError("--trust is only for checkpoints: an ONNX file holds no code.")
    if options.is_static and options.format == "onnx":
        raise OptionError(f"--static and --batch need the checkpoint: {path} keeps its shape.")
    if not changes_graph(options):
        raise OptionError(
            f"{path} is exported already. Convert it with --precision, --standalone, --nms or "
            f"--format engine, or run it: segrun photo.jpg --model {quote_path(str(path))}"
        )
    if info.nms:
        raise ExportError(f"{path} has NMS inside. Convert a file that was exported without it.")
    if isinstance(info.family, RfDetr):
        if options.standalone or options.nms or options.precision == "int8":
            raise ExportError(
                f"{path} is an RF-DETR model, which converts only with --precision fp16 and "
                "--format engine."
            )
    elif info.family is END_TO_END:
        if options.nms or options.iou is not None:
            raise OptionError(f"--nms and --iou cannot apply: {path} has an NMS-free head.")
        if options.imgsz is not None and not options.standalone:
            raise OptionError(f"--imgsz needs --standalone, because {path} has an NMS-free head.")
    elif not isinstance(info.family, Yolo):
        raise ExportError(f"{path} is a {info.family.name} model. Only YOLO and RF-DETR convert.")


def resolve_source_info(session: Session, info: ModelInfo, options: ExportOptions) -> ModelInfo:
    """Return `info` with the requested image size and the batch sizes to check.

    Raises OptionError or ExportError if the input of `session` does not allow `options`.
    """
    path = session.onnx_path
    if options.imgsz is not None:
        imgsz = round_size_to_stride(parse_size(options.imgsz), info.stride)
        if info.fixed_size and imgsz != info.imgsz:
            height, width = info.imgsz
            raise OptionError(f"--imgsz cannot apply: {path} is fixed at {height}x{width}.")
        info = replace(info, imgsz=imgsz)
    if batch_size := session.input.shape[0]:
        if options.standalone and batch_size > 1:
            raise ExportError(
                f"--standalone takes one image, but {path} has a fixed batch of {batch_size}. "
                "Export it again with a batch of 1."
            )
        info = replace(info, batch=(batch_size, batch_size))
    elif not isinstance(info.family, Yolo):
        # This limits the check to `imgsz`: a small input has fewer cells than the graph selects.
        info = replace(info, batch=(1, 2))
    return info
