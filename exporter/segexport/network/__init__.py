"""The YOLO segmentation networks, implemented independently of the training libraries."""
