"""Compiles the tables with pdfLaTeX, and measures them."""

import re
import shutil
from pathlib import Path

import pytest
from curve_files import RATES, ours
from helpers import run

from compressai_runner import report
from compressai_runner.reports import report as reporting
from compressai_runner.reports.latex import latex
from compressai_runner.reports.latex_text import escaped
from compressai_runner.reports.tables import CURVE, Column, Table

pytestmark = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX and booktabs")

NAMES = [
    "Δ-prior, λ∈{1,2} → é ß 2² 图像 Жук",
    r"[50%_a&b] $\oops$ ^^M~<c>|",
    "model.type=cheng2020-anchor-checkerboard, callbacks.ema.decay=0.999",
    "W" * 70,
]


def compiled(body, preamble=""):
    """Return pdfLaTeX's log, for a document with no package but booktabs."""
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}{preamble}\begin{{document}}"
    Path("paper.tex").write_text(f"{document}\n{body}\n\\end{{document}}", "utf-8")
    done = run(["pdflatex", "-no-shell-escape", "-interaction=batchmode", "-draftmode", "paper"])
    log = Path("paper.log").read_text("latin-1")
    assert done.returncode == 0 and "Missing character" not in log, log[-1500:]
    return log


def widths(files):
    lines = (
        rf"\setbox0\hbox{{\input{{{file}}}\unskip}}\typeout{{width \the\wd0}}" for file in files
    )
    found = re.findall(r"width ([\d.]+)pt", compiled("\n".join(lines)))
    return dict(zip(files, map(float, found), strict=True))


@pytest.mark.slow
def test_each_table_compiles_and_fits_a_column_or_the_page():
    costs = {"parameters": 55_075_843, "kmacs_encoder": 1043.5, "kmacs_decoder": 1043.5}
    files = [
        ours(
            f"{n}-{seed}.json",
            [1 + 3 * n + seed / 50, 1 + n, 1],
            name=name,
            points=[
                {"complexity": costs, "device": "cuda:0 (NVIDIA H100 80GB HBM3)"}
                | {"config": {"seed": seed, "task": {"lmbda": rate}, "model": {"type": name}}}
                for rate in RATES
            ],
        )
        for n, name in enumerate(NAMES)
        for seed in range(2)
    ]
    report([*files, ours("point.json", rates=[0.3])], ours("x.json", name=NAMES[2] * 2), "out")
    found = widths(sorted(Path("out/tables").glob("*.tex")))
    assert len(found) == 10
    for file, width in found.items():
        assert 100 < width <= (237 if "compact" in file.name else 496), file


@pytest.mark.slow
def test_the_compact_bd_rate_table_has_a_row_for_each_curve_and_a_column_for_each_anchor(
    monkeypatch,
):
    monkeypatch.setattr(reporting, "pdf", lambda chart: b"")
    names = [f"{NAMES[2]}, model.N={n}" for n in range(5)]
    files = [ours(f"{n}.json", [(n + 1) / 10] * 5, name=name) for n, name in enumerate(names)]
    factors = {"VTM (published)": 1, "WebP (measured)": 2, "bmshj2018-hyperprior (published)": 4}
    anchors = [ours(f"a{k}.json", [k] * 5, name=name) for name, k in factors.items()]
    report(files, anchors, "out")
    (file,) = Path("out/tables").glob("*bd-rate*-compact.tex")
    heading, body = file.read_text().split(r"\midrule")
    assert re.findall(r"VTM|WebP|bmshj2018-", heading.split("toprule")[1]) == [
        "VTM",
        "WebP",
        "bmshj2018-",
    ]
    assert [re.findall(r"\$(.+?)\$", row) for row in body.strip().splitlines()[:5]] == [
        [f"{10 * (n + 1) / k - 100:.2f}" for k in factors.values()] for n in range(5)
    ]
    log = compiled(rf"\setbox0\hbox{{\input{{{file}}}}}\typeout{{\the\wd0,\the\ht0,\the\dp0}}")
    width, *heights = map(float, re.search(r"(\S+)pt,(\S+)pt,(\S+)pt", log).groups())
    assert width <= 237 and sum(heights) < 400  # a page has about 640

    report(files, anchors[0], "out")
    assert "$-90.00$ & $-90.00$ to $-90.00$" in file.read_text(), "one leaves room for intervals"


def test_columns_that_cannot_fit_go_on_below_and_none_is_lost():
    columns = [CURVE, *(Column(f"Metric{n}", ".4f", "compact") for n in range(14))]
    table = Table("t", "Many", columns, [["mine", *(100.0 + n for n in range(14))]], [])
    Path("t.tex").write_text(text := latex(table, compact=True))
    assert widths(["t.tex"])["t.tex"] <= 237
    assert re.findall(r"\$(1\d\d)", text) == [str(100 + n) for n in range(14)]


def test_any_character_compiles_and_the_usual_ones_print_as_themselves():
    blocks = (range(0x500), range(0x2000, 0x2330), range(0x2600, 0x2720), (0x4E00, 0xDCE9, 0x1F600))
    compiled("\n\n".join(escaped(f"a{chr(code)}b") for block in blocks for code in block))
    assert escaped("Δλ∈é 50%_a&b") == r"$\Delta$$\lambda$$\in$\'{e} 50\%\_a\&b"
    assert escaped("a--b!`") == "a-{}-b!{}`", "no ligatures"
    assert escaped(r"$x\y<[") == r"\$x\textbackslash{}y\textless{}{[}"
