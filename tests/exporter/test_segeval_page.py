"""segeval's page, in a browser at desktop and phone width."""

import shutil
from html import unescape
from pathlib import Path

import cv2
import pytest

from tests.exporter.evaluation_support import (
    BLANK_IMAGE,
    GRID_BOXES,
    create_box_model,
    run_segeval,
    write_labels_from_model,
)
from tests.support import run_command

CLASS_NAMES = [f"part {index}" for index in range(14)]
MIN_FONT_PIXELS = 12


@pytest.fixture
def compared_page():
    """A model that lacks one class and misses two others, against a perfect reference."""
    reference = create_box_model(GRID_BOXES[:14], CLASS_NAMES, "reference.onnx")
    labels = write_labels_from_model(reference)
    create_box_model(GRID_BOXES[:11], CLASS_NAMES[:13])
    process = run_command(
        "segeval", "--model", "model.onnx", "--against", "reference.onnx", "--data", labels
    )
    return Path("segeval.html").resolve(), process.stderr.splitlines()


def test_every_warning_is_on_the_page(compared_page):
    path, warnings = compared_page
    assert "1 of 14 labels (part 13)" in " ".join(warnings)
    for warning in warnings:
        assert f"<li>{warning}</li>" in unescape(path.read_text())


def test_the_verdict_names_the_better_model_and_counts_all_changed_images():
    labels = write_labels_from_model(create_box_model(GRID_BOXES[:4]))
    create_box_model(GRID_BOXES[:2], path="worse.onnx")
    report = run_segeval("--model", "worse.onnx", "--against", "model.onnx", "--data", labels)
    assert "The reference is better" in Path(report["page"]).read_text()
    Path("photos").mkdir()
    for index in range(13):
        cv2.imwrite(f"photos/{index}.png", BLANK_IMAGE)
    report = run_segeval("--model", "worse.onnx", "--against", "model.onnx", "--images", "photos")
    html = Path(report["page"]).read_text()
    assert "13 of 13 images differ" in html
    assert "Shows 12 of the 13 images" in html


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_is_readable_in_chromium(compared_page, width):
    from playwright.sync_api import sync_playwright

    path, _ = compared_page
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("#verdict").bounding_box()["y"] < 200
        assert "1 of 1 images differ" in page.inner_text("#verdict")
        for link in page.locator("nav a").all():
            assert page.locator(link.get_attribute("href")).count() == 1
        assert "6 of 13 classes" in page.inner_text("#threshold")

        table = page.locator("#classes .scrollable").first
        row_names = table.locator("tbody th")
        assert row_names.all_inner_texts()[:2] == ["part 11", "part 12"]
        table.evaluate("element => element.scrollLeft = 1000")
        assert (table.evaluate("element => element.scrollLeft") > 0) == (width == 390)
        assert row_names.first.bounding_box()["x"] == table.bounding_box()["x"]

        assert "missed: part 11" in page.inner_text("#worst-images .captions")
        first, second = page.locator("#worst-images .preview .marker").all()
        font_size = first.evaluate("element => parseFloat(getComputedStyle(element).fontSize)")
        assert font_size >= MIN_FONT_PIXELS
        first_box = first.bounding_box()
        second_box = second.bounding_box()
        distance = max(abs(first_box[axis] - second_box[axis]) for axis in "xy")
        assert distance >= first_box["height"]
