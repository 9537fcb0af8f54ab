import io
import json
import os
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import skimage.metrics
import torch
from coding import lively, photo, save
from compressai.models import ScaleHyperprior
from helpers import Crash
from PIL import Image

from compressai_runner.cli import main
from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.sources import open_source
from compressai_runner.codecs.standard.pillow import PillowCodec
from compressai_runner.media.item import Picture
from compressai_runner.models.complexity import Cost
from compressai_runner.scoring.evaluate import evaluate
from compressai_runner.scoring.metrics import METRICS
from compressai_runner.scoring.scorer import Scorer
from compressai_runner.support import memory
from compressai_runner.support.errors import InputError

OWN_METRIC = """
from compressai_runner.scoring.metrics import METRICS

@METRICS.register("mae")
def mae(original, decoded):
    return (original.float() - decoded.float()).abs().mean()
"""


@pytest.fixture(autouse=True)
def images():
    Path("images").mkdir()
    for n in range(3):
        save(photo(top=50 * n), f"images/{n}.png")
    yield
    METRICS.pop("mae", None)


@pytest.fixture
def scored(monkeypatch):
    """The names of the images that are really scored."""
    names, score = [], Scorer.score

    def noting(scorer, point, item, **options):
        names.append(item.name)
        return score(scorer, point, item, **options)

    monkeypatch.setattr(Scorer, "score", noting)
    return names


@pytest.mark.slow
def test_webp_on_kodak_gives_the_published_points(outside_data):
    published = json.loads((outside_data / "curves/kodak/webp.json").read_text())["results"]
    ours = evaluate("webp:95,50", outside_data / "kodak", metrics=["psnr-rgb"])["results"]
    for key in ("bpp", "psnr-rgb"):  # theirs are at 5, 10, ... 95
        assert ours[key] == pytest.approx([published[key][9], published[key][18]], abs=1e-3)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("JPG:80, 20", "JPEG"),
        ("webp:80,20", "WEBP"),
        ("jpeg2000:8,30", "JPEG2000"),
        ("avif:80,30", "AVIF"),
        ("jxl:80,30", "JXL"),
    ],
)
def test_a_standard_codec_writes_its_real_format_and_gives_a_rising_curve(source, kind):
    if kind == "JXL":
        pytest.importorskip("pillow_jxl")
    result = evaluate(source, "images/0.png", workers=1)
    bpp, psnr = result["results"]["bpp"], result["results"]["psnr-rgb"]
    assert bpp[0] < bpp[1] and 20 < psnr[0] < psnr[1]
    data = open_source(result["points"][0]["source"])[0].encode(photo(top=0)).data
    image = Image.open(io.BytesIO(data))
    theirs = skimage.metrics.peak_signal_noise_ratio(
        *map(np.asarray, (Image.open("images/0.png"), image))
    )
    assert (image.format, 8 * len(data) / 6300, theirs) == (kind, bpp[0], pytest.approx(psnr[0]))


def test_workers_are_other_processes_and_give_the_same_rows(monkeypatch):
    def untimed(result):
        return [{k: v for k, v in row.items() if "time" not in k} for row in result["images"]]

    METRICS.register("mae")(lambda a, b: (a.float() - b.float()).abs().mean())
    alone, encode = evaluate("jpeg:20,60", "images", workers=1), PillowCodec.encode
    monkeypatch.setattr(
        PillowCodec, "encode", lambda *a: (Path(f"{os.getpid()}.pid").touch(), encode(*a))[1]
    )
    assert untimed(evaluate("jpeg:20,60", "images", workers=2)) == untimed(alone)
    assert len({int(file.stem) for file in Path().glob("*.pid")} - {os.getpid()}) == 2


def test_finished_rows_are_reused_and_each_kind_of_change_is_noticed(scored):
    def work(*sources, **options):
        scored.clear()
        result = evaluate(sources, "images", "r.json", workers=1, force=True, **options)
        return sorted(scored), result

    learned, all_three = "bmshj2018-factorized:w.pth", ["0.png", "1.png", "2.png"]
    torch.save(lively("bmshj2018-factorized").state_dict(), "w.pth")
    _, first = work(learned)
    assert work(learned) == ([], first)
    assert work(learned, "jpeg:50")[0] == all_three
    save(photo(top=300), "images/1.png")
    assert work(learned, "jpeg:50")[0] == ["1.png", "1.png"]
    torch.save(lively("bmshj2018-factorized", seed=1).state_dict(), "w.pth")
    assert work(learned, "jpeg:50")[0] == all_three
    assert work("jpeg:50", metrics=["psnr-rgb"])[0] == all_three
    Path("images/2.png").rename("images/3.png")
    names, result = work("jpeg:50", metrics=["psnr-rgb"])
    assert (names, result["images"][2]["name"]) == ([], "3.png")


def test_an_interrupted_evaluation_goes_on_where_it_stopped(scored, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        encode = PillowCodec.encode

        def crashing(codec, pixels):
            if len(scored) == 3:
                raise Crash
            return encode(codec, pixels)

        patch.setattr(PillowCodec, "encode", crashing)
        evaluate("jpeg:50", "images", "r.json", workers=1)
    with Path(".r.json.rows").open("a") as file:
        file.write('\n["cut sho')
    scored.clear()
    assert len(evaluate("jpeg:50", "images", "r.json", workers=1)["images"]) == 3
    assert scored == ["2.png"]
    assert sorted(os.listdir()) == ["images", "r.json"]


def test_a_metric_from_the_users_file_gets_its_mean_in_the_results(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_metric.py").write_text(OWN_METRIC)
    command = ["evaluate", "jpeg:50", "--data", "images", "--out", "r.json"]
    assert main([*command, "--metrics", "mae"]) == 2
    assert main([*command, "--import", "own_metric.py"]) == 0
    errors = []
    for file in Path("images").iterdir():
        Image.open(file).save("a.jpg", quality=50)
        errors.append(np.abs(np.asarray(Image.open(file), float) - Image.open("a.jpg")).mean())
    assert json.loads(Path("r.json").read_text())["results"]["mae"] == [
        pytest.approx(np.mean(errors))
    ]
    assert "3 of 3 images are too small for MS-SSIM" in capsys.readouterr().err


class Zipped(Codec):
    def __init__(self, step):
        self.step = step

    def encode(self, pixels):
        return Encoded(zlib.compress((pixels // self.step).numpy().tobytes()))

    def decode(self, data):
        values = torch.frombuffer(bytearray(zlib.decompress(data)), dtype=torch.uint8)
        return values.view(3, 70, 90) * self.step


def test_a_users_own_codec_is_a_source_and_is_never_mistaken_for_an_earlier_one():
    evaluate(Zipped(2), "images", "r.json")
    with pytest.raises(InputError, match="other weights or settings"):  # as only its figures show
        evaluate(Zipped(4), "images", "r.json")
    result = evaluate([Zipped(1), Zipped(16)], "images", "r.json", force=True)
    # A uniform error from 0 to 15 has a mean square of 77.5.
    assert result["results"]["psnr-rgb"] == [pytest.approx(29.24, abs=0.3), 100]
    assert result["name"] == "Zipped"


def test_an_image_that_does_not_fit_in_memory_is_refused_before_any_work(scored, monkeypatch):
    Image.new("RGB", (1700, 1700)).save("images/large.png")  # a larger one is scored in strips
    monkeypatch.setattr(memory, "free_memory", lambda device: 500_000_000)
    with pytest.raises(InputError, match=r"large\.png: scoring needs about .* 0\.5 GB are free"):
        evaluate("jpeg:50", "images")
    with pytest.raises(InputError, match=r"large\.png: an image of 1700x1700 needs"):
        evaluate(LearnedCodec(ScaleHyperprior(64, 8).eval()), "images", metrics=["psnr-rgb"])
    assert scored == []


@pytest.mark.parametrize(("typed", "meant"), [("padside", "pad_side"), ("metric", "metrics")])
def test_a_misspelt_option_is_refused(typed, meant):
    with pytest.raises(TypeError, match=f"no argument '{typed}'. Did you mean '{meant}'"):
        evaluate("jpeg:50", "images", **{typed: None})


def test_a_broken_image_stops_the_evaluation_before_any_work(scored):
    Path("images/9.png").write_bytes(Path("images/0.png").read_bytes()[:500])
    with pytest.raises(InputError, match=r"9\.png cannot be read"):
        evaluate("jpeg:50", "images")
    assert scored == []


def complexity_of(model):
    model.update()
    return LearnedCodec(model.eval()).complexity(Picture("a", photo(64, 64)))


def test_the_hyperpriors_complexity_is_the_published_one():
    found = complexity_of(ScaleHyperprior(128, 192))
    assert (found["parameters"], round(found["kmacs_forward"], 1)) == (5_075_843, 87.1)


@pytest.mark.parametrize("name", ["mbt2018", "elic2022-official"])
def test_encoder_and_decoder_each_pay_for_their_transforms_and_the_context_model(name):
    """Against a count by hand: a convolution's weights, times the places where they are used."""
    model, macs = lively(name), {}

    def count(key, layer, x, y):
        places = (x if layer.transposed else y)[0, 0].numel()
        part = next((p for p in ("g_a", "h_a", "g_s", "h_s") if f"{p}." in key), "context")
        macs[part] = macs.get(part, 0) + layer.weight.numel() * places / 64**2 / 1000

    hooks = [
        layer.register_forward_hook(lambda m, x, y, key=key: count(key, m, x[0], y))
        for key, layer in model.named_modules()
        if hasattr(layer, "transposed")
    ]
    model(torch.rand(1, 3, 64, 64))
    for hook in hooks:
        hook.remove()
    found, gdn = complexity_of(model), 0
    if name == "mbt2018":
        gdn = 6 * 6 * (1 / 4 + 1 / 16 + 1 / 64) / 1000
    else:  # `forward` runs each checkerboard's parameter network on all places twice, not once
        nets = [m for key, m in model.named_modules() if key.endswith("entropy_parameters")]
        weights = sum(p.numel() for net in nets for p in net.parameters() if p.ndim == 4)
        macs["context"] -= weights / 16**2 / 1000
    shared = macs["h_s"] + macs["context"] + gdn
    assert found["kmacs_encoder"] == pytest.approx(macs["g_a"] + macs["h_a"] + shared)
    assert found["kmacs_decoder"] == pytest.approx(macs["g_s"] + shared)


def test_peak_memory_counts_tensors_that_live_together_and_no_views():
    with Cost() as cost:
        first = torch.zeros(1000)
        second = first.view(10, 100).add_(1) * 2
        del first, second
        torch.zeros(1500)
    assert cost.peak_bytes == 8000


def test_attention_is_counted():
    x = torch.rand(1, 2, 10, 8)
    with Cost() as cost:
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert cost.macs == 2 * 2 * 10 * 10 * 8
