"""The registry of families, which identifies the model that a session runs."""

from segrun.backends import Session
from segrun.errors import ModelError
from segrun.model import maskrcnn, rfdetr
from segrun.model.family import ModelInfo
from segrun.model.metadata import parse_declared_info, parse_own_info
from segrun.model.standalone import STANDALONE
from segrun.model.yolo import END_TO_END, TRANSPOSED_YOLOV8, YOLOV5, YOLOV8
from segrun.model.yolo_layouts import infer_model_info

# The families that segexport writes, by the name in their metadata.
_EXPORTED_FAMILIES = {
    family.name: family
    for family in (YOLOV5, YOLOV8, TRANSPOSED_YOLOV8, END_TO_END, STANDALONE, maskrcnn.MASK_RCNN)
}
# Each returns the info of its own family's files, and None for others.
_RECOGNIZERS = (rfdetr.recognize_model, maskrcnn.recognize_model)


def read_model_info(session: Session) -> ModelInfo:
    """Identify the model from its metadata or else its outputs' shapes. Raises `ModelError`."""
    try:
        for recognize_model in _RECOGNIZERS:
            if info := recognize_model(session):
                return info
        declared = parse_declared_info(session.metadata, session.input)
        info = parse_own_info(session.metadata, declared, _EXPORTED_FAMILIES)
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(f"its metadata is damaged ({error}). Export it again") from error
    return info or infer_model_info(session, declared)
