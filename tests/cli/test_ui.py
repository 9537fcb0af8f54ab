"""The real Aim UI, in a real browser."""

import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from helpers import git, record, wait_for
from playwright.sync_api import expect, sync_playwright

from compressai_runner.cli import main
from compressai_runner.support.processes import kill_group

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def sockets_below(process):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return [c for p in family for c in p.net_connections() if c.status == "LISTEN"]


@pytest.fixture
def ui(tiny, photos):
    """The address of a UI that serves one finished run."""
    git("init", "-q")
    Path("mine.yaml").write_text("a line that only the diff has\n")
    git("add", "mine.yaml")
    extras = [f"loaders.infer.path={photos}", "loggers.aim={}", "callbacks.provenance={}"]
    assert main(["train", "--config", str(tiny), *extras]) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "compressai_runner", "ui", "--port", str(port)]
    with subprocess.Popen(command, start_new_session=True) as server:
        try:
            wait_for(lambda: listens(port), server)
            assert {connection.laddr.ip for connection in sockets_below(server)} == {"127.0.0.1"}
            assert main(["ui", "--port", str(port)]) == 2  # taken
            urllib.request.urlopen(f"http://127.0.0.1:{port}/api/projects", timeout=180).close()
            assert main(["rebuild"]) == 2
            yield f"http://127.0.0.1:{port}"
            server.kill()
            server.wait()
            assert not listens(port)
        finally:
            kill_group(server)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("install Chromium to test the UI")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1800, "height": 1200})
        # The page asks for outside fonts and scripts, and works without them.
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        expect.set_options(timeout=60_000)
        yield page
        browser.close()


@pytest.mark.slow
def test_the_ui_shows_a_chart_an_image_a_drawn_figure_and_the_diff(page, ui):
    run = f"{ui}/runs/{record('runs/tiny')['aim_hash']}"

    page.goto(f"{ui}/runs")
    expect(page.get_by_text("tiny", exact=True).first).to_be_visible()
    expect(page.get_by_text("infer.psnr", exact=True)).to_be_in_viewport()
    queries = {"run.hparams.task.lmbda == 0.013": True, "run.hparams.stats.num_params < 99": False}
    queries |= {"run.status == 'finished'": True, "'rolled back' in run.tags": False}
    for query, found in queries.items():
        answer = page.request.get(f"{ui}/api/runs/search/run", params={"q": query})
        assert answer.ok and (run[-24:].encode() in answer.body()) == found

    page.goto(f"{run}/metrics")
    expect(page.locator("svg path.Line[d*='L']").first).to_be_attached()

    page.goto(f"{run}/images")
    image = page.locator("img[src^='data:image/png']").first
    expect(image).to_be_visible()
    assert image.evaluate("image => image.naturalWidth") >= 165
    expect(page.get_by_text(re.compile(r"^bits, [\d.]+ bpp, [\d.]+ dB, 0$"))).to_be_visible()

    page.goto(f"{run}/figures")
    page.get_by_text("rate_distortion").click()
    expect(page.locator(".legendtext")).to_have_text(
        ["JPEG (measured)", "WebP (measured)", "each image", "tiny"]
    )
    expect(page.locator(".scatterlayer .trace").nth(2).locator("path.point")).to_have_count(3)

    page.goto(f"{run}/texts")
    page.get_by_text("git/workdir.diff").click()
    expect(page.get_by_text("+a line that only the diff has")).to_be_visible()
