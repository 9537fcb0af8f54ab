from pathlib import Path

import pytest
from curve_files import RATES, ours, stored_run
from helpers import read_aim

from compressai_runner import InputError, bd_rate, list_runs
from compressai_runner.cli import main
from compressai_runner.curves.named import read_curves
from compressai_runner.study.plan import load_study

GRID = "sweep={task.lmbda: [0.01], model.N: [8, 16], seed: [0, 1]}"


def labels(*overrides):
    study = load_study("quickstart", overrides)
    return list(dict.fromkeys(member.config.data.get("label") for member in study.members))


def test_a_name_goes_to_the_variants_with_its_values():
    names = "study.names={Ours v1.2: {model.N: 16}}"
    assert labels(GRID, names) == [None, "Ours v1.2"]
    assert labels(GRID, names, "label=Old") == ["Old, model.N=8", "Ours v1.2"]
    assert labels(GRID, names, "sweep.model.M=[4,6]")[1:] == [
        "Ours v1.2, model.M=4",
        "Ours v1.2, model.M=6",
    ]
    assert labels("sweep.task.lmbda=mse", "label=Ours") == ["Ours"]
    study = load_study("quickstart", [GRID, names, "study.baseline=Ours v1.2"])
    assert study.baseline == {"model.N": 16}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([GRID, "study.names.A=model.N=4"], "study.names.A: it is not a variant"),
        ([GRID, "study.names={A: 8, B: 8}"], "is A already"),
        (["sweep.seed=[0]", "study.names.A=0"], "top-level key `label`"),
        ([GRID, "label=[a]"], "expected text"),
    ],
)
def test_a_name_that_fits_nothing_or_is_no_text_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        labels(*overrides)


def test_a_title_in_front_of_a_file_or_folder_names_its_curve():
    for n in (8, 16):
        for rate in RATES:
            config = {"steps": 5, "model": {"type": "mbt2018", "N": n}, "task": {"lmbda": rate}}
            stored_run(f"runs/N={n},rate={rate}", config, rate, 8 / n)

    def names(*given):
        return [(curve.name, len(curve.points)) for curve in read_curves(given)]

    assert names(f"w/o A (N=8)={ours('a=b.json')}", "a=b.json") == [("w/o A (N=8)", 4), ("a=b", 4)]
    assert names(*(f"Ours={run}" for run in Path("runs").glob("N=8*"))) == [("Ours", 4)]
    assert names("Ours=runs") == [("Ours, model.N=16", 4), ("Ours, model.N=8", 4)]
    found = bd_rate("Baseline=runs@model.N=8", "Ours=runs@model.N=16")
    assert found.names == ("Baseline", "Ours") and found.rate == pytest.approx(-50)


@pytest.mark.slow
def test_a_finished_run_takes_a_new_label_everywhere(train, photos, warm, capsys):
    image = f"{photos}/test/0.png"
    settings = ["steps=1", "loggers.aim={}", "loaders.valid=null", f"loaders.infer.path={image}"]
    settings += ["callbacks={pictures: null, rd_plot: null}"]
    train(*settings, "label=First")
    assert read_curves(["runs"])[0].name == "First"
    train(*settings, "label=Ours")
    assert read_curves(["runs"])[0].name == list_runs("runs")[0].label == "Ours"
    assert list(read_aim("runs")) == ["Ours: tiny"]
    capsys.readouterr()
    assert main(["evaluate", "runs/tiny", "--data", image, "--out", "r.json"]) == 0
    assert capsys.readouterr().out.startswith("Ours: 1 image")
