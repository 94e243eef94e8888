"""Readers for COCO, YOLO and LabelMe labels."""

from segexport.labels.dataset import Dataset, Label, Sample
from segexport.labels.read import contains_labels, read_labels

__all__ = ["Dataset", "Label", "Sample", "contains_labels", "read_labels"]
