"""Compares segrun with ultralytics and yolov5, and writes the tables of docs/benchmarks.md."""
