"""Runs the segrun command as `python -m segrun`."""

from segrun.launch import segrun

if __name__ == "__main__":
    segrun()
