"""The report's page in a real browser: under a finger, in a window that changes, and on paper."""

import shutil

import pytest
from curve_files import RATES, ours
from playwright.sync_api import expect, sync_playwright

from compressai_runner.reports import report as reporting

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
NAMES = [f"{'groups_16_16_32_64_192_' * 7}N{n}_{'finetuned_' * 9}" for n in (128, 192)]
A4 = 703  # CSS pixels, within the page's margins
AXES = "chart => [chart.layout.xaxis.range, chart.layout.yaxis.range]"
OVERFLOWING = """[...document.querySelectorAll("html, .scroll, .chart")]
    .filter(each => each.scrollWidth > each.clientWidth).map(each => each.innerText)"""


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    """Opens a report with long names, and a table with a column for each of twelve keys."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("install Chromium to test the page")
    root, files = tmp_path_factory.mktemp("page"), []
    for n, name in enumerate(NAMES):
        model = {f"channels_of_stage_{stage}": 64 + n for stage in range(12)}
        points = [{"config": {"model": model, "task": {"lmbda": rate}}} for rate in RATES]
        factors = [0.7 - n / 4 + image / 50 for image in range(5)]
        files.append(ours(root / f"{n}.json", factors, name=name, points=points))
    anchor = ours(root / "anchor.json", [1] * 5, name="a_baseline_with_a_long_name_too")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reporting, "pdf", lambda chart: b"")
        address = reporting.report(files, anchor, root / "out").as_uri()
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)

        def open_page(**device):
            for context in browser.contexts:
                context.close()
            page = browser.new_page(**device, offline=True)
            page.on("pageerror", lambda error: faults.append(error))
            page.goto(address)
            page.evaluate("drawing")
            return page, page.locator(".chart").first

        yield open_page
        browser.close()
    assert faults == []


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def swipe(page, chart):
    """Move a finger up and to the left over the plot, rest it, and lift it."""
    touch, (x, y) = page.context.new_cdp_session(page), middle(chart.locator(".nsewdrag"))
    for kind, way in [("touchStart", -40), *(("touchMove", n) for n in range(-20, 80, 20))]:
        finger = [{"x": x - way / 2, "y": y - way}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": finger})
    page.wait_for_timeout(150)  # or the page would glide on
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def press(chart, title):
    chart.locator(f".modebar-btn[data-title='{title}']").tap()


def resize(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.wait_for_function("width => drawnFor.startsWith(width)", arg=width)
    page.evaluate("drawing")


def test_a_tap_shows_a_points_values_and_leaves_the_axes_alone(open_page):
    page, chart = open_page(**PHONE)
    axes = chart.evaluate(AXES)
    for number, psnr in ((2, 35), (3, 38)):  # the second as quickly as a double click
        page.touchscreen.tap(*middle(chart.locator(".scatterlayer path.point").nth(number)))
        expect(chart.locator(".hovertext")).to_contain_text(f"PSNR (dB): {psnr}")
    page.wait_for_timeout(400)
    expect(chart.locator(".hovertext")).to_contain_text("N128")
    assert chart.evaluate(AXES) == axes


@pytest.mark.parametrize("tool", ["Zoom", "Pan"])
def test_a_swipe_scrolls_again_once_a_tool_has_been_used_or_reset(open_page, tool):
    page, chart = open_page(**PHONE)
    axes = chart.evaluate(AXES)
    press(chart, tool)
    swipe(page, chart)
    page.wait_for_function("() => charts[0].layout.dragmode === false")
    moved = chart.evaluate(AXES)
    assert moved != axes and page.evaluate("scrollY") == 0
    swipe(page, chart)
    assert chart.evaluate(AXES) == moved and page.evaluate("scrollY") > 50

    page.evaluate("scrollTo(0, 0)")
    press(chart, "Reset axes")
    press(chart, tool)
    press(chart, "Reset axes")
    swipe(page, chart)
    assert chart.evaluate(AXES) == axes and page.evaluate("scrollY") > 50


def test_hidden_curves_and_the_zoom_outlast_a_new_size_and_a_new_theme(open_page):
    page, chart = open_page(viewport={"width": 1280, "height": 900})
    axes, (x, y) = chart.evaluate(AXES), middle(chart.locator(".nsewdrag"))
    chart.locator(".legendtoggle").first.click()
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2)
    page.mouse.move(x - 150, y - 100)
    page.mouse.down()
    page.mouse.move(x + 50, y + 50, steps=3)
    page.mouse.up()
    zoomed = chart.evaluate(AXES)
    resize(page, 900)
    page.emulate_media(color_scheme="dark")
    resize(page, 500)
    assert chart.locator("svg").first.bounding_box()["width"] < 500
    assert chart.evaluate(AXES) == zoomed != axes
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2)
    chart.locator(".modebar-btn[data-title='Reset axes']").click()
    assert chart.evaluate(AXES) == axes
    page.emulate_media(media="print")  # on white paper, even from a dark page
    page.wait_for_function("() => charts[0].layout.paper_bgcolor === '#fff'")


def test_long_names_are_distinct_and_cut_off_no_column_at_any_width_or_in_print(open_page):
    page, chart = open_page(viewport={"width": 1280, "height": 900})
    expect(chart.locator(".legendtext")).to_contain_text(["N128", "N192"])
    expect(page.locator("td:first-child")).to_contain_text(NAMES)
    page.locator("summary").click()
    headings = page.locator("th", has_text="Per-image mean")
    for width in (360, 720, 1080, 1280):
        resize(page, width)
        assert page.evaluate(OVERFLOWING) == [], width
    expect(headings).to_be_visible()
    expect(page.locator("td.empty").last).to_be_hidden()  # in the list that 17 columns become

    # Print lays the page out anew, and draws no chart again.
    page.evaluate("removeEventListener('resize', drawAll)")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4, "height": 900})
    assert page.evaluate(OVERFLOWING) == []
    expect(headings).to_be_visible()
