import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from coding import photo, save
from habits import FromTwoFiftySix, Plain
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner import ImageTask, InputError, evaluate, export, load_bundle
from compressai_runner.cli import main
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.media.padding import MODES, SIDES, Padding

sides = st.integers(1, 70)
paddings = st.builds(
    Padding, st.integers(1, 40), st.none() | sides, st.sampled_from(SIDES), st.sampled_from(MODES)
)


@given(paddings, sides, sides)
def test_padding_is_numpys_and_a_files_note_is_enough_to_undo_it(padding, height, width):
    x = torch.arange(1.0, height * width + 1).view(1, 1, height, width)
    padded, margins = padding.pad(x), [(0, 0)] * 2
    for side, length in zip((height, width), padded.shape[-2:], strict=True):
        assert length % padding.multiple == 0
        assert 0 <= length - max(side, padding.least or 0) < padding.multiple
        before = (length - side) // 2 * (padding.side == "centre")
        margins.append((before, length - side - before))
    mode = padding.mode.replace("zeros", "constant")
    assert np.array_equal(padded, np.pad(x.numpy(), margins, mode))
    note = container.padding_note(padding, height, width)
    stream = container.unpack(container.pack(container.CodedImage(1, 1, [], padding=note)))
    read = container.padding_of(stream, padding.multiple)
    assert torch.equal(read.pad(x), padded) and torch.equal(read.crop(padded, height, width), x)


@pytest.mark.parametrize("note", [(2, 0, 0), (0, 0, 10**6), (0, 0), 5, ("a", 0, 0)])
def test_a_note_that_encode_cannot_have_written_is_refused(note):
    with pytest.raises(InputError, match="header is not valid"):
        container.unpack(container.pack(container.CodedImage(1, 1, [], padding=note)))


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_a_least_size_is_told_from_a_multiple(capsys):
    torch.save(FromTwoFiftySix().state_dict(), "w.pth")
    command = ["export", "w.pth", "--model", "habits.FromTwoFiftySix", "--out", "b"]
    assert main(command) == 2
    assert "multiples of 128, from 256 up. Add --pad-multiple 128." in capsys.readouterr().err
    assert main([*command, "--pad-multiple", "128", "--pad-min", "128"]) == 2
    assert "Add --pad-min 256." in capsys.readouterr().err
    assert main([*command, "--pad-multiple", "128"]) == 0
    assert "fails on sides under 256" in capsys.readouterr().out
    codec = load_bundle("b", model="habits.FromTwoFiftySix", coder="fast")
    codec.prepare()
    for size, coded in {(384, 300): (384, 384), (100, 100): (256, 256)}.items():
        assert codec.decode(codec.encode(photo(*size, top=0)).data).shape[1:] == size
        assert codec.model.sizes[-1] == coded


def test_a_task_finds_the_least_size_for_validation():
    task = ImageTask(model := FromTwoFiftySix(), pad_multiple=128)
    task.check({"valid": []})
    assert task.forward(torch.rand(1, 3, 100, 300))["x_hat"].shape[-2:] == (100, 300)
    assert model.sizes[-1] == (256, 384)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["constant", "replicate", "reflect"])
@pytest.mark.usefixtures("untried_exports")
def test_the_bytes_are_those_of_a_script_that_pads_at_the_bottom_and_right(mode):
    model, pixels = Plain().eval(), photo(70, 90)
    model.update(force=True, update_quantiles=True)
    torch.save(model.state_dict(), "w.pth")
    with torch.no_grad():
        theirs = model.compress(F.pad(pixels[None] / 255, (0, 38, 0, 58), mode))
        x_hat = model.decompress(theirs["strings"], theirs["shape"])["x_hat"][0, :, :70, :90]
    keys = {"model": "bmshj2018-factorized", "pad_side": "Bottom_Right", "pad_mode": mode}
    codec = load_bundle(export("w.pth", "b", **keys))
    data = codec.encode(pixels).data
    assert container.unpack(data).strings == theirs["strings"]
    for decoder in (codec, LearnedCodec(codec.model)):  # the file says how it was padded
        assert torch.equal(decoder.decode(data), (255 * x_hat).round().byte())
    evaluate("w.pth", save(pixels, "a.png"), "r.json", **keys)
    result = json.loads(Path("r.json").read_text())
    assert result["images"][0]["bytes"] == len(data)
    assert result["points"][0]["pad_side"] == "bottom-right"


@pytest.mark.usefixtures("untried_exports")
def test_a_bundle_keeps_its_padding(capsys):
    torch.save(Plain().state_dict(), "w.pth")
    export("bmshj2018-factorized:w.pth", "plain")
    export("plain", "again", pad_mode="edge")
    assert "keeps its own pad_mode" in capsys.readouterr().err
    export("bmshj2018-factorized:w.pth", "edge", pad_mode="edge")
    keys = [torch.load(name)["task_keys"] for name in ("plain", "again", "edge")]
    assert keys == [{}, {}, {"pad_mode": "edge"}]
    with pytest.raises(InputError, match="pad_side: expected 'centre' or 'bottom-right'"):
        export("plain", "again", pad_side="left")
