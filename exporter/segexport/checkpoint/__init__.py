"""Loads and saves checkpoint files."""

from segexport.checkpoint.content import Checkpoint
from segexport.checkpoint.loader import load_checkpoint, load_model
from segexport.checkpoint.native import save_checkpoint

__all__ = ["Checkpoint", "load_checkpoint", "load_model", "save_checkpoint"]
