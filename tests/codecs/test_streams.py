import dataclasses
import zlib

import msgpack
import pytest
import torch
from coding import lively, photo, stock_round_trip
from compressai import ans
from compressai.models import ScaleHyperprior
from hypothesis import given, settings
from hypothesis import strategies as st

from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.support.errors import InputError, RunError


def codec_of(model):
    model.update()
    return LearnedCodec(model)


@pytest.fixture(scope="module")
def codec():
    return codec_of(lively("mbt2018-mean"))


@pytest.fixture(scope="module")
def data(codec):
    return codec.encode(photo()).data


def sealed(first, body):
    """As the manual lays it out."""
    return first + zlib.crc32(first + body).to_bytes(4, "big") + body


def forged(data, **changes):
    return container.pack(dataclasses.replace(container.unpack(data), **changes))


def test_the_layout_is_the_documented_one():
    stream = container.CodedImage(768, 100, [[b"yyy"], [b"z"]], None, {}, b"MM", b"SSS")
    assert container.pack(stream) == sealed(b"\x03", plain := b"MMSSS\x80\x06\x64\x02\x03yyyz")
    assert container.unpack(sealed(b"\x02", plain)) == stream
    travels = dataclasses.replace(stream, scheme=container.Scheme(True, shift=2, fronts=True))
    body = b"MMSSS\x80\x06\x64\x03\x81\x05\x02\x02\x03yyyz"
    assert container.pack(travels) == sealed(bytes([3 + 128 + 64 + 32]), body)


def test_every_cut_and_every_flipped_bit_is_refused(codec, data):
    flips = [
        data[:n] + bytes([data[n] ^ 1 << bit]) + data[n + 1 :]
        for n in range(len(data))
        for bit in range(8)
    ]
    for damaged in [*flips, *(data[:n] for n in range(len(data))), data + b"\0"]:
        with pytest.raises(InputError, match="cut or altered"):
            codec.decode(damaged)


@settings(max_examples=500)
@given(
    st.sampled_from([b"\x02", b"\x82", b"\x01", b"\x03", b"\xe3", b"\x04"]), st.binary(max_size=40)
)
def test_the_parser_gives_a_stream_or_an_input_error_whatever_follows_the_checksum(first, body):
    for data in (sealed(first, body), sealed(first, b"MMSSS\x01\x01" + body), b"\x01\x94" + body):
        try:
            stream = container.unpack(data)
        except InputError:
            continue
        assert 0 < stream.width * stream.height <= 128_000_000


NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 5000, 2**31, 2**63 - 1])
JUNK = st.recursive(
    NUMBERS | st.binary(max_size=12) | st.text(max_size=2) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
STRING = st.binary(max_size=64) | st.sampled_from([bytes(8), b"\xff" * 8, b"\xff" * 4000])
FORGERIES = st.one_of(
    st.fixed_dictionaries({"shape": JUNK | st.tuples(NUMBERS, NUMBERS)}),
    st.fixed_dictionaries({"strings": JUNK | st.tuples(STRING, STRING).map(lambda s: [[*s]])}),
    st.fixed_dictionaries({"strings": st.tuples(STRING, STRING).map(lambda s: [[s[0]], [s[1]]])}),
    st.fixed_dictionaries({"extras": st.dictionaries(st.text(max_size=2), JUNK, min_size=1)}),
    st.fixed_dictionaries({"width": st.sampled_from([0, 1, 200, 2**30, 2**40])}),
)


@pytest.mark.slow
@settings(max_examples=80)
@given(FORGERIES)
def test_a_forgery_with_a_valid_checksum_never_gives_another_picture(codec, data, changes):
    try:
        decoded = codec.decode(forged(data, **changes))
    except InputError:
        return
    assert changes == {"shape": (2, 2)} or changes == {"shape": [2, 2]}  # which is the true one
    assert torch.equal(decoded, codec.decode(data))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 60_000, "height": 60_000}, "claims 60000x60000"),
        ({"width": 6000, "height": 6000}, "too few bytes|GB"),
        ({"width": 1, "height": 128_000_000}, "needs about .* GB"),  # as padded
        ({"shape": (4000, 4000)}, "does not fit"),
        ({"strings": [[b""], [b""]]}, "shorter"),
    ],
)
def test_absurd_claims_are_named_before_the_native_decoder_runs(
    codec, data, changes, message, monkeypatch
):
    monkeypatch.setattr(ans.RansDecoder, "decode_with_indexes", lambda *_: pytest.fail("it ran"))
    with pytest.raises(InputError, match=message):
        codec.decode(forged(data, **changes))


@pytest.mark.parametrize("string", [bytes(8), b"\xff" * 8, b"\xff" * 50_000], ids=len)
def test_an_autoregressive_decoder_survives_a_string_that_leads_it_astray(string):
    codec = codec_of(lively("mbt2018"))
    data = codec.encode(photo(64, 64)).data
    with pytest.raises(InputError, match="symbols are not the encoder's"):
        codec.decode(forged(data, strings=[[string], container.unpack(data).strings[1]]))


def test_another_model_is_refused_even_if_only_its_synthesis_differs(data):
    model = lively("mbt2018-mean")
    model.g_s[0].bias.data += 0.01
    other = codec_of(model)
    with pytest.raises(InputError, match="another model"):
        other.decode(data)
    same_id = container.unpack(other.encode(photo()).data).model_id
    with pytest.raises(InputError, match="symbols"):
        other.decode(forged(data, model_id=same_id))


@pytest.mark.parametrize("name", ["bmshj2018-hyperprior", "mbt2018", "elic2022-official"])
def test_other_arithmetic_gives_an_error_and_no_picture(name):
    codec = codec_of(lively(name))
    data = codec.encode(photo(64, 64)).data
    h_s = next(m for key, m in codec.model.named_modules() if key.endswith("h_s"))
    h_s.register_forward_hook(lambda module, inputs, output: output * 1.3)
    with pytest.raises(InputError, match="arithmetic"):
        codec.decode(data)


def test_entropy_parameters_take_one_thread_and_the_transforms_all():
    codec, seen = codec_of(lively()), {}
    for name in ("g_a", "h_s", "g_s"):
        layer = getattr(codec.model, name)[0]
        layer.register_forward_hook(lambda *_, n=name: seen.update({n: torch.get_num_threads()}))
    torch.set_num_threads(2)
    try:
        codec.decode(codec.encode(photo()).data)
        assert (seen, torch.get_num_threads()) == ({"g_a": 2, "h_s": 1, "g_s": 2}, 2)
    finally:
        torch.set_num_threads(1)


def test_compressais_coder_is_left_as_it_was(codec, data):
    before = dict(vars(ans.RansDecoder))
    with pytest.raises(InputError):
        codec.decode(forged(data, strings=[[b""], [b""]]))
    assert dict(vars(ans.RansDecoder)) == before


def test_nan_latents_are_refused_where_the_native_encoder_would_hang():
    codec = codec_of(lively())
    codec.model.g_a[0].bias.data[0] = torch.nan
    with pytest.raises(RunError, match="NaN"):
        codec.encode(photo())


def test_a_stream_of_the_first_version_still_decodes(codec, data):
    old = b"\x01" + msgpack.packb([90, 70, container.unpack(data).strings, [2, 2]])
    assert torch.equal(codec.decode(old), stock_round_trip(codec.model, photo())[1])


class Loose(ScaleHyperprior):
    """Flat strings, a `shape` that follows the content, and a further decoder argument."""

    def compress(self, x):
        coded = super().compress(x)
        shape = {"z": coded["shape"], "mean": x.mean().item()}
        return {"strings": [s[0] for s in coded["strings"]], "shape": shape, "gain": 0.5}

    def decompress(self, strings, shape, gain):
        x_hat = super().decompress([[s] for s in strings], shape["z"])["x_hat"]
        return {"x_hat": gain * x_hat * 2}


def test_a_model_outside_the_conventions_has_its_shape_and_arguments_carried():
    stock, loose = codec_of(lively()), Loose(6, 12).eval()
    loose.load_state_dict(stock.model.state_dict())
    codec = LearnedCodec(loose)
    expected = stock_round_trip(stock.model, photo())[1]
    assert torch.equal(codec.decode(codec.encode(photo()).data), expected)
