"""Export, evaluate and train YOLO instance-segmentation models.

Importing this package does not import torch: segeval and engine builds must run without it.
"""
