import json
from pathlib import Path

import pytest
from curve_files import RATES, foreign, ours, save, stored_run

from compressai_runner import bd_rate
from compressai_runner.cli import main
from compressai_runner.curves.named import read_curves

PSNR = [29, 32, 35, 38]
PLAIN = {"results": {"bpp": RATES, "psnr-rgb": PSNR}}


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (PLAIN, "utf-8-sig"),
        (PLAIN, "utf-16"),
        (PLAIN["results"], "utf-8"),
        ({"Results": {"BPP": RATES[::-1], "PSNR (dB)": PSNR[::-1], "q": list("abcd")}}, "utf-8"),
        ({"results": {"bpp": [*RATES, 9], "psnr_rgb": [*PSNR, None], "ms-ssim": []}}, "utf-8"),
    ],
)
def test_a_curve_is_the_same_however_it_is_spelled_and_saved(content, encoding):
    Path("b.json").write_text(json.dumps(content, indent=2), encoding, newline="\r\n")
    expected = bd_rate(foreign("a.json"), save("plain.json", PLAIN)).rate
    assert bd_rate("a.json", "b.json").rate == expected < 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a result file in JSON"),
        pytest.param("[" * 100_000, "not a result file in JSON", id="deep"),
        ("[1]", "holds no curve"),
        ('{"bpp": [1, 2], "psnr": [30]}', "2 values of `bpp`, but 1 of `psnr-rgb`"),
        ('{"bpp": [0, 2], "psnr": [30, 31]}', "above 0"),
        ('{"bpp": [NaN, 2], "psnr": [30, 31]}', "above 0"),
        ('{"bpp": ["0,1x"], "psnr": [30]}', "plain numbers"),
        ('{"bpp": [1], "psnr": [30], "psnr-rgb": [31]}', "two lists"),
        ('{"bpp": [1], "psnr": [30], "bpp": [2]}', "`bpp` is there twice"),
        ('{"bpp": [1], "time": [30]}', "no measure of quality"),
        ('{"format_version": 2, "results": "laid out anew"}', "newer release"),
        ('{"format_version": 1, "results": {"bpp": 1, "psnr": 9}, "images": [{}]}', "images.0"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, cause, capsys):
    Path("bad.json").write_text(text)
    assert main(["bdrate", foreign("a.json"), "bad.json"]) == 2
    said = capsys.readouterr().err
    assert "bad.json" in said and cause in said


def test_a_huge_file_is_refused_unread(capsys):
    with open("huge.json", "wb") as file:
        file.truncate(2**40)
    assert main(["bdrate", "vtm", "huge.json"]) == 2
    assert main(["evaluate", "jpeg:5", "--data", "sample:test", "--out", "huge.json"]) == 2
    assert capsys.readouterr().err.count("huge.json") == 2


def config(lmbda, n=8, **more):
    return {"model": {"type": "mbt2018", "N": n}, "task": {"lmbda": lmbda}, "loggers": {}} | more


def test_runs_that_differ_only_in_lambda_are_one_curve_named_by_its_other_keys():
    for k, rate in enumerate(RATES):
        stored_run(f"runs/small/{k}", config(k, name=f"s{k}", log_every=k), rate)
        stored_run(f"runs/big/{k}", config(k, n=16, init_from=f"run{k}" if k else None), rate, 0.75)
    found = {curve.name: len(curve.points) for curve in read_curves(["runs", "runs/big/0"])}
    assert found == {"model.N=16": 4, "model.N=8": 4}
    assert bd_rate("runs/small", "runs/big").rate == pytest.approx(-25)


def test_a_curve_of_runs_is_named_after_its_study_or_its_runs_and_never_like_a_published_one():
    for k, rate in enumerate(RATES):
        stored_run(f"runs/deep/task.lmbda={k}", config(k), rate)
        stored_run(f"other/wide-q{k}", config(k, n=16), rate)
    save("runs/deep/study.json", {"format_version": 1, "sweep": {"task.lmbda": [0, 1, 2, 3]}})
    assert [curve.name for curve in read_curves(["runs"])] == ["deep"]
    assert [curve.name for curve in read_curves(["runs", "other"])] == ["deep", "wide-q"]


def test_runs_of_one_lambda_are_never_joined():
    for name, start in (("a", None), ("b", "x"), ("c", "x")):
        stored_run(f"runs/{name}", config(1, init_from=start), 0.3)
    assert [len(curve.points) for curve in read_curves(["runs"])] == [1, 1, 1]


def test_a_loaders_name_chooses_among_a_runs_results_and_jpeg_is_the_runs_own(capsys):
    for k, rate in enumerate(RATES):
        stored_run(f"runs/{k}", config(k), rate, 0.5)
        stored_run(f"runs/{k}", config(k), rate, 0.9, "infer_b", pixels="b")
    ours("runs/0/eval/references/infer/jpeg.json")
    ours("runs/2/eval/references/infer_b/jpeg.json", pixels="b")
    assert main(["bdrate", "jpeg", "runs"]) == 2
    assert "RUNS@LOADER" in capsys.readouterr().err
    assert bd_rate("jpeg", "runs@infer").rate == pytest.approx(-50)
    assert bd_rate("jpeg", "runs@infer_b").rate == pytest.approx(-10)
