"""Portable files decode under other arithmetic, or `export` says that they will not."""

import dataclasses
import os
import sys
from pathlib import Path

import pytest
import torch
from coding import lively, photo, ready, stock_round_trip
from compressai.entropy_models import GaussianConditional
from compressai.models import MeanScaleHyperprior, ScaleHyperprior
from compressai.models.base import get_scale_table
from compressai.registry import MODELS
from helpers import run, write_tree
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressai_runner import export, load_bundle
from compressai_runner.codecs.learned.coding import wavefront
from compressai_runner.codecs.learned.coding.margin import MARGIN, STEP, Margin
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.second_process import OTHER_ARITHMETIC
from compressai_runner.support.errors import InputError, RunError

TABLE = get_scale_table().double()
DECODE = """
import sys, torch
from pathlib import Path
from compressai_runner import load_bundle
for name in sys.argv[2:]:
    codec = load_bundle(name + ".bundle")
    codec.prepare()
    codec.decisions = []
    pixels = codec.decode(Path(name + ".bin").read_bytes())
    torch.save([pixels.int(), torch.cat(codec.decisions)], name + sys.argv[1])
"""


def portable(model):
    return LearnedCodec(ready(model)).using("portable")


def like(name, cls):
    model = cls(6, 12)
    model.load_state_dict(lively(name).state_dict(), strict=False)
    return model


@pytest.mark.slow
def test_each_family_decodes_with_other_vector_instructions(untried_exports, warm, monkeypatch):
    wide = {"N": 32, "M": 48}
    families = {
        "bmshj2018-hyperprior": wide,
        "mbt2018": wide,
        "cheng2020-anchor": {"N": 32},
        "elic2022-official": wide | {"groups": [16, 32]},
        "mbt2018-mean-vbr": wide | {"vr_entbttlnck": True},
    }
    for name, arguments in families.items():
        torch.save(lively(name, **arguments).state_dict(), "w.pth")
        task = "variable_rate" if "vbr" in name else None
        bundle = export("w.pth", f"{name}.bundle", model={"type": name, **arguments}, task=task)
        codec = load_bundle(bundle).at(2.5) if task else load_bundle(bundle)
        Path(f"{name}.bin").write_bytes(codec.encode(photo(128, 192)).data)
    done = run(
        [sys.executable, "-c", DECODE, ".there", *families], env=os.environ | OTHER_ARITHMETIC
    )
    assert done.returncode == 0, done.stderr
    monkeypatch.setattr(sys, "argv", ["", ".here", *families])
    exec(DECODE, {})
    for name in families:
        (pixels, values), (others, moved) = (torch.load(name + end) for end in (".here", ".there"))
        assert (pixels - others).abs().max() <= 1
        # So few scales would decode in float32 too, by luck. But there they move by 1e-7.
        assert len(values.unique()) > 100 and (values - moved).abs().max() < MARGIN / 100


ERRORS = st.floats(-0.99 * MARGIN, 0.99 * MARGIN)
#: Distances from a boundary, on the scale of the shifts and of the margin.
NEAR = st.builds(lambda n, m: n * STEP + m * MARGIN, st.integers(-1, 4), st.floats(-2, 2))


def first_safe_shift(decide):
    for shift in container.SHIFTS:
        found = decide(encoder := Margin(shift, watching=True))
        if encoder.is_kept:
            return found, Margin(shift, watching=False)


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 63), NEAR, ERRORS), min_size=1, max_size=6))
def test_a_scale_that_is_off_by_less_than_the_margin_gets_the_encoders_table(cases):
    gaussian = GaussianConditional(get_scale_table().tolist()).double()
    boundaries, near, errors = torch.tensor(cases, dtype=torch.float64).T
    scales = TABLE[boundaries.long()] * (1 + near)

    def indexes(guard, of=scales):
        with guard.on_tables(gaussian):
            return gaussian.build_indexes(of)

    written, decoder = first_safe_shift(indexes)
    assert torch.equal(indexes(decoder, scales * (1 + errors)), written)


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(-300, 300), NEAR, ERRORS), min_size=1, max_size=6))
def test_a_value_that_is_off_by_less_than_the_margin_rounds_as_in_the_encoder(cases):
    whole, near, errors = torch.tensor(cases, dtype=torch.float64).T
    values = whole + 0.5 - near
    written, decoder = first_safe_shift(lambda guard: guard.round(values))
    assert torch.equal(decoder.round(values + errors), written)


def test_scales_on_a_boundary_get_a_shift_without_which_another_machine_fails():
    codec, error = portable(lively()), [0.0]
    codec.prepare()

    def on_the_boundary(module, inputs, scales):
        return torch.full_like(scales, TABLE[20].item() / (1 - STEP) * (1 + error[0]))

    codec.model.h_s.register_forward_hook(on_the_boundary)
    stream = container.unpack(data := codec.encode(photo()).data)
    assert stream.scheme == container.Scheme(float64=True, shift=1)
    pictures = []
    for error[0] in (-1e-13, 1e-13):
        pictures.append(codec.decode(data))
    assert torch.equal(*pictures)
    unshifted = dataclasses.replace(stream, scheme=container.Scheme(float64=True))
    with pytest.raises(InputError, match="symbols are not the encoder's"):
        codec.decode(container.pack(unshifted))


@pytest.mark.slow
def test_an_encoder_that_finds_no_safe_shift_writes_nothing():
    codec = portable(lively())
    codec.prepare()
    on_all = TABLE[20] / (1 - STEP * torch.arange(1, 65, dtype=torch.float64))
    codec.model.h_s.register_forward_hook(lambda m, i, scales: on_all.view(8, 8).expand_as(scales))
    with pytest.raises(RunError, match="always lies on a boundary"):
        codec.encode(photo())


@pytest.mark.parametrize("shift", [-1, 64, 1.0, "1"])
def test_a_shift_that_encode_cannot_have_written_is_refused(shift):
    stream = container.CodedImage(1, 1, [[b"y"]], scheme=container.Scheme(True, shift))
    with pytest.raises(InputError, match="header is not valid"):
        container.unpack(container.pack(stream))


def test_errors_do_not_grow_through_the_context_of_a_large_image(monkeypatch):
    model, pixels, error = lively("mbt2018"), photo(192, 320), [0.0]
    model.context_prediction.weight.data *= 80  # which makes the feedback unstable
    codec = portable(model)
    codec.prepare()
    model.h_s.register_forward_hook(lambda m, i, params: params * (1 + error[0]))

    def moved():
        error[0], found = 0, []
        data = codec.encode(pixels).data
        for error[0] in (0, 1e-14):
            codec.decisions = []
            codec.decode(data)
            found.append(torch.cat(codec.decisions))
        return (found[0] - found[1]).abs().max()

    assert moved() > 10 * MARGIN
    monkeypatch.setattr(wavefront, "_FEW_POSITIONS", 100)
    assert moved() < MARGIN / 10


def test_the_trials_of_a_variable_rate_codec_run_once_for_all_its_levels():
    codec, calls = VariableRateCodec(ready(lively("mbt2018-mean-vbr"))).using("portable"), []
    codec.model.g_a.register_forward_hook(lambda *_: calls.append(1))
    codec.prepare()
    assert len(calls) < 10
    calls.clear()
    for point in codec.points():
        assert container.unpack(point.encode(photo()).data).scheme.float64
    assert len(calls) == 8


class Habits(nn.Module):
    """Asks for float32 in each of the ways that papers' code does, and keeps a tensor for later."""

    def __init__(self):
        super().__init__()
        self.constant, self.cached = torch.linspace(0.9, 1.1, 24).view(-1, 1, 1), None

    def forward(self, x):
        if self.cached is None:
            self.cached = torch.ones(24, 24).softmax(0)
        total = torch.zeros(x.shape)
        total[:] = x.float() * self.constant.exp().log()
        total += torch.Tensor([0.25]) * x.to(torch.float32).type(torch.FloatTensor).tanh()
        return total + 0.1 * torch.einsum("ab,nbhw->nahw", self.cached, x)


class OtherNames(MeanScaleHyperprior):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.h_s.append(Habits())

    def rename(self):
        self.transforms = nn.ModuleDict(
            {"enc": self._modules.pop("g_a"), "dec": self._modules.pop("g_s")}
        )
        vars(self).update(g_a=self.transforms.enc, g_s=self.transforms.dec)
        return self


def test_a_users_model_decides_in_float64_transforms_in_float32_and_is_left_as_it_was():
    codec, seen = portable(like("mbt2018-mean", OtherNames).rename()), {}
    model, pixels = codec.model, photo()
    codec.prepare()
    for name, layer in (("enc", model.g_a[0]), ("dec", model.g_s[0]), ("scales", model.h_s)):
        layer.register_forward_hook(lambda m, i, output, name=name: seen.update({name: output}))
    decoded = codec.decode(codec.encode(pixels).data)
    assert seen["enc"].dtype == seen["dec"].dtype == torch.float32
    assert (seen["scales"].float() != seen["scales"]).all()  # no step rounded them to float32
    assert model.h_s[-1].cached.dtype == torch.float32
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32, torch.int32}
    assert (decoded.int() - stock_round_trip(model, pixels)[1]).abs().max() <= 1


class Positions(nn.Module):
    """Multiplies by a table that it keeps, by size in a dict, or as its owner has set it."""

    def __init__(self):
        super().__init__()
        self.tables, self.width = {}, None

    def update_resolution(self, width):
        if width != self.width:
            self.width, self.table = width, self.made(width)

    def made(self, width):
        return torch.eye(width) + 0.1 * torch.arange(width * width).float().sin().view(width, -1)

    def forward(self, x):
        width = x.shape[-1]
        return x @ (self.table if self.width else self.tables.setdefault(width, self.made(width)))


class Caches(ScaleHyperprior):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.h_s.append(Positions())
        self.g_s.append(Positions())

    def forward(self, x):
        self.g_s[-1].update_resolution(x.shape[-1])
        return super().forward(x)

    def decompress(self, strings, shape):
        self.g_s[-1].update_resolution(64 * shape[-1])
        return super().decompress(strings, shape)


def test_what_a_model_caches_in_one_arithmetic_never_reaches_the_other():
    pixels, found = photo(64, 320), []
    for estimates_first in (True, False):
        codec = portable(like("bmshj2018-hyperprior", Caches))
        codec.prepare()
        if estimates_first:
            codec.estimate(pixels)
        data, codec.decisions = codec.encode(pixels).data, []
        codec.decode(data)
        found.append((data, torch.cat(codec.decisions).tolist(), codec.estimate(pixels).bits))
    assert found[0] == found[1]


class SeesItsPicture(ScaleHyperprior):
    """Its probabilities depend on `g_s`, as a layered codec's do."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.h_s.register_forward_hook(lambda m, i, scales: scales + self.g_s(scales).mean())


def test_a_transform_that_both_sides_run_is_in_float64_too():
    codec, seen = portable(like("bmshj2018-hyperprior", SeesItsPicture)), set()
    codec.prepare()
    codec.model.g_s[0].register_forward_hook(lambda m, i, output: seen.add(output.dtype))
    codec.decode(codec.encode(photo()).data)
    assert seen == {torch.float64}


class OwnKernel(ScaleHyperprior):
    def __init__(self):
        super().__init__(6, 12)
        self.h_s.register_forward_pre_hook(self.kernel)

    def kernel(self, module, inputs):
        if inputs[0].dtype != torch.float32:
            raise TypeError("my kernel takes float32")


@pytest.mark.slow
def test_a_model_that_cannot_run_in_float64_still_codes_and_is_said_not_to_travel(
    monkeypatch, capsys
):
    monkeypatch.setitem(MODELS, "own-kernel", OwnKernel)
    torch.save(lively().state_dict(), "w.pth")
    export("own-kernel:w.pth", "b")
    said = capsys.readouterr()
    assert "my kernel takes float32" in said.err and "may not decode on other machines" in said.err
    assert "will decode" not in said.out
    codec = load_bundle("b")
    data = codec.encode(photo()).data
    assert data[0] == 3 and torch.equal(
        codec.decode(data), stock_round_trip(codec.model, photo())[1]
    )
    assert codec.describe().items() >= {"coder": "fast", "arithmetic": "float32"}.items()
    assert capsys.readouterr().err.count("may not decode on other machines") == 1


OUTSIDE_TORCH = """
import os
from compressai.models import ScaleHyperprior

class Outside(ScaleHyperprior):
    def __init__(self):
        super().__init__(6, 12)
        # Stands in for a float32 library whose last bit depends on the processor.
        error = 1e-7 * ("MKL_CBWR" in os.environ)
        self.h_s.register_forward_hook(lambda module, inputs, scales: scales * (1 + error))
"""


@pytest.mark.slow
def test_export_finds_errors_beyond_the_margin_even_where_its_trial_decodes(warm, forget, capsys):
    write_tree({"outside.py": OUTSIDE_TORCH})
    torch.save(lively().state_dict(), "w.pth")
    export("w.pth", "b", model="outside.py:Outside")
    said = capsys.readouterr()
    assert "may not decode on other machines" in said.err and "values moved by 1e-07" in said.err
    assert "will decode" not in said.out and Path("b").exists()


COUNTED = """
from compressai.models import JointAutoregressiveHierarchicalPriors

class Counted(JointAutoregressiveHierarchicalPriors):
    def __init__(self, N=6, M=12, unused=0):
        super().__init__(N, M)
        self.compressed = []

    def compress(self, x):
        self.compressed.append(x.shape)
        return super().compress(x)
"""


@pytest.mark.slow
def test_a_reader_repeats_no_trial_unless_its_model_or_libraries_differ(warm, forget):
    write_tree({"counted.py": COUNTED})
    torch.save(lively("mbt2018").state_dict(), "w.pth")
    export("w.pth", "b", model="counted.py:Counted")
    content = torch.load("b", weights_only=True)
    torch.save(content | {"findings": None}, "none")
    torch.save(content | {"findings": content["findings"] | {"releases": "torch 2.0"}}, "older")
    tried = load_bundle("none", model="counted.py:Counted")
    data = tried.encode(photo()).data
    assert container.unpack(data).scheme.fronts and container.unpack(data).shape is None

    def tries(bundle, **arguments):
        codec = load_bundle(bundle, model={"type": "counted.py:Counted", **arguments})
        assert torch.equal(codec.decode(data), tried.decode(data))
        has_tried = bool(codec.model.compressed)
        assert codec.encode(photo()).data == data
        return has_tried

    assert not tries("b")
    assert tries("older") and tries("b", unused=1)
    content["findings"]["parts"]["loops"] = ["nowhere"]
    torch.save(content, "damaged")
    with pytest.raises(InputError, match="no valid 'findings'"):
        tries("damaged")
