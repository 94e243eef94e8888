"""Scores a model on labels, or compares it with another model. Nothing here imports torch."""
