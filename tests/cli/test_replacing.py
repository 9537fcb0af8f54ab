"""What each command may replace without `--force`. docs/evaluate/outputs.md has the rules."""

import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from coding import lively, photo, save
from curve_files import ours, stored_run
from helpers import Crash

from compressai_runner import evaluate, export, report
from compressai_runner.cli import main
from compressai_runner.codecs import exporting
from compressai_runner.reports import report as reporting
from compressai_runner.scoring.scorer import Scorer
from compressai_runner.support.errors import InputError

MODEL = "bmshj2018-factorized"
RELEASED = Path(__file__).parents[1] / "released"


def everything():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def crash(*_, **__):
    raise Crash


@pytest.fixture(autouse=True)
def images():
    for folder in ("these", "those"):
        Path(folder).mkdir()
    save(photo(200, 200), "these/a.png")
    save(photo(200, 200, top=90), "those/a.bmp")


@pytest.fixture
def bundle(untried_exports):
    torch.save(lively(MODEL).state_dict(), "w.pth")
    export(f"{MODEL}:w.pth", "b")


def test_a_bundle_is_replaced_only_by_one_that_decodes_its_files(bundle, monkeypatch):
    export(f"{MODEL}:w.pth", "b")
    torch.save(lively(MODEL, seed=1).state_dict(), "later.pth")
    before = everything()
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "try_bundle", crash)
        with pytest.raises(InputError, match="b is a bundle of other weights"):
            export(f"{MODEL}:later.pth", "b")
        with pytest.raises(InputError, match="another 'pad_multiple'"):
            export(f"{MODEL}:w.pth", "b", pad_multiple=128)
        with pytest.raises(InputError, match="is an input too"):
            export(f"{MODEL}:w.pth", "w.pth", force=True)
        for name in ("c.onnx", "c.tflite"):
            with pytest.raises(InputError, match=r"Name it c\.bundle"):
                export("b", name, force=True)
    assert everything() == before
    assert main(["export", f"{MODEL}:later.pth", "--out", "b", "--force"]) == 0
    assert Path("b").read_bytes() != before[Path("b")]


def test_an_earlier_releases_bundle_can_be_exported_again(untried_exports):
    shutil.copy(RELEASED / "a75febd/codec.bundle", "b")
    export(RELEASED / "a75febd/codec.bundle", "b")


def test_another_images_file_is_kept_and_nothing_new_is_written(bundle, capsys):
    save(photo(64, 64), "those/0.png")
    assert main(["encode", "b", "these", "coded"]) == main(["encode", "b", "those", "more"]) == 0
    assert main(["decode", "b", "coded", "back"]) == 0
    before = everything()
    assert main(["encode", "b", "those", "coded"]) == main(["decode", "b", "more", "back"]) == 2
    said = capsys.readouterr().err
    assert "coded/a.bin holds something else" in said and "back/a.png holds" in said
    assert everything() == before
    assert main(["encode", "b", "those", "coded", "--force"]) == 0
    assert Path("coded/a.bin").read_bytes() == Path("more/a.bin").read_bytes()


@pytest.mark.parametrize(
    ("source", "data", "metrics", "message"),
    [
        ("jpeg:20,50", "those", None, r"other images \(a.png\)"),
        ("jpeg:50", "these", None, r"a point of other weights or settings \(jpeg:20\)"),
        ("webp:20,50", "these", None, "a point of other"),
        ("jpeg:20,50", "these", ["psnr"], r"other metrics \(ms-ssim"),
    ],
)
def test_a_result_that_would_lose_something_is_refused_before_the_work(
    source, data, metrics, message, monkeypatch
):
    evaluate("jpeg:20,50", "these", "r.json", workers=1)
    before = everything()
    monkeypatch.setattr(Scorer, "score", crash)
    with pytest.raises(InputError, match=message):
        evaluate(source, data, "r.json", metrics=metrics, workers=1)
    assert everything() == before


def test_a_result_takes_more_points_images_and_metrics_and_the_same_weights_elsewhere(bundle):
    evaluate(f"{MODEL}:w.pth", "these", "r.json", metrics=["psnr"])
    shutil.copy("those/a.bmp", "these/b.bmp")
    evaluate(["b", "jpeg:50"], "these", "r.json", coder="own", workers=1)
    result = json.loads(Path("r.json").read_text())
    assert len(result["images"]) == 4 and all(result["results"]["ms-ssim-rgb"])
    torch.save(lively(MODEL, seed=1).state_dict(), "w.pth")
    with pytest.raises(InputError, match="other weights"):
        evaluate([f"{MODEL}:w.pth", "jpeg:50"], "these", "r.json")
    for own in ("b", "these/a.png"):
        with pytest.raises(InputError, match="is an input too"):
            evaluate("b", "these", own, force=True)


def test_an_evaluation_that_is_overtaken_is_refused_and_keeps_its_rows(monkeypatch):
    result = Scorer.result

    def overtaken(*arguments):
        monkeypatch.setattr(Scorer, "result", result)
        Path("other.json").rename("r.json")
        return result(*arguments)

    evaluate("webp:50", "those", "other.json")
    monkeypatch.setattr(Scorer, "result", overtaken)
    with pytest.raises(InputError, match="other images"):
        evaluate("jpeg:50", "these", "r.json")
    assert json.loads(Path("r.json").read_text())["points"][0]["source"] == "webp:50"
    monkeypatch.setattr(Scorer, "score", crash)
    assert main(["evaluate", "jpeg:50", "--data", "these", "--out", "r.json", "--force"]) == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
@pytest.mark.parametrize(
    "words",
    [
        ["export", "b", "--out"],
        ["encode", "b", "these/a.png"],
        ["evaluate", "jpeg:50", "--data", "these", "--out"],
    ],
)
def test_a_command_writes_to_a_device_and_names_a_full_one(bundle, words, capsys):
    assert main([*words, os.devnull]) == 0 and main([*words, "/dev/full"]) == 1
    assert "error: cannot write /dev/full: No space left on device." in capsys.readouterr().err


def test_a_journal_without_room_names_the_result():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"^cannot write r\.json: File too large"):
            evaluate("jpeg:50", "these", "r.json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(reporting, "pdf", lambda chart: b"pdf")


def test_a_report_takes_more_curves_and_newer_figures_but_drops_none(undrawn):
    first, second = ours("1.json", name="one"), ours("2.json", [0.9] * 3, name="two")
    report(first, None, "out")
    report([first, second], None, "out", rate_range=(0.1, 1))
    ours("2.json", [0.8] * 3, name="renamed")
    report([shutil.move(first, "moved.json"), second], None, "out")
    before = everything()
    with pytest.raises(InputError, match=r"out is a report with another curve \(renamed"):
        report("moved.json", None, "out")
    with pytest.raises(InputError, match="is an input too"):
        report(next(Path("out").glob("figures/*.csv")), None, "out", force=True)
    assert everything() == before


def test_another_study_with_the_same_names_does_not_replace_a_report(undrawn):
    for study, factor in (("a", 1), ("b", 0.9)):
        stored_run(f"{study}/run", {"task": {"lmbda": 0.01}}, 0.5, factor)
    report("a", None, "out")
    assert main(["report", "b", "--out", "out"]) == 2
    record = json.loads(Path("out/.report.json").read_text())
    del record["curves"]  # as earlier releases wrote it
    Path("out/.report.json").write_text(json.dumps(record))
    assert main(["report", "b", "--out", "out"]) == 2
    assert main(["report", "a", "--out", "out"]) == 0
    assert main(["report", "b", "--out", "out", "--force"]) == 0
