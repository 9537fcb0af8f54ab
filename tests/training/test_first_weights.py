"""Ablations that start from a trained baseline."""

import shlex
from pathlib import Path

import pytest
import torch
from compressai.models import ScaleHyperprior
from helpers import Crash, CrashAfter, assert_identical, assert_same_run, checkpoint, record, rows
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressai_runner import CALLBACKS, MODELS, InputError
from compressai_runner.config.reading import read_override
from compressai_runner.config.schema import InitConfig
from compressai_runner.models.weights.transfer import transfer

CRASH = CrashAfter(99)
CALLBACKS.register("ablation_crash")(lambda: CRASH)


@MODELS.register("one-more-layer")
class Deeper(ScaleHyperprior):
    def __init__(self, N=8, M=12):
        super().__init__(N, M)
        self.g_s.insert(6, nn.Conv2d(N, N, 1))


@pytest.fixture
def baseline():
    torch.save({"net": (weights := ScaleHyperprior(8, 12).state_dict())}, "base.pth")
    return weights


@pytest.mark.slow
def test_a_layer_is_put_in_and_the_run_says_what_it_loaded(train, baseline):
    keys = ["model.type=one-more-layer", "init_from=base.pth"]
    with pytest.raises(InputError, match="do not fit Deeper") as caught:
        train(*keys)
    assert not Path("runs/tiny").exists()
    advice = shlex.split(str(caught.value).rpartition(" add ")[2])
    train(*keys, *advice, "steps=1")  # SOAP's first step only looks
    saved = checkpoint("runs/tiny")["models"]["model"]
    for old, new in {"g_a.0": "g_a.0", "g_s.6": "g_s.7"}.items():
        assert_identical(saved[f"{new}.weight"], baseline[f"{old}.weight"])
    count = sum(p.numel() for p in ScaleHyperprior(8, 12).parameters())
    facts = {"loaded": count, "total": count + 8 * 8 + 8, "new": ["g_s.6"], "skipped": []}
    assert record("runs/tiny")["init"] == facts | {"renamed": {"g_s.6": "g_s.7"}}
    log = Path("runs/tiny/train.log").read_text()
    assert "new, as initialised: g_s.6" in log and "renamed: g_s.6 as g_s.7" in log


def layers(*widths):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for width in widths))


@pytest.mark.parametrize(
    ("widths", "init", "sources"),
    [
        ((2, 2), {"skip": ["2"]}, [0, 1]),
        ((2, 2, 2), {"skip": ["1"]}, [0, None, 2]),
        ((2, 3, 2), {"new": ["*"]}, [0, None, 2]),
        ((2, 2, 2), {"rename": {0: 1, 1: 0}}, [1, 0, 2]),
        ((2, 2), {"skip": ["1.weight"], "rename": {2: 1}}, [0, 2]),
        ((2, 2, 2, 2), {"new": ["1", "absent"], "rename": {1: 2, 2: 3}}, [0, None, 1, 2]),
    ],
)
def test_each_layer_gets_the_weights_that_init_says(widths, init, sources):
    old, model = layers(2, 2, 2), layers(*widths)
    before = [layer.weight.clone() for layer in model]
    done = transfer(model, old.state_dict(), InitConfig(**init), "file")
    for layer, own, source in zip(model, before, sources, strict=True):
        assert torch.equal(layer.weight, own if source is None else old[source].weight)
    assert done.new == [str(n) for n, source in enumerate(sources) if source is None]


@pytest.mark.parametrize(
    ("widths", "init", "message"),
    [
        ((2, 2), {"new": ["*"]}, r"1 unexpected: 2.weight\n.*'init.skip=\[2\]'$"),
        ((2, 3, 2, 4), {"new": ["3"]}, r"another shape.*\n.*\n.*'init.new=\[3,1\]'$"),
        ((2, 2, 2), {"skip": ["7"]}, "init.skip: nothing in file matches '7'"),
        ((2, 2, 2), {"rename": {7: 1}}, "init.rename: nothing in file matches '7'"),
        ((2, 2, 2), {"rename": {0: 1}}, "two of the weights would be called 1.weight"),
    ],
)
def test_all_else_stays_strict(widths, init, message):
    with pytest.raises(InputError, match=message):
        transfer(layers(*widths), layers(2, 2, 2).state_dict(), InitConfig(**init), "file")


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.data())
def test_the_errors_advice_works_and_keeps_every_layer_that_is_still_there(widths, data):
    changed = [*widths]
    place = data.draw(st.integers(0, len(widths) - 1))
    if removed := len(widths) > 1 and data.draw(st.booleans()):
        del changed[place]
    else:
        changed.insert(place, 5)
    old, model = layers(*widths).state_dict(), layers(*changed)
    with pytest.raises(InputError) as caught:
        transfer(model, old, InitConfig(), "file")
    advice = shlex.split(str(caught.value).rpartition(" add ")[2])
    init = {k: v for word in advice for k, v in read_override(word).data["init"].items()}
    assert transfer(model, old, InitConfig(**init), "file").new == [str(place)] * (not removed)


def test_a_group_takes_steps_of_its_own_size(train, baseline):
    """Adam's first step moves each weight by its learning rate."""
    groups = "{g_a.0: 1e-5, g_a: {lr: 1e-4}}"
    keys = [f"optimizers.net={{type: adam, lr: 1e-3, eps: 1e-30, param_groups: {groups}}}"]
    train("init_from=base.pth", "steps=1", "schedulers.net=null", *keys)
    saved, rates = checkpoint("runs/tiny")["models"]["model"], [1e-5, 1e-4, 1e-3]
    keys = ("g_a.0.weight", "g_a.2.weight", "g_s.0.weight")
    moved = [(saved[key] - baseline[key]).abs().max().item() for key in keys]
    assert moved == pytest.approx(rates, rel=0.01)
    (row,) = rows("runs/tiny", per="step")
    assert [row[key] for key in ("lr_g_a.0", "lr_g_a", "lr")] == rates


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("{g_b: 1e-4}", "no parameter matches 'g_b'"),
        ("{g_a: {rl: 1e-4}}", "param_groups.g_a.rl: soap has no such argument"),
        ("{g_a: -1}", "param_groups.g_a.lr: expected greater than 0"),
        ("{g_a: 1e-4, g_a.0: 1e-5}", "Put it first"),
    ],
)
def test_groups_that_cannot_be_meant_are_refused(train, groups, message):
    with pytest.raises(InputError, match=message):
        train(f"optimizers.net.param_groups={groups}")


@pytest.mark.slow
def test_an_ablation_with_groups_resumes_bit_for_bit(train, baseline, monkeypatch):
    keys = ["model.type=one-more-layer", "init_from=base.pth", "init={skip: g_s.6, new: g_s.7}"]
    keys += ["optimizers.net.param_groups={g_s: 1e-2}", "callbacks.ablation_crash={}"]
    train(*keys, "name=whole")
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(CRASH, "step", 4)
        train(*keys)
    Path("base.pth").unlink()
    train(*keys)
    assert_same_run("runs/whole", "runs/tiny")
    assert record("runs/tiny")["init"]["new"] == ["g_s.6", "g_s.7"]
