"""The window of --show."""

import os
import sys

import cv2
import numpy as np

from segrun.errors import SegrunError

_TITLE = "segrun"
_MAX_INITIAL_SIDE_PIXELS = 1000
_ESCAPE_KEY = 27
_QUIT_KEYS = (ord("q"), _ESCAPE_KEY)
_POLL_INTERVAL_MS = 100
_INSTALL_HINT = (
    "It needs a display, and OpenCV's full wheel. If you have only the headless one: "
    "pip uninstall -y opencv-python-headless && pip install opencv-python"
)


class OverlayWindow:
    """An OpenCV window. Creating it raises `SegrunError` where none can be opened."""

    def __init__(self) -> None:
        self._is_sized = False
        # Without a display, OpenCV's Qt would abort the whole process.
        if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
            raise SegrunError(f"--show found no display. {_INSTALL_HINT}")
        try:
            cv2.namedWindow(_TITLE, cv2.WINDOW_NORMAL | cv2.WINDOW_KEEPRATIO)
        except cv2.error as error:
            raise SegrunError(f"--show cannot open a window. {_INSTALL_HINT}") from error

    def show_image(self, image: np.ndarray, wait_for_key: bool) -> None:
        """Show a BGR image. Without `wait_for_key`, Q and Escape raise `KeyboardInterrupt`."""
        if not self._is_sized:
            height, width = image.shape[:2]
            scale = min(1, _MAX_INITIAL_SIDE_PIXELS / max(height, width))
            cv2.resizeWindow(_TITLE, round(width * scale), round(height * scale))
            self._is_sized = True
        cv2.imshow(_TITLE, image)
        key = cv2.waitKey(1)
        # Polled, so that Ctrl-C and closing the window both end the wait.
        while wait_for_key and key < 0 and cv2.getWindowProperty(_TITLE, cv2.WND_PROP_VISIBLE):
            key = cv2.waitKey(_POLL_INTERVAL_MS)
        if key in _QUIT_KEYS and not wait_for_key:
            raise KeyboardInterrupt
