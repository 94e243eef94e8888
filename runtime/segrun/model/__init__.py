"""What a model file means: its metadata, and the family that decodes its outputs."""

from segrun.model.candidates import BoxMasks, Candidates, InstanceMasks, PastedMasks, PrototypeMasks
from segrun.model.family import BuiltInNms, Family, ModelInfo
from segrun.model.maskrcnn import MASK_RCNN
from segrun.model.metadata import (
    IMAGES,
    INSTANCE_OUTPUTS,
    OUTPUTS,
    STANDALONE_INPUT,
    parse_names_and_size,
    to_metadata,
)
from segrun.model.other_tasks import describe_other_task
from segrun.model.recognition import read_model_info
from segrun.model.rfdetr import RfDetr
from segrun.model.standalone import STANDALONE
from segrun.model.yolo import END_TO_END, YOLOV5, YOLOV8, Yolo, find_outputs
from segrun.processing import Letterbox, round_up

__all__ = [
    "END_TO_END",
    "IMAGES",
    "INSTANCE_OUTPUTS",
    "MASK_RCNN",
    "OUTPUTS",
    "STANDALONE",
    "STANDALONE_INPUT",
    "YOLOV5",
    "YOLOV8",
    "BoxMasks",
    "BuiltInNms",
    "Candidates",
    "Family",
    "InstanceMasks",
    "Letterbox",
    "ModelInfo",
    "PastedMasks",
    "PrototypeMasks",
    "RfDetr",
    "Yolo",
    "describe_other_task",
    "find_outputs",
    "parse_names_and_size",
    "read_model_info",
    "round_up",
    "to_metadata",
]
