"""Video models that pass a state: the recipe's keys, coding, and the check before training."""

import copy
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from clips import moving, write, write_frames
from compressai.models import ScaleHyperprior
from helpers import QUIET, assert_identical, checkpoint, rows, run, write_files_of
from hypothesis import given
from hypothesis import strategies as st
from small_ssf import Small
from stateful import Grouped, Paper, Whole

from compressai_runner import (
    CompressionRunner,
    Engine,
    InputError,
    evaluate,
    export,
    load_config,
    run_config,
)
from compressai_runner.cli import main
from compressai_runner.codecs.sources import open_source
from compressai_runner.media.clips.schedule import Schedule
from compressai_runner.models.complexity import Cost
from compressai_runner.tasks.checks.plan import Plan
from compressai_runner.tasks.video import VideoTask

WEIGHTS = [0.52, 1.33, 0.52, 0.83]
SMALL = {"pad_multiple": 8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Five frames to train on, a clip of eleven, and an image codec with levels."""
    root = tmp_path_factory.mktemp("state")
    write_frames(root / "frames", 5, 80, 90)
    write(root / "a.y4m", moving(11, 40, 52), "W52 H40 F25:1 C420")
    settings = {"name": "image", "root": str(root), "steps": 1, "task": "variable_rate"}
    settings["model"] = {"type": "lapped-dct-vbr", "N": 4, "M": 24}
    settings["loaders"] = {"train": frames(root, None, 32)}
    train(root / "image.yaml", settings)
    return root


def frames(root, count, crop=16):
    loader = {"path": str(root / "frames"), "crop": crop, "batch_size": 2, "workers": 0}
    return loader | ({"frames": count} if count else {})


def train(file, settings, *overrides):
    quiet = {"callbacks": QUIET, "loggers": {"aim": None, "tensorboard": None}}
    Path(file).write_text(yaml.safe_dump(quiet | settings, sort_keys=False))
    return run_config(load_config(file, overrides))


@given(st.integers(1, 60), st.integers(1, 9), st.integers(0, 20), st.integers(0, 20))
def test_a_schedule_codes_each_frame_once_and_resets_no_later_than_asked(
    length, size, intra, reset
):
    groups = list(Schedule(length, size, intra, reset))
    assert [g.start + n for g in groups for n in range(g.length)] == list(range(length))
    assert [g.start for g in groups if g.is_intra] == list(range(0, length, intra or length))
    age = 0
    for group, following in zip(groups, [*groups[1:], None], strict=True):
        goes_on = following and not following.is_intra
        assert group.length == (1 if group.is_intra else size) or not goes_on
        age = 0 if group.is_intra else age + group.length
        assert group.resets == bool(goes_on and reset and age >= reset)
        age *= not group.resets


def test_a_reset_falls_where_dcvcs_test_script_has_it():
    """It resets after the call in which `(frame_idx + frame_delay) % reset_interval == 1`."""
    for size in (1, 8):
        expected = [n for n in range(1, 100, size) if (n + size) % 32 == 1]
        assert [g.start for g in Schedule(100, size, 0, 32) if g.resets] == expected


@pytest.mark.slow
def test_three_stages_with_every_habit_give_a_file_that_decodes_elsewhere_as_scored(data, warm):
    shutil.copytree(data / "image", "image")
    task = {"type": "video", "intra": "image", "rate_values": 64, "lmbdas": [0.002, 0.05]}
    task |= {"rate_tensor": True, "frame_weights": WEIGHTS, "colour": "ycbcr", **SMALL}
    task |= {"distortion": {"mse-y": 0.6, "mse-u": 0.1, "mse-v": 0.1, "mse": 0.2}}
    task |= {"pixel_range": [-0.5, 0.5], "intra_period": 10, "reset_period": 4, "chroma": "nearest"}
    own = {"own_loss": True, "frame_weights": None, "distortion": "mse", "gradient": "frame"}
    long = {"loaders": {"train": {"frames": 129}, "infer": {"path": str(data / "a.y4m")}}}
    stages = {
        "single": {"steps": 2, "task": own, "loaders": {"train": {"frames": 9}}},
        "cascaded": {"steps": 2},
        "long": {"steps": 1, "task": {"activation_checkpointing": True}, **long},
    }
    settings = {"name": "video", "model": "stateful.Grouped", "task": task, "stages": stages}
    runner = train("a.yaml", settings | {"loaders": {"train": frames(data, 5)}})
    assert len(rows("runs/video", per="step")) == 5
    shutil.rmtree("image")  # which the run's checkpoints have a copy of
    result = evaluate("runs/video", data / "a.y4m", keep="kept", coder="portable")
    assert [point["level"] for point in result["points"]] == [0, 21, 42, 63]
    assert result["results"]["bpp"] == sorted(result["results"]["bpp"])
    assert result["results"]["bpp"] == pytest.approx(
        runner.results["infer"]["results"]["bpp"], 0.02
    )
    protocol = result["protocol"]["video"]
    assert [protocol[key] for key in ("intra_period", "reset_period", "chroma")] == [
        10,
        4,
        "nearest",
    ]

    export("runs/video", "a.bundle", with_code=True)
    assert not main(
        ["encode", "a.bundle", str(data / "a.y4m"), "a.bin", "--level=42", "--run-code"]
    )
    decode = ["decode", "a.bundle", "a.bin", "out.y4m", "--run-code"]
    assert not run([sys.executable, "-m", "compressai_runner", *decode]).returncode
    kept, row = Path("kept", result["points"][2]["kept"]), result["images"][2]
    assert Path("out.y4m").read_bytes() == (kept / "a.y4m").read_bytes()
    assert 0 < Path("a.bin").stat().st_size - row["bytes"] < 100
    assert [n for n, frame in enumerate(row["frames"]) if frame["intra"]] == [0, 10]
    decoded = Path("out.y4m").read_bytes().split(b"FRAME\n")[1:]
    for frame, planes, samples in zip(row["frames"], moving(11, 40, 52), decoded, strict=True):
        error = np.frombuffer(samples, "u1")[: 40 * 52] - planes[0].astype(float).flatten()
        assert frame["psnr-y"] == pytest.approx(10 * np.log10(255**2 / np.mean(error**2)))


@pytest.mark.slow
def test_the_manuals_wrapper_trains_by_its_recipe_and_a_resume_changes_no_bit(data, forget, capsys):
    write_files_of("kinds/video.md")
    Path("paper.py").write_text("from stateful import Paper")
    shutil.copytree(data / "image", "runs/image")
    small = [f"loaders.train.{key}={value}" for key, value in frames(data, 3).items()]
    small += ["task.pad_multiple=8", "stages.long=null", "stages.cascaded=null", "loggers.aim=null"]
    small += ["optimizers.net.type=soap", "schedulers.net=null", "steps_per_epoch=2"]
    small += [f"callbacks.{name}=null" for name in QUIET]

    def until(name, steps):
        run_config(
            load_config("recipe.yaml", [*small, f"name={name}", f"stages.single.steps={steps}"])
        )
        return checkpoint(f"runs/{name}")

    whole, _ = until("whole", 4), until("parts", 2)
    assert "warning" not in capsys.readouterr().err
    run_config(load_config("runs/image/config.yaml", ["steps=2"]))
    resumed = until("parts", 4)
    assert "task.intra has other weights by now" in capsys.readouterr().err
    assert_identical(whole["models"], resumed["models"])
    assert_identical(whole["optimizers"]["net"]["state"], resumed["optimizers"]["net"]["state"])


def plain_loss(model, x, state, weight):
    """One frame's loss for the recipe below, with the luma of ITU-R BT.709."""
    output = model.forward_frame(x, state)
    luma = torch.tensor([0.2126, 0.7152, 0.0722])[:, None, None]
    error = output["x_hat"] - x
    distortion = 0.75 * (error * luma).sum(1).square().mean() + 0.25 * error.square().mean()
    return output["bpp"].mean() + 0.01 * 255**2 * weight * distortion, output["state"]


@pytest.mark.parametrize("keys", [{}, {"activation_checkpointing": True}, {"gradient": "frame"}])
def test_a_step_moves_the_weights_as_a_plain_loop_does(fit, keys):
    class Rounding(Whole):
        def train(self, mode=True):
            super().train(mode).coder.eval()
            return self

    clip, theirs = torch.rand(2, 6, 3, 16, 16), Rounding().train()
    task = {"type": "video", "lmbda": 0.01, "frame_weights": WEIGHTS, **SMALL, **keys}
    task["distortion"] = {"mse-y": 0.75, "mse": 0.25}
    sgd = {"optimizer": {"type": "sgd", "lr": 1e-2, "momentum": 0, "clip": 0}}
    runner = fit(
        {"model": copy.deepcopy(theirs)}, task=task, loaders={"train": [clip]}, steps=1, **sgd
    )
    first = [parameter.detach().clone() for parameter in theirs.parameters()]
    optimizer, state, losses = torch.optim.SGD(theirs.parameters(), 1e-2), None, []
    for number, x in enumerate(clip.unbind(1)):
        loss, state = plain_loss(theirs, x, state, WEIGHTS[number % 4])
        losses.append(loss)
        if "gradient" in keys or number == 5:
            optimizer.zero_grad()
            (loss if "gradient" in keys else sum(losses) / 6).backward()
            optimizer.step()
            state = {name: value.detach() for name, value in state.items()}
    assert runner.step_metrics["loss"] == pytest.approx(sum(losses).item() / 6, 1e-4)
    every = zip(first, runner.model_module.parameters(), theirs.parameters(), strict=True)
    for before, found, expected in every:
        assert (found - expected).norm() <= 1e-3 * (expected - before).norm()


def test_each_sample_draws_its_own_level_and_gets_that_levels_lambda(data):
    model, seen = Grouped().train(), []
    forward = model.forward_frame

    def noting(x, state, qp, lambdas):
        seen.append((qp, lambdas, output := forward(x, state, qp, lambdas)))
        return output

    model.forward_frame = noting
    keys = {"rate_values": 64, "lmbdas": [0.001, 0.064], "rate_tensor": True, **SMALL}
    found = VideoTask(model, intra=str(data / "image"), **keys).loss(torch.rand(8, 9, 3, 16, 16))
    (qp, lambdas, first), (again, _, second) = seen
    assert len(set(qp.tolist())) > 4 and torch.equal(qp, again)
    assert lambdas.tolist() == pytest.approx([0.001 * 64 ** (level / 63) for level in qp.tolist()])
    # Its own loss is on RGB as the built-in one is.
    assert found["loss"].item() == pytest.approx((first["loss"] + second["loss"]).mean().item() / 2)


def test_a_frames_weight_multiplies_all_but_the_rate_in_a_loss_of_the_users():
    def loss(output, x):
        return output["bpp"].mean() + 0.013 * 255**2 * (output["x_hat"] - x).square().mean()

    model, clip = Whole().eval(), torch.rand(2, 5, 3, 16, 16)
    tasks = (VideoTask(model, loss=each, frame_weights=WEIGHTS, **SMALL) for each in (loss, None))
    torch.testing.assert_close(*(task.loss(clip)["loss"] for task in tasks))


def test_checkpointing_keeps_little_more_than_each_frames_state():
    def kept(count, **keys):
        task, clip = VideoTask(Small().train(), **keys), torch.rand(1, count, 3, 128, 128)
        with Cost() as cost:
            loss = task.loss(clip)["loss"]
        return cost._bytes * loss.requires_grad

    frame = 3 * 128 * 128 * 4
    assert kept(4) - kept(2) > 20 * frame
    assert 0 < kept(4, activation_checkpointing=True) < 6 * frame


def test_a_ycbcr_model_gets_a_clips_own_samples_with_the_chroma_repeated():
    model, seen, ((y, u, _),) = Whole().eval(), [], moving(1, 16, 24)
    model.update()
    model.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] + 0.5))
    codec = VideoTask(model, colour="ycbcr", chroma="nearest", **SMALL).codec()
    evaluate(codec, write("a.y4m", moving(1, 16, 24), "W24 H16 F25:1 C420"), metrics=["psnr-rgb"])
    given = 255 * seen[-1][0].numpy()
    assert given[0] == pytest.approx(y, abs=1e-3)
    assert given[1] == pytest.approx(u.repeat(2, 0).repeat(2, 1), abs=1e-3)


def test_a_reset_forgets_the_feature_and_needs_a_state_from(data):
    model = Grouped().eval()
    model.update()
    keys = {"intra": str(data / "image"), "rate_values": 64, "lmbdas": [0.01, 0.1], **SMALL}
    codec = VideoTask(model, **keys, scored_levels=[63]).codec()
    options = {"metrics": ["psnr-rgb"], "frames": 9}
    never, reset = (evaluate(codec, data / "a.y4m", reset_period=n, **options) for n in (0, 4))
    never, reset = ([f["psnr-y"] for f in each["images"][0]["frames"]] for each in (never, reset))
    assert never[:5] == reset[:5] and all(a != b for a, b in zip(never[5:], reset[5:], strict=True))
    with pytest.raises(InputError, match=r"Whole has no state_from\(x_hat\)"):
        VideoTask(Whole(), reset_period=32).check({})


def test_a_model_without_a_coder_is_scored_on_its_estimate(data):
    class Estimated(Grouped):
        compress_frame = decompress_frame = None

    real, model = Grouped().eval(), Estimated().eval()
    model.load_state_dict(real.state_dict())
    real.update()
    keys = {"intra": str(data / "image"), "lmbdas": [0.01, 0.1], "reset_period": 4, **SMALL}
    codecs = (VideoTask(each, **keys).codec() for each in (real, model))
    coded, found = (evaluate(codec, data / "a.y4m", metrics=["psnr-rgb"]) for codec in codecs)
    assert found["protocol"]["rate"] == "estimate" and found["images"][0]["bytes"] is None
    assert found["results"]["psnr-y"] == pytest.approx(coded["results"]["psnr-y"], abs=1e-3)
    for real, estimate in zip(coded["images"], found["images"], strict=True):
        # Each of the five strings ends with the coder's state, of up to eight bytes.
        assert real["payload_bytes"] == pytest.approx(estimate["bpp"] * 11 * 40 * 52 / 8, abs=40)
        bits = [frame["bits"] for frame in estimate["frames"]]
        assert sum(bits[9:]) == pytest.approx(sum(bits[5:9]), 0.2)  # a short group pays in full


class Unfinished(Paper):
    forward_frame, compress_frame, run = Whole.forward_frame, Whole.compress_frame, Whole.run


class KeepsItsFeature(Whole):
    kept = None

    def run(self, state, *inputs):
        output = super().run(state and state | {"feature": self.kept}, *inputs)
        self.kept = output["state"].pop("feature")
        return output


class ChangesItsState(Whole):
    def forward_frame(self, x, state):
        if state:
            state["feature"] *= 0.5
        return super().forward_frame(x, state)


class HidesInAnObject(Whole):
    def forward_frame(self, x, state):
        output = super().forward_frame(x, state)
        return output | {"state": output["state"] | {"dpb": [Path()]}}


class OnlyInter(Whole):
    def forward_frame(self, x, state):
        return super().forward_frame(x - state["frame"], state)


class Forgets(Whole):
    def forward_frame(self, x, state):
        return super().forward_frame(x, state) | {"state": None}


class NeedsALevel(Whole):
    def forward_frame(self, x, state, qp):
        return super().forward_frame(x, state)


class GivesItsRateInATuple(Whole):
    def forward_frame(self, x, state):
        output = super().forward_frame(x, state)
        return output["x_hat"], output["bpp"], output["state"]


class OwnForward(Small):
    def forward(self, frames):
        return super().forward(frames[::-1])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Paper, r"no video model: it has no forward_frame\(x, state\).*docs/kinds/video.md"),
        (Unfinished, r"has no decompress_frame\(strings, shape, state\). Add it"),
        (KeepsItsFeature, r"does not round-trip.* It keeps self\.kept\."),
        (ChangesItsState, r"does not round-trip.* changes a tensor of its state in place"),
        (HidesInAnObject, r"state\['dpb'\]\[0\] is a PosixPath"),
        (OnlyInter, r"(?s)NoneType.*only inter frames.*task\.intra"),
        (Forgets, r"returns None as its state"),
        (NeedsALevel, r"needs `qp`.*task\.rate_values"),
        (GivesItsRateInATuple, r"one number as a sample's likelihoods.*`bpp`\.$"),
        (OwnForward, r"overrides forward\(\), which is not called"),
    ],
)
def test_a_fault_of_the_interface_is_named_before_training(model, message):
    with pytest.raises(InputError, match=message):
        VideoTask(model()).check({"infer": []})


class CountsOneFramesPixels(Grouped):
    """As DCVC-UF does, whose bpp is the sum over its frames."""

    def forward_frame(self, x, state, qp):
        output = super().forward_frame(x, state, qp, 0)
        return output | {"bpp": output.pop("bits") / x[0, 0, 0].numel(), "bits": None}


class KeepsItsPicture(Grouped):
    def state_from(self, x_hat):
        self.frame = x_hat


class NeedsATensor(Grouped):
    def context(self, qp):
        return super().context(qp.long())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CountsOneFramesPixels, "pixels of one or of all. Return `bits`"),
        (KeepsItsPicture, r"state_from\(\) returns None"),
        (NeedsATensor, r"(?s)'int' object.*`qp` in a tensor, set its task's rate_tensor to true.$"),
    ],
)
def test_a_fault_of_a_model_of_inter_frames_is_named_before_training(data, model, message):
    with pytest.raises(InputError, match=message):
        VideoTask(model(), intra=str(data / "image"), lmbdas=[1, 2], **SMALL).check({})


def test_a_crop_that_the_model_cannot_take_is_named_with_its_multiple(data, fit):
    task, loaders = {"type": "video", "pad_multiple": 4}, {"train": frames(data, 2, crop=20)}
    with pytest.raises(InputError, match=r"crop: Whole cannot take 20x20.*multiple of"):
        fit({"model": Whole()}, task=task, loaders=loaders)


def test_more_levels_than_the_model_has_are_named_in_the_first_stage(data):
    task = {"type": "video", "rate_values": 65, "lmbdas": [0.01, 0.1], "intra": str(data / "image")}
    settings = {"model": "stateful.Grouped", "task": task | SMALL}
    settings["stages"] = {"short": {"steps": 1}, "long": {"steps": 1}}
    with pytest.raises(InputError, match=r"stage short: .*index 64 is out of bounds"):
        train(Path("levels.yaml"), settings | {"loaders": {"train": frames(data, 3)}})


class Uncoded(Whole):
    compress_frame = decompress_frame = None


class PredictsFromOriginals(Uncoded):
    def forward_frame(self, x, state):
        output = super().forward_frame(x, state)
        return output | {"state": output["state"] | {"frame": x}}


class HasFreeIntraFrames(Uncoded):
    """As DVC is trained."""

    def forward_frame(self, x, state):
        free = {"x_hat": x, "bpp": x.new_zeros(()), "state": {"frame": x, "feature": None}}
        return super().forward_frame(x, state) if state else free


class KeepsTheOriginalAside(Uncoded):
    def forward_frame(self, x, state):
        output = super().forward_frame(x, state)
        return output | {"state": output["state"] | {"original": x}}


class CountsNoise(Uncoded):
    def train(self, mode=True):
        super().train(mode).coder.train()
        return self


def estimate_of(model, data):
    codec = VideoTask(model.eval(), **SMALL).codec()
    return evaluate(codec, data / "a.y4m", metrics=["psnr-rgb"], frames=2)


@pytest.mark.parametrize(
    ("model", "message"),
    [(PredictsFromOriginals, "frame 1 .*of x_hat"), (HasFreeIntraFrames, "frame 0 .*task.intra")],
)
def test_an_estimate_that_uses_originals_is_not_scored_but_may_be_trained(data, model, message):
    with pytest.raises(InputError, match=message):
        estimate_of(model(), data)
    with pytest.raises(InputError, match=message):
        VideoTask(model(), **SMALL).check_model(Plan({}, False, "infer"))
    assert "no decoder could" in VideoTask(model(), **SMALL).check_model(Plan({}, False, None))[0]


def test_an_estimate_has_its_costs_and_a_warning_only_if_it_is_of_noise(data, capsys):
    costs = estimate_of(model := KeepsTheOriginalAside(), data)["points"][0]["complexity"]
    assert costs["parameters"] == sum(each.numel() for each in model.parameters())
    # The four convolutions of an inter frame, for each block of 8x8 pixels.
    macs = 4 * 4 * 9 + 3 * 64 * 4 + 4 * 4 + 8 * 3 * 64
    assert costs["kmacs_forward"] == pytest.approx(macs / 64 / 1000)
    assert "call to call" not in capsys.readouterr().err
    estimate_of(CountsNoise(), data)
    assert "CountsNoise: its estimate changes from call to call" in capsys.readouterr().err


def test_a_step_for_each_frame_passes_over_an_intra_frame_that_trains_nothing(fit):
    model, clip = HasFreeIntraFrames(), torch.rand(1, 2, 3, 16, 16)
    before, task = model.encoder.weight.clone(), {"type": "video", "gradient": "frame", **SMALL}
    runner = fit({"model": model}, task=task, loaders={"train": [clip]}, steps=2)
    assert not torch.equal(runner.model_module.encoder.weight, before)


def test_a_models_warning_is_shown_once_and_not_for_each_frame():
    model, x = Whole().eval(), torch.rand(1, 3, 16, 16)
    model.encoder.register_forward_hook(lambda *_: warnings.warn("old", stacklevel=1))
    codec = VideoTask(model, **SMALL).codec()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for group in Schedule(3, intra_period=1):
            codec.estimate_group(x, group, None)
    assert len(shown) == 1


def test_frame_weights_follow_a_lambda_that_a_callback_moves():
    model, clip = Whole().eval(), torch.rand(1, 2, 3, 16, 16)
    moved, set_so = (VideoTask(model, lmbda=n, frame_weights=WEIGHTS, **SMALL) for n in (1, 2))
    moved.criterion.lmbda = 2
    torch.testing.assert_close(moved.loss(clip), set_so.loss(clip))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about machines without a GPU")
def test_checkpointing_repeats_a_call_that_names_cuda_on_the_cpu(fit, forget):
    Path("on_gpu.py").write_text(
        "from stateful import Whole\nclass Net(Whole):\n"
        "    def latent(self, x, gain): return super().latent(x.cuda(), gain)"
    )
    task = {"type": "video", "activation_checkpointing": True, **SMALL}
    loaders = {"train": [torch.rand(1, 2, 3, 16, 16)]}
    assert fit({"model": {"type": "on_gpu.py:Net"}}, task=task, loaders=loaders, steps=1).step == 1


def test_a_papers_intra_weights_must_say_their_colours_and_give_a_picture(forget):
    Path("own.py").write_text(
        "import torch\nclass Net(torch.nn.Conv2d):\n"
        "    def __init__(self): super().__init__(192, 4, 1)\n"
        "    def forward(self, x, qp): return self.weight.index_select(0, qp).sum(), None"
    )
    torch.save(torch.nn.Conv2d(192, 4, 1).state_dict(), "intra.pth")

    def loss(**keys):
        intra = {"source": "intra.pth", "model": "own.py:Net", "task": keys}
        task = VideoTask(Whole(), intra=intra, colour="ycbcr", **SMALL)
        task.loss(torch.rand(1, 2, 3, 16, 16))

    levels = {"type": "variable_rate", "rate_values": 4, "rate_tensor": True}
    for keys, message in (
        ({}, "(?s)needs `qp`.*without dashes"),
        (levels | {"rate_tensor": False}, r"(?s)must be Tensor.*rate_tensor to true\.$"),
        (levels, 'what pixels it takes.*{"colour": "ycbcr"}'),
        (levels | {"colour": "rgb"}, r"task.intra: Net.forward\(\) returns \['loss'\]"),
    ):
        with pytest.raises(InputError, match=message):
            loss(**keys)


class Drifts(Whole):
    """Its encoder predicts from the original, which changes no probability at first."""

    def compress_frame(self, x, state):
        output = super().compress_frame(x, state)
        return output | {"state": output["state"] | {"frame": x}}


class DriftsInItsFeature(Whole):
    def compress_frame(self, x, state):
        output = super().compress_frame(x, state)
        output["state"]["feature"] = output["state"]["feature"] * 0.9
        return output


class RemembersTheOriginal(Whole):
    def compress_frame(self, x, state):
        output = super().compress_frame(x, state)
        return output | {"state": output["state"] | {"original": x}}


@pytest.mark.slow
def test_drift_is_named_before_any_step_and_a_state_that_only_the_encoder_needs_is_not(data):
    loaders = {"train": frames(data, 3), "infer": {"path": str(data / "a.y4m")}}
    for model, part in ((Drifts, "frame"), (DriftsInItsFeature, "feature")):
        with pytest.raises(
            InputError, match=rf"drift apart: after frame 0.* in state\['{part}'\]\."
        ):
            VideoTask(model(), **SMALL).check_model(Plan(loaders, False, "infer"))
    assert VideoTask(RemembersTheOriginal(), **SMALL).check_model(Plan({}, True, "infer")) == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"intra": "jpeg:50"}, "task.intra: name a run, a bundle or a checkpoint"),
        ({"intra": "nowhere"}, "task.intra: there is no run or file nowhere"),
        ({"intra": {"sorce": "a"}}, "task.intra.sorce: .*'source'"),
        ({"scored_levels": [1]}, "task.scored_levels: it needs task.rate_values"),
        ({"rate_values": 64}, "task.lmbdas: give each level's lambda"),
        ({"lmbdas": [1, 2], "scored_levels": [2]}, "task.scored_levels: the levels are 0 to 1"),
        ({"lmbdas": [1, 2], "loss": lambda output, x: 0}, "task.loss: with levels"),
        ({"lmbdas": [1, 2], "target_bpp": 0.1}, "task.target_bpp: each level"),
        ({"own_loss": True, "frame_weights": WEIGHTS}, "task.frame_weights: one loss covers"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        VideoTask(Grouped(), **keys)


def test_an_engines_wrapper_sees_one_call_for_each_backward_pass():
    calls = []

    class Wrapping(Engine):
        def wrap(self, model, name):
            wrapper = torch.nn.Sequential(model)
            wrapper.register_forward_hook(lambda *_: calls.append(name))
            return wrapper

    task, clips = {"type": "video", **SMALL}, [torch.rand(1, 3, 3, 16, 16)]
    given = {"task": task, "loaders": {"train": clips}, "steps": 2, "callbacks": QUIET}
    CompressionRunner().train(model=Whole(), engine=Wrapping(device="cpu"), **given)
    assert calls == ["model"] * 2


@pytest.mark.slow
def test_the_recipes_call_compiles_as_one_graph_without_a_warning(recwarn):
    keys = {"colour": "ycbcr", "distortion": {"mse-y": 1}, "frame_weights": WEIGHTS, **SMALL}
    task, clip = VideoTask(Whole().eval(), **keys), torch.rand(1, 3, 3, 16, 16)
    expected = task.loss(clip)
    task._loss_of_call = torch.compile(task._loss_of_call, backend="eager", fullgraph=True)
    torch.testing.assert_close(task.loss(clip), expected)
    assert not [each for each in recwarn if "Dynamo" in str(each.message)]


def test_a_step_for_each_frame_refuses_to_accumulate(fit):
    task, clips = {"type": "video", "gradient": "frame"}, [torch.rand(1, 2, 3, 128, 128)]
    with pytest.raises(InputError, match="accumulate: the task takes a step for each frame"):
        fit({"model": Whole()}, task=task, loaders={"train": clips}, accumulate=2)


@pytest.mark.slow
def test_an_intra_codec_of_the_users_runs_only_where_its_file_is_trusted(
    data, untried_exports, forget
):
    Path("own.py").write_text(
        "from compressai.models import ScaleHyperprior\nclass Intra(ScaleHyperprior): ..."
    )
    torch.save(ScaleHyperprior(4, 6).state_dict(), "intra.pth")
    torch.save(Grouped().state_dict(), "inter.pth")
    task = {"intra": {"source": "intra.pth", "model": "own.Intra"}, "lmbdas": [0.01, 0.1], **SMALL}
    export("inter.pth", "a.bundle", model="stateful.Grouped", task=task)
    export("inter.pth", "b.bundle", model="stateful.Grouped", task=task, with_code=True)
    with pytest.raises(InputError, match=r"intra codec in a.bundle is 'own.py:Intra'.*--run-code"):
        open_source("a.bundle", "stateful.Grouped")
    first, _ = open_source("a.bundle", "stateful.Grouped", run_code=True)
    Path("own.py").unlink(), forget()
    second, _ = open_source("b.bundle", run_code=True)
    assert first.digest == second.digest
    torch.save(ScaleHyperprior(4, 6).state_dict(), "intra.pth")
    task["intra"] = "bmshj2018-hyperprior:intra.pth"
    with pytest.raises(InputError, match="is a bundle of other weights"):
        export("inter.pth", "a.bundle", model="stateful.Grouped", task=task)
