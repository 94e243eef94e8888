"""The examples in the README and docs/ run as written, and their links resolve."""

import http.server
import re
import shlex
import shutil
import threading
import time
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import tifffile

from benchmarks.belt import generate_belt_video
from samples.make_scenes import draw_scene, write_dataset
from segrun import cli
from segrun.outputs import WRITERS
from tests.support import ROOT, SAMPLE, SCENE, run_command, write_video

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These have no examples, or ones that need a GPU, a server, a compiler or minutes of time.
NOT_RUNNABLE = {"benchmarks", "deploy", "develop", "devices", "file-format", "install", "tune"}
NOT_RUNNABLE |= {"CHANGELOG", "troubleshooting"}
RUNNABLE = [page.relative_to(ROOT).as_posix() for page in PAGES if page.stem not in NOT_RUNNABLE]


def convert_to_anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in map(convert_to_anchor, headings), f"{target}#{anchor}"


def get_long_flag(parameter):
    return next(flag for flag in parameter.opts if flag.startswith("--"))


def test_the_manual_names_every_page_extra_option_and_output():
    def find_missing(names, page):
        text = (ROOT / page).read_text()
        return [name for name in names if not re.search(rf"[`/]{name}[` )]", text)]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    options = [
        get_long_flag(each) for each in cli.main.params if each.name not in ("sources", "version")
    ]
    assert not find_missing((page.name for page in PAGES[2:]), "README.md")
    assert not find_missing(project["optional-dependencies"], "docs/install.md")
    assert not find_missing([*options, *WRITERS], "docs/segrun.md")


def write_inputs(page, sample):
    """Write the files that the page's examples name."""
    for source, name in (
        (SAMPLE, "model.pt"),
        (SAMPLE, "yolov5n-seg.pt"),
        (sample, "model.onnx"),
        (SCENE, "photo.jpg"),
    ):
        shutil.copy(source, name)
    text = (ROOT / page).read_text()
    photo = cv2.imread(str(SCENE))
    if re.search("--data|--calib|segtrain data", text):
        write_dataset(Path(), 10, seed=4)
    shutil.copytree("images" if Path("images").exists() else SCENE.parent, "photos")
    if "clip.mp4" in text:
        write_video("clip.mp4", [frame for frame, _ in generate_belt_video(1, 40)])
        write_video("still.mp4", [photo] * 10)
    if "large.jpg" in text:
        large = draw_scene(np.random.default_rng(0), 1440, 1920)[0]
        cv2.imwrite("large.jpg", large)
        cv2.imwrite("deep.png", photo.astype(np.uint16) * 16)
        bands = np.dstack([photo, photo[..., :2]])
        tifffile.imwrite("bands.tif", bands, photometric="minisblack", planarconfig="contig")
        transform = rasterio.Affine(0.1, 0, 5e5, 0, -0.1, 5e6)
        profile = {"crs": "EPSG:32633", "transform": transform, "dtype": "uint8"}
        with rasterio.open("map.tif", "w", "GTiff", 1920, 1440, 3, **profile) as file:
            file.write(large[..., ::-1].transpose(2, 0, 1))


class MjpegHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
        self.end_headers()
        jpeg = SCENE.read_bytes()
        head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
        with suppress(OSError):
            while True:
                self.wfile.write(head + jpeg + b"\r\n")
                time.sleep(0.04)

    def log_message(self, *_):
        pass


@contextmanager
def serve_camera():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MjpegHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def parse_commands(language, code, camera_url):
    """Return the commands of one code block, with its cameras replaced by `camera_url`."""
    code = code.replace("rtsp://", camera_url)
    if language == "python":
        return [["python", "-c", code]]
    lines = code.splitlines() if language == "sh" else []
    return [shlex.split(line, comments=True) for line in lines if line.startswith("seg")]


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE)
def test_examples(page, sample):
    write_inputs(page, sample)
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    with serve_camera() as camera_url:
        examples = [command for block in blocks for command in parse_commands(*block, camera_url)]
        assert examples
        for command in examples:
            assert "--ray" not in command, "Ray may only start in a network namespace."
        for example in examples:
            run_command(*example)
