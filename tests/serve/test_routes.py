"""The responses of each route."""

import base64
import io
import json
import re
import struct
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlencode

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from segrun import Mask
from segrun.options import write_config
from segrun.serve.schema import QUERY_OPTIONS, Record
from tests.serve.server_process import start_server
from tests.support import ROOT, SCENE, write_constant_graph

JPEG = SCENE.read_bytes()
MULTIPART_TYPE = "multipart/form-data; boundary=cut"
MAX_BODY_BYTES = 3_000_000


@pytest.fixture(scope="module")
def server(sample):
    limits = ("--max-bytes", MAX_BODY_BYTES, "--max-pixels", 10**6)
    with start_server(sample, "--threads", 2, *limits) as server:
        yield server


def encode_blank_png(height, width):
    return cv2.imencode(".png", np.zeros((height, width), np.uint8))[1].tobytes()


def encode_tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, compression="zlib", **options)
    return file.getvalue()


def encode_tiff_with_missing_strips():
    file = io.BytesIO(encode_tiff(np.zeros((32, 32), np.uint8), rowsperstrip=8, metadata=None))
    with tifffile.TiffFile(file) as tiff:
        tiff.pages.first.tags["ImageLength"].overwrite(64)
    return file.getvalue()


def encode_animation(image_format):
    first_frame, second_frame = (Image.new("RGB", (8, 8), color) for color in ("red", "blue"))
    file = io.BytesIO()
    first_frame.save(file, image_format, save_all=True, append_images=[second_frame])
    return file.getvalue()


def encode_png_with_frame_count(declared_frame_count):
    file = encode_animation("PNG")
    offset = file.index(b"acTL")
    chunk = b"acTL" + struct.pack(">II", declared_frame_count, 0)
    chunk += struct.pack(">I", zlib.crc32(chunk))
    return file[:offset] + chunk + file[offset + len(chunk) :]


def encode_multipart(*files):
    header = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n'
    return b"".join(header + file + b"\r\n" for file in files) + b"--cut--\r\n"


def encode_json(file):
    return json.dumps({"image": base64.b64encode(file).decode()}).encode()


def assert_error(response, expected_status, expected_text):
    status, problem = response
    assert status == expected_status
    assert expected_text in problem["detail"]


@pytest.mark.parametrize(
    "options",
    [
        {"conf": "0.3,nut=0.95"},
        {"conf": 0.02, "iou": 0.95},
        {"conf": 0.02, "iou": 0.01, "agnostic": True},
        {"classes": "nut,0"},
        {"max_det": 2},
        {"imgsz": "256x192"},
        {"mask_threshold": 0.8},
        {"mask_threshold": 0.01, "mask_margin": 8},
        {"tile": 400},
        {"sample_range": "10:200"},
        {"bands": "3,2,1"},
    ],
    ids=urlencode,
)
def test_query_options_match_the_library(server, model, options):
    expected = model(JPEG, **options).to_dict()
    assert expected != model(JPEG).to_dict()
    assert server.post_image(JPEG, urlencode(options)) == (200, expected)
    assert Record.model_validate(expected).model_dump(mode="json", exclude_unset=True) == expected


def test_all_body_encodings_give_the_same_record(server, model, scene):
    expected = 200, model(JPEG).to_dict()
    for content_type in ("application/x-www-form-urlencoded", "application/json"):
        assert server.post_image(JPEG, Content_Type=content_type) == expected
        assert server.post_image(encode_json(JPEG), Content_Type=content_type) == expected
    data_url = "data:image/jpeg;base64," + base64.encodebytes(JPEG).decode()
    assert server.post_image(json.dumps({"image": data_url}).encode("utf-8-sig")) == expected
    assert server.post_image(iter([JPEG[:999], JPEG[999:]])) == expected
    assert server.post_image(encode_multipart(JPEG), Content_Type=MULTIPART_TYPE) == expected
    for is_bigtiff in (False, True):
        file = encode_tiff(scene[..., ::-1], photometric="rgb", bigtiff=is_bigtiff)
        assert server.post_image(file) == expected


def test_a_one_pixel_image_has_no_instances(server):
    _, record = server.post_image(encode_blank_png(1, 1))
    assert record["instances"] == []


def test_polygons_rasterize_to_the_masks(server):
    _, polygon_record = server.post_image(JPEG, "masks=polygons")
    _, rle_record = server.post_image(JPEG, "masks=rle")
    assert len(Record.model_validate(polygon_record).instances) > 5
    pairs = zip(polygon_record["instances"], rle_record["instances"], strict=True)
    for polygon_instance, rle_instance in pairs:
        mask = Mask.from_rle(rle_instance.pop("rle")).dense()
        rings = [np.array(ring, np.int32) for ring in polygon_instance.pop("polygons")]
        filled = cv2.fillPoly(np.zeros(mask.shape, np.uint8), rings, 1).view(bool)
        assert polygon_instance == rle_instance
        assert (filled & mask).sum() >= 0.99 * (filled | mask).sum()


def test_measurements_without_masks(server, model):
    result = model(JPEG)
    expected = result.to_dict()
    for instance, mask in zip(expected["instances"], result.masks, strict=True):
        del instance["rle"]
        instance["measurements"] = pytest.approx(asdict(mask.measure(0.2)), rel=1e-5)
    _, record = server.post_image(JPEG, "masks=none&measurements=true&pixel_size=0.2")
    assert record == expected
    assert len(Record.model_validate(record).instances) > 5


def test_the_overlay_matches_the_library(server, model):
    status, body, headers = server.send_request("POST", "/segment?format=overlay&conf=0.8", JPEG)
    assert (status, headers["Content-Type"]) == (200, "image/jpeg")
    assert body == cv2.imencode(".jpg", model(JPEG, conf=0.8).plot())[1].tobytes()


def test_concurrent_clients_get_their_own_records(server, model, scene):
    crops = (scene[7 * index :, 5 * index :] for index in range(24))
    files = [cv2.imencode(".jpg", crop)[1].tobytes() for crop in crops]
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(server.post_image, files))
    assert responses == [(200, model(file).to_dict()) for file in files]


@pytest.mark.parametrize(
    ("query", "expected_text"),
    [
        ("confidence=0.4", "Unknown option 'confidence'"),
        ("max-det=4", "Did you mean 'max_det'?"),
        ("track=true", "Unknown option"),
        (f"source={SCENE}", "Unknown option"),
        ("classes=nut&classes=bolt", "given 2 times"),
        ("classes=unicorn", "no class 'unicorn'"),
        ("classes=", "no class ''"),
        ("masks=png", "'rle', 'polygons' or 'none'"),
        ("format=overlay&masks=none", "not to format=overlay"),
        ("pixel_size=2", "needs measurements=true"),
        ("pixel_size=0&measurements=true", "pixel_size: "),
        ("conf=high", "conf must be a number"),
        ("conf=nan", "conf must be a number"),
        ("conf=nut=0.9,1=0.3", "two thresholds"),
        ("iou=nan", "iou: "),
        ("conf=0", "0.01 or more"),
        ("conf=0.4,nut=0", "0.01 or more"),
        ("max_det=1001", "1000"),
        ("mask_margin=33", "32"),
        ("imgsz=8192", "up to 1280"),
        ("imgsz=300", "multiple of 32"),
        ("tile=8", "tile must be"),
        ("tile=", "tile must be"),
        ("tile=320&conf=0.05", "0.1 or more"),
        ("tile=320&iou=1", "up to 0.9"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_options_are_rejected(server, query, expected_text):
    assert_error(server.post_image(JPEG, query), 422, expected_text)


INVALID_FILES = {
    "empty": (b"", 400, "empty"),
    "path": (bytes(SCENE), 400, "JPEG"),
    "truncated": (JPEG[:9000], 400, "Cannot read"),
    "truncated tiff": (b"II*\0\x08\0\0\0\x09", 400, "Cannot read"),
    "missing strips": (encode_tiff_with_missing_strips(), 400, "incorrect StripByteCounts"),
    "bytes": (bytes(MAX_BODY_BYTES + 1), 413, f"{MAX_BODY_BYTES} bytes"),
    "pixels": (encode_blank_png(1001, 1000), 413, "1000000 pixels"),
    "side": (encode_blank_png(1, 16385), 413, "16384 per side"),
    "bands": (
        encode_tiff(np.zeros((100, 100, 401), np.uint8), planarconfig="contig"),
        413,
        "samples",
    ),
    "tiff tiles": (encode_tiff(np.zeros((16, 16), np.uint8), tile=(2048, 2048)), 413, "samples"),
    "2 pages": (encode_tiff(np.zeros((2, 8, 8), np.uint8)), 400, "Send one per request"),
    "500 pages": (encode_tiff(np.zeros((500, 8, 8), np.uint8)), 400, "Send one per request"),
    "gif": (encode_animation("GIF"), 400, "Send one per request"),
    "frames": (encode_png_with_frame_count(100_000), 400, "Send one per request"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_files_are_rejected_raw_and_as_base64(server, case):
    file, expected_status, expected_text = INVALID_FILES[case]
    assert_error(server.post_image(file), expected_status, expected_text)
    assert_error(server.post_image(encode_json(file)), expected_status, expected_text)


def test_too_many_tiles_are_rejected(server):
    assert_error(server.post_image(JPEG, "tile=32"), 413, "The limit is 64")


def test_an_error_reaches_a_client_that_is_still_sending(server):
    for body in (bytes(30_000_000), iter([bytes(1_000_000)] * 30)):
        assert_error(server.post_image(body, Connection="close"), 413, "bytes")


def test_invalid_multipart_bodies_are_rejected(server):
    for body, content_type, expected_text in (
        (encode_multipart(JPEG, JPEG), MULTIPART_TYPE, "one file and nothing else"),
        (encode_multipart(JPEG)[:-20], MULTIPART_TYPE, "truncated"),
        (JPEG, MULTIPART_TYPE, "multipart body is"),
        (encode_multipart(JPEG), "multipart/form-data", "no boundary"),
    ):
        assert_error(server.post_image(body, Content_Type=content_type), 400, expected_text)


def test_invalid_json_bodies_are_rejected(server):
    for body, expected_text in (
        (b"{}", "and nothing else"),
        (b'{"image": 3}', "and nothing else"),
        (b'{"image": "", "conf": 0.4}', "Options go in the query"),
        (b'{"image": ' + b"[" * 100_000, "and nothing else"),
        (encode_json(JPEG)[:-20], "not valid JSON"),
        (b'{"image": "\xff"}', "not valid JSON"),
        (b'{"image": "photo.jpg"}', "not valid base64"),
        (b'{"image": "\\ud800"}', "not valid base64"),
    ):
        assert_error(server.post_image(body), 400, expected_text)


def test_health_and_model_description(server, model):
    assert server.get_body("/health") == {"status": "ok"}
    description = server.get_body("/model")
    defaults = description.pop("defaults")
    assert description == json.loads(json.dumps(model.info.describe()))
    assert list(defaults) == list(QUERY_OPTIONS)
    assert (defaults["conf"], defaults["iou"], defaults["tile"]) == (0.25, 0.45, None)


def test_a_request_may_give_regions_but_no_file(server, model):
    options = {"roi": "0,0,600,450", "ignore": ["0,0,99,99", "99,99,300,300"], "min_area": 500}
    options["zones"] = ["a=0,0,400,400"]
    expected = model(JPEG, **options).to_dict()
    assert server.post_image(JPEG, urlencode(options, doseq=True)) == (200, expected)
    assert_error(server.post_image(JPEG, "roi=700,0,800,9"), 400, "roi lies outside")
    assert_error(server.post_image(JPEG, "roi=" + "1,1," * 200), 422, "limit for a request")
    assert_error(server.post_image(JPEG, "regions=regions.json"), 422, "Unknown option")


def test_the_configuration_and_flags_become_the_defaults(sample, model):
    # The thresholds and max_det are outside the limits of a server without these defaults.
    options = {"conf": "0.005,nut=0.9", "tile": 400, "max_det": 2000}
    write_config(Path("config/segrun.toml"), {"model": sample, "mask_threshold": 0.9, **options})
    options["mask_threshold"] = 0.7
    with start_server(None, "--config", "config/segrun.toml", "--mask-threshold", 0.7) as server:
        assert server.post_image(JPEG) == (200, model(JPEG, **options).to_dict())
        expected = model(JPEG, **options | {"conf": 0.8}).to_dict()
        assert server.post_image(JPEG, "conf=0.8") == (200, expected)
        assert_error(server.post_image(JPEG, "conf=0.004"), 422, "0.005 or more")
        defaults = server.get_body("/model")["defaults"]
    assert {name: defaults[name] for name in options} == options | {"tile": [400]}


def test_metrics_count_responses_under_known_labels(server):
    def read_counts():
        return np.array(
            [
                server.read_metric("segserve_requests_total", route="/segment", status="200"),
                server.read_metric("segserve_requests_total", route="/segment", status="400"),
                server.read_metric("segserve_requests_total", route="other", status="404"),
                server.read_metric("segserve_request_seconds_count"),
                server.read_metric("segserve_batch_size_sum"),
            ]
        )

    initial_counts = read_counts()
    for body in (JPEG, JPEG, b"text"):
        server.post_image(body)
    server.send_request("GET", "/anything")
    assert (read_counts() - initial_counts).tolist() == [2, 1, 1, 2, 2]
    assert server.read_metric("segserve_stage_seconds_total", stage="network") > 0
    assert 'segserve_request_seconds_bucket{le="0.001"}' in server.get_body("/metrics")


def test_metrics_count_instances_by_class_and_score(server, model):
    def read_counts():
        counts = Counter(low_scores=server.read_metric("segserve_score_bucket", le="0.8"))
        for name in model.names.values():
            counts[name] = server.read_metric("segserve_instances_total", **{"class": name})
        return counts

    initial_counts = read_counts()
    server.post_image(JPEG)
    result = model(JPEG)
    low_score_count = (result.confidence <= 0.8).sum()
    assert 0 < low_score_count < len(result)
    assert read_counts() - initial_counts == Counter(result.labels, low_scores=low_score_count)


def test_the_page_and_the_manual_list_every_parameter_and_metric(server):
    page = server.get_body("/docs")
    manual = (ROOT / "docs/deploy.md").read_text()
    for parameter in server.get_body("/openapi.json")["paths"]["/segment"]["post"]["parameters"]:
        assert f"<code>{parameter['name']}</code>" in page
        assert f"`{parameter['name']}" in manual
    for name in re.findall(r"TYPE (segserve_\w+)", server.get_body("/metrics")):
        if not name.endswith("_created"):
            assert f"`{name}`" in manual


def test_a_png_with_a_large_text_chunk_is_accepted(server):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("XML:com.adobe.xmp", "a" * 2_000_000, zip=True)
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "PNG", pnginfo=chunks)
    status, _ = server.post_image(file.getvalue())
    assert status == 200


def test_a_multiband_model_reads_pages_as_bands():
    outputs = [np.zeros((1, 1, 7)), np.zeros((1, 1, 16, 16))]
    metadata = {"names": "['a']", "stride": "32", "segexport": '{"version": 1, "layout": "yolov5"}'}
    graph = write_constant_graph("bands.onnx", outputs, (1, 5, 64, 64), metadata)
    file = encode_tiff(np.zeros((5, 20, 30), np.uint8), photometric="minisblack", metadata=None)
    with start_server(graph) as server:
        status, record = server.post_image(file)
    assert (status, record["width"]) == (200, 30)
