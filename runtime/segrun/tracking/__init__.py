"""A multi-object tracker, which gives each instance an id that persists across frames."""
