"""The self-check that a file must pass before it is written to its destination. Needs no torch."""
