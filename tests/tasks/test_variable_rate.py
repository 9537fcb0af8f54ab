import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from coding import lively, photo, save
from helpers import Crash, CrashAfter, assert_identical, checkpoint, rows
from warm import warm_starts

from compressai_runner import load_bundle, load_config, run_config
from compressai_runner.cli import main
from compressai_runner.cli._summary import print_summary
from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.sources import export, open_source
from compressai_runner.curves.named import read_curves
from compressai_runner.media.images.reading import read_image
from compressai_runner.models.weights.tables import make_tables
from compressai_runner.scoring.evaluate import evaluate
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
    with warm_starts():
        return config, image, export(root / "tiny", root / "codec.bundle")


@pytest.mark.slow
def test_one_run_gives_one_curve_to_its_loader_to_evaluate_and_to_the_report(trained, capsys):
    config, image, bundle = trained
    own = json.loads((config.folder / "eval/infer.json").read_text())
    assert [point["level"] for point in own["points"]] == [0, 3, 7]
    for key in ("bpp", "psnr-rgb"):
        assert own["results"][key] == sorted(set(own["results"][key]))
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


@pytest.mark.slow
def test_encode_takes_a_level_or_a_size_and_decode_needs_neither(trained, capsys):
    config, image, bundle = trained
    measured = json.loads((config.folder / "eval/infer.json").read_text())["images"]
    sizes = [row["bytes"] for row in measured]
    encode = ["encode", str(bundle), str(image), "a.bin", "--force"]
    decode = ["decode", str(bundle), "a.bin", "a.png", "--force"]
    for option, point in ((["--level", "7"], 2), ([], 1), (["--level", "0.0"], 0)):
        assert main([*encode, *option]) == 0 == main(decode)
        assert Path("a.bin").stat().st_size == sizes[point]
        error = (read_image(Path("a.png")).pixels.float() - read_image(image).pixels).square()
        psnr = 10 * torch.log10(255**2 / error.mean())
        assert psnr == pytest.approx(measured[point]["psnr-rgb"], abs=1e-4)
    assert main([*encode, "--max-bytes", str(sizes[2])]) == 0
    assert capsys.readouterr().out.endswith("level 7\n")
    assert main([*encode, "--max-bytes", "10"]) == 2
    assert main([*encode, "--level", "7.5"]) == main([*encode, "--level", "nan"]) == 2
    errors = capsys.readouterr().err
    assert f"The lowest needs {sizes[0]}" in errors and errors.count("from 0 to 7") == 2


def test_a_target_size_is_met_closely_between_the_levels():
    model, pixels = lively(MODELS[0]), photo(128, 128)
    make_tables(model, "model")
    codec = VariableRateCodec(model)
    target = sum(len(codec.at(level).encode(pixels).data) for level in (5, 6)) // 2
    data = codec.encode_within(pixels, target).data
    stream = container.unpack(data)
    assert 0.97 * target < len(data) <= target and 5 < stream.level < 6
    with torch.no_grad():
        gain = torch.lerp(model.Gain[5], model.Gain[6], stream.level - 5)
        x_hat = model.decompress(stream.strings, (2, 2), inputscale=gain)["x_hat"]
    assert (codec.decode(data) - x_hat[0] * 255).abs().max() < 0.501


@pytest.mark.slow
def test_a_checkpoint_is_coded_by_the_task_of_its_own_stage(train):
    folder = train(
        f"model={{type: {MODELS[0]}, N: 4, M: 6}}",
        "loaders.valid=null",
        "stages={one: {steps: 1}, all: {steps: 1, task: {type: Variable_Rate, levels: [2, 4]}}}",
    ).folder.path
    assert [codec.level for codec in open_source(folder)] == [2, 4]
    assert [codec.level for codec in open_source(folder / "checkpoints/one.last.pt")] == [None]
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("Variable_Rate", "mine.Task"))
    with pytest.raises(InputError, match="names code to load"):
        open_source(folder, run_code=False)


def test_a_file_with_another_level_than_its_own_is_refused(trained):
    codec = load_bundle(trained[2])
    stream = container.unpack(codec.encode(photo()).data)
    for level in (None, 5, 3.05, float("nan"), -1, 10**9, "3", True, 0, 7):
        with pytest.raises(UndecodableError):
            codec.decode(container.pack(replace(stream, level=level)))
    with pytest.raises(UndecodableError):  # CompressAI's models pass their decoders nothing more
        codec.decode(container.pack(replace(stream, extras={"s": 0})))
    with pytest.raises(UndecodableError, match="another model"):
        LearnedCodec(codec.model).decode(container.pack(stream))


@pytest.mark.parametrize(
    ("name", "more"), [*((name, {}) for name in MODELS), (MODELS[1], {"vr_entbttlnck": True})]
)
def test_each_model_trains_and_codes_a_level_as_compressai_does(name, more):
    model, pixels = lively(name, **more).train(), photo(64, 64)
    x, task = pixels[None] / 255, VariableRateTask(model, levels=[5])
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


@pytest.mark.slow
def test_a_run_resumes_with_the_levels_that_it_would_have_drawn(fit):
    more = {"model": {"type": MODELS[0], "N": 4, "M": 6}, "task": "variable_rate"}
    more |= {"steps": 6, "steps_per_epoch": 3}
    fit(logdir="whole", **more)
    with pytest.raises(Crash):
        fit(logdir="broken", callbacks={"crash": CrashAfter(4)}, **more)
    fit(logdir="broken", **more)
    assert_identical(checkpoint("broken")["models"], checkpoint("whole")["models"])


def test_a_model_without_those_levels_is_refused(train):
    with pytest.raises(InputError, match="model: ScaleHyperprior has no levels"):
        train("task.type=variable_rate")
    with pytest.raises(InputError, match=r"task\.levels: the levels are 0 to 7"):
        train(f"model={{type: {MODELS[0]}, N: 4, M: 6}}", "task={type: variable_rate, levels: [8]}")
