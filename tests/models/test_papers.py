"""Three models in the manner of recent papers, which know nothing of the runner (tests/papers)."""

import contextlib
import io
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import REPO, Crash, CrashAfter, assert_same_run, checkpoint, run

from compressai_runner import CALLBACKS, cli, export, load_bundle, load_config, run_config
from compressai_runner.media.images.reading import read_image

FILES = {
    "windows": "windows/window_codec.py:WindowCodec",
    "checkerboard": "checkerboard/two_pass/codec.py:TwoPassCodec",
    "draft": "draft/draft_codec.py:DraftCodec",
}
ARGUMENTS = {
    "windows": "",
    "checkerboard": ", config: {N: 6, M: 8, context: {kernel: 3}}",
    "draft": ", groups: [3, 3]",
}
MULTIPLES = {"windows": 256, "checkerboard": 16, "draft": 128}
CODERS = ["windows", "checkerboard"]
CRASH = SimpleNamespace(step=None)
CALLBACKS.register("paper_crash")(lambda: CrashAfter(CRASH.step or 99))


def main(words):
    return cli.main(list(map(str, words)))


def train(name, photos, *overrides):
    Path("paper.yaml").write_text(f"""\
name: {name}
steps: 4
steps_per_epoch: 2
model: {{type: "papers/{FILES[name]}"{ARGUMENTS[name]}}}
task: {{pad_multiple: {MULTIPLES[name]}}}
loaders:
  train: {{path: large, crop: {max(64, MULTIPLES[name])}, batch_size: 2}}
  valid: {{path: {photos}, limit: 1}}
  infer: {{path: {photos}/test/1.png, every: 1}}
engine: {{device: cpu}}
loggers: {{aim: null, tensorboard: null}}
callbacks: {{provenance: null, rd_plot: null, pictures: null, paper_crash: {{}}}}
""")
    return run_config(load_config("paper.yaml", overrides))


@pytest.fixture(scope="module")
def home(tmp_path_factory, photos):
    """Where the author works, with a finished run of each model and what its start said."""
    import skimage.data
    from PIL import Image

    root = tmp_path_factory.mktemp("author")
    shutil.copytree(REPO / "tests/papers", root / "papers")
    (root / "large").mkdir()
    for n in range(3):
        piece = skimage.data.coffee()[40 * n : 40 * n + 270, 90 * n : 90 * n + 280]
        Image.fromarray(piece).save(root / "large" / f"{n}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(sys, "path", [*sys.path])
        for name in FILES:
            with contextlib.redirect_stdout(io.StringIO()):
                train(name, photos)
        patch.chdir(tmp_path_factory.getbasetemp())
        yield root


def result(file):
    return json.loads(Path(file).read_text())


def log(home, name):
    return (home / "runs" / name / "train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_crashed_run_resumes_bit_for_bit(home, photos, name, monkeypatch):
    monkeypatch.chdir(home)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(CRASH, "step", 3)
        train(name, photos, "root=broken")
    train(name, photos, "root=broken")
    assert "Resuming from step 2" in Path("broken", name, "train.log").read_text()
    assert_same_run(f"runs/{name}", f"broken/{name}")


def test_the_check_says_what_is_so_and_no_more_and_no_model_loses_the_fast_layers(home):
    said = {name: re.findall(r"warning: \w+Codec: (.*)", log(home, name)) for name in FILES}
    assert said["windows"] == []
    assert [text[:37] for text in said["checkerboard"]] == ["the loss gives no gradient to refine,"]
    assert [text[:28] for text in said["draft"]] == ["it needs both compress() and"]
    assert not any("no fast layers" in log(home, name) for name in FILES)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_run_and_its_bare_weights_score_as_the_inference_loader_did(home, photos, name):
    data = ["--data", str(photos / "test/1.png")]
    torch.save({"state_dict": checkpoint(home / "runs" / name)["models"]["model"]}, "bare.pth")
    model = f'{{type: "{home}/papers/{FILES[name]}"{ARGUMENTS[name]}}}'
    bare = ["bare.pth", "--model", model, "--pad-multiple", str(MULTIPLES[name])]
    bare += ["--pad-mode", "edge"]
    assert main(["evaluate", str(home / "runs" / name), *bare, *data, "--out", "r.json"]) == 0
    own, found = result(home / "runs" / name / "eval/infer.json"), result("r.json")
    for key in ("bpp", "psnr-rgb"):
        assert found["results"][key] == 2 * own["results"][key]
    assert found["protocol"]["rate"] == ("bytes" if name in CODERS else "estimate")
    assert [point["pad_multiple"] for point in found["points"]] == 2 * [MULTIPLES[name]]


@pytest.mark.slow
def test_a_model_that_needs_multiples_of_256_is_told_so_in_training_and_evaluation(
    home, photos, monkeypatch, capsys
):
    torch.save(checkpoint(home / "runs/windows")["models"]["model"], "bare.pth")
    model = f"{home}/papers/{FILES['windows']}"
    assert main(["evaluate", "bare.pth", "--model", model, "--data", photos, "--out", "r"]) == 2
    assert "Add --pad-multiple 256" in capsys.readouterr().err
    monkeypatch.chdir(home)
    with pytest.raises(ValueError, match=r"pad_multiple: WindowCodec needs .* of 256") as caught:
        train("windows", photos, "name=unpadded", "task.pad_multiple=64")
    assert re.search(r"window_layers.py:\d+", str(caught.value))
    assert "in h_a.2, a WindowAttention that was given [1, 4, 3, 3]" in str(caught.value)


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_a_new_process_in_another_folder_exports_and_decodes(home, photos, warm):
    image, commands, expected = photos / "test/1.png", [], {}
    for name in CODERS:
        model = f"{home}/papers/{FILES[name]}"
        codec = load_bundle(export(home / "runs" / name, f"{name}.here"), model=model)
        Path(f"{name}.bin").write_bytes(data := codec.encode(read_image(image).pixels).data)
        expected[name] = codec.decode(data)
        commands += [
            ["export", str(home / "runs" / name), "--out", name],
            ["decode", name, f"{name}.bin", f"{name}.png", "--model", model],
            ["encode", name, str(image), f"{name}.again", "--model", model],
        ]
    script = f"from compressai_runner.cli import main\nexit(any(map(main, {commands})))"
    done = run([sys.executable, "-c", script])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("will decode on other machines") == len(CODERS), done.stderr
    for name in CODERS:
        assert torch.equal(read_image(Path(f"{name}.png")).pixels, expected[name])
        assert Path(f"{name}.again").read_bytes() == Path(f"{name}.bin").read_bytes()
        scored = result(home / "runs" / name / "eval/infer.json")["images"][0]
        assert Path(f"{name}.bin").stat().st_size == scored["bytes"]


@pytest.mark.slow
def test_a_model_with_no_coder_is_exported_for_estimates_and_says_so(home, photos, capsys):
    model, image = ["--model", f"{home}/papers/{FILES['draft']}"], photos / "test/1.png"
    assert main(["export", home / "runs/draft", "--out", "draft.bundle"]) == 0
    assert "`encode` will refuse it" in capsys.readouterr().err
    assert main(["evaluate", "draft.bundle", *model, "--data", image, "--out", "r.json"]) == 0
    assert "Entropy estimate; no bytes were written" in capsys.readouterr().out
    assert main(["encode", "draft.bundle", image, "coded", *model]) == 2
    assert "DraftCodec has no compress()" in capsys.readouterr().err
    assert not Path("coded").exists()
    assert "so its rate is only an estimate" in log(home, "draft")


def test_an_estimate_keeps_its_label_in_a_bd_rate_and_a_report(home, capsys):
    """Four steps make no curve, so the run's point is moved along one."""
    found = result(home / "runs/draft/eval/infer.json")
    [point], [row] = found["points"], found["images"]
    pairs = [
        {"bpp": 0.2 * 2**n, "bpp-estimate": 0.2 * 2**n, "psnr-rgb": 28 + 3 * n} for n in range(4)
    ]
    found["points"] = [{k: v for k, v in point.items() if k != "source"}] * 4
    found["images"] = [row | pair | {"point": n} for n, pair in enumerate(pairs)]
    found["results"] = {k: [p.get(k, v[0]) for p in pairs] for k, v in found["results"].items()}
    Path("draft.json").write_text(json.dumps(found))
    anchor = {"bpp": [0.4, 0.8, 1.6, 3.2], "psnr-rgb": [28, 31, 34, 37]}
    Path("anchor.json").write_text(json.dumps({"name": "anchor", "results": anchor}))
    assert main(["bdrate", "anchor.json", "draft.json"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].endswith("-50.0000% (estimate)")
    assert main(["report", "draft.json", "--anchor", "anchor.json", "--out", "page"]) == 0
    assert "draft (estimate)" in Path("page/index.html").read_text()
