"""The options of an export, and their validation."""

from dataclasses import dataclass
from pathlib import Path

from segrun.errors import OptionError
from segrun.options import Size, parse_options

PRECISIONS = ("fp32", "fp16", "int8")
DEFAULT_OPSET = 17
# The first opset in which FP16 values can be quantized.
_MIN_INT8_ENGINE_OPSET = 19
_SUPPORTED_OPSETS = range(13, 21)
_MAX_BATCH_SIZE = 256


def parse_batch_range(text: str) -> tuple[int, int]:
    """Parse "N" or "MIN:MAX" to (minimum, maximum). Raises OptionError."""
    fields = text.split(":")
    if len(fields) <= 2 and all(field.isdecimal() for field in fields):
        minimum = int(fields[0])
        maximum = int(fields[-1])
        if 1 <= minimum <= maximum <= _MAX_BATCH_SIZE:
            return minimum, maximum
    raise OptionError(f"--batch must be N or MIN:MAX, from 1 to {_MAX_BATCH_SIZE}, not {text!r}.")


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `segexport`. None means the default. Raises OptionError if they conflict."""

    imgsz: Size | None = None
    static: bool = False
    batch: tuple[int, int] | None = None
    nms: bool = False
    conf: float | None = None
    iou: float | None = None
    max_det: int | None = None
    opset: int | None = None
    precision: str = "fp32"
    calib: str | None = None
    format: str = "onnx"
    trust: bool = False
    standalone: bool = False
    names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        parse_options(conf=self.conf, iou=self.iou, max_det=self.max_det, imgsz=self.imgsz)
        has_nms_options = any(value is not None for value in (self.conf, self.iou, self.max_det))
        if has_nms_options and not (self.nms or self.standalone):
            raise OptionError(
                "--conf, --iou and --max-det need --nms or --standalone. "
                "Otherwise, give them to segrun."
            )
        if self.names is not None and not all(self.names):
            raise OptionError("--names has an empty name. Give them as A,B,C.")
        if self.precision == "int8" and self.calib is None:
            raise OptionError(
                "--precision int8 needs --calib: representative images. "
                "For a quantization-aware checkpoint, give neither."
            )
        if self.precision != "int8" and self.calib is not None:
            raise OptionError("--calib is only for --precision int8.")
        if self.nms and self.format == "engine":
            raise OptionError("--nms is for ONNX files. With an engine, segrun does the NMS.")
        if self.standalone and (self.nms or self.is_static):
            raise OptionError(
                "--standalone is an ONNX file that takes one image of any size and includes NMS. "
                "It cannot be combined with --nms, --static, --batch or --format engine."
            )
        if self.is_symmetric and self.effective_opset < _MIN_INT8_ENGINE_OPSET:
            raise OptionError(f"An INT8 engine needs --opset {_MIN_INT8_ENGINE_OPSET} or later.")
        if self.opset is not None and self.opset not in _SUPPORTED_OPSETS:
            raise OptionError(
                f"--opset must be from {_SUPPORTED_OPSETS[0]} to {_SUPPORTED_OPSETS[-1]}."
            )

    @property
    def is_static(self) -> bool:
        """Whether the file has a fixed image size."""
        return self.static or self.batch is not None or self.format == "engine"

    @property
    def is_symmetric(self) -> bool:
        """Whether it is TensorRT's form of INT8, whose other layers are FP16."""
        return self.precision == "int8" and self.format == "engine"

    @property
    def effective_opset(self) -> int:
        """`opset`, or its default for this type of file."""
        return self.opset or (_MIN_INT8_ENGINE_OPSET if self.is_symmetric else DEFAULT_OPSET)

    @property
    def batch_range(self) -> tuple[int, int]:
        """The minimum and maximum batch size of a static file."""
        return self.batch or (1, 1)

    def get_default_output_path(self, source: Path) -> Path:
        """Return a path beside `source`, whose name is distinct for each type of file."""
        tags = {
            "static": self.is_static and self.format == "onnx",
            "nms": self.nms,
            "standalone": self.standalone,
            self.precision: self.precision != "fp32",
        }
        stem = "-".join([source.stem, *(tag for tag, applies in tags.items() if applies)])
        return source.with_name(f"{stem}.{self.format}")
