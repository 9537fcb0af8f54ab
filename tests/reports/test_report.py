import csv
import io
import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from curve_files import RATES, foreign, ours, save, stored_run
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from compressai_runner.cli import main
from compressai_runner.reports import paper
from compressai_runner.reports.report import report
from compressai_runner.reports.styles import styles

NAMES = ["<script>alert(1)</script>", "50%_a&b", "=SUM(1)", r"$x$ $\oops$", "_[a](b)|'<b>c λ"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

# The cells and legend entries that reach beyond the screen, or beyond their chart.
CUT_OFF = """[...document.querySelectorAll("td, .legendtext")].filter(each => {
    const own = each.getBoundingClientRect();
    const room = each.closest(".chart, .card").getBoundingClientRect();
    return own.right > Math.min(room.right, innerWidth) || own.bottom > room.bottom + 1;
}).map(each => each.textContent)"""


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A report in which curve n needs 10 (n + 1)% fewer bits than the anchor, on average."""
    root = tmp_path_factory.mktemp("hostile")
    costs = {"complexity": {"parameters": 5_075_843, "kmacs_decoder": 43.5}, "device": "cpu"}
    files = [
        ours(
            root / f"{n}.json",
            [0.9 - n / 10 + change for change in (0.02, -0.02, 0, 0.01, -0.01)],
            names=NAMES,
            name=name,
            points=[costs] * 4,
        )
        for n, name in enumerate(NAMES)
    ]
    report(files, ours(root / "base.json", [1] * 5, name="</script>"), root / "out")
    return root / "out"


@pytest.mark.slow
def test_the_page_draws_offline_and_shows_names_as_text(hostile):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("install Chromium to test the page")
    shutil.copy(hostile / "index.html", "alone.html")
    address, faults = Path("alone.html").resolve().as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
        page.on("request", lambda request: request.url == address or faults.append(request.url))
        page.on("console", lambda line: faults.append(line.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append("a script ran"), dialog.dismiss()))
        page.goto(address)

        curves = page.locator(".chart").first
        expect(curves.locator(".legendtext")).to_have_text([*NAMES, "</script>"])
        expect(curves.locator(".scatterlayer path.point")).to_have_count(24)
        curves.locator(".scatterlayer path.point").nth(3).hover(force=True)
        expect(curves.locator(".hovertext")).to_contain_text(NAMES[0])
        expect(curves.locator(".hovertext")).to_contain_text("PSNR (dB): 38")
        curves.locator(".legendtoggle").first.click()
        expect(curves.locator(".scatterlayer path.point")).to_have_count(20)
        expect(page.locator(".chart").nth(2).locator(".scatterlayer path.point")).to_have_count(5)

        rows = page.locator("table").first.locator("tbody tr")
        expect(rows.locator("td:nth-child(1)")).to_have_text(NAMES)
        expect(rows.locator("td:nth-child(3)")).to_have_text([f"-{n}0.00" for n in range(1, 6)])
        ranked = page.locator(".sides").first.locator("figcaption b")
        expect(ranked).to_have_text([NAMES[n] for n in (1, 4, 2, 0, 3)])
        for link in page.locator("main a").all():
            assert (hostile / link.get_attribute("href")).is_file()

        page.set_viewport_size({"width": 380, "height": 800})
        expect(curves.locator("svg").first).to_have_attribute("width", re.compile(r"^3\d\d"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 380

        phone = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
        page = browser.new_page(**phone, color_scheme="dark", offline=True)
        page.goto(address)
        page.evaluate("drawing")
        curves = page.locator(".chart").first
        assert page.evaluate(CUT_OFF) == []
        assert np.median(Image.open(io.BytesIO(curves.screenshot())).convert("L")) < 50
        page.evaluate("scrollTo(0, 0)")
        touch, middle = page.context.new_cdp_session(page), curves.bounding_box()["y"] + 180
        for kind, up in [("touchStart", 0), *(("touchMove", n) for n in range(20, 160, 20))]:
            finger = [{"x": 180, "y": middle - up}]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": finger})
        expect(page.locator("h1")).not_to_be_in_viewport()
        browser.close()
    assert faults == []


def test_names_stay_text_in_markdown_and_csv(hostile):
    (file,) = hostile.glob("tables/*bd-rate*.md")
    markdown_it = pytest.importorskip("markdown_it")
    text = file.read_text(encoding="utf-8")
    cells = [t.children for t in markdown_it.MarkdownIt().enable("table").parse(text) if t.children]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert set(NAMES) <= {cell[0].content for cell in cells}

    rows = table(file.with_suffix(".csv"))
    assert [row["Curve"] for row in rows] == [*NAMES[:2], "'=SUM(1)", *NAMES[3:]]
    assert float(rows[0]["BD-rate (%)"]) == pytest.approx(-10)
    assert -12 < float(rows[0]["Its 95% interval, from"]) < -10
    assert table(next(hostile.glob("tables/*complexity.csv")))[0]["Parameters (M)"] == "5.075843"


def test_figures_are_vector_pdfs_a_column_wide_with_truetype_fonts(hostile):
    files = list(hostile.glob("figures/*.pdf"))
    assert len(files) == 3  # the curves, and BD-rate against time and against kMACs
    for content in map(Path.read_bytes, files):
        assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", content)[1]) == pytest.approx(
            3.4 * 72
        )
        assert b"/FontFile2" in content
        assert b"/Type3" not in content and b"/Subtype /Image" not in content


@pytest.mark.parametrize(("results", "anchors"), [(2, 1), (1, 3), (8, 0), (6, 2), (9, 3)])
def test_no_two_curves_look_alike_even_in_gray(results, anchors):
    colours, markers, _ = zip(*styles(results, anchors), strict=True)
    grays = sorted(Image.new("RGB", (1, 1), c).convert("L").getpixel((0, 0)) for c in colours)
    assert len({*markers}) == results + anchors
    assert min(b - a for a, b in itertools.pairwise(grays)) > 120 / (results + anchors)
    own = Image.new("RGB", (1, 1), colours[0]).convert("L").getpixel((0, 0))
    assert own < 140, "the author's own curve is not pale"


def test_a_long_legend_does_not_squeeze_the_plot_and_the_axes_take_the_users_ranges(monkeypatch):
    drawn, savefig = [], paper.Figure.savefig
    monkeypatch.setattr(
        paper.Figure, "savefig", lambda f, *a, **k: drawn.append(f) or savefig(f, *a, **k)
    )
    files = [
        foreign(f"a rather long name, number {n}.json", psnr=[28 + n, 39, 42, 50]) for n in range(8)
    ]
    report(files[:1], None, "out")
    flags = ["--rate-range", "0.2:0.9", "--quality-range", "30,45", "--inset", "0.25:0.5"]
    assert main(["report", *files, "--out", "out", *flags]) == 0
    one, eight = (figure.axes[0] for figure in drawn)
    heights = [axes.get_position().height * axes.figure.get_figheight() for axes in (one, eight)]
    assert heights[1] == pytest.approx(heights[0], rel=0.04)
    assert (eight.get_xlim(), eight.get_ylim()) == ((0.2, 0.9), (30, 45))
    (inset,) = eight.child_axes
    assert inset.get_xlim() == (0.25, 0.5) and inset.get_ylim() == pytest.approx((39, 42), abs=0.3)
    (file,) = Path("out/figures").glob("*curve-*number-7.csv")
    assert file.read_text() == "bpp,psnr-rgb\n0.1,35.0\n0.25,39.0\n0.5,42.0\n1.0,50.0\n"
    for bad in ("--inset=1:0.5", "--quality-range=lpips=0:1"):
        assert main(["report", *files, "--out", "out", bad]) == 2


def test_a_curve_of_other_images_gets_no_bd_rate_and_one_of_unknown_images_is_marked():
    files = [foreign("kodak.json"), foreign("b.json", name="Mine on CLIC"), foreign("c.json")]
    for other, expected in ((files[2], ["kodak", "c (images unknown)"]), (files[1], ["kodak"])):
        page = report([files[0], other], "vtm", "out").read_text(encoding="utf-8")
        (file,) = Path("out/tables").glob("*bd-rate*.csv")
        assert [row["Curve"] for row in table(file)] == expected
    assert "<h2>CLIC" in page and "vtm is left out here" in page


def test_a_result_without_a_metric_and_images_without_a_bd_rate_are_listed_with_the_reason():
    content = json.loads(Path(ours("b.json", [0.9] * 3)).read_text())
    content["images"][-1]["psnr-rgb"] = 20
    files = save("b.json", content), save("c.json", {"bpp": RATES, "ms-ssim": [9, 12, 15, 18]})
    page = report(files, ours("a.json"), "out").read_text(encoding="utf-8")
    assert "<b>2.png</b>b is not monotonic: PSNR is 35 at a rate of 0.45, and 20 at 0.9." in page
    assert "c (images unknown) has no PSNR" in page


def test_each_set_of_images_gets_a_section_with_its_own_anchors(capsys):
    results = [foreign("kodak/a.json"), foreign("tecnick/a.json"), "elic"]
    assert main(["report", *results, "--anchor", "vtm", "--anchor", "bpg", "--out", "out"]) == 0
    assert "bpg is left out" in capsys.readouterr().err
    kodak, tecnick = (table(f"out/tables/{s}-bd-rate-psnr-rgb.csv") for s in ("kodak", "tecnick"))
    pairs = [(r["Curve"].split()[0], r["Anchor"].split()[0]) for r in (*kodak, *tecnick)]
    assert (kodak[1]["Curve"], kodak[1]["Anchor"]) == ("ELIC (published)", "VTM (published)")
    assert pairs == [("a", "VTM"), ("ELIC", "VTM"), ("a", "BPG"), ("ELIC", "BPG"), ("a", "VTM")]
    assert float(kodak[1]["BD-rate (%)"]) == pytest.approx(-7.024, abs=5e-4)
    assert kodak[0]["BD-rate (%)"] != tecnick[0]["BD-rate (%)"]


def test_an_anchor_that_fits_no_result_is_refused_and_nothing_is_written():
    assert main(["report", ours("a.json"), "--anchor", "vtm", "--out", "out"]) == 2
    assert not Path("out").exists()


def test_runs_are_labelled_by_their_keys_and_a_lone_estimate_says_what_it_is():
    for n, factor in ((8, 1), (16, 0.8)):
        for rate in RATES:
            stored_run(
                f"runs/{n}/{rate}", {"model": {"N": n}, "task": {"lmbda": rate}}, rate, factor
            )
    ours("guess.json", rates=[0.3], protocol={"rate": "estimate"})
    page = report(["runs", "guess.json"], None, "out").read_text(encoding="utf-8")
    rows = table("out/tables/infer-bd-rate-psnr-rgb.csv")
    assert [row["Curve"] for row in rows] == ["model.N=8", "guess (estimate)"]
    assert rows[0]["Anchor"] == "model.N=16" and float(rows[0]["BD-rate (%)"]) == pytest.approx(25)
    gap = float(rows[1]["Rate gap of a single point (%)"])  # it counts no header, so ours is 0.9
    assert rows[1]["BD-rate (%)"] == "" and gap == pytest.approx(25)
    assert '"name": "guess (estimate)"' in page and "0.300 bpp (estimate)" in page


def test_curves_of_one_name_are_told_apart_and_an_anchor_is_not_its_own_test():
    files = [foreign(f"{n}.json", psnr=[28, 31, 34, 38 + n], name="m") for n in range(3)]
    report(files, files[1], "out")
    rows = table(next(Path("out/tables").glob("*bd-rate*.csv")))
    assert [(r["Curve"], r["Anchor"]) for r in rows] == [
        (f"m ({n}.json)", "m (1.json)") for n in "02"
    ]


@pytest.mark.slow
def test_names_in_any_script_or_none_do_not_stop_a_report(recwarn):
    names = ["caf\udce9.png", "图像.png", "a\nb\0"]
    files = [ours(f"{n}.json", [1 - n / 9] * 3, names, name=name) for n, name in enumerate(names)]
    assert "图像.png" in report(files, None, "out").read_text(encoding="utf-8")
    assert len(next(Path("out/tables").glob("*curves.md")).read_bytes().splitlines()) == 2 + 3
    assert not [each for each in recwarn if each.category is UserWarning]


def test_a_report_replaces_an_earlier_report_and_nothing_else(capsys):
    Path("site").mkdir()
    Path("site/index.html").write_text("mine")
    for out, said in (("site", "is not a report"), ("site/index.html", "in the way of a folder")):
        assert main(["report", "elic", "--out", out]) == 2
        assert said in capsys.readouterr().err
    assert [file.read_text() for file in Path("site").iterdir()] == ["mine"]

    report("elic", "vtm", "out")
    Path("out/tables/notes.md").write_text("mine")
    report(foreign("tecnick.json"), "vtm", "out", force=True)
    assert Path("out/tables/notes.md").exists() and not list(Path("out").rglob("kodak*"))
    Path("out/tables/kodak-points.tex").write_text("mine")
    assert main(["report", "elic", "tecnick.json", "--out", "out"]) == 2
    assert Path("out/tables/kodak-points.tex").read_text() == "mine"
