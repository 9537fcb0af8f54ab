import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from coding import lively, photo, save
from helpers import Crash, CrashAfter, assert_identical, checkpoint, rows
from recorder import Recorder

from compressai_runner import CompressionRunner, load_bundle, load_config, run_config
from compressai_runner.cli import main
from compressai_runner.cli._summary import print_summary
from compressai_runner.codecs import container
from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.learned import LearnedCodec
from compressai_runner.codecs.variable_rate import VariableRateCodec
from compressai_runner.core import levels
from compressai_runner.data.reading import read_image
from compressai_runner.evaluation.curves_named import read_curves
from compressai_runner.evaluation.evaluate import evaluate
from compressai_runner.evaluation.sources import export
from compressai_runner.models.tables import make_tables
from compressai_runner.runners import compression
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.variable_rate import VariableRateTask

MODELS = ["bmshj2018-hyperprior-vbr", "mbt2018-mean-vbr", "mbt2018-vbr"]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("vbr")
    image = save(photo(128, 128), root / "photo.png")
    settings = [
        *(f"root={root}", "steps=60", "steps_per_epoch=30", "loaders.valid.limit=1"),
        *("model={type: bmshj2018-hyperprior-vbr, N: 8, M: 12}", "optimizers.net.lr=1e-2"),
        *("task={type: variable_rate, levels: [7, 0, 3]}", "schedulers.net.warmup=5"),
        *(f"loaders.infer={{path: {image}, every: 1}}", "callbacks.pictures.count=1"),
    ]
    config = load_config(tiny, settings)
    run_config(config)
    return config, image, export(root / "tiny", root / "codec.bundle")


def test_one_run_gives_one_curve_to_its_loader_to_evaluate_and_to_the_report(trained, capsys):
    config, image, bundle = trained
    own = json.loads((config.folder / "eval/infer.json").read_text())
    assert [point["level"] for point in own["points"]] == [0, 3, 7]
    assert own["results"]["psnr-rgb"] == sorted(set(own["results"]["psnr-rgb"]))
    assert {row["level"] for row in rows(config.folder, per="step")} == {0, 3, 7}
    for source in (config.folder, bundle):
        result = evaluate(source, image)
        assert all(result["results"][key] == own["results"][key] for key in ("bpp", "psnr-rgb"))
    (curve,) = read_curves([config.folder])
    for source in (
        own["points"][2]["source"],
        result["points"][2]["source"],
        curve.points[2].source,
    ):
        assert evaluate(source, image)["results"]["bpp"] == own["results"]["bpp"][2:]
    print_summary(config)
    assert f"level 3  {own['results']['bpp'][1]:.4f} bpp" in capsys.readouterr().out


def test_encode_takes_a_level_or_a_size_and_decode_needs_neither(trained, capsys):
    config, image, bundle = trained
    measured = json.loads((config.folder / "eval/infer.json").read_text())["images"]
    sizes = [row["bytes"] for row in measured]
    encode = ["encode", str(bundle), str(image), "a.bin"]
    for option, point in ((["--level", "7"], 2), ([], 1), (["--max-bytes", str(sizes[1] - 1)], 0)):
        assert main([*encode, *option]) == 0 == main(["decode", str(bundle), "a.bin", "a.png"])
        assert Path("a.bin").stat().st_size == sizes[point]
        error = (read_image(Path("a.png")).pixels.float() - read_image(image).pixels).square()
        psnr = 10 * torch.log10(255**2 / error.mean())
        assert psnr == pytest.approx(measured[point]["psnr-rgb"], abs=1e-4)
    assert main([*encode, "--max-bytes", str(sizes[2])]) == 0
    assert capsys.readouterr().out.endswith("level 7\n")
    assert main([*encode, "--max-bytes", "10"]) == main([*encode, "--level", "5"]) == 2
    errors = capsys.readouterr().err
    assert f"The smallest file has {sizes[0]}" in errors and "Choose from: 0, 3, 7" in errors


def test_a_file_with_another_level_than_its_own_is_refused(trained):
    codec = load_bundle(trained[2])
    stream = container.unpack(codec.encode(photo()).data)
    for level in (None, 5, -1, 10**9, "3", True, 0, 7):
        with pytest.raises(UndecodableError):
            codec.decode(container.pack(replace(stream, level=level)))
    with pytest.raises(UndecodableError, match="another model"):
        LearnedCodec(codec.model).decode(container.pack(stream))


@pytest.mark.parametrize(
    ("name", "more"), [*((name, {}) for name in MODELS), (MODELS[1], {"vr_entbttlnck": True})]
)
def test_each_model_trains_and_codes_a_level_as_compressai_does(name, more):
    model, pixels = lively(name, **more).train(), photo(64, 64)
    x, task = pixels[None] / 255, VariableRateTask(model, [5])
    torch.manual_seed(0)
    found = task.loss(x)
    torch.manual_seed(0)
    torch.randint(1, (1,))
    output = model(x, stage=2, s=5)
    rate = -sum(p.log2().sum() for p in output["likelihoods"].values()) / 64**2
    expected = rate + model.lmbda[5] * 255**2 * (output["x_hat"] - x).square().mean()
    torch.testing.assert_close(found["loss"], expected)
    (found["loss"] + found["aux_loss"]).backward()
    assert model.g_a[0].weight.grad.any() and model.entropy_bottleneck.quantiles.grad.any()

    make_tables(model.eval(), name)
    codec = VariableRateCodec(model)
    encoded = codec.at(6).encode(pixels)
    decoded = codec.decode(encoded.data)
    with torch.no_grad():
        model.update(force=True, scale=model.Gain[6])
        coded = model.compress(x, s=6)
        x_hat = model.decompress(coded["strings"], coded["shape"], s=6)["x_hat"]
    assert container.unpack(encoded.data).strings == coded["strings"]
    assert torch.equal(decoded, (x_hat[0] * 255).round().byte())


def test_a_replayed_step_draws_its_own_level_and_resumes_exactly(photos, monkeypatch):
    def with_recorder(*arguments):
        return replace(levels.choose_levels(*arguments), graphs=Recorder())

    def fit(logdir, **callbacks):
        runner = CompressionRunner()
        runner.train(
            model={"type": MODELS[1], "N": 4, "M": 6},
            task="variable_rate",
            optimizer={"net": "adam", "aux": "adam"},
            loaders={"train": {"path": str(photos), "crop": 64, "batch_size": 1, "workers": 0}},
            callbacks={"provenance": None, **callbacks},
            loggers={"tensorboard": None},
            steps=12,
            steps_per_epoch=6,
            logdir=logdir,
            cpu=True,
        )
        return runner

    fit("plain")
    monkeypatch.setattr(compression, "choose_levels", with_recorder)
    assert fit("whole")._step.gradients.replays == 9
    plain, replayed = ([r["level"] for r in rows(run, per="step")] for run in ("plain", "whole"))
    assert plain == replayed and len(set(replayed[3:])) > 2
    with pytest.raises(Crash):
        fit("broken", crash=CrashAfter(7))
    fit("broken")
    assert_identical(checkpoint("broken")["models"], checkpoint("whole")["models"])


def test_a_model_without_those_levels_is_refused(train):
    with pytest.raises(InputError, match="model: ScaleHyperprior has no levels"):
        train("task.type=variable_rate")
    with pytest.raises(InputError, match=r"task\.levels: the levels are 0 to 7"):
        train(f"model={{type: {MODELS[0]}, N: 4, M: 6}}", "task={type: variable_rate, levels: [8]}")
