"""Weights that are trained here are padded with their edge, and all others as they were."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from coding import photo, save
from habits import Plain
from helpers import QUIET, REPO

from compressai_runner import (
    CompressionRunner,
    ImageTask,
    evaluate,
    export,
    load_bundle,
    load_config,
    run_config,
    run_sweep,
)
from compressai_runner.codecs.learned.formats import container

MODEL = "bmshj2018-factorized"


class Narrow(ImageTask):
    def __init__(self, model):
        super().__init__(model)


@pytest.fixture
def image():
    return str(save(photo(70, 90), "a.png"))


def mode(result):
    result = json.loads(Path(result).read_text()) if isinstance(result, str | Path) else result
    (found,) = {point["padding"].partition(",")[0] for point in result["points"]}
    return found


def from_python(image, steps=1, model=None, **more):
    loaders = {"infer": {"path": image}}
    if steps:
        loaders["train"] = {"path": image, "crop": 64, "batch_size": 1}
        more["steps"] = steps
    runner = CompressionRunner()
    runner.train(
        model=model or Plain(),
        loaders=loaders,
        callbacks=QUIET,
        loggers={"tensorboard": None},
        **more,
    )
    return runner


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_a_run_repeats_the_edge_in_validation_inference_evaluate_and_its_bundle(train, image):
    runner = train("steps=1", f"loaders.infer.path={image}", "callbacks.rd_plot=null")
    seen, x = [], photo(70, 90)[None] / 255
    runner.model.register_forward_pre_hook(lambda model, inputs: seen.append(inputs[0]))
    runner.model.eval()
    runner.task.loss(x)
    assert torch.equal(seen[0], F.pad(x, (19, 19, 29, 29), "replicate"))
    assert mode(runner.results["infer"]) == mode(evaluate("runs/tiny", image)) == "edge"
    data = load_bundle(export("runs/tiny", "b"), coder="fast").encode(photo(70, 90)).data
    assert container.padding_of(container.unpack(data), 64).mode == "edge"
    assert mode(evaluate("runs/tiny", image, pad_mode="zeros")) == "zeros"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "expected"), [(Narrow, "edge"), ({"type": "image", "pad_mode": "reflect"}, "reflect")]
)
def test_a_run_from_python_records_its_padding_with_its_weights(image, task, expected):
    assert mode(from_python(image, task=task, logdir="run").results["infer"]) == expected
    assert mode(evaluate("run", image, model="habits.Plain")) == expected
    assert mode(from_python(image, steps=0, init_from="run").results["infer"]) == expected


@pytest.mark.slow
def test_other_peoples_weights_get_zeros_until_they_are_trained_here(train, image):
    torch.save(Plain().state_dict(), "theirs.pth")
    keys = f"model={{type: {MODEL}, N: 4, M: 6}}", f"loaders.infer.path={image}", "steps=1"
    scored = train(*keys, "init_from=theirs.pth", "phase=infer", "callbacks.rd_plot=null")
    assert mode(scored.results["infer"]) == mode(evaluate("theirs.pth", image, model=MODEL))
    assert mode(scored.results["infer"]) == "zeros"
    assert mode(from_python(image, steps=0).results["infer"]) == "zeros"
    tuned = from_python(image, init_from="theirs.pth")
    assert mode(tuned.results["infer"]) == "edge"
    assert mode(from_python(image, steps=0, model=tuned.model).results["infer"]) == "edge"


@pytest.mark.slow
def test_an_earlier_run_from_python_keeps_zeros_however_often_it_is_extended(image):
    from_python(image, logdir="run")
    saved = torch.load("run/checkpoints/last.pt")
    del saved["default_pad_mode"], saved["task_keys"], saved["built_from"]
    torch.save(saved, "run/checkpoints/last.pt")
    for steps in (2, 3):
        assert mode(evaluate("run", image, model="habits.Plain")) == "zeros"
        assert mode(from_python(image, steps, logdir="run").results["infer"]) == "zeros"


@pytest.mark.slow
def test_a_released_run_and_study_grow_with_their_unchanged_configs_and_keep_zeros(started):
    shutil.copytree(REPO / "tests/released/a75febd", ".", dirs_exist_ok=True)
    runner = run_config(load_config("v2.yaml", ["steps=301"]))
    assert runner.step == 301 and mode(runner.results["infer"]) == "zeros"
    assert mode(evaluate("stored/v2", "photos")) == "zeros"
    (file,) = run_sweep("study.yaml", ["sweep.task.lmbda=[0.0001, 0.002, 0.02]"])["infer"]
    assert len(started) == 1 and len(json.loads(file.read_text())["points"]) == 3
    assert mode(file) == "zeros"


def test_the_default_gives_a_better_picture_in_fewer_bits_than_black(image):
    model = {"type": "lapped-dct", "N": 4}  # which is a good codec from the start
    ours = from_python(image, model=model, logdir="run").results["infer"]["results"]
    black = evaluate("run", image, model=model, pad_mode="zeros")["results"]
    assert ours["psnr-rgb"] > black["psnr-rgb"] and ours["bpp"] < black["bpp"]
