"""Curves as people keep them. Each file is of one curve, so the right reading is known."""

import json
from pathlib import Path

import openpyxl
import pytest
from curve_files import foreign, save
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner import InputError, bd_rate
from compressai_runner.curves.named import read_curves
from compressai_runner.curves.read.headings import Columns
from compressai_runner.support.files import decoded_text

POINTS = [(0.125, 29.113), (0.25, 31.5), (1.125, 36.75)]
RATES, PSNRS = zip(*POINTS, strict=True)
OTHERS = [(0.2, 28.0), (0.4, 33.25)]


def rows(pattern, points=POINTS, comma=False):
    """Fill in the rate `r`, the PSNR `q` and the number `n` of each point."""
    shown = [[str(value).replace(".", "," if comma else ".") for value in p] for p in points]
    return "".join(pattern.format(r=r, q=q, n=n) + "\n" for n, (r, q) in enumerate(shown, 1))


def read(text, columns=None, name="a.txt", encoding="utf-8"):
    Path(name).write_text(text, encoding, newline="\r\n")
    return {c.name: c.pairs("psnr-rgb") for c in read_curves([name], Columns(columns))}


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "bpp,psnr\n" + rows("{r},{q}"),
        "Y\tPSNR (dB)\tBits per pixel\n" + rows("{n}\t{q}\t{r}", POINTS[::-1]),
        "Größe auf Testbildern;;\n;;\nStufe;Rate (bpp);PSNR [dB]\n"
        + rows("{n};{r};{q}", comma=True),
        'bpp,"PSNR,\ndB"\n' + rows('"{r}","{q}"', comma=True),
        "level   rate [bpp]   avg. PSNR (dB)\n" + rows("q{n}   {r}   {q} dB") + "Mean   0.5   32\n",
        "bpp PSNR (dB)\n" + rows("{r} {q}", comma=True),
        "# qp bpp psnr\n" + rows("{n} {r} {q}") + "# 4 2.0 41.0\n",
        "# The first column has bits per pixel.\n# The second has PSNR/RGB.\n" + rows("{r}, {q}"),
        "| bpp | psnr |\n|---|---|\n" + rows("| {r} | {q} |"),
        "bpp & PSNR \\\\\n\\midrule\n" + rows("{r} & {q} \\\\") + "\\bottomrule\n",
        "bpp = [0.125, 0.25, 1.125]\npsnr = [29.113, 31.5, 36.75]\n",
        "bpp,psnr\n" + rows("{r},{q}", POINTS[:2]) + "bpp,psnr\n" + rows("{r},{q}", POINTS[2:]),
        "model,bpp,psnr\n" + rows("Mine (2024 12),{r},{q}"),
        "bpp_y,bpp_z,bpp,psnr_std,psnr\n" + rows("0.1,0.01,{r},2.5,{q}"),
        "real bpp,est bpp,psnr,PSNR-HVS\n" + rows("{r},7,{q},50.5"),
        "lambda,bpp,PSNR\n" + rows("0.0{n},{r},{q} ± 0.1"),
        "bpp,psnr\n" + rows("{r},{q}", [POINTS[0], POINTS[2], POINTS[1]]),
        "ELIC, on Kodak\nbpp,psnr\n" + rows("{r},{q}") + "Source: the paper\n",
        "bpp & psnr \\\\ \\hline\n" + rows("\\textbf{{{r}}} & ${q} \\pm 0.1$ \\\\ \\hline"),
        "| bpp | psnr |\n| 0.125 | 29.113 |\n| .25 | 31.5 |\n| **1.125** | **36.75** |\n",
        "qp,bpp,psnr\n" + rows("{n},{r},{q}") + "Mean value,0.5,32\nStd. dev.,0.5,3.9\n",
        "qp,bpp,psnr\n1,0.125,29.113\n2,,\n3,0.25,31.5\n4,nan,nan\n5,1.125,36.75\n",
        "qp,bpp,psnr,bpp_std,psnr_std\n" + rows("{n},{r},{q},0.01,0.1"),
        json.dumps({"bpp": RATES, "psnr": PSNRS, "bpp_side": PSNRS, "lpips_net": "alex"}),
        json.dumps({"bpp": RATES, "psnr": PSNRS, "i_bpp": PSNRS, "i_psnr": PSNRS, "fid": 9.5}),
        "Rate,PSNR\nbpp,dB\n" + rows("{r},{q}"),
        "bpp,PSNR,\n,Y,RGB\n" + rows("{r},4{n}.5,{q}"),
        ",Y,RGB\nbpp,PSNR,PSNR\n" + rows("{r},4{n}.5,{q}"),
        "lambda,seed,bpp,psnr\n" + rows("0.0{n},1{n},{r},{q}"),
        json.dumps({"bpp": RATES, "psnr": PSNRS, "file": ["a", "b", "c"]}),
        json.dumps(
            {
                k: {"bpp": r, "psnr": q}
                for k, (r, q) in zip(["low", "mid", "high"], POINTS, strict=True)
            }
        ),
        json.dumps([{"bpp": str(r), "PSNR": str(q)} for r, q in POINTS]),
        json.dumps({f"q{n}": {"BPP": r, "psnr": q} for n, (r, q) in enumerate(POINTS)}),
        json.dumps({"results": [{"lambda": r, "bpp": r, "psnr": q} for r, q in POINTS]}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_curve_is_read_in_any_layout(text, encoding):
    assert list(read(text, encoding=encoding).values()) == [POINTS]


@pytest.mark.parametrize(
    "text",
    [
        "Method,bpp,psnr\n" + rows("My codec,{r},{q}") + "VTM,0.2,28\nvtm,0.4,33.25",
        "Method;bpp;psnr\nMy codec" + rows(";{r};{q}") + "VTM" + rows(";{r};{q}", OTHERS),
        "My codec\nbpp,psnr\n" + rows("{r},{q}") + "\nVTM\nbpp,psnr\n" + rows("{r},{q}", OTHERS),
        "bpp psnr\n# My codec\n" + rows("{r} {q}") + "# VTM\n" + rows("{r} {q}", OTHERS),
        "My codec,,VTM,\nbpp,psnr,bpp,psnr\n.125,29.113,.2,28\n.25,31.5,.4,33.25\n1.125,36.75,,\n",
        "My codec,,,VTM,,\nlambda,bpp,psnr,QP,bpp,psnr\n"
        "1,.125,29.113,37,.2,28\n2,.25,31.5,32,.4,33.25\n3,1.125,36.75,,,\n",
        "bpp,psnr,bpp,psnr\nMy codec,My codec,VTM,VTM\n"
        ".125,29.113,.2,28\n.25,31.5,.4,33.25\n1.125,36.75,,\n",
        "Method,Rate,PSNR\n,bpp,dB\n" + rows("My codec,{r},{q}") + rows("VTM,{r},{q}", OTHERS),
        "name,bpp,psnr\n" + rows("My codec,{r},{q}") + "VTM,-,-\n" + rows(",{r},{q}", OTHERS),
        "My codec\nbpp,.125,.25,1.125\npsnr,29.113,31.5,36.75\nVTM\nbpp,.2,.4\npsnr,28,33.25\n",
        json.dumps(
            {
                name: {"bpp": [r for r, _ in points], "psnr": [q for _, q in points]}
                for name, points in (("My codec", POINTS), ("VTM", OTHERS))
            }
        ),
    ],
)
def test_several_codecs_in_one_file_are_told_apart_and_chosen_by_name(text):
    assert read(text) == {"My codec": POINTS, "VTM": OTHERS}
    files = [foreign(f"{n}.json", *zip(*p, strict=True)) for n, p in enumerate((OTHERS, POINTS))]
    assert bd_rate("a.txt@vtm", "a.txt@My codec").rate == bd_rate(*files).rate


@pytest.mark.parametrize("names", [("concat", "sum"), ("attention", "none"), ("q1", "q2")])
def test_any_word_can_name_a_curve(names):
    lines = rows(names[0] + ",{r},{q}") + rows(names[1] + ",{r},{q}", OTHERS)
    expected = dict(zip(names, (POINTS, OTHERS), strict=True))
    assert read("variant,bpp,psnr\n" + lines) == expected
    with pytest.raises(InputError, match="a curve for each `arch`"):
        read("arch,bpp,psnr\n" + lines)
    assert read("arch,bpp,psnr\n" + lines, "arch=codec") == expected


def test_the_names_of_runs_are_not_taken_apart(capsys):
    text = "name,bpp,psnr\n" + rows("wide_q{n}_seed0,{r},{q}")
    assert read(text) == {f"wide_q{n}_seed0": [point] for n, point in enumerate(POINTS, 1)}
    assert "--columns name=-" in capsys.readouterr().err
    assert read(text, "name=-") == {"a": POINTS}
    with pytest.raises(InputError, match="its rates start again"):
        read(text + rows("deep_q{n}_seed0,{r}1,{q}"), "name=-")


def test_a_row_is_dropped_only_if_it_is_labelled_as_a_summary():
    mean = (0.5, 32.454)
    lines = "q,bpp,psnr\n" + rows("{n},{r},{q}")
    assert read(lines + "Average,0.5,32.454") == {"a": POINTS}
    assert read(lines + "2.5,0.5,32.454") == {"a": sorted([*POINTS, mean])}
    assert read(lines + "max,2,40") == {"a": [*POINTS, (2, 40)]}
    with pytest.raises(InputError, match="its last row, `mean`, may sum up the others"):
        read("variant,bpp,psnr\n" + rows("max,{r},{q}") + "mean,0.5,32.454")
    for last, word in (
        ("Mittel,0.5,32.454", "mean"),
        (",0.5,32.454", "mean"),
        (",1.5,97.4", "sum"),
    ):
        with pytest.raises(InputError, match=f"is the {word} of the others"):
            read(lines + last)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp932", "提案手法の結果"),
        ("cp932", "画質、レート"),
        ("utf-8", "Größe↑"),
    ],
)
def test_names_survive_the_encoding_in_which_a_file_was_saved(encoding, name):
    table = "codec,bpp,psnr\n" + rows(name + ",{r},{q}")
    lists = json.dumps({"name": name, "bpp": RATES, "psnr": PSNRS}, ensure_ascii=False)
    assert read(table, encoding=encoding) == read(lists, encoding=encoding) == {name: POINTS}


@given(st.text(min_size=1).filter(lambda text: text.isprintable()))
def test_any_text_in_utf_8_is_read_as_that(text):
    assert decoded_text(text.encode(), Path("a.txt")) == text


@pytest.mark.parametrize(
    "text",
    [
        ",Kodak,,CLIC,\nmethod,bpp,psnr,bpp,psnr\n{beside}",
        "Kodak\nA\nbpp,psnr\n{a}B\n{b}CLIC\nA\nbpp,psnr\n{a}B\nbpp,psnr\n{b}",
    ],
)
def test_several_codecs_on_several_sets_each_keep_their_images(text):
    beside = rows("A,{r},{q},{r},{q}") + rows("B,{r},{q},{r},{q}", OTHERS)
    Path("a.csv").write_text(
        text.format(beside=beside, a=rows("{r},{q}"), b=rows("{r},{q}", OTHERS))
    )
    found = {(c.name, c.images.title): c.pairs("psnr-rgb") for c in read_curves(["a.csv"])}
    curves = {"A": POINTS, "B": OTHERS}
    assert found == {(n, s): curves[n] for n in curves for s in ("Kodak", "CLIC")}


@pytest.mark.parametrize(
    ("title", "images"),
    [
        ("Ours (pretrained) on CLIC", "CLIC"),
        ("finetuned_clic", "CLIC"),
        ("pretrained_kodak", "Kodak"),
        ("Kodak, trained on DIV2K and CLIC", "Kodak"),
        ("Kodak. Training set: ImageNet", "Kodak"),
        ("Trained for 2M steps on COCO, tested on Tecnick", "Tecnick"),
        ("train_div2k_test_kodak", "Kodak"),
        ("classic, on Kodak", "Kodak"),
    ],
)
def test_a_title_names_the_test_images_and_not_the_training_images(title, images):
    file = save("a.json", {"name": title, "bpp": RATES, "psnr": PSNRS})
    assert read_curves([file])[0].images.title == images


def test_a_tables_seeds_are_matched_by_their_setting_and_an_anchor_has_none():
    def curves(text):
        Path("a.csv").write_text("codec,seed,qp,bpp,psnr\n" + text)
        return {c.name: (len(c.seeds), c.pairs("psnr-rgb")) for c in read_curves(["a.csv"])}

    higher = [(rate, psnr + 1) for rate, psnr in POINTS]
    mean = [(rate, pytest.approx(psnr + 0.5)) for rate, psnr in POINTS]
    both = rows("A,1,{n},{r},{q}") + rows("A,2,{n},{r},{q}", higher)
    assert curves(both + rows("VTM,,{n},{r},{q}", OTHERS)) == {"A": (2, mean), "VTM": (0, OTHERS)}
    assert not read_curves(["a.csv@VTM"])[0].seed
    summed = both.replace("A,2,1", "A,mean,1,.125,29.6\nA,std,1,.01,.5\nA,2,1")
    assert curves(summed) == {"A": (2, mean)}
    gaps = "A,0,1,.125,29.113\nA,0,2,.25,31.5\nA,1,2,.25,31.5\nA,1,3,1.125,36.75\n"
    assert curves(gaps) == {"A, seed=0": (0, POINTS[:2]), "A, seed=1": (0, POINTS[1:])}


def test_a_sets_name_does_not_pass_to_a_table_with_another_title():
    table = "bpp,psnr\n" + rows("{r},{q}")
    Path("a.csv").write_text(f"Kodak\n{table}Screens\n{table}")
    assert [curve.images.standard for curve in read_curves(["a.csv"])] == ["kodak", None]


def test_remarks_do_not_split_a_curve():
    points = [(0.1, 28.0), *POINTS]
    text = rows("{n},{r},{q},A100", points[:2]) + rows("1{n},{r},{q},V100", points[2:])
    assert read("qp,bpp,psnr,gpu\n" + text) == {"a": points}


def test_a_workbook_gives_a_curve_for_each_sheet_that_has_one():
    book = openpyxl.Workbook()
    book.active.append(["Notes", 2026, 12])
    for title, points in (("Mine", POINTS), ("VTM", OTHERS)):
        sheet = book.create_sheet(title)
        for row in (["On Kodak"], [], [None, "Bpp", "PSNR (dB)"], *([None, *p] for p in points)):
            sheet.append(row)
    book.save("a.xlsx")
    found = {c.name: (c.images.standard, c.pairs("psnr-rgb")) for c in read_curves(["a.xlsx"])}
    assert found == {"Mine": ("kodak", POINTS), "VTM": ("kodak", OTHERS)}
    Path("a.xlsx").write_bytes(Path("a.xlsx").read_bytes()[:900])
    with pytest.raises(InputError, match=r"a\.xlsx is not an \.xlsx workbook"):
        read_curves(["a.xlsx"])


@pytest.mark.parametrize(
    ("text", "cause", "columns"),
    [
        (rows("{q},{r}"), "does not say what they hold", "psnr,bpp"),
        ("# PSNR against bpp\n" + rows("{r} {q}"), "does not say what they hold", "bpp,psnr"),
        ("a,b,c\n" + rows("{n},{r},{q}"), "it has 3 columns", "-,bpp,psnr"),
        ("Rate,PSNR\n" + rows("{r},{q}"), "--columns a.txt:Rate=UNIT", "rate=bpp"),
        ("bpp,score\n" + rows("{r},{q}"), "has no PSNR. It has: score", "score=psnr"),
        ("real bpp,bpp,psnr\n" + rows("{r},7,{q}"), "two lists that mean `bpp`", "bpp=-"),
        ("bpp,psnr,psnr_rgb\n" + rows("{r},7,{q}"), "two lists that mean `psnr-rgb`", "psnr=-"),
        ("bpp_loss,psnr\n" + rows("{r},{q}"), "plainly the whole rate", "bpp_loss=bpp"),
        ("seed,bpp,psnr\n" + rows("{n},{r},{q}"), "another seed on each row", "seed=-"),
        ("  bpp psnr\n" + rows("{n} {r} {q}"), "If a heading is missing", "a.txt:-,bpp,psnr"),
        (json.dumps(POINTS), "does not say what they are", "bpp,psnr"),
    ],
)
def test_ambiguous_columns_get_a_message_and_a_flag_settles_them(text, cause, columns):
    Path("a.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        bd_rate(foreign("b.json"), "a.txt")
    assert read(text, columns) == {"a": POINTS}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("bpp,psnr\n0.1,29\n0.2,3l.5\n0.4,35", "line 3: `psnr` must hold plain numbers"),
        ("bpp,psnr\n0.1,29\n,31.5\n0.4,35", "line 3: every `bpp` must be"),
        ("bpp,psnr\n0.1,29\n0.2|31.5\n0.4,35", "line 3: `bpp` must hold plain numbers"),
        ("bpp,psnr\n" + rows("{r},{q}", comma=True), "more numbers than headings"),
        ("bpp;psnr\n0,1;29\n0.2;31", "all with the same decimal mark"),
        ("kbps;psnr\n1,200;29\n2,400;31", "may group thousands"),
        ("image,bpp,psnr\n" + rows("im{n},{r},{q}"), "a row for each image"),
        ("N,qp,bpp,psnr\n8,1,.1,29\n8,2,.3,33\n9,1,.2,30\n9,2,.4,35", "a curve for each `N`"),
        ("N,bpp,psnr\n" + rows("8,{r},{q}") + rows("9,{r}1,{q}"), "a curve for each `N`"),
        (
            "id,N,qp,bpp,psnr\n" + rows("run{n},8,{n},{r},{q}") + rows("run1{n},9,{n},{r}1,{q}"),
            "a curve for each `N`",
        ),
        (
            "N,seed,qp,bpp,psnr\n" + rows("8,0,{n},{r},{q}") + rows("9,1,{n},{r}1,{q}"),
            "a curve for each `N`",
        ),
        (
            json.dumps(
                [{"config": {"N": n}, "bpp": r * n, "psnr": q} for r, q in POINTS for n in (2, 3)]
            ),
            "a curve for each `N`",
        ),
        ("qp,bpp,psnr\n" + rows("{n},{r},{q}") + rows("1{n},{r}1,{q}"), "its rates start again"),
        ("bpp,psnr\n" + rows("{r},{q}") + rows("{r}1,{q}"), "its rates start again"),
        ("name,bpp,psnr\n" + rows("kodim0{n}.png,{r},{q}"), "a row for each image"),
        ("codec qp bpp psnr ssim\nA 1 .1 29 .9\n  2 .2 31 .95", "line 3: it has 4 cells under 5"),
        ("bpp,psnr\n0.1,29\n~0.2,~31.5\n0.4,35", "line 3: `bpp` must hold plain numbers"),
        ("bpp_y,bpp_z,psnr\n" + rows("{r},0.01,{q}"), "plainly the whole rate"),
        ("Bitrate (kB/s),psnr\n" + rows("{r},{q}"), "plainly the whole rate"),
        ("bpp,MS-SSIM (%)\n0.1,91.5\n0.2,95.5", "from 0 to 1, or in dB"),
        ("bpp,psnr\n0.3,30\n0.1,33\n0.5,29\n0.2,35", "its quality does not follow its rate"),
        ("bpp,psnr,bpp,psnr\n" + rows("{r},{q},{r},{q}"), "each curve's name above"),
        ("A bpp,A PSNR,B bpp,B PSNR\n" + rows("{r},{q},{r},{q}"), "in a row above the headings"),
        ("Some words.", "holds no curve"),
        ("0.1,30\n" * 30_000, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_table_is_never_misread_in_silence(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_listed_columns_hold_for_a_first_row_that_lacks_a_figure():
    with pytest.raises(InputError, match="line 2: every `bpp` must be"):
        read("Rate,PSNR\n,29.113\n0.25,31.5\n", "a.txt:bpp,psnr")


def test_a_choice_of_columns_that_fits_no_file_is_refused():
    for columns, cause in (("bitrat=bpp", "no file has a column"), ("psnr,bpp", "fits no table")):
        with pytest.raises(InputError, match=cause):
            bd_rate("vtm", save("kodak.json", {"bpp": [1, 2], "psnr": [30, 35]}), columns=columns)


@given(
    points=st.dictionaries(st.floats(1e-3, 1e6), st.floats(5, 60), min_size=1, max_size=5),
    style=st.sampled_from(
        [("\t", ","), (";", ","), (" ", ","), (",", "."), (", ", "."), (" ", ".")]
    ),
)
def test_any_numbers_come_back_as_they_were_typed(points, style):
    typed = [[f"{value:.4f}" for value in point] for point in sorted(points.items())]
    lines = [style[0].join(cell.replace(".", style[1]) for cell in row) for row in typed]
    expected = sorted({(float(rate), float(quality)) for rate, quality in typed})
    assert read("\n".join([f"kbps{style[0]}psnr", *lines])) == {"a": expected}


def test_elics_points_give_the_same_figure_in_each_form_that_people_keep(outside_data):
    files = list((outside_data / "typed-curves").glob("*"))
    if not files:
        pytest.skip("the test data has no typed-curves")
    for file in files:
        columns = "bitrate=bpp" if "bitrate" in file.name else None
        found = bd_rate(outside_data / "curves/kodak/vtm.json", file, columns=columns)
        assert found.rate == pytest.approx(-7.0242, abs=5e-5), file
