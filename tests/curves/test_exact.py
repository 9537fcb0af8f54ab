"""Exact and blank pictures do not lift a mean PSNR, and are counted."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from clips import moving, write
from coding import photo, save

from compressai_runner import Codec, InputError, bd_rate, evaluate
from compressai_runner.codecs.video import Packet, VideoCodec
from compressai_runner.curves.compare.bdrate import compare
from compressai_runner.curves.compare.interpolation import Rules
from compressai_runner.curves.named import read_curves
from compressai_runner.curves.result.exact import note
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.media.images.medium import PROTOCOL

PSNR = {"metrics": ["psnr-rgb"], "workers": 1}
HEADER = "W80 H64 F25:1"


def black(like):
    return tuple(np.full_like(p, value) for p, value in zip(like, (16, 128, 128), strict=True))


def decibels(error):
    return 20 * np.log10(255 / error)


class Off(VideoCodec):
    """Each sample is off by `error`, but in the first frame by `first`."""

    def __init__(self, error, first):
        self.error, self.first = error, first

    def encoder(self, form):
        errors = itertools.chain([self.first], itertools.repeat(self.error))

        def encode(frames, group):
            error, (planes,) = next(errors), frames
            data = pickle.dumps([plane.numpy() + error for plane in planes])
            return Packet(data + bytes(60_000 // self.error))

        return encode

    def decoder(self, form):
        return lambda data, group: [tuple(map(torch.from_numpy, pickle.loads(data)))]


def measure(name, data, first):
    codecs = [Off(error, first) for error in (2, 4, 8)]
    evaluate(codecs, data, f"{name}.json", name=name, **PSNR)
    return read_result(Path(f"{name}.json"))


def as_stored_before(name):
    """Rewrite a result of one clip as earlier releases had it: plain means over all frames."""
    file = json.loads(Path(name).read_text())
    for number, row in enumerate(file["images"]):
        for part in (row, *row["frames"], file["points"][number]):
            part.pop("left_out", None)
        for key in [key for key in row if key.startswith("psnr")]:
            row[key] = file["results"][key][number] = np.mean([f[key] for f in row["frames"]])
    Path(name).write_text(json.dumps(file))
    return file


def test_black_frames_before_carphone_do_not_lift_its_psnr(outside_data):
    clip = open_clip(outside_data / "video/raw/carphone_176x144_24f.y4m", "a")
    frames = [[plane.numpy().astype("u1") for plane in frame] for frame in clip.frames()]
    path = write("a.y4m", [black(frames[0])] * 2 + frames, "W176 H144 F30:1")
    result = evaluate("x264:27", path, "a.json", name="ours", keep="kept", **PSNR)
    decoded = open_clip(next(Path("kept").rglob("*.y4m")), "a").frames(2)
    errors = [
        [np.sqrt(np.square(a - b.numpy().astype(float)).mean()) for a, b in zip(*pair, strict=True)]
        for pair in zip(frames, decoded, strict=True)
    ]
    y, u, v = decibels(np.array(errors)).mean(0)
    expected = {"y": y, "u": u, "v": v, "yuv": (4 * y + u + v) / 6, "yuv-611": (6 * y + u + v) / 8}
    for key, value in expected.items():
        assert result["results"][f"psnr-{key}"] == [pytest.approx(value)]
    assert result["results"]["psnr-rgb"][0] < y < 37
    counts = dict.fromkeys(("psnr-rgb", "psnr-y", "psnr-u", "psnr-v"), 2)
    assert result["images"][0]["left_out"] == result["points"][0]["left_out"] == counts
    curve = read_result(Path("a.json"))
    assert {*curve.metrics} == {"psnr-rgb", *(f"psnr-{key}" for key in expected)}
    assert note(curve).startswith("ours: 2 of 26 frames are exact or blank, and are left out")


def test_a_blank_frame_counts_for_no_codec_whether_it_is_exact_or_nearly():
    clip = write("a.y4m", [black(moving(1)[0]), *moving(2)], HEADER)
    for name, first in (("exact", 0), ("nearly", 1)):
        found = [point.means["psnr-y"] for point in measure(name, clip, first).points]
        assert found == pytest.approx([decibels(error) for error in (8, 4, 2)])
    for metric in ("psnr-rgb", "psnr-yuv"):
        assert bd_rate("exact.json", "nearly.json", metric=metric).rate == pytest.approx(
            0, abs=1e-9
        )


def test_curves_of_which_one_alone_has_an_exact_frame_have_no_bd_rate_in_psnr():
    clip = write("a.y4m", moving(3), HEADER)
    assert measure("exact", clip, 0).points[0].means["psnr-y"] == pytest.approx(decibels(8))
    assert not note(measure("nearly", clip, 1))
    with pytest.raises(InputError, match=r"of exact at .* leaves out .* that of nearly at"):
        bd_rate("nearly.json", "exact.json")


def test_a_stored_result_is_read_without_its_exact_frames_and_never_meets_other_means():
    clip = write("a.y4m", [black(moving(1)[0]), *moving(2)], HEADER)
    now = measure("exact", clip, 0)
    assert as_stored_before("exact.json")["results"]["psnr-y"][0] > 50
    then = read_result(Path("exact.json"))
    assert [p.means for p in then.points] == [p.means for p in now.points]
    assert note(then) == note(now) != ""
    measure("nearly", clip, 1)
    as_stored_before("nearly.json")
    with pytest.raises(InputError, match="evaluate it again"):
        bd_rate("exact.json", "nearly.json")


def test_the_mean_of_seeds_leaves_out_what_each_seed_does():
    clip = write("a.y4m", [black(moving(1)[0]), *moving(2)], HEADER)
    measure("anchor", clip, 0)
    for seed in (1, 2):
        measure(f"ours-seed{seed}", clip, seed)
        file = json.loads((path := Path(f"ours-seed{seed}.json")).read_text())
        for number, point in enumerate(file["points"]):
            point["config"] = {"seed": seed, "task": {"lmbda": number}}
        path.write_text(json.dumps(file))
    anchor, ours = read_curves(["anchor.json", "ours-seed1.json", "ours-seed2.json"])
    assert len(ours.seeds) == 2 and note(ours).startswith("ours: 1 of 3 frames is exact or blank")
    assert compare(anchor, ours, "psnr-y", Rules()).rate == pytest.approx(0, abs=1e-9)


def test_rows_of_other_rules_are_measured_again(monkeypatch, capsys):
    with monkeypatch.context() as earlier:
        earlier.delitem(PROTOCOL, "left_out")
        evaluate("jpeg:50", save(photo(), "a.png"), "a.json", **PSNR)
    for is_reused in (False, True):
        evaluate("jpeg:50", "a.png", "a.json", **PSNR)
        assert ("finished already" in capsys.readouterr().out) == is_reused


def test_a_clip_that_is_all_blank_or_gray_lifts_no_mean_of_its_set():
    frames = moving(2)
    write("data/a.y4m", frames, HEADER)
    write("data/black.y4m", [black(frames[0])] * 2, HEADER)
    write("data/gray.y4m", [(f[0], *black(f)[1:]) for f in frames], HEADER)
    result = evaluate("x264:30", "data", **PSNR)
    plain, blank, gray = result["images"]
    assert blank["psnr-y"] > 48 and gray["psnr-u"] is gray["psnr-yuv"] is None
    assert result["results"]["psnr-u"] == [plain["psnr-u"]]
    assert result["results"]["psnr-y"] == [pytest.approx((plain["psnr-y"] + gray["psnr-y"]) / 2)]
    evaluate("x264:30", "data/gray.y4m", "gray.json", **PSNR)
    assert {*read_result(Path("gray.json")).metrics} == {"psnr-rgb", "psnr-y"}


def test_a_blank_image_changes_no_mean_psnr_and_has_no_bd_rate_of_its_own():
    Path("data").mkdir()
    for top in (100, 200, 300):
        save(photo(top=top), f"data/{top}.png")
    before = evaluate("jpeg:20,80", "data", **PSNR)["results"]["psnr-rgb"]
    save(
        torch.tensor([9, 99, 201], dtype=torch.uint8).view(3, 1, 1).repeat(1, 70, 90), "data/x.png"
    )
    assert evaluate("jpeg:20,80", "data", "a.json", **PSNR)["results"]["psnr-rgb"] == before
    assert "1 of 4 images is exact or blank" in note(read_result(Path("a.json")))
    assert [*bd_rate("webp:20,80", "a.json").left_out] == ["x.png"]


class Lossless(Codec):
    def encode(self, pixels):
        return pickle.dumps(pixels.numpy())

    def decode(self, data):
        return torch.from_numpy(pickle.loads(data))


@pytest.mark.slow
def test_a_lossless_point_has_the_cap_and_stands_only_in_the_way_of_a_bd_rate_that_uses_it():
    save(photo(), "a.png")
    result = evaluate(["jpeg:10,90", Lossless()], "a.png", "a.json", **PSNR)
    assert result["results"]["psnr-rgb"][-1] == 100
    assert bd_rate("jpeg:30,60", "a.json").points == (2, 3)
    with pytest.raises(InputError, match="only exact or blank"):
        bd_rate("jpeg:30,99", "a.json")
