"""A run from Python opens without `--model`, and scores as it did in training, or says why not."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from compressai.models import Elic2022Official, ScaleHyperprior
from helpers import checkpoint, record, write_tree
from PIL import Image

from compressai_runner import (
    MODELS,
    BaseRunner,
    CompressionRunner,
    ImageTask,
    InputError,
    evaluate,
    export,
    list_runs,
    load_bundle,
)
from compressai_runner.codecs.learned.opening.loading import load_codec

pytestmark = pytest.mark.slow

START = """
import torch
import torch.nn.functional as F
from compressai.models import FactorizedPrior
from torch import nn
from compressai_runner import MODELS, CompressionRunner, ImageTask

def train(model, logdir="run", steps=1, **more):
    loaders = {"train": [torch.rand(1, 3, 64, 64)], "infer": {"path": "test"}}
    quiet = dict.fromkeys(["model_summary", "pictures", "rd_plot"])
    CompressionRunner().train(
        model=model, loaders=loaders, steps=steps, logdir=logdir, optimizer="adam", callbacks=quiet,
        loggers={"tensorboard": None}, engine={"device": "cpu", "fast_layers": False}, **more,
    )
"""
NET = """
OFFSET = 0.25

def shifted(x):
    return F.relu(x) + OFFSET

class Scale(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.factor = gain / 2

    def forward(self, x):
        return shifted(x) * self.factor  # as typed

@MODELS.register("net-of-a-cell")
class Net(FactorizedPrior):
    def __init__(self, width, gain=2.0):
        super().__init__(width, width)
        self.g_s.append(Scale(gain))
"""


@pytest.fixture(autouse=True)
def test_image(photos, forget):
    Path("test").mkdir()
    Image.open(photos / "test/0.png").crop((0, 0, 70, 64)).save("test/a.png")


@pytest.fixture
def notebook(cell):
    cell(START)
    cell(NET)
    return cell


def assert_scores_as_in_training(run="run", **keys):
    trained = json.loads(Path(run, "eval/infer.json").read_text())["results"]
    found = evaluate(run, "test", metrics=[], **keys)["results"]
    assert (found["bpp"], found["psnr-rgb"]) == (trained["bpp"], trained["psnr-rgb"])


def test_a_class_from_a_cell_opens_as_it_was_trained_whatever_the_notebook_does_next(
    notebook, forget, untried_exports
):
    notebook(
        "for gain in (3.0,):\n    train(Net(4, gain=gain), task={'type': 'image', 'lmbda': 1})"
    )
    notebook(NET.replace("0.25", "0.5").replace("* self.factor", ""))
    forget()
    shutil.move("run", "moved")
    assert_scores_as_in_training("moved")
    assert MODELS.resolve("net-of-a-cell", "model") is notebook("Net")
    shown = json.loads(Path("moved/hparams.json").read_text())
    assert {"type": "Net", "width": 4, "gain": 3.0}.items() <= shown["model"].items()
    assert (shown["task"]["lmbda"], shown["loaders"]["infer"]["path"]) == (1, "test")
    assert shown["optimizers"]["net"]["type"] == "adam"
    assert "# as typed" in Path("moved/provenance/1/source/notebook.py").read_text()
    export("moved", "net.bundle", with_code=True)
    forget()
    shutil.rmtree("moved")
    assert load_bundle("net.bundle", run_code=True).model.g_s[-1].factor == 1.5


def test_an_argument_that_the_class_does_not_keep_tells_runs_apart(notebook):
    notebook("for gain in (2.0, 3.0):\n    train(Net(4, gain), f'runs/{gain}')")
    assert [run.differences["model.gain"] for run in list_runs()] == [2.0, 3.0]
    with pytest.raises(InputError, match="holds a run with other settings"):
        notebook("train(Net(4, 3.0), 'runs/2.0')")


def test_only_the_runs_own_folder_may_name_its_code(notebook, forget):
    notebook("train(Net(4))")
    forget()
    with pytest.raises(InputError, match="--run-code"):
        load_codec(Path("run"), run_code=False)
    shutil.copy("run/checkpoints/last.pt", "loose.pt")
    content = checkpoint("run")
    content["built_from"]["model"]["type"] = "another.Net"
    torch.save(content, "run/checkpoints/other.pt")
    for file in ("loose.pt", "run/checkpoints/other.pt"):
        with pytest.raises(InputError, match="If you have that code and trust it"):
            load_codec(Path(file))
    (copy,) = Path("run/code").glob("*.py")
    copy.write_text(copy.read_text().replace("0.25", "0.5"))
    with pytest.raises(InputError, match="Add --model"):
        load_codec(Path("run"))
    assert_scores_as_in_training(model={"type": "__main__.Net", "width": 4})


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("model = Net(4, gain=float('3'))", "g_s.7.factor"),
        ("model = Net(4); model.g_a[1] = nn.GELU()", "g_a.1"),
        ("model = Net(4); model.g_s.append(nn.Tanh())", "g_s.8"),
        (
            "model = Net(4); model.g_a.register_forward_hook(lambda m, x, y: 2 * y)",
            "_forward_hooks",
        ),
        ("Scale.forward = lambda self, x: x; model = Net(4)", "Scale.forward"),
        ("OFFSET = torch.ones(1); model = Net(4)", "`OFFSET`"),
    ],
)
def test_a_model_that_would_come_back_as_another_asks_for_its_name(notebook, code, reason, capsys):
    notebook(f"{code}; train(model)")
    (line,) = (each for each in capsys.readouterr().out.splitlines() if "need --model" in each)
    assert reason in line
    with pytest.raises(InputError, match="Add --model"):
        load_codec(Path("run"))


def test_a_model_that_training_has_changed_still_opens_after_it_has_trained_on(notebook):
    notebook("model = Net(4); train(model); model.epochs_seen = 1; train(model, steps=2)")
    assert_scores_as_in_training()


def test_a_scripts_class_opens_without_running_the_script_and_its_imports_must_not_change(forget):
    net = NET.replace("def shifted(x):\n    return F.relu(x) + OFFSET", "from mine import shifted")
    script = (
        f"import sys; sys.path.append('src')\n{START}{net}print('ran', file=open('ran', 'a'))\n"
    )
    write_tree({"src/mine.py": "def shifted(x):\n    return x + 0.25\n"})
    Path("script.py").write_text(
        f"{script}def main():\n    gain = 3\n    train(Net(4, gain))\nmain()"
    )
    runpy.run_path(str(Path("script.py").absolute()), run_name="__main__")
    forget()
    assert_scores_as_in_training()
    assert Path("ran").read_text() == "ran\n"
    forget()
    write_tree({"src/mine.py": "def shifted(x):\n    return x + 0.125\n"})
    with pytest.raises(InputError, match=r"the code in mine\.py is not the one"):
        load_codec(Path("run"))


def test_a_class_in_a_file_and_a_task_with_a_codec_of_its_own_open(cell, forget):
    write_tree({"mine.py": START + NET})
    cell(START + "import sys; sys.path.append('.'); import mine")
    cell("""
        from compressai_runner.codecs.learned.image import LearnedCodec

        class Darker(LearnedCodec):
            def decode(self, data):
                return super().decode(data) // 2

        class Dark(ImageTask):
            def codec(self):
                return Darker.from_task(self.model, {})

        train(mine.Net(4, 3.0), task=Dark)
    """)
    assert record("run")["built_from"]["model"] == {"type": "mine.py:Net", "width": 4, "gain": 3.0}
    forget()
    assert_scores_as_in_training()


def test_ready_stock_objects_are_recorded_as_a_config_would_spell_them(photos):
    for lmbda in (0.01, 0.02):
        model = ScaleHyperprior(4, 6)
        CompressionRunner().train(
            model=model,
            task=ImageTask(model, lmbda, pad_multiple=192),
            loaders={
                "train": {"path": "test", "crop": 64, "batch_size": 1},
                "infer": {"path": "test"},
            },
            callbacks=dict.fromkeys(["provenance", "pictures", "rd_plot"]),
            engine={"device": "cpu", "fast_layers": False},
            steps=1,
            logdir=f"runs/{lmbda}",
        )
    assert [run.differences for run in list_runs()] == [{"task.lmbda": 0.01}, {"task.lmbda": 0.02}]
    assert_scores_as_in_training("runs/0.01")
    assert evaluate("runs/0.01", "test", pad_mode="zeros")["points"][0]["trained_on"] == ["a.png"]
    shutil.copy("runs/0.02/checkpoints/last.pt", "loose.pt")
    assert load_codec(Path("loose.pt"), run_code=False).origin["model"]["N"] == 4
    assert load_codec(Path("runs/0.02")).objective.lmbdas == [0.02]


def test_a_step_of_ones_own_leaves_a_codec_that_opens():
    class Own(BaseRunner):
        def train_step(self, batch):
            self.update((self.model(batch)["x_hat"] - batch).square().mean())

    # ELIC keeps some of its layers in a plain dict too.
    model, loaders = Elic2022Official(8, 16, [4, 12]), {"train": [torch.rand(1, 3, 64, 64)]}
    Own().train(model=model, loaders=loaders, optimizer="adam", logdir="run", cpu=True)
    assert load_codec(Path("run")).model.g_a[0].weight.equal(model.g_a[0].weight)
