"""Text files that list images, and the lists of CompressAI's VideoFolder."""

from pathlib import Path

import pytest
import skimage.data
from clips import moving, write
from compressai.datasets import VideoFolder
from PIL import Image

from compressai_runner import InputError, bd_rate, evaluate
from compressai_runner.data.loaders import build_loader
from compressai_runner.media.folders import list_images

NAMES = ["b/été 1.png", "a/2.PNG", "a/1.png"]
PSNR = {"metrics": ["psnr-rgb"], "workers": 1}


def put(*names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(skimage.data.coffee()[9 * number :][:40, :48]).save(name)


def found(path, kind="train", split=None):
    root, names, _ = list_images(path, kind, split)
    return [(root / name).resolve().relative_to(Path.cwd()).as_posix() for name in names]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", ["../p/{}", "./p/{}", "{cwd}/p/{}", ' "..\\p\\{}" '])
def test_a_list_gives_its_images_in_its_order_however_it_was_saved(encoding, form):
    put(*(f"p/{name}" for name in [*NAMES, "a/unlisted.png"]))
    Path("lists").mkdir()
    lines = ["# chosen", *(form.format(name, cwd=Path.cwd()) for name in NAMES), ""]
    Path("lists/Train.TXT").write_text("\n".join(lines), encoding, newline="\r\n")
    assert found("lists/Train.TXT") == [f"p/{name}" for name in NAMES]


def test_a_list_in_shift_jis_gives_its_images():
    put("写真/東京の夜景.png")
    Path("a.txt").write_text("写真/東京の夜景.png\n", "cp932")
    assert found("a.txt") == ["写真/東京の夜景.png"]


def test_a_list_serves_training_scoring_and_anchors_as_a_folder_of_its_images_would():
    put(*(f"p/{name}" for name in NAMES))
    Path("all.txt").write_text("p/b\np/a/2.PNG\np/a/1.png\np/a/1.png\n")
    stream = build_loader("train", {"path": "all.txt", "crop": 32, "workers": 0})
    assert len(stream.source) == 3 and "names 1 of its files again" in stream.notes[0]
    listed, whole = (evaluate("webp:10,60", d, f"{d}.json", **PSNR) for d in ("all.txt", "p"))
    assert listed["data"] == whole["data"]
    rates = [bd_rate("jpeg:10,60", file).rate for file in ("all.txt.json", "p.json")]
    assert rates[0] == pytest.approx(rates[1])


def test_a_list_may_name_clips():
    for name in ("a", "b"):
        write(f"clips/{name}_80x64_30fps_420_8bit.yuv", moving(2))
    Path("clips/some.txt").write_text("b_80x64_30fps_420_8bit.yuv\n")
    assert [row["name"][0] for row in evaluate("x264:30", "clips/some.txt")["images"]] == ["b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "p/1.png\n\np/1.png 7\n", r"a.txt, line 3: there is no .*1\.png 7"),
        ("a.txt", "\n# none\n", "lists nothing"),
        ("a.txt", "empty", "hold no images"),
        ("photos.ZIP", "PK", "is an archive. Unpack it"),
        ("photos.tar.gz", "", "is an archive. Unpack it"),
    ],
)
def test_a_bad_list_or_an_archive_is_refused_with_its_cure(name, content, message):
    put("p/1.png")
    Path("empty").mkdir()
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        build_loader("train", {"path": name})


def test_each_loader_takes_the_clips_that_compressais_video_folder_takes():
    clips = {"train": ["1/7", "2/1"], "test": ["1/8"]}
    for split, names in clips.items():
        put(*(f"v/sequences/{name}/im{n}.png" for name in names for n in (1, 2, 3)))
        Path(f"v/{split}.list").write_text("\n".join(names) + "\n")
    for kind, split in (("train", "train"), ("valid", "test"), ("infer", "test")):
        folders = VideoFolder("v", transform=str, split=split).sample_folders
        assert found("v", kind) == [str(f) for each in folders for f in sorted(each.iterdir())]
    assert len(build_loader("train", {"path": "v", "frames": 3, "crop": 32}).source) == 2
    assert found("v", split="test") == found("v", "valid") and len(found("v", split=".")) == 9
    assert build_loader("infer", {"path": "v", "frames": 3}).description.startswith("1 clip")
    Path("v/test.list").unlink()
    with pytest.raises(InputError, match=r"has no test\.list"):
        found("v", "infer")
