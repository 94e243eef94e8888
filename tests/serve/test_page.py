"""The server's page, in Chromium."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serve.server_process import build_environment, start_server
from tests.support import SCENE

CHROMIUM = shutil.which("chromium")
TIMEOUT_MILLISECONDS = 60_000

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.mark.parametrize(("width", "token"), [(1280, None), (390, "secret")])
def test_a_user_tries_an_image_and_copies_the_call(browser, sample, model, width, token):
    image_path = shutil.copy(SCENE, "it's <b>a $photo.jpg")
    Path("notes.txt").write_text("Not an image.")
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.context.grant_permissions(["clipboard-read"])
    requested_urls = []
    script_errors = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: script_errors.append(error))

    with start_server(sample, "--conf", 0.3, token=token) as server:
        page.goto(server.url)
        page.locator("#file").set_input_files(image_path)
        if token:
            expect(page.get_by_role("alert")).to_contain_text("token is missing or wrong")
            page.locator("#token").fill(token)
            page.locator("#token").press("Enter")
        expected_count = len(model(SCENE, conf=0.3))
        expect(page.get_by_role("status")).to_have_text(
            f"{expected_count} instances in {image_path}"
        )
        expect(page.locator("#model")).to_contain_text(model.names[0])
        expect(page.locator("[name=conf]")).to_have_attribute("placeholder", "0.3")
        expect(page.locator("#overlay")).to_have_js_property("naturalWidth", 640)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.screenshot(path="page.png", full_page=True)

        conf = "0.8,nut=0.9"
        expected = model(SCENE.read_bytes(), conf=conf)
        page.locator("[name=conf]").fill(conf)
        page.get_by_role("button", name="Segment").click()
        expect(page.locator("#instances td:first-child")).to_have_text(list(expected.labels))
        page.get_by_role("button", name="Copy").click()
        command = page.evaluate("navigator.clipboard.readText()")
        environment = build_environment(token) | {"no_proxy": "127.0.0.1"}
        output = subprocess.run(["sh", "-c", command], env=environment, capture_output=True).stdout
        assert json.loads(output) == expected.to_dict()

        page.locator("#file").set_input_files("notes.txt")
        expect(page.get_by_role("alert")).to_contain_text("HTTP 400")
        expect(page.locator("#overlay")).to_be_hidden()
        page.close()

    assert script_errors == []
    for url in requested_urls:
        assert url.removeprefix("blob:").startswith(server.url)
