"""RTSP cameras on loopback: a MediaMTX server, and one publishing thread for each camera."""

import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from tests.support import ROOT, SCENE, find_free_port, wait_for_port

FRAME_RATE = 15
FRAME_SIZE = (480, 360)
PAN_PIXELS_PER_FRAME = 3
TIMEOUT_SECONDS = 20
SERVER_CONFIG = """
logLevel: error
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
paths: {{all_others: }}
"""


class Cameras:
    def __init__(self, port, count):
        self.urls = [f"rtsp://127.0.0.1:{port}/camera{index}" for index in range(count)]
        self.publishers = {}

    def start(self, index):
        stop_event = threading.Event()
        started_event = threading.Event()
        arguments = (self.urls[index], stop_event, started_event)
        thread = threading.Thread(target=_publish_frames, args=arguments, daemon=True)
        thread.start()
        self.publishers[index] = (stop_event, thread)
        assert started_event.wait(TIMEOUT_SECONDS)

    def stop(self, index):
        stop_event, thread = self.publishers.pop(index)
        stop_event.set()
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive()


def _publish_frames(url, stop_event, started_event):
    image = cv2.resize(cv2.imread(str(SCENE)), FRAME_SIZE)
    with av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as container:
        options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(FRAME_RATE)}
        stream = container.add_stream("libx264", FRAME_RATE, options=options)
        stream.codec_context.width, stream.codec_context.height = FRAME_SIZE
        start_time = time.monotonic()
        frame_index = 0
        while not stop_event.wait(start_time + frame_index / FRAME_RATE - time.monotonic()):
            pixels = np.roll(image, PAN_PIXELS_PER_FRAME * frame_index, axis=1)
            frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
            frame.pts = frame_index
            frame.time_base = Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
            started_event.set()
            frame_index += 1


@contextmanager
def start_rtsp_cameras(count):
    port = find_free_port()
    cameras = Cameras(port, count)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "mediamtx.yml").write_text(SERVER_CONFIG.format(port=port))
        with subprocess.Popen([ROOT / ".venv-rtsp/bin/mediamtx"], cwd=directory) as server:
            try:
                wait_for_port(port, server)
                for index in range(count):
                    cameras.start(index)
                yield cameras
            finally:
                for index in list(cameras.publishers):
                    cameras.stop(index)
                server.terminate()
