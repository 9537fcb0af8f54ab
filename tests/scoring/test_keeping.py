"""`evaluate --keep` leaves the files from which a reader can recompute each row."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from clips import moving, write
from coding import lively, photo, save
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from compressai_runner import evaluate, export, load_bundle
from compressai_runner.support.errors import InputError

STEMS = {"a.png": "a.png", "a.bmp": "a.bmp", "deep/twin.png": "deep/twin"}


@pytest.fixture(autouse=True)
def data():
    Path("data/deep").mkdir(parents=True)
    for name, top in zip(STEMS, (0, 100, 0), strict=True):
        save(photo(top=top), f"data/{name}")


def kept(result, row, ending):
    return Path("kept", result["points"][row["point"]]["kept"], STEMS[row["name"]] + ending)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_kept_files_give_each_rows_size_and_psnr(workers):
    result = evaluate("jpeg:20,80", "data", keep="kept", workers=workers)
    assert len(result["images"]) == 6 and len(list(Path("kept").rglob("*.*"))) == 12
    for row in result["images"]:
        files = f"data/{row['name']}", kept(result, row, ".jpg"), kept(result, row, ".png")
        original, bitstream, decoded = (np.asarray(Image.open(file)) for file in files)
        assert files[1].stat().st_size == row["bytes"] and np.array_equal(bitstream, decoded)
        assert peak_signal_noise_ratio(original, decoded) == pytest.approx(row["psnr-rgb"])


def test_a_models_bitstreams_decode_with_its_bundle(untried_exports):
    torch.save(lively("mbt2018").state_dict(), "w.pth")
    result = evaluate("mbt2018:w.pth", "data", keep="kept")
    codec = load_bundle(export("mbt2018:w.pth", "b"))
    for row in result["images"]:
        decoded = codec.decode(kept(result, row, ".bin").read_bytes()).permute(1, 2, 0)
        assert np.array_equal(decoded, Image.open(kept(result, row, ".png")))


def test_a_finished_row_is_measured_again_only_while_its_files_are_missing(capsys):
    evaluate("webp:50", "data", "r.json")
    result = evaluate("webp:50", "data", "r.json", keep="kept")
    assert "finished already" not in capsys.readouterr().out
    (lost := kept(result, result["images"][0], ".webp")).unlink()
    evaluate("webp:50", "data", "r.json", keep="kept")
    assert "2 of 3 rows are finished already" in capsys.readouterr().out and lost.exists()


def test_other_images_of_the_same_names_overwrite_nothing():
    shutil.copytree("data", "other")
    save(photo(top=200), "other/a.png")
    folders = {evaluate("jpeg:50", d, keep="kept")["points"][0]["kept"] for d in ("data", "other")}
    assert len(folders) == 2 and all(name.startswith("jpeg-50-") for name in folders)


@pytest.mark.parametrize(
    ("folder", "message"),
    [("data/kept", "would be scored next"), ("file/kept", "in the way of a folder")],
)
def test_a_folder_that_will_not_do_is_refused(folder, message):
    Path("file").touch()
    with pytest.raises(InputError, match=message):
        evaluate("jpeg:50", "data", keep=folder)


def test_ffmpeg_decodes_a_kept_x264_stream_to_the_kept_clip():
    write("clip.y4m", moving(), "W80 H64 F25:1")
    result = evaluate("x264:30", "clip.y4m", keep="kept")
    folder, frames = Path("kept", result["points"][0]["kept"]), []
    assert (folder / "clip.h264").stat().st_size == result["images"][0]["bytes"]
    for name in ("clip.h264", "clip.y4m"):
        with av.open(folder / name) as file:
            frames.append([frame.to_ndarray() for frame in file.decode()])
    assert len(frames[0]) == 3 and np.array_equal(*frames)
