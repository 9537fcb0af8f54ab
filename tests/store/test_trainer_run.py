"""CompressAI-Trainer's run folders, and the manual's page for its users."""

import csv
import json
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import trainer_lab
from helpers import REPO, rows, write_files_of, write_tree
from trainer_lab import logged

from compressai_runner import InputError, bd_rate, evaluate, list_runs, load_bundle, load_config
from compressai_runner.cli import main
from compressai_runner.curves.named import read_curves

QUICK = [f"callbacks.{name}=null" for name in ("provenance", "model_summary", "rd_plot")]
QUICK += ["callbacks.pictures=null", "loggers.aim=null", "loggers.tensorboard=null", "epochs=1"]
KODAK = "dataset.infer.meta.num_samples=24"


@pytest.fixture(autouse=True)
def lab(photos, in_own_folder):
    trainer_lab.set_up(photos)


def files_in(folder):
    return {file: file.is_file() and file.read_bytes() for file in Path(folder).rglob("*")}


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, True], ids=["stand-in", "real"])
def test_the_pages_commands_score_a_run_as_it_logged_and_train_its_config(
    is_real, request, capsys, untried_exports, forget
):
    old = Path("logs/runs/2096063d")
    if is_real:
        data = request.getfixturevalue("outside_data")
        shutil.copytree(data / "trainer-run", old, copy_function=shutil.copyfile)
        Path("data/kodak/test/0.png").unlink()
        Path("data/photos/valid/1.png").unlink()
        for name, folder in {"04": "kodak/test", "23": "kodak/test", "01": "photos/valid"}.items():
            shutil.copy(data / f"kodak/kodim{name}.png", f"data/{folder}")
    else:
        trainer_lab.trained(old.name)
    before = files_in(old)
    write_files_of("start/migrating.md")
    page = (REPO / "docs/start/migrating.md").read_text()
    for command in re.findall(r"^\$ compressai-runner (.*)", page, re.MULTILINE):
        if is_real and "logs/runs" not in command:
            continue
        command, _, file = command.partition(" > ")
        capsys.readouterr()
        assert main(shlex.split(command) + QUICK * command.startswith("train") * (not file)) == 0
        if file:
            Path(file).write_text(capsys.readouterr().out)

    assert files_in(old) == before
    *_, theirs = csv.DictReader((old / "engine/csv_logger/infer.csv").read_text().splitlines())
    ours = json.loads(Path("old.json").read_text())["results"]
    assert ours["psnr-rgb"] == pytest.approx([float(theirs["psnr"])], abs=0.005)
    assert load_bundle("old.bundle").objective.lmbdas == [0.01 if is_real else 0.02]
    (table,) = Path("report/tables").glob("*-curves.md")
    assert re.search(r"(?s)again.*measured|measured.*again", table.read_text())
    assert "(logged by CompressAI-Trainer)" in table.read_text()
    if is_real:
        assert ours["bpp-estimate"] == pytest.approx([float(theirs["bpp_loss"])], rel=1e-5)
    else:
        assert load_config("logs/runs/ported/config.yaml").data["task"]["lmbda"] == 0.035
        ported, plain = (
            rows(f"logs/runs/{name}", loader="train")[0] for name in ("ported", "mine")
        )
        assert ported["loss"] == pytest.approx(plain["loss"] + 20 * ported["edges"], rel=1e-5)


@pytest.mark.slow
def test_runs_that_differ_in_lambda_are_one_curve_that_says_who_measured_it():
    for n in range(4):
        point = {"bpp": 0.2 * 2**n, "psnr": 28 + 3 * n}
        logged(f"a{n}", KODAK, f"criterion.lmbda={n + 1}", f"paths.checkpoint=a{n}.pth", **point)
        point["bpp"] *= 0.9
        logged(f"b{n}", KODAK, f"criterion.lmbda={n + 1}", "exp.name=better", **point)
    found = bd_rate("logs/runs@lab", "logs/runs@better")
    assert found.rate == pytest.approx(-10) and found.images == "Kodak"
    assert found.names[1] == "better (logged by CompressAI-Trainer)"
    assert any("its own measurement" in note for note in found.notes)
    assert "without a header" in bd_rate("vtm", "logs/runs@lab").counted[1]


@pytest.mark.parametrize(
    "change",
    [
        "hp.N=8",
        "runner=Edges",
        "dataset.train.transforms=[{RandomCrop:{size:64}},{RandomGrayscale:{}}]",
        "env.git.compressai.version=v1.2.4-3-gabcdef0",
        "dataset.infer.meta.num_samples=2",
    ],
)
def test_runs_that_differ_in_more_than_lambda_stay_apart(change):
    logged("a", KODAK)
    logged("b", KODAK, "criterion.lmbda=0.1", change, bpp=1)
    first, second = read_curves(["logs/runs"])
    assert (first.name, first.images) != (second.name, second.images)


def test_two_images_of_kodak_are_not_compared_with_its_published_curves():
    with pytest.raises(InputError, match="other images"):
        bd_rate("vtm", logged("a", "dataset.infer.meta.num_samples=2"))


def test_the_logs_tell_whether_a_run_has_finished_and_which_epoch_was_best():
    long = "engine.num_epochs=9"
    logged("stopped", long, "paths.datasets=${oc.env:UNSET}", losses=[3, 2, 2.1, 2, 2.2])
    logged("ruined", "engine.num_epochs=3", "criterion.lmbda=1", losses=[3, 2, math.nan])
    cut = logged("cut", long, losses=[3, 2.5]) / "engine/csv_logger/valid.csv"
    cut.write_text(cut.read_text() + "step,aux_loss,loss\n3,9,2.25\n4,9,0.")  # resumed, and killed
    write_tree({"logs/runs/torn/configs/config.yaml": "hp: [\ncriterion:\ndataset:"})
    found = {run.name: (run.status, run.step, run.best) for run in list_runs("logs/runs")}
    assert found == {
        "cut": ("interrupted", 6, {"metric": "valid.loss", "value": 2.25, "step": 6}),
        "ruined": ("finished", 6, {"metric": "valid.loss", "value": 2, "step": 4}),
        "stopped": ("finished", 10, {"metric": "valid.loss", "value": 2, "step": 4}),
        "torn": ("unreadable", 0, None),
    }
    with pytest.raises(InputError, match=r"cut is left out: unfinished.*far worse"):
        read_curves(["logs/runs/cut", "logs/runs/ruined"])
    with pytest.raises(InputError, match=r"name logs/runs/ruined/checkpoints/runner\.0002\.pth"):
        evaluate("logs/runs/ruined", "data/kodak/test")


@pytest.mark.slow
def test_a_run_gives_init_from_its_model_and_loss_and_takes_no_run_of_ours(capsys):
    theirs = trainer_lab.trained("old", "+criterion.metric=mse", "criterion.lmbda=0.05")
    before = files_in("logs/runs/old")
    loaders = "loaders: {train: {path: data/photos/train, crop: 64, batch_size: 1}}"
    write_tree({"tune.yaml": f"init_from: logs/runs/old\nfreeze: g_a\n{loaders}"})
    data = load_config("tune.yaml").data
    assert data["model"] == {"type": "bmshj2018-hyperprior", "N": 4, "M": 6}
    assert data["task"]["lmbda"] == 0.05
    assert load_config("tune.yaml", ["task.lmbda=1"]).data["task"]["lmbda"] == 1
    assert main(["train", "--config", "tune.yaml", *QUICK]) == 0
    weights = torch.load("runs/tune/checkpoints/last.pt")["models"]["model"]
    assert torch.equal(weights["g_a.0.weight"], theirs.model.g_a[0].weight)
    assert main(["train", "--config", "tune.yaml", "root=logs/runs", "name=old", *QUICK]) == 2
    assert "is a run of CompressAI-Trainer" in capsys.readouterr().err
    assert files_in("logs/runs/old") == before


@pytest.mark.slow
def test_a_runs_own_model_is_built_from_hp_but_only_if_the_user_names_its_code(forget):
    trainer_lab.trained("old")
    trainer_lab.stored("old", "model.name=net.py:Net", "+hp.depth=2", "runner=Edges")
    source = """
        from compressai.models import ScaleHyperprior
        open("imported", "w").close()
        class Net(ScaleHyperprior):
            def __init__(self, N, M, depth):
                super().__init__(N, M)
    """
    write_tree({"net.py": source})
    with pytest.raises(InputError, match="needs code"):
        evaluate("logs/runs/old", "data/kodak/test")
    assert not Path("imported").exists()
    result = evaluate("logs/runs/old", "data/kodak/test", model="net.py:Net", metrics=[])
    assert result["points"][0]["model"] == {"type": "net.py:Net", "N": 4, "M": 6, "depth": 2}
