"""Weights are scored with the code that trained them, or refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, record, write_tree

from compressai_runner import InputError, evaluate, export, load_bundle, run_sweep
from compressai_runner.cli import main
from compressai_runner.store.kept_code import trained_code
from compressai_runner.store.run_folder import RunFolder

NET = """\
from compressai.models import FactorizedPrior
from torch import nn

class Net(FactorizedPrior):
    def __init__(self, N=4, M=4):
        super().__init__(N, M)
        self.g_s[1] = nn.GELU()

def error(output, x):
    return (output["x_hat"] - x).square().mean()
"""
SMALL = ("model={type: net.Net}", "steps=2", "loaders.valid=null", "optimizers.net.type=adam")
SMALL += ("engine.fast_layers=false", "callbacks.pictures=null", "callbacks.rd_plot=null")
KEPT = "callbacks.provenance={}"
REFUSED = "the code in net.py is not the one that trained"


@pytest.fixture(autouse=True)
def edit(forget, monkeypatch, untried_exports):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    # The list of packages takes longer than such a run does.
    monkeypatch.setattr("compressai_runner.callbacks.provenance._packages", lambda _: ())
    Path("net.py").write_text(NET)

    def edit(old="GELU", new="SiLU"):
        text = Path("net.py").read_text()
        assert old in text
        Path("net.py").write_text(text.replace(old, new))
        forget()

    return edit


@pytest.fixture
def photo():
    from PIL import Image
    from skimage.data import astronaut

    Path("photo").mkdir()
    Image.fromarray(astronaut()[100:164, 200:264]).save("photo/face.png")
    return "photo"


def point(source, **options):
    result = evaluate(source, "photo", metrics=["psnr"], **options)
    return result["points"][0] | {"name": result["name"], "psnr": result["results"]["psnr-rgb"]}


def code(run):
    return trained_code(RunFolder(run))


def as_released(run):
    """Take out of a run what earlier releases did not store."""
    for file in Path(run).glob("checkpoints/*.pt"):
        content = torch.load(file, weights_only=True)
        content.pop("trained_code", None)
        torch.save(content, file)
    facts = {key: value for key, value in record(run).items() if key != "trained_code"}
    Path(run, "run.json").write_text(json.dumps(facts))


@pytest.mark.slow
def test_no_way_of_scoring_or_shipping_takes_an_edited_model(train, edit, photo, capsys):
    infer = "loaders.infer.path=photo"
    own = train(*SMALL, KEPT, infer).results["infer"]
    shutil.copy("runs/tiny/checkpoints/last.pt", "loose.pt")
    export("runs/tiny", "net.bundle")
    edit("class Net", "class Variant(nn.Module):\n    pass\n\n# The first one.\nclass Net")
    trained = point("runs/tiny")
    assert trained["psnr"] == own["results"]["psnr-rgb"]
    assert trained["code"] == own["points"][0]["code"] == code("runs/tiny")
    assert point("net.bundle", model="net.Net")["code"] == trained["code"]

    edit()
    assert main(["evaluate", "runs/tiny", "--data", photo, "--out", "out.json"]) == 2
    said = capsys.readouterr().err
    assert REFUSED in said and "--edited-code" in said
    assert "runs/tiny/provenance/1/source/net.py" in said
    for attempt in (
        lambda: point("loose.pt", model="net.py:Net"),
        lambda: export("runs/tiny", "other.bundle"),
        lambda: load_bundle("net.bundle", model="net.Net"),
        lambda: train(*SMALL, infer),
        lambda: train(*SMALL, infer, "phase=infer"),
        lambda: train(*SMALL, infer, "phase=infer", "name=best", "init_from=runs/tiny"),
    ):
        with pytest.raises(InputError, match=REFUSED):
            attempt()
    assert not Path("runs/best").exists()

    taken = point("runs/tiny", edited_code=True)
    assert taken["edited_code"] == ["net.py"] and taken["name"] == "tiny (edited code)"
    assert taken["code"] != trained["code"] and taken["psnr"] != trained["psnr"]
    assert main(["export", "runs/tiny", "--out", "other.bundle", "--edited-code"]) == 0
    shipped = point("other.bundle", model="net.Net")
    assert (shipped["code"], shipped["name"]) == (taken["code"], taken["name"])

    shutil.copy("runs/tiny/provenance/1/source/net.py", "renamed.py")
    assert point("loose.pt", model="renamed.py:Net")["psnr"] == trained["psnr"]


@pytest.mark.slow
def test_runs_have_one_digest_only_if_the_same_code_trained_them(train, edit, photo):
    loss = "task.loss=net.error"
    Path("net.py").write_text(
        NET.replace(
            "def error(output, x):", "def error():\n  return _error\ndef _error(output, x):"
        )
    )
    train(*SMALL, loss, "name=a")
    train(*SMALL, loss, "name=b", "task.lmbda=0.1", "seed=1")
    train(*SMALL, loss, "name=b", "task.lmbda=0.1", "seed=1", "steps=3")
    assert code("runs/a") == code("runs/b") is not None
    edit("square", "abs")
    assert point("runs/a")["code"] == code("runs/a")  # the loss has no part in a score
    train(*SMALL, loss, "name=new")
    train(*SMALL, loss, "name=b", "task.lmbda=0.1", "seed=1", "steps=4")
    assert len({code("runs/a"), code("runs/b"), code("runs/new")}) == 3
    mixed = code("runs/b")
    Path("runs/b/run.json").unlink()
    assert point("runs/b")["code"] == code("runs/b") == mixed


@pytest.mark.slow
def test_a_result_keeps_no_rows_of_the_code_before(train, edit, photo):
    write_tree({"gains.py": "def gain():\n    return 1\n"})
    hook = "self.g_s.register_forward_hook(lambda _, __, y: y + gain())"
    edit("self.g_s[1] = nn.GELU()", f"from gains import gain\n        {hook}")
    train(*SMALL)
    before = point("runs/tiny", out="out.json")
    write_tree({"gains.py": "def gain():\n    return 0.5\n"})
    edit("gains", "gains")
    assert (
        point("runs/tiny", out="out.json", edited_code=True, force=True)["psnr"] != before["psnr"]
    )


@pytest.mark.slow
def test_a_stock_run_has_no_digest(train, photo):
    runner = train(*SMALL[1:], "loaders.infer.path=photo")
    assert "code" not in runner.results["infer"]["points"][0] and "code" not in point("runs/tiny")
    assert code("runs/tiny") is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["package.Net", "registered-net"])
def test_a_run_of_an_earlier_release_is_known_by_its_kept_source(train, edit, photo, kind):
    registered = "from compressai_runner import MODELS\n@MODELS.register('registered-net')\n"
    edit("class Net", f"{registered}class Net")
    write_tree({"package/__init__.py": "from net import Net"})
    train(*SMALL, KEPT, "imports=[net]", f"model={{type: '{kind}'}}")
    digest = code("runs/tiny")
    as_released("runs/tiny")
    edit("square", "abs")
    assert code("runs/tiny") == point("runs/tiny")["code"] == digest is not None
    edit()
    with pytest.raises(InputError, match=f"{REFUSED}.*provenance/1/source/net.py"):
        point("runs/tiny")


@pytest.mark.slow
def test_one_without_kept_source_is_known_by_its_files_hashes(train, edit, photo):
    train(*SMALL)
    digest = code("runs/tiny")
    as_released("runs/tiny")
    assert code("runs/tiny") is None and point("runs/tiny")["code"] == digest
    edit()
    with pytest.raises(InputError, match=f"{REFUSED}.*No copy is kept"):
        point("runs/tiny")


@pytest.mark.slow
def test_a_sweep_trains_and_scores_no_member_with_other_code(
    tiny, edit, photo, started, monkeypatch
):
    monkeypatch.setattr("compressai_runner.study.conclusion.conclude", lambda *_: {})
    settings = [
        *SMALL,
        "loaders.infer.path=photo",
        "sweep={task.lmbda: [0.01]}",
        "study.anchors=[]",
    ]
    run_sweep(tiny, settings)
    edit()
    for change in ("sweep.task.lmbda=[0.01,0.02]", "steps=3"):
        with pytest.raises(InputError, match=f"{REFUSED}.*another name"):
            run_sweep(tiny, [*settings, change])
    Path("runs/tiny/task.lmbda=0.01/eval/infer.json").unlink()
    with pytest.raises(InputError, match=f"{REFUSED}.*--edited-code"):
        run_sweep(tiny, settings)
    assert len(started) == 1 and checkpoint("runs/tiny/task.lmbda=0.01")["step"] == 2


def test_a_member_that_starts_after_an_edit_does_not_train(tiny, edit, capsys):
    from compressai_runner.study import checking, plan, worker

    study = plan.load_study(tiny, [*SMALL, "sweep={task.lmbda: [0.01]}"])
    checking.check_study(study)
    edit()
    assert worker.work(study.members[0].config, study.members[0].code) == 1
    assert "edited after the sweep had started" in capsys.readouterr().err
    assert not study.members[0].folder.path.exists()
