"""Disables the telemetry of dependencies, unless the user has set their environment variables.

They read these variables when they are imported, so `segrun` imports this module first.
"""

import os

ONNXRUNTIME_OFF = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") != "0"
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
