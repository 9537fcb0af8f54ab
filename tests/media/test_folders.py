"""Folders as people have them, through the commands that read them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from compressai_runner import InputError
from compressai_runner.cli import main
from compressai_runner.data import overlap
from compressai_runner.data.loaders import build_loader
from compressai_runner.media.folders import list_images
from compressai_runner.media.item import Picture
from compressai_runner.runners.slots import build_loaders
from compressai_runner.scoring.evaluate import evaluate

PHOTO = skimage.data.coffee()
LITTER = [
    *("._a.png", ".DS_Store", "__MACOSX/b.png", ".ipynb_checkpoints/c.png", "@eaDir/d/e.jpg"),
    *("Thumbs.db", "desktop.ini", "a.png:Zone.Identifier", "$RECYCLE.BIN/f.png", "g.png.part"),
]
ODD_NAMES = ["A.PNG", "one/same.png", "two/same.png", "two/same.JPG", "x [1]/été (2) 猫.jpeg"]


def put(name, number=0, height=70, width=80, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(PHOTO[3 * number :, 7 * number :][:height, :width]).save(name, **options)


def untidy(folder, first):
    """Returns the names of its images."""
    for number, name in enumerate(ODD_NAMES, first):
        put(folder / name, number)
    for file in (folder / name for name in LITTER):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("litter")
    put(f"elsewhere/{first}/file.png", first + 5)
    put(f"elsewhere/{first}/folder/in.png", first + 6)
    put(folder / "dot.png", first, 1, 1)
    (folder / "link.png").symlink_to(Path(f"elsewhere/{first}/file.png").resolve())
    (folder / "linked").symlink_to(Path(f"elsewhere/{first}/folder").resolve())
    (folder / "loop").symlink_to(".")
    (folder / "up").symlink_to("..")
    return sorted([*ODD_NAMES, "dot.png", "link.png", "linked/in.png"])


@pytest.mark.slow
def test_untidy_folders_are_trained_on_scored_and_reported(train, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    untidy(Path("home/Mes données [a]/learn"), 0)
    names = untidy(Path("home/Mes données [a]/held out"), 10)
    Path("home/Mes données [a]/learn/gone.png").symlink_to("nowhere.png")
    learn, held = "~/Mes données [a]/learn/", "~/Mes données [a]/held out"
    held_out = [f"loaders.{kind}.path={held}" for kind in ("valid", "infer")]
    runner = train(f"loaders.train.path={learn}", *held_out, "callbacks.pictures.count=8")
    out, err = capsys.readouterr()
    assert "train: 7 images" in out and "valid: 8 images" in out
    assert "dot.png is 1x1" in err and "gone.png cannot be read: it is a link" in err
    assert "flatter" not in err
    assert [row["name"] for row in runner.results["infer"]["images"]] == names
    assert main(["evaluate", "jpeg:20,40,60,80", "--data", held, "--out", "~/r [1].json"]) == 0
    result = json.loads(Path("home/r [1].json").read_text())
    assert result["data"] == runner.results["infer"]["data"]
    assert main(["report", "runs/tiny", "--anchor", "~/r [1].json", "--out", "~/a b"]) == 0
    page = Path("home/a b/index.html").read_text()
    assert sum(name in page for name in names) >= 6 and "No crops" not in page


@pytest.mark.slow
def test_a_name_that_is_not_utf_8_is_trained_on_scored_and_reported(train, capsys):
    name = os.fsdecode(b"caf\xe9.png")
    try:
        put(f"p/{name}")
    except OSError:
        pytest.skip("this file system takes no such name")
    train("loaders.train.path=p", "loaders.infer.path=p")
    assert r"such as p/caf\udce9.png" in capsys.readouterr().err
    assert evaluate("jpeg:20,80", "p", "r.json", workers=1)["images"][0]["name"] == name
    assert main(["report", "runs/tiny", "--anchor", "r.json", "--out", "page"]) == 0


@pytest.mark.slow
def test_every_skipped_training_image_is_named_before_the_first_step(train, capsys):
    put("p/good.png", height=256, width=256)
    Image.new("RGB", (229, 1024)).save("p/a.png")
    for number in range(12):
        Path(f"p/empty{number}.png").touch()
    crop = ["loaders.train.crop=256", "loaders.train.batch_size=1"]
    assert train("loaders.train.path=p", *crop, "steps=1").step == 1
    assert "a.png is 229x1024, smaller than the crop of 256" in capsys.readouterr().err
    before = Path("runs/tiny/train.log").read_text().partition("device: cpu")[0]
    assert "a.png is 229x1024" in before and all(f"empty{n}.png" in before for n in range(12))


@pytest.mark.parametrize("loader", ["train.crop=160", "valid.path=p"])
def test_an_ms_ssim_loss_on_a_side_of_160_is_refused_before_training(train, loader):
    put("p/a.png", height=160, width=200)
    settings = [
        "model.type=bmshj2018-factorized",
        "model.N=4",
        "model.M=4",
        "loaders.train.crop=176",
    ]
    with pytest.raises(InputError, match="MS-SSIM needs sides over 160"):
        train(*settings, "task.distortion=ms-ssim", f"loaders.{loader}")
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_conversion_is_stated_once_and_recorded_in_the_result(train, capsys):
    gray = np.asarray(Image.fromarray(PHOTO).convert("L"))
    for side, top in (("train", 0), ("test", 100)):
        Path("p", side).mkdir(parents=True)
        Image.fromarray(gray[top : top + 64, :64]).save(f"p/{side}/8.png")
        Image.fromarray(gray[top : top + 64, :64] * np.uint16(257)).save(f"p/{side}/16.png")
    runner = train("loaders.train.path=p", "loaders.infer={path: p, every: 1}")
    rows = evaluate("webp:20,80", "p", workers=1)["images"]
    said = capsys.readouterr().err
    for who in ("train: ", "infer: ", "warning: "):
        assert said.count(f"{who}1 of the images: reduced to 8 bits") == 1
    for deep, plain in (runner.results["infer"]["images"], rows[:2]):
        assert deep["conversions"] == ["reduced to 8 bits", "gray repeated as RGB"]
        assert plain["conversions"] == ["gray repeated as RGB"]
        assert all(deep[key] == plain[key] for key in ("bytes", "psnr-rgb", "digest"))


def test_pictures_of_a_format_that_is_not_read_are_not_left_out_in_silence(capsys):
    Path("p").mkdir()
    Path("p/IMG_1.HEIC").touch()
    with pytest.raises(InputError, match=r"holds no images .*IMG_1\.HEIC"):
        list_images("p", "train")
    put("p/a.png")
    evaluate("jpeg:50", "p")
    assert "IMG_1.HEIC" in capsys.readouterr().err
    assert "IMG_1.HEIC" in build_loader("train", {"path": "p", "crop": 8}).notes[0]
    assert "IMG_1.HEIC" in build_loader("valid", {"path": "p"}).notes[0]


@pytest.mark.parametrize(
    ("path", "cure"),
    [
        ("Photos", "Did you mean 'photos'?"),
        ("photos/*.png", "no pattern"),
        ("unmounted", "link to /mnt/gone"),
        ("~nobody-of-this-name/x", "Check the path"),
        ("x" * 300, "Check the path"),
    ],
    ids=lambda text: text[:12],
)
def test_a_wrong_path_gets_its_cure(path, cure, capsys):
    put("photos/a.png")
    Path("unmounted").symlink_to("/mnt/gone")
    assert main(["evaluate", "jpeg:50", "--data", path, "--out", "r.json"]) == 2
    assert cure in capsys.readouterr().err


def warnings_of(train, test):
    specs = {"train": {"path": train, "crop": 8}, "infer": {"path": test}}
    return build_loaders(specs, "all")["infer"].notes


@pytest.fixture
def sets():
    """BMP files, which all have one size."""
    for number in range(30):
        put(f"p/{number}.bmp" if number < 27 else f"t/{number}.bmp", number)


@pytest.mark.parametrize("copy", [shutil.copy, os.link, lambda a, b: os.symlink(f"../{a}", b)])
def test_a_renamed_copy_of_a_test_image_is_found_without_decoding(sets, copy, monkeypatch):
    monkeypatch.setattr(overlap, "PIXELS_TO_DECODE", 0)
    assert warnings_of("p", "t") == []
    copy("t/28.bmp", "p/renamed.bmp")
    (note,) = warnings_of("p", "t")
    assert "1 of its 3 images are in `train` too, such as t/28.bmp, which is p/renamed.bmp" in note


def test_a_copy_in_another_format_is_found_and_in_a_large_set_if_it_kept_its_name(
    sets, monkeypatch
):
    put("p/renamed.png", 27)
    put("p/28.png", 28)
    assert "2 of its 3" in warnings_of("p", "t")[0]
    monkeypatch.setattr(overlap, "PIXELS_TO_DECODE", 2 * 70 * 80)
    assert "1 of its 3" in warnings_of("p", "t")[0]


@pytest.mark.slow
def test_a_test_folder_inside_the_training_folder_warns_and_the_run_goes_on(sets, train, capsys):
    Path("t").rename("p/kodak")
    assert train("loaders.train.path=p", "loaders.valid.path=p/kodak").step == 6
    assert capsys.readouterr().err.count("valid: 3 of its 3 images are in `train` too") == 1


@pytest.mark.slow
def test_other_peoples_files_give_one_picture_in_every_loader(outside_data):
    for file in (outside_data / "formats").glob("*/*"):
        Path("p", file.parent.name).mkdir(parents=True, exist_ok=True)
        Path("p", file.parent.name, file.name).symlink_to(file.resolve())
    cached, plain = (
        build_loader("train", {"path": "p", "crop": 1, "cache": cache, "workers": 0})
        for cache in (True, False)
    )
    cached.prepare(torch.device("cpu"), None)
    assert len(cached.skipped) == 2 and len(cached.source.cache.entries) == len(plain.source) > 50
    for refused in ("p/tiff/hpredict_cmyk.tiff", "p/tiff/rgb32f_color.tiff"):
        with pytest.raises(InputError, match=refused):
            evaluate("jpeg:50", "p/tiff")
        with pytest.raises(InputError, match=refused):
            build_loader("valid", {"path": "p/tiff"})
        Path(refused).unlink()
    rows = evaluate("jpeg:50", "p", metrics=["psnr-rgb"], workers=1)["images"]
    valid = build_loader("valid", {"path": "p", "workers": 0})
    for number, (row, batch) in enumerate(zip(rows, valid, strict=True)):
        found = [stream.source.read(number).pixels for stream in (cached, plain)]
        assert {Picture("", p).digest for p in [*found, (batch[0] * 255).round().byte()]} == {
            row["digest"]
        }
