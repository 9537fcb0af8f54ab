"""Lists the image or video files that a loader's `path` names."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from compressai_runner.media import fetched_sets
from compressai_runner.media.file_lists import LIST_SUFFIXES, listed_paths
from compressai_runner.support.errors import InputError, closest, suggest
from compressai_runner.support.extras import install_command
from compressai_runner.support.files import typed_path

SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".avif", ".jp2"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
}
_ARRAYS = {".npy", ".j2k"}  # which are listed only as `list_images` says
_RAW_CLIPS = {".yuv", ".y4m"}
_CLIPS = _RAW_CLIPS | {
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts"),
    *(".m2ts", ".mxf", ".flv", ".wmv", ".ogv", ".nut", ".ivf", ".h264", ".264", ".hevc", ".265"),
}
# Image formats that are not read. They get a note, since a user may expect them to be in the set.
_UNREAD = {".heic", ".heif", ".jxl", ".exr", ".hdr", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf"}
_UNREAD |= {".dcm", ".nii"}
_ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
# Folders to skip, as hidden ones are. They hold thumbnails or deleted files, or are locked.
_LITTER = {"__macosx", "$recycle.bin", "system volume information", "lost+found", "@eadir"}
# Photos inside scikit-image's wheel, which need no download.
SAMPLES = {
    "sample:train": [
        *("coffee.png", "rocket.jpg", "ihc.png", "motorcycle_left.png"),
        *("camera.png", "brick.png", "grass.png"),
    ],
    "sample:test": ["astronaut.png", "chelsea.png"],
}
_SPLITS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation", "test"),
    "infer": ("test", "valid", "val", "validation"),
}
_VIMEO_FRAMES = {"sep": 7, "tri": 3}


class Listing(NamedTuple):
    """Holds a folder, the sorted relative names of its images or clips, and notes for the user."""

    root: Path
    names: list[str]
    notes: tuple[str, ...] = ()


def list_images(
    path: str, kind: str, split: str | None = None, arrays: bool = False, video: bool = False
) -> Listing:
    """List the images at `path` for a loader of this kind, or raise InputError if there are none.

    `path` is a folder, one file, a list of files, `sample:NAME` or `data:NAME`. In a folder that is
    divided into splits, `split` or else `kind` chooses one. Beside other images, `.npy` files
    count only with `arrays`, since a folder of photos may hold their labels. With `video`,
    video files are listed too.
    """
    suffixes = SUFFIXES | _CLIPS if video else SUFFIXES
    if path.startswith("sample:"):
        return _samples(path)
    root = fetched_sets.locate(path) if path.startswith(fetched_sets.PREFIX) else typed_path(path)
    if os.path.isfile(root):
        return _in_file(root, suffixes | _ARRAYS if arrays else suffixes)
    if not os.path.isdir(root):
        raise InputError(f"there is no folder {root} (from {Path.cwd()}). {_cure_for(root)}")
    with _listable():
        part = split or ("train" if kind == "train" else "test")
        if split != "." and (listed := _vimeo(root, part)):
            return Listing(root, listed)
        if file := _split_list(root, kind, split):
            return _in_list(file, suffixes, root / "sequences")
        root = _split_folder(root, kind, split)
        found = _walk(root, suffixes | _UNREAD | _ARRAYS)
    names = [name for name in found if _suffix(name) in suffixes]
    if arrays or not names:
        names = [name for name in found if _suffix(name) not in _UNREAD]
    notes = []
    if unread := [name for name in found if _suffix(name) in _UNREAD]:
        some = f"{len(unread):,} of the files, such as {root / unread[0]}"
        notes.append(f"left out for their format: {some}")
    if not names:
        beside = "".join(f" ({note})" for note in notes)
        cure = "Put PNG, JPEG, WebP, BMP, TIFF or PPM in it."
        if kind == "infer" or video:
            cure += " For video, put .mp4, .mkv, .y4m or .yuv files in it."
        raise InputError(f"{root} holds no images{beside}. {cure}")
    return Listing(root, names, tuple(notes))


def list_frames_or_clips(path: str, kind: str, split: str | None = None) -> Listing:
    """List the video files at `path`, or its images if they are more, as frames would be."""
    root, names, notes = list_images(path, kind, split, video=True)
    clips, images = [n for n in names if is_clip(n)], [n for n in names if not is_clip(n)]
    taken, others = (images, clips) if len(images) > len(clips) else (clips, images)
    if others:
        some = f"{len(others):,} of the files, such as {root / others[0]}"
        notes += (f"left out, since a set is of video files or of frames: {some}",)
    return Listing(root, taken, notes)


def is_clip(name: str) -> bool:
    return _suffix(name) in _CLIPS


def is_raw_clip(name: str) -> bool:
    return _suffix(name) in _RAW_CLIPS


def sequence_list(path: str) -> tuple[Path, str] | None:
    """Return the file and any class, if `path` is a list of sequences: `FILE.json@CLASS`."""
    found = re.fullmatch(r"(.*\.json)(?:@([^/]+))?", path, re.IGNORECASE)
    return (typed_path(found[1]), found[2] or "") if found else None


def list_clips(path: str, split: str | None = None) -> Listing:
    """List the video files at `path`, or raise InputError if there are none."""
    root = typed_path(path)
    if os.path.isfile(root):
        found = _in_file(root, _CLIPS)
        if all(map(is_clip, found.names)):
            return found
    if os.path.isdir(root):
        with _listable():
            root = _split_folder(root, "infer", split)
            if names := _walk(root, _CLIPS):
                return Listing(root, names)
    raise InputError(
        f"there is no video at {path} (from {Path.cwd()}). Name .y4m, .yuv, .mp4 or .mkv files, or "
        "folders of numbered images."
    )


def list_files(root: Path, suffixes: Collection[str]) -> Listing:
    """List the files with these endings in a folder and below it, if there are any."""
    with _listable():
        return Listing(root, _walk(root, suffixes))


def holds_clips(path: str, split: str | None = None) -> bool:
    """Return whether there is video at `path`, and no image."""
    if sequence_list(path):
        return True
    with contextlib.suppress(InputError):
        names = list_images(path, "infer", split).names  # which takes any single file
        return is_clip(names[0])
    with contextlib.suppress(InputError):
        return bool(list_clips(path, split))
    return False


def holds_images(path: str, split: str | None = None) -> bool:
    """Return whether there are image files of the user's own at `path`."""
    with contextlib.suppress(InputError):
        names = list_images(path, "infer", split).names
        return path not in SAMPLES and _suffix(names[0]) in SUFFIXES
    return False


def check_data(path: str) -> None:
    """Raise InputError if `path` holds neither images nor clips to score."""
    if not holds_clips(path):
        list_images(path, "infer")


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _in_file(file: Path, suffixes: Collection[str]) -> Listing:
    """Return what a path that is a file means: the files that it lists, or else itself."""
    if _suffix(file.name) in _ARCHIVES:
        raise InputError(f"{file} is an archive. Unpack it, and name the folder that it gives.")
    if _suffix(file.name) in LIST_SUFFIXES:
        with _listable():
            return _in_list(file, suffixes)
    return Listing(file.parent, [file.name])


def _in_list(file: Path, suffixes: Collection[str], base: Path | None = None) -> Listing:
    """Return a list's files in its order, with each folder in it searched for these suffixes."""
    paths = []
    for path in listed_paths(file, base):
        if _suffix(path) not in suffixes and os.path.isdir(path):
            paths += [f"{path}/{name}" for name in _walk(Path(path), suffixes)]
        else:
            paths.append(path)
    if not (once := list(dict.fromkeys(paths))):
        raise InputError(f"the folders that {file} lists hold no images or clips. Check its lines.")
    # The lists of a divided folder share its root, and so the names and the cache of their images.
    root = os.path.realpath(base) if base else os.path.dirname(once[0])
    root = os.path.commonpath([root, *{os.path.dirname(path) for path in once}])
    repeats = f"{file} names {len(paths) - len(once):,} of its files again; each counts once"
    names = [path[len(root) :].lstrip("/") for path in once]
    return Listing(Path(root), names, (repeats,) if len(once) < len(paths) else ())


def _split_list(root: Path, kind: str, split: str | None) -> Path | None:
    """Return the list for this split or kind of loader, as CompressAI's VideoFolder has it."""
    lists = {f.stem.lower(): f for f in root.iterdir() if _suffix(f.name) == ".list"}
    if split == "." or not (lists and (root / "sequences").is_dir()):
        return None
    names = _SPLITS[kind] if split is None else [split.lower()]
    if found := next((lists[name] for name in names if name in lists), None):
        return found
    if split is None:
        cure = "Add it, or set `split` to another list's name, or to . for the whole folder"
        raise InputError(f"{root} is divided by lists, but has no {names[0]}.list. {cure}.")
    return None


def _cure_for(root: Path) -> str:
    if "*" in str(root):
        return "Name the folder itself, with no pattern."
    if os.path.islink(root):
        return f"It is a link to {os.readlink(root)}, which is not there."
    with contextlib.suppress(OSError, ValueError):
        if near := closest(root.name, os.listdir(root.parent)):  # also for accents, as macOS's
            return f"Did you mean '{root.parent / near}'?"
    return "Check the path."


@contextlib.contextmanager
def _listable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}") from None


def _samples(path: str) -> Listing:
    if path not in SAMPLES:
        raise InputError(f"there is no set '{path}'. {suggest(path, SAMPLES)}")
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise InputError(f"'{path}' needs scikit-image. Run: {install_command('scikit-image')}")
    return Listing(Path(package.origin).parent / "data", SAMPLES[path])


def _vimeo(root: Path, split: str) -> list[str]:
    for prefix, frames in _VIMEO_FRAMES.items():
        lists = {part: root / f"{prefix}_{part}list.txt" for part in ("train", "test")}
        if (root / "sequences").is_dir() and any(file.exists() for file in lists.values()):
            file = root / f"{prefix}_{split.replace('valid', 'test')}list.txt"
            clips = file.read_text("utf-8-sig", "replace").split() if file.is_file() else []
            if not clips:
                raise InputError(f"{file} is missing or empty. Restore it, or set `split`.")
            return [f"sequences/{clip}/im{n + 1}.png" for clip in clips for n in range(frames)]
    return []


def _split_folder(root: Path, kind: str, split: str | None) -> Path:
    """Return the subfolder for this split or kind of loader, or `root` if it is not divided."""
    children = {child.name.lower(): child for child in root.iterdir() if child.is_dir()}
    if split == ".":
        return root
    if split is not None:
        if split.lower() not in children:
            raise InputError(f"{root} has no folder '{split}'. {suggest(split, children)}")
        return children[split.lower()]
    if all(children.keys() & set(_SPLITS[side]) for side in ("train", "valid")):
        return next(children[name] for name in _SPLITS[kind] if name in children)
    return root


def _walk(root: Path, suffixes: Collection[str]) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    names = []
    # A link may lead to a folder that was seen, or back up the tree, where the test set lies too.
    seen = set(map(str, root.resolve().parents))
    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n.lower() not in _LITTER)
        prefix = "" if folder == str(root) else os.path.relpath(folder, root) + "/"
        names += [prefix + name for name in files if name[0] != "." and _suffix(name) in suffixes]
    return sorted(names)
