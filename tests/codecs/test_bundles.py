import json
import os
import sys
import zlib
from pathlib import Path

import pytest
import torch
from coding import lively, photo, save, stock_round_trip
from compressai.models import FactorizedPrior
from compressai.registry import MODELS
from helpers import run

from compressai_runner.cli import main
from compressai_runner.codecs.learned.opening.loading import load_bundle
from compressai_runner.codecs.sources import export
from compressai_runner.media.images.reading import read_image
from compressai_runner.support.errors import InputError

pytestmark = pytest.mark.usefixtures("untried_exports")
IMAGE_MODELS = [
    name
    for name, cls in MODELS.items()
    if cls.__module__.startswith("compressai.") and "pcc" not in name and name != "ssf2020"
]
OWN = """
from pathlib import Path
from compressai.models import FactorizedPrior
Path("imported").touch()

class Mine(FactorizedPrior):
    def __init__(self, width=4):
        super().__init__(width, 12)
"""


def bundle_of(model, name, out="codec.bundle"):
    torch.save(model.state_dict(), "bare.pth")
    assert main(["export", "bare.pth", "--model", name, "--out", out]) == 0
    return out


@pytest.fixture
def bundle():
    save(photo(), "in.png")
    return bundle_of(lively("bmshj2018-factorized"), "bmshj2018-factorized")


def edited(bundle, change):
    content = torch.load(bundle, weights_only=True)
    change(content)
    torch.save(content, bundle)


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_each_architecture_goes_from_bare_weights_to_the_picture_that_compressai_decodes(name):
    model, pixels = lively(name), photo(50, 60)
    bundle = bundle_of(model, name)
    model.update()
    expected = stock_round_trip(model, pixels)[1].int()
    # Latents from float64 differ in their last bit, which can round a sample the other way.
    for flags, levels in ((["--coder", "own"], 0), ([], 1)):
        assert main(["encode", bundle, save(pixels, "in.png"), "coded", "--force", *flags]) == 0
        assert main(["decode", bundle, "coded", "out.png", "--force"]) == 0
        assert (read_image(Path("out.png")).pixels - expected).abs().max() <= levels
    assert Path("coded").read_bytes()[0] & 64  # which stands for float64


@pytest.mark.slow
def test_another_process_with_another_thread_count_decodes_each_family():
    names = ["bmshj2018-hyperprior", "mbt2018-mean", "mbt2018", "elic2022-official"]
    expected = {}
    for name in names:
        sizes = {"N": 32, "M": 48} | ({"groups": [16, 32]} if "elic" in name else {})
        codec = load_bundle(bundle_of(lively(name, **sizes), name, f"{name}.bundle"), coder="fast")
        Path(name).write_bytes(data := codec.encode(photo(60, 60)).data)
        expected[name] = codec.decode(data).int()
    script = f"""
import torch
from compressai_runner.cli import main
torch.set_num_threads(3)
for name in {names}:
    assert main(["decode", name + ".bundle", name, name + ".png"]) == 0
"""
    threads = {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
    done = run([sys.executable, "-c", script], env=os.environ | threads)
    assert done.returncode == 0, done.stderr
    for name in names:
        assert (read_image(Path(f"{name}.png")).pixels - expected[name]).abs().max() <= 1


def test_a_results_bytes_are_the_size_of_the_encoded_file(bundle):
    assert main(["encode", bundle, "in.png", "coded"]) == 0
    assert main(["evaluate", bundle, "--data", "in.png", "--out", "r.json"]) == 0
    result = json.loads(Path("r.json").read_text())
    assert result["results"]["bpp"] == [8 * Path("coded").stat().st_size / (70 * 90)]
    assert result["images"][0]["header_bytes"] == 13


def test_a_cut_file_gets_an_error_that_names_it_and_no_picture(bundle, capsys):
    main(["encode", bundle, "in.png", "coded"])
    Path("coded").write_bytes(Path("coded").read_bytes()[:-1])
    assert main(["decode", bundle, "coded", "out.png"]) == 2
    assert "cannot decode coded: it is cut" in capsys.readouterr().err
    assert not Path("out.png").exists()


def test_only_our_own_files_are_replaced_unasked(bundle):
    kept = {name: Path(name).read_bytes() for name in ("in.png", "bare.pth", bundle)}
    for _ in range(2):
        assert main(["encode", bundle, "in.png", "coded"]) == 0
        assert main(["decode", bundle, "coded", "out.png"]) == 0
    assert main(["decode", bundle, "coded", "in.png"]) == 2
    assert main(["decode", bundle, "coded", "lossy.jpg"]) == 2
    assert main(["encode", bundle, "in.png", "bare.pth"]) == 2
    assert main(["encode", bundle, "in.png", bundle, "--force"]) == 2
    assert main(["export", bundle, "--out", "bare.pth"]) == 2
    assert main(["evaluate", "jpeg:50", "--data", "in.png", "--out", "bare.pth"]) == 2
    assert kept == {name: Path(name).read_bytes() for name in kept}
    assert main(["decode", bundle, "coded", "in.png", "--force"]) == 0


@pytest.mark.slow
def test_a_bundle_of_own_code_opens_only_when_the_user_names_it(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("bundled_models.py").write_text(OWN)
    bundle = bundle_of(lively("bmshj2018-factorized"), "{type: bundled_models.Mine, width: 6}")
    assert "adds --model bundled_models.Mine" in capsys.readouterr().out
    del sys.modules["bundled_models"]
    Path("imported").unlink()
    command = ["encode", bundle, save(photo(), "in.png"), "coded"]
    assert main(command) == main([*command, "--model", "mbt2018"]) == 2
    assert "--model bundled_models.Mine" in capsys.readouterr().err
    assert not Path("imported").exists()
    assert main([*command, "--model", "bundled_models.Mine"]) == 0


class OwnCoder(FactorizedPrior):
    def compress(self, x):
        y = self.g_a(x).round().to(torch.int8)
        return {"strings": [zlib.compress(y.numpy().tobytes())], "shape": y.shape}

    def decompress(self, strings, shape):
        y = torch.frombuffer(bytearray(zlib.decompress(strings[0])), dtype=torch.int8)
        return {"x_hat": self.g_s(y.view(shape).float())}


def test_decoding_says_so_where_a_models_own_coder_escapes_the_symbols_check(
    bundle, monkeypatch, capsys
):
    monkeypatch.setitem(MODELS, "own-coder", OwnCoder)
    for each, warns in ((bundle, False), (bundle_of(OwnCoder(6, 12), "own-coder", "own"), True)):
        assert main(["encode", each, "in.png", "coded", "--force"]) == 0
        assert main(["decode", each, "coded", "out.png", "--force"]) == 0
        assert ("symbols cannot be checked" in capsys.readouterr().err) == warns


def test_a_bundle_cannot_name_a_function_to_call_or_hold_a_pickled_one(bundle):
    edited(bundle, lambda b: b.update(model={"type": "os.mkdir", "path": "made"}))
    with pytest.raises(InputError, match="needs code"):
        load_bundle(bundle)

    class Pickled:
        def __reduce__(self):
            return os.mkdir, ("made",)

    edited(bundle, lambda b: b.update(config=Pickled()))
    with pytest.raises(InputError, match="more than tensors"):
        load_bundle(bundle)
    assert not Path("made").exists()


def test_the_tables_are_the_bundles_and_are_checked(bundle):
    edited(bundle, lambda b: b["state_dict"]["entropy_bottleneck._offset"].add_(1))
    stored = torch.load(bundle, weights_only=True)["state_dict"]["entropy_bottleneck._offset"]
    assert torch.equal(load_bundle(bundle).model.entropy_bottleneck.offset, stored)
    edited(bundle, lambda b: b["state_dict"]["entropy_bottleneck._cdf_length"].add_(10**6))
    with pytest.raises(InputError, match=r"tables .* not valid"):
        load_bundle(bundle)


def test_what_is_no_bundle_of_this_release_is_named(bundle):
    with pytest.raises(InputError, match="not a bundle"):
        load_bundle("bare.pth")
    with pytest.raises(InputError, match="not a PillowCodec"):
        export("webp:50", "webp.bundle")
    with pytest.raises(TypeError, match=r"export\(\) has no argument 'pad_mod'.*pad_mode"):
        export(bundle, "again", pad_mod="edge")
    edited(bundle, lambda b: b.update(bundle_version=6))
    with pytest.raises(InputError, match="newer release"):
        load_bundle(bundle)
