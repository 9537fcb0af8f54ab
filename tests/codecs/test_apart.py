"""A decoder gets only bytes: models that keep state, honestly and not."""

import functools
import json
import threading
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from clips import moving, write
from coding import photo, save
from habits import Plain, WithQp
from helpers import QUIET, assert_identical
from small_ssf import Small
from torch import nn

from compressai_runner import (
    Codec,
    CompressionRunner,
    Encoded,
    ImageTask,
    InputError,
    Task,
    evaluate,
    export,
)
from compressai_runner.cli import main
from compressai_runner.codecs.apart import apart
from compressai_runner.codecs.learned.formats import clip_file
from compressai_runner.codecs.twin import twin
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.scoring import jobs
from compressai_runner.tasks.checks.plan import Plan
from compressai_runner.tasks.variable_rate import VariableRateTask
from compressai_runner.tasks.video import VideoTask

REFUSED = "uses what is not in the file"
BY_STRING, LAST = {}, None


@pytest.fixture(autouse=True)
def image():
    return save(photo(64, 64), Path("a.png"))


def codec_of(model, task=ImageTask, **keys):
    model.update()
    return task(model.eval(), **keys).codec()


def row_of(codec, data="a.png"):
    return evaluate(codec, data, metrics=["psnr-rgb"])["images"][0]


class Blends(Plain):
    """`compress` leaves a half-size picture behind, and `decompress` blends it in."""

    half = None

    def keep(self, string, half):
        self.half = half

    def find(self, string):
        return self.half

    def compress(self, x):
        output = super().compress(x)
        self.keep(output["strings"][0][0], F.avg_pool2d(x, 2))
        return output

    def decompress(self, strings, shape):
        x_hat, half = super().decompress(strings, shape)["x_hat"], self.find(strings[0][0])
        if half is not None and half.shape[-1] * 2 == x_hat.shape[-1]:
            x_hat = (x_hat + F.interpolate(half, x_hat.shape[-2:])) / 2
        return {"x_hat": x_hat}


class InClass(Blends):
    def keep(self, string, half):
        InClass.half = half


class InGlobal(Blends):
    def keep(self, string, half):
        global LAST
        LAST = half

    def find(self, string):
        global LAST
        half, LAST = LAST, None
        return half


class InGlobalByString(Blends):
    def keep(self, string, half):
        BY_STRING[string] = half

    def find(self, string):
        return BY_STRING.get(string)


class InFile(Blends):
    def keep(self, string, half):
        torch.save(half, "half.pt")

    def find(self, string):
        return torch.load("half.pt")


class FromForward(Blends):
    def keep(self, string, half):
        pass

    def forward(self, x):
        self.half = F.avg_pool2d(x, 2)
        return super().forward(x)


class InWeights(Plain):
    def compress(self, x):
        self.g_s[-1].bias.data.copy_(x.mean((0, 2, 3)))
        return super().compress(x)


class KeepsTheShape(Plain):
    def compress(self, x):
        self.size = x.shape
        return super().compress(x)

    def decompress(self, strings, shape):
        return {"x_hat": super().decompress(strings, shape)["x_hat"].view(self.size)}


LEAKY = Blends, InClass, InGlobal, InGlobalByString, InFile, FromForward, InWeights, KeepsTheShape


@pytest.mark.slow
@pytest.mark.parametrize("cls", LEAKY, ids=lambda cls: cls.__name__)
def test_a_decoder_that_uses_what_encoding_left_is_refused_wherever_that_lies(cls):
    with pytest.raises(InputError, match=f"decoder of {cls.__name__} {REFUSED}"):
        row_of(codec_of(cls()))


def fit(photos, model, *held_out, **more):
    runner = CompressionRunner(engine="cpu")
    loaders = {"train": {"path": str(photos), "crop": 64, "batch_size": 2, "workers": 0}}
    loaders |= {key: {"path": "a.png"} for key in held_out}
    given = {"loaders": loaders, "steps": 1, "callbacks": QUIET, "loggers": {"tensorboard": None}}
    runner.train(model=model, **given | more)
    return runner


@pytest.mark.slow
def test_it_is_refused_before_training_and_by_export_and_the_attribute_is_named(photos):
    with pytest.raises(InputError, match=rf"{REFUSED}.*self\.half.*loaders\.infer=null"):
        fit(photos, Blends(), "infer", logdir="run")
    torch.save(Blends().state_dict(), "weights.pt")
    with pytest.raises(InputError, match=REFUSED):
        export("weights.pt", "a.bundle", model=f"{__name__}.Blends")
    assert not Path("run").exists() and not Path("a.bundle").exists()


def test_a_leak_that_the_trial_cannot_see_earns_nothing():
    class OnlyHere(Blends):
        def keep(self, string, half):
            self.half = half if half.shape[-2:] == (32, 160) else None

    save(photo(64, 320), Path("wide.png"))
    model, honest = OnlyHere(), Plain()
    honest.load_state_dict(model.state_dict())
    ours, right = (row_of(codec_of(each), "wide.png")["psnr-rgb"] for each in (model, honest))
    assert model.half is not None and ours == right


def test_the_levels_of_a_model_share_one_twin_which_takes_no_memory_for_weights():
    model = WithQp()
    levels = codec_of(model, VariableRateTask, lmbdas=[0.1, 0.01, 0.001]).points()
    (other,) = {pair.reader.model for pair in apart(levels)}
    assert other is not model and len(levels) == 3
    assert [p.data_ptr() for p in other.parameters()] == [p.data_ptr() for p in model.parameters()]


class Awkward(Plain):
    """Honest, but `deepcopy` fails on it, and it caches, draws noise and has hooks."""

    def __init__(self, noise=torch.rand):
        super().__init__()
        self.lock, self.noise, self.masks = threading.Lock(), noise, {}
        self.with_history = self.g_a[0].weight.sum()
        nn.utils.parametrizations.weight_norm(self.g_s[0])
        self.g_s[2].owner = weakref.ref(self)
        self.g_s[2].register_forward_hook(lambda layer, _, y: y * layer.owner().gain)
        self.g_s[4].register_forward_hook(lambda *call: call[2] * self.gain)
        self.gained = torch.compile(lambda x: x * self.gain, backend="eager")
        self.gain = 0.0

    def decompress(self, strings, shape):
        with self.lock:
            self.gain = 1.0
            x_hat = self.gained(super().decompress(strings, shape)["x_hat"])
        mask = self.masks.setdefault(x_hat.shape, torch.ones_like(x_hat))
        return {"x_hat": mask * x_hat + self.noise(x_hat.shape) / 50}


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise", [torch.rand, lambda shape: torch.tensor(np.random.default_rng().random(shape))]
)
def test_an_honest_model_that_cannot_be_copied_or_draws_noise_gets_its_own_picture(noise):
    codec = codec_of(Awkward(noise))
    row, pixels = row_of(codec), photo(64, 64)
    error = (codec.decode(codec.encode(pixels).data).float() - pixels).square().mean()
    assert row["psnr-rgb"] == pytest.approx(10 * (255**2 / error).log10().item(), abs=0.02)


def test_whatever_was_bound_to_a_model_is_bound_to_its_twin():
    class Knot(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, me = 1, weakref.ref(self)
            self.ways = [self.forward, functools.partial(Knot.forward, self), lambda: self.value]
            self.ways += [lambda model=self: model.value, lambda: me().value]
            self.ways.append(torch.compile(self, backend="eager"))
            self.box = box = {}
            self.register_forward_hook(lambda module, *_: box.update(ran=seen.append(module)))
            self.compile(backend="eager")

        def forward(self):
            return self.value

    seen = []
    other = twin(first := Knot())
    other.value = 2
    assert [way() for way in (other, *other.ways)] == [2] * 7
    assert set(seen) == {other} and (other.box, first.box) == ({"ran": None}, {})
    assert [way() for way in (first, *first.ways)] == [1] * 7


class Zipped(Codec):
    """It takes one size only, and can tell whether the decoding object has encoded."""

    last = None

    def encode(self, pixels):
        self.last = pixels
        return Encoded(zlib.compress((pixels.view(3, 64, 64) // 16).numpy().tobytes()))

    def decode(self, data):
        assert self.last is None
        return 16 * torch.tensor([*zlib.decompress(data)], dtype=torch.uint8).view(3, 64, 64)


class Remembers(Codec):
    def encode(self, pixels):
        self.last = pixels
        return Encoded(b"0")

    def decode(self, data):
        return self.last


class RemembersOneSize(Zipped):
    def decode(self, data):
        return super().decode(data) if self.last is None else self.last


def test_a_users_own_codec_is_decoded_by_an_object_that_never_encoded_or_is_refused():
    error = (photo(64, 64).numpy() % 16).astype(float) ** 2
    assert row_of(Zipped())["psnr-rgb"] == pytest.approx(10 * np.log10(255**2 / error.mean()))
    for cls in (Remembers, RemembersOneSize):
        with pytest.raises(InputError, match=REFUSED):
            row_of(cls())


def test_the_codec_of_a_users_own_task_is_refused_before_training(photos):
    class Mine(Task):
        def loss(self, batch):
            raise AssertionError

        def codec(self):
            return Remembers()

    with pytest.raises(InputError, match=f"task: the decoder of Remembers {REFUSED}"):
        fit(photos, Plain(), "infer", task=Mine())


def test_a_picture_in_the_shape_is_refused_as_a_tensor_and_is_paid_for_as_numbers():
    class InShape(Plain):
        def compress(self, x):
            output = super().compress(x)
            return output | {"shape": (*output["shape"], self.form(F.avg_pool2d(x, 4)))}

        def decompress(self, strings, shape):
            return super().decompress(strings, shape[:2])

    model = InShape()
    model.form = lambda small: small
    with pytest.raises(InputError, match="gives the decoder a Tensor"):
        row_of(codec_of(model))
    model.form = lambda small: small.flatten().tolist()
    assert row_of(codec_of(model))["payload_bytes"] > 8 * 3 * 16 * 16


class Recurrent(Small):
    """Each inter frame adds to a feature on `self`, which nothing ever resets."""

    feature = None

    def __init__(self):
        super().__init__(width=2)

    def remembered(self, x_hat):
        level = x_hat.mean()
        self.feature = level if self.feature is None else self.feature.detach() / 2 + level
        return x_hat + 0.2 + self.feature

    def forward_inter(self, x, reference):
        x_hat, likelihoods = super().forward_inter(x, reference)
        return self.remembered(x_hat), likelihoods

    def encode_inter(self, x, reference):
        x_hat, output = super().encode_inter(x, reference)
        return self.remembered(x_hat), output

    def decode_inter(self, *arguments):
        return self.remembered(super().decode_inter(*arguments))


@pytest.mark.slow
def test_a_recurrent_model_scores_each_clip_as_its_own_file_does_in_and_after_training(
    untried_exports,
):
    for name, top in (("a", 100), ("b", 250)):
        write(f"clips/{name}.y4m", moving(3, 128, 128, top=top), "W128 H128 F25:1 C420")
    model, sequences = f"{__name__}.Recurrent", [torch.rand(1, 2, 3, 128, 128)]
    loaders = {"train": sequences, "infer": {"path": "clips"}}
    runner = CompressionRunner(engine="cpu")
    quiet = {"callbacks": QUIET, "loggers": {"tensorboard": None}, "optimizer": "adam"}
    runner.train(model=Recurrent(), task="video", loaders=loaders, steps=1, **quiet)
    torch.save(runner.model.state_dict(), "weights.pt")
    export("weights.pt", "a.bundle", model=model)
    options = ["--model", model, "--coder", "fast"]
    assert not main(["encode", "a.bundle", "clips/b.y4m", "b.bin", *options])
    assert not main(["decode", "a.bundle", "b.bin", "b.y4m", *options[:2]])
    with open("b.bin", "rb") as file:
        size = sum(len(packet) for packet, _ in clip_file.read(file)[1])
    frames = (open_clip(Path(name), name).frames() for name in ("clips/b.y4m", "b.y4m"))
    errors = [(a[0].float() - b[0]).square().mean() for a, b in zip(*frames, strict=True)]
    psnr = np.mean([10 * np.log10(255**2 / error.item()) for error in errors])
    for result in (evaluate("weights.pt", "clips", model=model), runner.results["infer"]):
        row = result["images"][1]
        assert (row["bytes"], row["psnr-y"]) == (size, pytest.approx(psnr, abs=1e-4))


class SeesTheSource(Recurrent):
    source = 0

    def encode_inter(self, x, reference):
        self.source = x
        return super().encode_inter(x, reference)

    def decode_inter(self, *arguments):
        return (super().decode_inter(*arguments) + self.source) / 2


class RecurrentInClass(Recurrent):
    def remembered(self, x_hat):
        RecurrentInClass.feature = (RecurrentInClass.feature or 0) + 0.1
        return x_hat + RecurrentInClass.feature


@pytest.mark.slow
def test_a_video_decoder_that_shares_state_with_its_encoder_is_refused():
    write("a.y4m", moving(2), "W80 H64 F25:1 C420")
    with pytest.raises(InputError, match=REFUSED):
        evaluate(codec_of(RecurrentInClass(), VideoTask), "a.y4m")
    with pytest.raises(InputError, match=r"drift apart.*self\.source"):
        VideoTask(SeesTheSource()).check_model(Plan({}, False, "infer"))


@pytest.mark.slow
def test_scoring_a_model_that_draws_noise_does_not_change_its_training(photos):
    class Noisy(Plain):
        def decompress(self, strings, shape):
            x_hat = super().decompress(strings, shape)["x_hat"]
            return {"x_hat": x_hat + torch.rand_like(x_hat) / 1000}

    first, second = Noisy(), Noisy()
    second.load_state_dict(first.state_dict())
    loaders = {"train": {"path": str(photos), "crop": 64, "batch_size": 2, "workers": 0}}
    length = {"steps": 2, "steps_per_epoch": 1, "optimizer": "adam"}
    fit(photos, first, **length, loaders=loaders | {"infer": {"path": "a.png", "every": 1}})
    fit(photos, second, **length)
    assert_identical(*({**each.g_s.state_dict()} for each in (first, second)))


def test_a_point_names_the_machines_that_timed_its_rows(monkeypatch):
    def machine():
        return evaluate("jpeg:50", "two", "r.json")["points"][0]["machine"]

    Path("two").mkdir()
    save(photo(), "two/a.png")
    here = machine()
    assert here in " ".join(Path("/proc/cpuinfo").read_text().split())
    monkeypatch.setattr(jobs, "machine_of", lambda codec: "Other")
    assert machine() == here == json.loads(Path("r.json").read_text())["points"][0]["machine"]
    save(photo(top=0), "two/b.png")
    assert machine() == f"{here} and Other"
