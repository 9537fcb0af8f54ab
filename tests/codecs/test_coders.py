"""The fast coder gives what the model's own code gives, in fewer steps."""

import time

import pytest
import torch
from coding import lively, photo, ready, save, stock_round_trip
from compressai.entropy_models import GaussianConditional
from compressai.latent_codecs import RasterScanLatentCodec
from compressai.layers import MaskedConv2d
from compressai.models import JointAutoregressiveHierarchicalPriors as Joint
from compressai.models import MeanScaleHyperprior, ScaleHyperprior
from compressai.models.base import get_scale_table
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressai_runner import evaluate
from compressai_runner.cli import main
from compressai_runner.codecs.learned.coding import coders, rans, wavefront
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.media.item import Picture


def like_mbt2018(cls):
    model = cls(6, 12)
    model.load_state_dict(lively("mbt2018").state_dict(), strict=False)
    return ready(model)


def steps_of(module, work):
    calls = []
    with module.register_forward_hook(lambda *_: calls.append(1)):
        work()
    return len(calls)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3))
def test_each_position_is_in_one_front_and_after_all_that_its_mask_shows(height, width, reach):
    columns = width + 2 * reach
    fronts = wavefront._fronts(height + 2 * reach, columns, reach, torch.device("cpu"))
    places = [(divmod(p, columns), n) for n, front in enumerate(fronts) for p in front.tolist()]
    when = {(row - reach, column - reach): n for (row, column), n in places}
    assert len(places) == height * width
    assert set(when) == {(row, column) for row in range(height) for column in range(width)}
    shown = MaskedConv2d(1, 1, 2 * reach + 1).mask[0, 0].nonzero() - reach
    for (row, column), step in when.items():
        assert all(when.get((row + a, column + b), -1) < step for a, b in shown.tolist())


class Gated(Joint):
    """Its entropy parameters are more than a chain of convolutions."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.entropy_parameters.append(
            nn.Sequential(nn.GroupNorm(2, 24), nn.Conv2d(24, 24, 3, 1, 1))
        )


class InLatentCodec(Joint):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        parts = self.gaussian_conditional, self.entropy_parameters, self.context_prediction
        self.y = RasterScanLatentCodec(*parts)

    def compress(self, x):
        z = self.h_a(y := self.g_a(x))
        strings = self.entropy_bottleneck.compress(z)
        params = self.h_s(self.entropy_bottleneck.decompress(strings, z.shape[2:]))
        (y_strings,) = self.y.compress(y, params)["strings"]
        return {"strings": [y_strings, strings], "shape": z.shape[2:]}

    def decompress(self, strings, shape):
        params = self.h_s(self.entropy_bottleneck.decompress(strings[1], shape))
        return {
            "x_hat": self.g_s(
                self.y.decompress(strings[:1], params.shape[2:], params)["y_hat"]
            ).clamp(0, 1)
        }


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Joint, Gated, InLatentCodec])
def test_a_serial_loop_gives_compressais_size_and_picture_in_a_step_for_each_front(cls):
    codec, pixels = LearnedCodec(like_mbt2018(cls)), photo(128, 192)
    size, expected = stock_round_trip(codec.model, pixels)
    encoded = codec.encode(pixels)
    assert abs(encoded.payload_bytes - size) <= 4 < size / 100  # the coder writes whole words
    assert (codec.decode(encoded.data).int() - expected).abs().max() <= 1
    network, own = codec.model.entropy_parameters, codec.using("own")
    assert steps_of(network, lambda: codec.decode(encoded.data)) == 12 + 3 * (8 - 1)
    assert steps_of(network, lambda: own.encode(pixels)) == 12 * 8


@pytest.mark.slow
@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("recursive", [False, True])
def test_the_variable_rate_loop_gives_compressais_picture_with_each_of_its_options(
    offsets, recursive
):
    model = ready(lively("mbt2018-vbr"))
    codec, pixels = VariableRateCodec(model).at(6.5), photo(64, 128)
    model.no_quantoffset, model.ste_recursive = not offsets, recursive  # which forward() refuses
    own, fast = (codec.using(name).encode(pixels) for name in ("own", "fast"))
    assert container.unpack(fast.data).scheme.fronts and own.data != fast.data
    assert abs(own.payload_bytes - fast.payload_bytes) <= 4
    assert (codec.using("own").decode(own.data).int() - codec.decode(fast.data)).abs().max() <= 1


class HalfItsOwn(Joint):
    def decompress(self, strings, shape):
        params = self.h_s(self.entropy_bottleneck.decompress(strings[1], shape))
        height, width = params.shape[2:]
        y_hat = params.new_zeros(1, self.M, height + 4, width + 4)
        Joint._decompress_ar(self, strings[0][0], y_hat, params, height, width, 5, 2)
        return {"x_hat": self.g_s(y_hat[..., 2:-2, 2:-2]).clamp(0, 1)}


class OnePosition(Joint):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.entropy_parameters.register_forward_hook(
            lambda m, i, out: out.view(1, 24, *out.shape[2:])
        )


class NoContext(Joint):
    forward, compress = MeanScaleHyperprior.forward, MeanScaleHyperprior.compress
    decompress = MeanScaleHyperprior.decompress

    def __init__(self, *sizes):
        super().__init__(*sizes)
        del self.context_prediction


@pytest.mark.parametrize("cls", [HalfItsOwn, OnePosition, NoContext])
def test_a_subclass_that_fronts_do_not_suit_keeps_its_own_way(cls):
    codec = LearnedCodec(like_mbt2018(cls))
    data = codec.encode(photo()).data
    assert data[0] == 3 and torch.equal(
        codec.decode(data), stock_round_trip(codec.model, photo())[1]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bmshj2018-hyperprior", "mbt2018", "elic2022-official"])
def test_the_own_coder_writes_compressais_strings_and_each_coder_reads_all_files(name):
    codec, pixels = LearnedCodec(ready(lively(name))), photo(64, 128)
    files = {each: codec.using(each).encode(pixels).data for each in ("own", "fast", "portable")}
    with torch.no_grad():
        assert (
            container.unpack(files["own"]).strings
            == codec.model.compress(pixels[None] / 255)["strings"]
        )
    assert files["own"][0] == 3 and (files["fast"] == files["own"]) == (name != "mbt2018")
    expected = stock_round_trip(codec.model, pixels)[1].int()
    for reader in files:
        for data in files.values():
            assert (codec.using(reader).decode(data) - expected).abs().max() <= 1


@given(st.lists(st.floats(width=32) | st.sampled_from(get_scale_table().tolist()), min_size=1))
def test_bisection_finds_the_table_that_compressai_does(scales):
    gaussian, scales = GaussianConditional(get_scale_table().tolist()), torch.tensor(scales)
    assert torch.equal(coders._indexes(gaussian, scales), gaussian.build_indexes(scales))


def test_the_complexity_is_the_models_whichever_coder_runs():
    codec, item = LearnedCodec(ready(lively("mbt2018"))), Picture("a", photo(64, 128))
    own, *others = (codec.using(name).complexity(item) for name in ("own", "fast", "portable"))
    for key in ("kmacs_encoder", "kmacs_decoder"):
        assert [each[key] for each in others] == pytest.approx([own[key]] * 2)


@pytest.mark.slow
def test_a_result_names_its_coder_and_another_coder_is_measured_again(capsys):
    torch.save(lively("mbt2018").state_dict(), "w.pth")
    command = ["evaluate", "mbt2018:w.pth", "--data", save(photo(), "a.png"), "--out", "r.json"]
    for flags, said in (
        ([], "the fast coder, in float32"),
        (["--coder", "Own"], "the model's own coder, in float32"),
        (["--coder", "portable"], "the portable coder, in float64"),
    ):
        assert main([*command, *flags]) == 0
        out = capsys.readouterr().out
        assert f"Coded and timed with {said}." in out and "finished already" not in out
    assert main([*command, "--coder", "quick"]) == 2
    assert "portable" in capsys.readouterr().err


def test_the_time_of_the_checks_is_not_the_models(monkeypatch):
    """On a clock that only the model's synthesis and the checks move."""
    now, add = [0.0], rans._Coded.add

    def advance(seconds):
        now[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(rans._Coded, "add", lambda *given: advance(100) or add(*given))
    model = ready(lively())
    assert type(model) is ScaleHyperprior
    model.g_s.register_forward_hook(lambda *_: advance(2))
    (row,) = evaluate(LearnedCodec(model), save(photo(), "a.png"))["images"]
    assert (row["encoding_time"], row["decoding_time"]) == (0, 2) and now[0] > 400
