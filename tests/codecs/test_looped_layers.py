"""A model that calls its transforms' layers one by one, with a side branch between them."""

import pytest
import torch
from coding import photo, ready, stock_round_trip
from habits import SideBranch

from compressai_runner import InputError, export, load_bundle
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec


@pytest.mark.slow
def test_its_files_decode_under_other_arithmetic(warm, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", __file__.rpartition("/codecs/")[0], prepend=":")
    torch.save(SideBranch().state_dict(), "w.pth")
    export("w.pth", "b", model="habits.SideBranch")
    said = capsys.readouterr()
    assert "will decode on other machines" in said.out and not said.err
    codec = load_bundle("b", model="habits.SideBranch")
    data = codec.encode(photo(64, 64)).data
    assert container.unpack(data).scheme.float64
    size, expected = stock_round_trip(codec.model, photo(64, 64))
    assert container.payload_bytes(container.unpack(data).strings) == size
    assert (codec.decode(data).int() - expected).abs().max() <= 1
    with pytest.raises(InputError, match="finds no latents"):
        load_bundle("b", model="habits.SideBranch", search=2, lmbda=0.01).encode(photo(64, 64))


def test_its_layers_stay_in_float32_and_its_probabilities_do_not():
    codec, found = LearnedCodec(ready(SideBranch())).using("portable"), {}
    codec.prepare_coding()
    for name in ("g_a.2.bias", "g_s.2.bias", "h_s.2.bias"):
        layer = codec.model.get_submodule(name.removesuffix(".bias"))
        layer.register_forward_hook(lambda m, *_, name=name: found.update({name: m.bias.dtype}))
    codec.decode(codec.encode(photo(64, 64)).data)
    assert [*found.values()] == [torch.float32, torch.float64, torch.float32]
