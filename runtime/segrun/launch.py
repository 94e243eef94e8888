"""The commands' entry points. They all need OpenCV, which the base install lacks."""

import gc
import importlib
import os
import sys
from functools import partial

from segrun.errors import MissingExtraError
from segrun.system import import_optional


def _run_command(module_name: str) -> None:
    # After each call OpenCV's threads would spin for up to 2 ms, on cores that have other work.
    os.environ.setdefault("OPENCV_THREAD_POOL_ACTIVE_WAIT_WORKER", "0")
    try:
        import_optional("cv2", "cpu")
    except MissingExtraError as error:
        sys.exit(f"Error: {error}")
    main = importlib.import_module(module_name).main
    # Garbage collection of the imported modules, mostly at exit, takes a tenth of a short run.
    gc.freeze()
    main()


segrun = partial(_run_command, "segrun.cli")
segserve = partial(_run_command, "segrun.serve.cli")
segexport = partial(_run_command, "segexport.cli")
segeval = partial(_run_command, "segexport.evaluate.cli")
segtrain = partial(_run_command, "segexport.train.cli")
