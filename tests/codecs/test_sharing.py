"""Bundles are little larger than their weights, and open in plain CompressAI."""

import json
import shutil
from pathlib import Path

import habits
import pytest
import safetensors.torch
import torch
from coding import lively, photo, save, stock_round_trip
from compressai.registry import MODELS
from helpers import REPO, assert_identical, blocks

from compressai_runner import InputError, evaluate, export, load_bundle
from compressai_runner.codecs import exporting
from compressai_runner.codecs.learned.formats import bundle, bundle_file, container
from compressai_runner.codecs.sources import open_one

pytestmark = pytest.mark.usefixtures("untried_exports")
NAME = "bmshj2018-hyperprior"
FILES = ["codec.bundle", "codec.safetensors"]


def source(name=NAME):
    torch.save(lively(name).state_dict(), "w.pth")
    return f"{name}:w.pth"


@pytest.mark.parametrize("file", FILES)
def test_two_sets_of_gaussian_tables_cost_little_and_come_back_exactly(file):
    codec = open_one(source("elic2022-official"), "cpu", {})
    # As on a machine that rounds otherwise, so that tables which were built again would differ.
    gaussian = codec.model.latent_codec.y.latent_codec["y1"].latent_codec["y"].gaussian_conditional
    gaussian.quantized_cdf[63, 1500:1600] += 1
    with Path(file).open("wb") as out:
        bundle_file.write(exporting.bundle_of(codec, False).content(), out, Path(file))
    state = codec.model.state_dict()
    weights = sum(each.nbytes for each in state.values() if each.is_floating_point())
    assert sum(each.nbytes for each in state.values()) > weights + 1_600_000
    assert Path(file).stat().st_size < weights + 200_000
    assert_identical(load_bundle(file).model.state_dict(), state)


def test_plain_compressai_codes_with_a_bundles_own_tables():
    codec = load_bundle(export(source(), "b"), coder="own")
    model = MODELS[NAME].from_state_dict(torch.load("b", weights_only=True)["state_dict"]).eval()
    size, pixels = stock_round_trip(model, photo())
    data = codec.encode(photo()).data
    assert container.payload_bytes(container.unpack(data).strings) == size
    assert torch.equal(codec.decode(data), pixels)
    with pytest.raises(RuntimeError):  # and gives no wrong tables
        torch.load("b", weights_only=True, mmap=True)


def test_safetensors_open_without_a_pickle_here_and_by_the_manuals_lines(monkeypatch):
    first = load_bundle(export(source(), FILES[0], pad_mode="edge"), coder="own")
    for _ in range(2):
        export(FILES[0], FILES[1])
    expected = evaluate(FILES[0], image := save(photo(), "a.png"))["results"]["bpp"]
    monkeypatch.delattr(torch, "load")
    assert evaluate(FILES[1], image)["results"]["bpp"] == expected
    data = first.encode(pixels := photo(64, 64)).data
    assert torch.equal(load_bundle(FILES[1]).decode(data), first.decode(data))
    page = REPO / "docs/evaluate/bundles.md"
    [lines] = [each for each in blocks(page, "python") if "safe_open" in each]
    exec(lines, names := {})
    assert torch.equal(stock_round_trip(names["model"], pixels)[1], first.decode(data))
    safetensors.torch.save_file(lively(seed=1).state_dict(), "other.safetensors")
    with pytest.raises(InputError, match="other weights"):
        export(f"{NAME}:other.safetensors", FILES[1])


def test_safetensors_hold_a_models_code_and_an_intra_codec(forget):
    shutil.copy(habits.__file__, "mine.py")
    Path("mine.py").write_text(Path("mine.py").read_text() + "# Ballé\n")
    torch.save(habits.Plain().state_dict(), "own.pth")
    own = exporting.bundle_of(open_one("own.pth", "cpu", {"model": "mine.py:Plain"}), True)
    outer = exporting.bundle_of(open_one(source(), "cpu", {}), False)
    outer.intra, file = own, Path(FILES[1])
    with file.open("wb") as out:
        bundle_file.write(outer.content(), out, file)
    found = bundle.parse(bundle_file.read(file), file)
    assert found.intra.code == own.code and found.intra.trained_code == own.trained_code
    assert_identical(found.intra.state_dict, own.state_dict)
    assert_identical(found.state_dict, outer.state_dict)


def test_what_json_would_change_or_what_is_damaged_is_refused():
    torch.save(habits.Switched().state_dict(), "w.pth")
    with pytest.raises(InputError, match="cannot hold this bundle's 'task_keys'"):
        export("w.pth", FILES[1], model="habits.Switched", task={"compress": {"flip": {1: 2}}})
    assert not Path(FILES[1]).exists()
    with safetensors.safe_open(export(source(), FILES[1]), "pt") as file:
        metadata = file.metadata()
    metadata["tables"] = json.dumps(json.loads(metadata["tables"])[:400])
    safetensors.torch.save_file(safetensors.torch.load_file(FILES[1]), "cut.safetensors", metadata)
    with pytest.raises(InputError, match="has no valid metadata"):
        load_bundle("cut.safetensors")
