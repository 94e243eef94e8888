"""A compact trainer for YOLOv5-seg."""
