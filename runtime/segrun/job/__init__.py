"""A run of the segrun command: it processes many inputs into one resumable directory."""
