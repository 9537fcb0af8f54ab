import base64
import html
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from compressai_runner import bd_rate
from compressai_runner.cli import main
from compressai_runner.reports.report import report
from compressai_runner.scoring.evaluate import evaluate


def crops(page):
    """Each strip's image, corner and tiles, and the section's text."""
    text = page.read_text(encoding="utf-8").split("<h3>Zoomed crops")[1].split("<h3>")[0]
    strips = []
    for card in text.split("<h4>")[1:]:
        name, left, top = re.match(r"(.+?), 128x128 pixels from \((\d+), (\d+)\)", card).groups()
        tiles = {
            title: Image.open(io.BytesIO(base64.b64decode(data)))
            for data, title in re.findall(r'base64,([^"]+)" alt="([^"]+)"', card)
        }
        strips.append((name, (int(left), int(top), int(left) + 128, int(top) + 128), tiles))
    return strips, html.unescape(text)


def coded(image, kind, quality):
    file = io.BytesIO()
    image.save(file, kind, quality=quality)
    return file.tell(), Image.open(file)


@pytest.fixture
def results(photos):
    shutil.copytree(photos / "test", "images")
    for source in ("webp:10,50", "jpeg:5,20,60"):
        evaluate(source, "images", f"{source[:4]}.json", metrics=["psnr-rgb"], workers=1)
    return "webp.json", "jpeg.json"


def test_crops_are_the_codecs_own_pixels_with_a_standard_codec_matched_to_the_rate(results):
    strips, _ = crops(report(*results, "out"))
    assert len(strips) == 2
    for name, box, tiles in strips:
        original = Image.open(f"images/{name}")
        webps = [coded(original, "WebP", quality) for quality in (10, 50)]
        assert np.array_equal(tiles["Original"], original.crop(box))
        (size,) = [size for size, each in webps if np.array_equal(tiles["WebP"], each.crop(box))]
        jpegs = [coded(original, "JPEG", quality) for quality in range(101)]
        _, jpeg = min(jpegs, key=lambda each: abs(each[0] - size))
        assert np.array_equal(tiles["JPEG"], jpeg.crop(box))


def test_the_best_and_worst_images_are_labelled_and_the_same_for_any_order_of_anchors(results):
    evaluate("avif:30,60:speed=9", "images", "avif.json", metrics=["psnr-rgb"], workers=1)
    nearest = bd_rate("webp.json", "avif.json")
    assert abs(nearest.rate) < abs(bd_rate("jpeg.json", "avif.json").rate)
    ranked = sorted(nearest.per_image, key=nearest.per_image.get)
    for anchors in (results, results[::-1]):
        strips, text = crops(report("avif.json", anchors, "out"))
        assert [name for name, *_ in strips] == [ranked[0], ranked[-1]]
        assert re.findall(r"<p>(\w+) for AVIF.*, by BD-rate against WebP<", text) == [
            "Best",
            "Worst",
        ]


def test_a_rate_that_a_codec_cannot_reach_is_pointed_out(results):
    evaluate("webp:0", "images", "low.json", metrics=["psnr-rgb"], workers=1)
    strips, text = crops(report("low.json", "jpeg.json", "out"))
    original = Image.open(f"images/{strips[0][0]}")
    gap = coded(original, "JPEG", 0)[0] / coded(original, "WebP", 0)[0] - 1
    assert f"{gap:.0%} more bits than WebP" in text


@pytest.mark.slow
def test_a_named_codec_is_measured_on_the_results_images_and_kept(results, capsys, monkeypatch):
    monkeypatch.setenv("COMPRESSAI_RUNNER_CACHE", "cache")
    expected = bd_rate("jpeg.json", "webp.json").rate
    assert bd_rate("jpeg:5,20,60", "webp.json").rate == pytest.approx(expected)
    assert "Measuring jpeg:5,20,60" in capsys.readouterr().out
    assert bd_rate("jpeg:5,20,60", "webp.json").rate == pytest.approx(expected)
    assert not capsys.readouterr().out
    assert bd_rate("jpeg.json", "webp:10,50").rate == pytest.approx(expected)
    strips, _ = crops(report(["webp.json", "avif:30,60:speed=9"], "JPEG", "out"))
    assert [title.split()[0] for title in strips[0][2]] == ["Original", "WebP", "AVIF", "JPEG"]
    assert not any("cache" in table.read_text() for table in Path("out/tables").iterdir())

    shutil.rmtree("images")
    assert bd_rate("jpeg:5,20,60", "webp.json").rate == pytest.approx(expected)
    capsys.readouterr()
    assert main(["bdrate", "jpeg:7,9", "webp.json"]) == 2
    assert "is gone. Measure it where they are" in capsys.readouterr().err


def test_a_result_cannot_make_a_report_run_a_program(results):
    Path("t.yaml").write_text("encode: [touch, ran]")
    content = json.loads(Path("jpeg.json").read_text())
    for point in content["points"]:
        point |= {"source": "command:1:template=t.yaml", "codec": "mine"}
    Path("jpeg.json").write_text(json.dumps(content))
    assert "runs a program. If you trust it" in crops(report(*results, "out"))[1]


@pytest.mark.slow
def test_a_changed_codec_or_image_gives_a_reason_and_no_picture(results):
    content = json.loads(Path("jpeg.json").read_text())
    for point in content["points"]:
        point["source"] = "jpeg:95"
    Path("jpeg.json").write_text(json.dumps(content))
    strips, text = crops(report(*results, "out"))
    assert list(strips[0][2]) == ["Original", "WebP"] and "jpeg:95 no longer gives" in text

    Path("images", strips[0][0]).unlink()
    Image.new("RGB", (192, 192)).save(Path("images", strips[1][0]))
    strips, text = crops(report(*results, "out"))
    assert not strips and "is gone" in text and "no longer the image that was measured" in text


@pytest.mark.slow
def test_a_runs_crops_need_no_flag_until_its_config_names_code(train, photos, monkeypatch):
    monkeypatch.syspath_prepend(".")
    train("steps=3", f"loaders.infer.path={photos}")
    strips, _ = crops(report("runs/tiny", "webp", "out"))
    assert list(strips[0][2]) == ["Original", "tiny", "WebP (measured)"]

    evaluate("runs/tiny", photos, "result.json", metrics=["psnr-rgb"])
    Path("named_by_a_run.py").write_text("open('imported', 'w').close()")
    with open("runs/tiny/config.yaml", "a") as config:
        config.write("imports: [named_by_a_run]\n")
    for result in ("result.json", "runs/tiny"):
        strips, text = crops(report(result, None, "out", force=True))
        assert not strips and "add --run-code" in text and not Path("imported").exists()
    assert main(["report", "result.json", "--out", "out", "--run-code", "--force"]) == 0
    assert crops(Path("out/index.html"))[0] and Path("imported").exists()
