"""Finds the fastest export that keeps a model's mask AP on the user's own labels."""

from segexport.tune.run import tune_model

__all__ = ["tune_model"]
