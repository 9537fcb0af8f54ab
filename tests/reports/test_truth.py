"""What a report and `bdrate` must say, or must not, beside their figures."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from curve_files import foreign, ours, save

from compressai_runner import bd_rate, evaluate, report
from compressai_runner.curves.compare.interpolation import Rules
from compressai_runner.curves.named import read_curves
from compressai_runner.curves.result import sets
from compressai_runner.reports import charts, tables
from compressai_runner.reports import report as reporting
from compressai_runner.reports.sections import build_sections

PSNR = {"metrics": ["psnr-rgb"], "workers": 1}


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    monkeypatch.setattr(reporting, "pdf", lambda chart: b"")


def table(name):
    with open(next(Path("out/tables").glob(f"*{name}.csv")), newline="") as file:
        return list(csv.DictReader(file))


def test_a_report_and_bdrate_give_each_curve_the_same_anchor_and_say_which(photos, monkeypatch):
    found = evaluate("webp:5,30,80", photos / "test/0.png", "ours.json", name="ours", **PSNR)
    stand_in = sets.StandardSet("Kodak", "kodak", 1, found["data"]["fingerprint"])
    monkeypatch.setitem(sets.SETS, "kodak", stand_in)
    theirs = foreign("theirs.json", meta={"dataset": "kodak"})
    report(["ours.json", theirs], "jpeg", "out", crops=False)
    rows = {(r["Anchor"], r["Curve"]): float(r["BD-rate (%)"]) for r in table("bd-rate-psnr-rgb")}
    alone = [bd_rate("jpeg", file) for file in ("ours.json", theirs)]
    assert rows == {each.names: pytest.approx(each.rate) for each in alone}
    assert [*rows] == [("JPEG (measured)", "ours"), ("JPEG (published)", "theirs")]
    assert [r["Figures"] for r in table("curves")] == [
        "measured",
        "stated",
        "measured",
        "published",
    ]


@pytest.mark.slow
def test_runs_and_commands_share_one_cache_and_a_run_keeps_its_copy(
    train, photos, monkeypatch, capsys
):
    monkeypatch.setenv("COMPRESSAI_RUNNER_CACHE", "cache")
    shutil.copy(photos / "test/0.png", "a.png")
    quick = ["steps=1", "loaders.infer.path=a.png", "loaders.valid=null", "callbacks.pictures=null"]
    train("name=a", *quick)
    assert capsys.readouterr().out.count("Measuring") == 2  # JPEG and WebP
    train("name=b", "seed=1", *quick)
    evaluate("avif:30,60", "a.png", "avif.json", **PSNR)
    bd_rate("webp", "avif.json")
    Path("a.png").unlink(), shutil.rmtree("cache")
    (section,) = build_sections(["runs/b"], ["webp"], Rules())
    assert section.anchors[0].label == "WebP (measured)"
    assert "Measuring" not in capsys.readouterr().out


def test_an_anchor_is_measured_although_the_cache_cannot_be_written(photos, monkeypatch):
    evaluate("webp:5,30,80", photos / "test/0.png", "ours.json", **PSNR)
    monkeypatch.setenv("COMPRESSAI_RUNNER_CACHE", "ours.json/cache")
    assert bd_rate("jpeg", "ours.json").rate < 0


@pytest.mark.slow
def test_evaluate_keeps_the_seeds_of_runs_from_python_apart(fit, photos):
    for seed in (0, 1):
        fit(steps=1, seed=seed, logdir=f"runs/{seed}", engine={"device": "cpu"})
    evaluate("runs", photos / "test/0.png", "a.json", model="bmshj2018-hyperprior", **PSNR)
    (curve,) = read_curves(["a.json"])
    assert (len(curve.seeds), len(curve.points)) == (2, 1)


def test_a_chart_of_times_has_one_machine():
    machines = {"a": "EPYC, H100", "b": "EPYC, H100", "c": "Xeon", "d": "EPYC, A100", "e": "EPYC"}
    files = [ours(f"{n}.json", points=[{"machine": m}] * 4) for n, m in machines.items()]
    published = json.loads(Path(foreign("p.json")).read_text())
    published["results"]["decoding_time"] = [0.02] * 4
    (section,) = build_sections([*files[:4], save("p.json", published)], files[4:], Rules())
    assert [s.label for s in charts.trade_off(section, "decoding_time").series] == ["a", "b", "e"]
    said = "Those of c, d, p (images unknown) are from another machine"
    assert said in tables.complexity(section).notes[0]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_too_few_images_give_no_interval_and_the_reason(count):
    factors = [0.9, 0.7, 0.8, 0.85][:count]
    report(ours("b.json", factors), ours("a.json", [1] * count), "out", crops=False)
    text = next(Path("out/tables").glob("*bd-rate*.md")).read_text()
    assert ("95%" in text, "takes at least 4" in text) == (count == 4, count < 4)


def test_one_seed_for_each_variant_gives_no_interval_and_no_verdict():
    def trained(n, factors):
        points = [{"config": {"model": {"N": n}, "task": {"lmbda": k}}} for k in range(4)]
        return ours(f"{n}.json", factors, points=points)

    files = trained(8, [1] * 6), trained(16, [0.9, 0.91, 0.92] * 2)
    found = bd_rate(*files)
    assert found.rate_interval is found.confidence is None and "several seeds" in found.notes[-1]
    report(files, None, "out", crops=False)
    assert [row["Verdict"] for row in table("ablation-psnr-rgb")] == ["baseline", "needs seeds"]
    assert "95%" not in next(Path("out/tables").glob("*ablation*.md")).read_text()


@pytest.mark.slow
def test_a_test_image_that_was_trained_on_is_named_in_the_result_and_in_every_table(
    train, photos, capsys
):
    shutil.copytree(photos / "train", "seen")
    Path("test").mkdir()
    shutil.copy("seen/3.png", "test/copy.png"), shutil.copy(photos / "test/0.png", "test/new.png")
    quick = ["steps=1", "loaders.train.path=seen", "loaders.valid=null"]
    quick += ["callbacks={pictures: null, rd_plot: null}"]
    train(*quick)
    capsys.readouterr()
    assert evaluate("runs/tiny", "test", "a.json")["points"][0]["trained_on"] == ["copy.png"]
    said = "trained on 1 of the 2 images that score it (copy.png)"
    assert said in capsys.readouterr().err
    report("a.json", "jpeg", "out", crops=False)
    assert all(said in file.read_text() for file in Path("out/tables").glob("*.md"))
    for name, phase in (("tiny", "infer"), ("other", "all")):
        runner = train(*quick, f"name={name}", f"phase={phase}", "loaders.infer.path=test")
        assert runner.results["infer"]["points"][0]["trained_on"] == ["copy.png"]
    tuned = train(*quick, "name=tuned", "init_from=runs/tiny", f"loaders.train.path={photos}/test")
    assert evaluate(tuned.folder.path, "test")["points"][0]["trained_on"] == ["copy.png", "new.png"]
    shutil.rmtree("seen")
    assert evaluate("runs/tiny", "test")["points"][0]["trained_on"] == ["copy.png"]
