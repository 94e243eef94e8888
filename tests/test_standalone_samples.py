"""The C++ and browser samples detect what segrun detects. `make programs` installs their tools."""

import base64
import json
import queue
import re
import shutil
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest

from segexport.checkpoint import load_checkpoint, save_checkpoint
from tests.support import ROOT, SAMPLE, parse_records, run_subprocess

pytestmark = pytest.mark.slow

CLASS_NAMES = ["washer", "nut, 1: 'M8'", 'child\'s "볼트"']
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
DROP_FILES_SCRIPT = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, data] of files)
        dataTransfer.items.add(new File([Uint8Array.fromBase64(data)], name));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""
# Playwright cannot drive a stock Firefox, so the page drops its own files and posts its list.
FIREFOX_TEST_SCRIPT = """<script type="module">
new MutationObserver(() => {
    const getText = (query) => [...document.querySelectorAll(query)].map((e) => e.textContent);
    const body = JSON.stringify({ items: getText("li"), errors: getText(".error").join("") });
    if (getText("li").length || getText(".error").join("")) fetch("/", { method: "POST", body });
}).observe(document.body, { childList: true, subtree: true });
(%s)(%s);
</script>"""
# Every request that is not for loopback goes to a closed port there.
FIREFOX_PREFERENCES = {
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.http_port": 9,
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.ssl_port": 9,
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
}
FIREFOX_TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def standalone(exported, tmp_path_factory):
    path = tmp_path_factory.mktemp("renamed") / "parts.pt"
    save_checkpoint(replace(load_checkpoint(SAMPLE), names=CLASS_NAMES), path)
    return exported(path, standalone=True)


@pytest.fixture(autouse=True)
def _write_images(tmp_path, scene):
    # Lossless, so that every decoder returns the same pixels.
    cv2.imwrite(str(tmp_path / "scene.png"), scene)
    cv2.imwrite(str(tmp_path / "empty.png"), np.full((1, 1, 3), 114, np.uint8))


def test_the_cpp_sample(standalone, sample, model, scene):
    prefix = f"-DCMAKE_PREFIX_PATH={ROOT / '.venv-cpp'}"
    subprocess.run(["cmake", "-S", ROOT / "samples/cpp", "-B", "build", prefix], check=True)
    subprocess.run(["cmake", "--build", "build"], check=True)
    run_sample = partial(run_subprocess, "segment", bin_directory=Path("build"))

    records = parse_records(run_sample(standalone, "scene.png").stdout)
    expected = model(scene)
    assert len(records) == len(expected) > 5
    for record in records:
        index = abs(expected.xyxy - record["box"]).max(1).argmin()
        assert record["box"] == pytest.approx(expected.xyxy[index], abs=0.5)
        assert record["class_id"] == expected.class_id[index]
        assert record["score"] == pytest.approx(expected.confidence[index], abs=0.01)
        assert record["area"] == pytest.approx(expected.masks[index].area, rel=0.02)
    assert run_sample(standalone, "empty.png").stdout == ""
    assert "--standalone" in run_sample(sample, "scene.png", status=1).stderr
    assert "Cannot read the image" in run_sample(standalone, sample, status=1).stderr


class SampleHandler(SimpleHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()


@pytest.fixture
def server(tmp_path):
    """Serves a directory of links to the web sample's files."""
    (tmp_path / "web").mkdir()
    for path in (ROOT / "samples/web").iterdir():
        (tmp_path / "web" / path.name).symlink_to(path)
    handler = partial(SampleHandler, directory=tmp_path / "web")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.posts = queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def page(server, scene, tmp_path):
    from playwright.sync_api import sync_playwright

    height, width = scene.shape[:2]
    frame = cv2.cvtColor(scene, cv2.COLOR_BGR2YUV_I420).tobytes()
    camera_path = tmp_path / "camera.y4m"
    camera_path.write_bytes(f"YUV4MPEG2 W{width} H{height} F5:1\nFRAME\n".encode() + frame)
    flags = [*CHROMIUM_FLAGS, f"--use-file-for-fake-video-capture={camera_path}"]
    chromium = shutil.which("chromium")
    assert chromium, "run: make programs"
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}")
        wait_for_text(page, "#message", "Choose a model")
        yield page


def wait_for_text(page, selector, pattern):
    page.locator(selector, has_text=re.compile(pattern)).wait_for()


def encode_files(*paths):
    return [[Path(path).name, base64.b64encode(Path(path).read_bytes()).decode()] for path in paths]


def drop_files(page, *paths):
    page.evaluate(DROP_FILES_SCRIPT, encode_files(*paths))


def assert_lists_instances(items, expected):
    fields = [re.fullmatch(r"(.*) ([\d.]+), (\d+) px", item).groups() for item in items]
    names, scores, areas = zip(*fields, strict=True)
    assert sorted(names) == sorted(CLASS_NAMES[class_id] for class_id in expected.class_id)
    assert np.array(scores, float) == pytest.approx(expected.confidence, abs=0.015)
    expected_areas = sorted(mask.area for mask in expected.masks)
    assert sorted(map(int, areas)) == pytest.approx(expected_areas, rel=0.02)


def test_the_page_in_chromium(page, standalone, sample, model, scene):
    page.set_input_files("#model", sample)
    wait_for_text(page, "#model-error", r"parts\.onnx: .* not a standalone one.*--standalone")
    page.set_input_files("#model", standalone)
    wait_for_text(page, "#message", "has 3 classes")
    assert page.text_content("#model-error") == ""
    drop_files(page, ROOT / "samples/parts.yaml")
    wait_for_text(page, "#image-error", "it is not an image")

    expected = model(scene)
    drop_files(page, "scene.png")
    wait_for_text(page, "#message", f"^{len(expected)} found by parts-standalone.onnx")
    page.screenshot(path="desktop.png", full_page=True)
    assert_lists_instances(page.locator("li").all_text_contents(), expected)
    # The canvas differs from the image under the masks and their labels only.
    png = page.evaluate("document.querySelector('canvas').toDataURL()").partition(",")[2]
    canvas = cv2.imdecode(np.frombuffer(base64.b64decode(png), np.uint8), cv2.IMREAD_COLOR)
    is_tinted = (canvas != scene).any(2)
    is_masked = expected.masks.dense().any(0)
    assert is_tinted[is_masked].mean() > 0.97
    assert is_tinted[~is_masked].mean() < 0.08

    page.set_input_files("#image", "empty.png")
    wait_for_text(page, "#message", "^0 found")
    page.set_viewport_size({"width": 390, "height": 844})
    page.click("#camera")
    wait_for_text(page, "#message", f"^{len(expected)} found")
    page.get_by_text("Stop the camera").click()
    page.get_by_text("Use the camera").wait_for()
    page.screenshot(path="phone.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    # The error outlasts an image of the same drop, and the previous model no longer runs.
    drop_files(page, SAMPLE, "empty.png")
    page.wait_for_function("document.querySelector('canvas').width === 1")
    assert "parts.pt: it does not load as an ONNX model" in page.text_content("#model-error")
    assert page.text_content("#message") == "Now choose a model."
    assert page.locator("li").count() == 0


def test_labels_do_not_overlap_and_classes_have_distinct_colors(page):
    script = """async () => {
        const { drawInstances, getClassColor } = await import("./draw.mjs");
        const canvas = document.querySelector("canvas");
        const labels = [];
        canvas.getContext("2d").fillText = (text, x, y) => labels.push([text, y]);
        const box = [100, 100, 200, 200];
        const instances = [..."abcd"].map((className, classId) =>
            ({ className, classId, box, mask: { area: 0 } }));
        drawInstances(canvas, new OffscreenCanvas(300, 300).getContext("2d").canvas, instances);
        return [labels, Array.from({ length: 80 }, (_, classId) => getClassColor(classId))];
    }"""
    labels, colors = page.evaluate(script)
    assert [text for text, _ in labels] == ["a", "b", "c"]
    assert np.diff([y for _, y in labels]).min() >= 16
    assert len(set(colors)) == 80


def test_the_page_in_firefox(server, standalone, model, scene):
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    assert firefox, "run: make programs"
    files = json.dumps(encode_files(standalone, "scene.png"))
    script = FIREFOX_TEST_SCRIPT % (DROP_FILES_SCRIPT, files)
    Path("web/test.html").write_text(Path("web/index.html").read_text() + script)
    Path("profile").mkdir()
    Path("profile/user.js").write_text(
        "".join(
            f'user_pref("{name}", {json.dumps(value)});\n'
            for name, value in FIREFOX_PREFERENCES.items()
        )
    )
    url = f"http://127.0.0.1:{server.server_port}/test.html"
    with subprocess.Popen([firefox, "--headless", "--profile", "profile", url]) as process:
        try:
            result = server.posts.get(timeout=FIREFOX_TIMEOUT_SECONDS)
        finally:
            process.terminate()
    assert result["errors"] == ""
    assert_lists_instances(result["items"], model(scene))
