"""Images that are not 8-bit RGB, from training to a decoded file and a report."""

import json
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import skimage.metrics
import tifffile
import torch
from compressai.models import CompressionModel, FactorizedPrior
from compressai.models.utils import conv, deconv
from helpers import assert_identical, checkpoint, diagnosed, rows
from imagery import scene, write_set, write_tiff
from PIL import Image
from torch.utils.data import DataLoader

from compressai_runner import (
    ImageTask,
    InputError,
    bd_rate,
    evaluate,
    export,
    load_bundle,
    report,
    run_sweep,
)
from compressai_runner.cli import main
from compressai_runner.data.loaders import build_loader
from compressai_runner.media.samples import SampleFormat
from compressai_runner.models.channels import build_for_channels
from compressai_runner.models.weights.architectures import is_video_model, stock_models

LOADERS = [f"loaders.{name}.path=scenes" for name in ("train", "valid", "infer")]
KINDS = {
    "six bands": ({"bands": 6}, 4095),
    "signed": ({"bands": 1, "low": -2000, "high": 2492, "dtype": "i2"}, [-2000, 3000]),
    "floats": ({"bands": 2, "low": -0.1, "high": 1.3, "dtype": "f4"}, [-0.1, 1.3]),
}


def expected_scores(original, decoded, peak):
    original, decoded = (np.atleast_3d(each).astype(float) for each in (original, decoded))
    span = np.ptp(peak) if isinstance(peak, list) else peak

    def psnr(band=slice(None)):
        pair = original[..., band], decoded[..., band]
        return skimage.metrics.peak_signal_noise_ratio(*pair, data_range=span)

    found = {"psnr": psnr(), "max-error": np.abs(original - decoded).max()}
    if original.shape[2] > 1:
        found |= {f"psnr-band-{n + 1}": psnr(n) for n in range(original.shape[2])}
        a, b = (each[np.abs(original).sum(2) > 0] for each in (original, decoded))
        cosines = (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1) + 1e-30)
        found["spectral-angle"] = np.degrees(np.arccos(cosines.clip(-1, 1))).mean()
    return found


def first_point(result, keys):
    return {key: result["results"][key][0] for key in keys}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("untried_exports")
def test_a_run_keeps_bands_and_precision_from_its_files_to_the_decoded_one(train, kind):
    form, peak = KINDS[kind]
    held, bands = write_set(**form), form["bands"]
    references = "callbacks.rd_plot.references=['jpeg2000:4,30']" if bands != 1 else "seed=0"
    runner = train(*LOADERS, f"task.channels={bands}", f"task.peak={peak}", references)
    assert runner.model_module.g_a[0].in_channels == bands
    export("runs/tiny", "codec.bundle")
    assert not main(["encode", "codec.bundle", "scenes/test", "coded"])
    for _ in range(2):  # it replaces its own files
        assert not main(["decode", "codec.bundle", "coded", "decoded"])
    decoded = tifffile.imread("decoded/held.tif")
    assert decoded.dtype == held.dtype and decoded.shape == held.squeeze().shape

    expected = expected_scores(held, decoded, peak)
    expected["bits-per-sample"] = 8 * Path("coded/held.bin").stat().st_size / held.size
    for result in (runner.results["infer"], evaluate("codec.bundle", "scenes")):
        assert first_point(result, expected) == pytest.approx(expected, rel=2e-3)
        assert result["protocol"]["samples"] == {"channels": bands, "peak": peak}
        assert "psnr-rgb" not in result["results"]
    assert rows("runs/tiny", loader="infer")[-1]["psnr"] == pytest.approx(expected["psnr"], 1e-3)
    (anchor,) = Path("runs/tiny").glob("**/jpeg2000*.json")
    assert json.loads(anchor.read_text())["data"] == runner.results["infer"]["data"]
    (original,) = map(Image.open, Path("runs/tiny").glob("**/*original*.png"))
    assert np.array(original)[:70, :90].std() > 50  # stretched
    assert np.array(original)[70:].min() < 50  # and captioned
    with pytest.raises(InputError, match="keeps its format"):
        evaluate("codec.bundle", "scenes", peak=65535)


def test_the_cache_and_a_dataset_give_the_crops_that_the_files_hold():
    write_set(**KINDS["signed"][0])
    samples = SampleFormat.from_keys({"channels": 1, "peak": [-2000, 3000]})
    arrays = [tifffile.imread(f"scenes/train/{n}.tif") for n in range(3)]

    def batch(**source):
        spec = {"crop": [70, 90], "batch_size": 3, "augment": [], "workers": 0, **source}
        stream = build_loader("train", spec, samples)
        stream.prepare(torch.device("cpu"), None)
        if source.get("cache"):
            assert len(stream.source.cache.entries) == 3
        return next(stream.batches(1))

    plain = batch(path="scenes", cache=False)
    found = sorted((5000 * crop[0] - 2000).round().tolist() for crop in plain)
    assert found == sorted(array.tolist() for array in arrays)
    assert_identical(batch(dataset={"type": "imagery.Scans"}), plain)
    for _ in range(2):
        assert_identical(batch(path="scenes", cache=True), plain)
    samples = SampleFormat.from_keys({"channels": 1, "peak": [-2000, 8000]})
    assert batch(path="scenes", cache=True) == pytest.approx(plain / 2, abs=1e-6)


def test_a_datasets_floats_are_in_the_files_units():
    held = scene(2, -0.1, 0.4, "f4")
    samples = SampleFormat.from_keys({"channels": 2, "peak": [-1, 1]})
    (batch,) = build_loader(
        "valid", {"dataset": {"type": "imagery.Fixed", "items": [held]}}, samples
    )
    assert batch[0].permute(1, 2, 0).numpy() == pytest.approx((held + 1) / 2, abs=1e-6)


def test_a_signed_range_can_be_typed_as_a_flag_and_one_pixel_has_a_klt():
    np.save("one.npy", np.array([[[-5, 700, 3]]], "i2"))
    keys = ["--data", "one.npy", "--peak", "-2000,3000", "--out", "a.json"]
    assert not main(["evaluate", "jpeg2000:20:klt=true", *keys])
    assert json.loads(Path("a.json").read_text())["results"]["max-error"][0] <= 2


def test_a_loaders_whole_numbers_are_a_files_in_validation_as_in_inference(fit):
    scans = torch.from_numpy(scene(1, -2000, 2492, "i2", 64, 64)).permute(2, 0, 1)[None]
    loaders = {name: DataLoader(scans.int()) for name in ("valid", "infer")}
    task = {"type": "image", "channels": 1, "peak": [-2000, 3000]}
    metrics = fit(lambda *_: Gray(), loaders=loaders, task=task, steps=None).epoch_metrics
    assert metrics["valid"]["psnr"] == pytest.approx(metrics["infer"]["psnr"], abs=0.01)


def test_stages_and_a_studys_members_keep_one_peak(train, tiny):
    write_set()
    keys = *LOADERS, "task={channels: 6, peak: 4095}"
    with pytest.raises(InputError, match=r"stages\.b\.task: it takes 6 bands from 0 to 9999"):
        train(*keys, "steps=null", "stages={a: {steps: 1}, b: {steps: 1, task: {peak: 9999}}}")
    with pytest.raises(InputError, match=r"task\.peak: members that differ"):
        run_sweep(tiny, [*LOADERS, "task.channels=6", "sweep={task.peak: [4095, 9999]}"])


def test_the_doctor_tries_a_config_on_images_of_its_format(tiny):
    keys = "task.channels=2", "task.peak=[-9, 1000]"
    checks = diagnosed(tiny, *keys, only=["plain", "round_trip"])["checks"]
    assert checks["plain"]["status"] == checks["round_trip"]["status"] == "works"


def image_models():
    return [
        name
        for name, cls in stock_models().items()
        if issubclass(cls, CompressionModel) and not is_video_model(cls) and "pcc" not in name
    ]


@pytest.mark.parametrize("name", image_models())
def test_each_stock_architecture_is_built_for_the_tasks_channels(name):
    sizes = {"N": 8} if "cheng" in name else {"N": 8, "M": 12}
    sizes |= {"groups": [4, 8]} if "elic" in name else {}
    model = build_for_channels({"type": name, **sizes}, "model", 5)
    assert model(x := torch.rand(1, 5, 64, 64))["x_hat"].shape == x.shape


class Gray(FactorizedPrior):
    def __init__(self):
        super().__init__(4, 6)
        self.g_a[0], self.g_s[-1] = conv(1, 4), deconv(4, 1)


def test_a_one_channel_model_and_its_bare_weights_name_the_key_that_they_need(fit):
    write_set(bands=1, high=255, dtype="u1")
    loaders = {"train": {"path": "scenes", "crop": 64, "batch_size": 2, "workers": 0}}
    with pytest.raises(InputError, match=r"Set task\.channels=1"):
        fit(lambda *_: Gray(), loaders=loaders)
    fit(
        lambda *_: Gray(),
        loaders=loaders,
        task={"type": "image", "channels": 1},
        logdir="r",
        steps=2,
    )
    torch.save(checkpoint("r")["models"]["model"], "bare.pt")
    with pytest.raises(InputError, match="--channels"):
        evaluate("bmshj2018-factorized:bare.pt", "scenes")
    results = evaluate("bmshj2018-factorized:bare.pt", "scenes", channels=1)["results"]
    assert results["bits-per-sample"] == results["bpp"] and "spectral-angle" not in results


@pytest.mark.slow
def test_a_variable_rate_codec_of_the_runners_own_takes_other_bands(train, warm):
    held = write_set()
    model = "model={type: lapped-dct-vbr, N: 4, M: 1536}"
    task = "task={type: variable_rate, channels: 6, peak: 4095, levels: [0, 7]}"
    train(*LOADERS[:2], model, task, "steps=1")
    codec = load_bundle(export("runs/tiny", "codec.bundle")).at(7)
    decoded = codec.decode(codec.encode(torch.from_numpy(held.astype("i4")).permute(2, 0, 1)).data)
    assert expected_scores(held, decoded.permute(1, 2, 0), 4095)["psnr"] > 35  # it starts as a DCT
    with pytest.raises(InputError, match="int32 from 0 to 4095"):
        codec.encode(torch.full((6, 64, 64), -1, dtype=torch.int32))
    assert torch.load("codec.bundle", weights_only=True)["bundle_version"] == 5


@pytest.mark.parametrize("kind", KINDS)
def test_jpeg_2000_meets_its_ratio_at_the_full_depth(kind):
    form, peak = KINDS[kind]
    held, depth = write_set(**form), {"six bands": 12, "signed": 13, "floats": 24}[kind]
    result = evaluate("jpeg2000:2.5", "scenes", channels=form["bands"], peak=peak, keep="kept")
    (stream,), (picture,) = (Path("kept").glob(f"*/held.{end}") for end in ("j2k", "tif"))
    assert 8 * stream.stat().st_size / held.size == pytest.approx(depth / 2.5, rel=0.03)
    expected = expected_scores(held, decoded := tifffile.imread(picture), peak)
    assert first_point(result, expected) == pytest.approx(expected, rel=2e-3)
    assert expected["psnr"] > 50 and len(np.unique(decoded)) > 1000
    assert imagecodecs.jpeg2k_decode(stream.read_bytes()).shape == held.squeeze().shape


@pytest.mark.slow
def test_results_compare_under_one_peak_only_and_a_report_says_that_it_stretches():
    write_set()
    for name, peak in (("a", 4095), ("b", 65535)):
        options = {"channels": 6, "peak": peak, "workers": 1, "force": True}
        evaluate("jpeg2000:10,20,40", "scenes", "a.json", **options)
        Path(f"{name}.keep.json").write_bytes(Path("a.json").read_bytes())
    for compare in (bd_rate, lambda *both: report(both, None, "mixed")):
        with pytest.raises(InputError, match=r"peak=4095, .* peak=65535\. Evaluate both"):
            compare("a.keep.json", "b.keep.json")
    assert json.loads(Path("a.json").read_text())["results"]["psnr"][0] > 45  # no row was reused

    evaluate("jpeg2000:15,30,60:klt=true", "scenes", "klt.json", channels=6, peak=4095)
    found = bd_rate("a.keep.json", "klt.json", metric="psnr")
    assert found.rate < -40 and any("each band by itself" in note for note in found.notes)
    assert bd_rate("a.keep.json", "klt.json", metric="psnr-band-4").rate < -40
    page = report("klt.json", "a.keep.json", "report").read_text()
    assert "stretched from percentile 2 to 98" in page and "no crops" not in page.lower()
    assert "Spectral angle" in page and "PSNR-BAND" not in page


def test_the_largest_error_of_a_set_is_that_of_its_worst_image():
    write_set(bands=1)
    result = evaluate("jpeg2000:20", "scenes/train", channels=1, peak=4095)
    errors = [row["max-error"] for row in result["images"]]
    assert result["results"]["max-error"] == [max(errors)] != [min(errors)]


def test_what_has_no_meaning_for_imagery_is_refused_with_the_cure(train):
    write_tiff("scenes/a.tif", scene())
    for source in ("jpeg:50", "hevc:30", "jpeg2000:20:tune=ffmpeg"):
        with pytest.raises(InputError, match="use jpeg2000"):
            evaluate(source, "scenes", channels=6, peak=4095)
    with pytest.raises(InputError, match="lpips is a measure of 8-bit RGB"):
        evaluate("jpeg2000:20", "scenes", channels=6, peak=4095, metrics=["lpips"])
    with pytest.raises(InputError, match=r"6 bands.*task\.channels=6.*--peak\)$"):
        train(*LOADERS)
    assert not Path("runs").exists()


class WithHead(ImageTask):
    def __init__(self, model, channels=8, **keys):
        super().__init__(model, **keys)


class Inheriting(WithHead):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("task", [WithHead, Inheriting])
def test_a_users_task_may_mean_something_else_by_channels(train, task):
    runner = train(f"task={{type: {__name__}.{task.__name__}, channels: 16}}", "steps=1")
    assert runner.model_module.g_a[0].in_channels == 3
    assert evaluate("runs/tiny", "sample:test", metrics=["psnr"])["results"]["bpp"][0] > 0
