"""Which images a curve was measured on, and how surely that is known."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from compressai_runner.support.console import plural
from compressai_runner.support.errors import InputError, suggest


@dataclass(frozen=True)
class StandardSet:
    """`spelling` finds the set's name in a path. `members` are names of some of its files."""

    title: str
    spelling: str
    count: int | None = None
    fingerprint: str | None = None
    size: tuple[int, int] | None = None
    members: tuple[str, ...] = ()
    noun: str = "image"


SETS = {
    "kodak": StandardSet(
        "Kodak",
        r"kodak(24)?",
        24,
        "fa341789805e10e0b141d42021c271e9569129fb82a4f4591da3f238249d3488",
    ),
    "tecnick": StandardSet(
        "Tecnick", r"tecnick", 100, size=(1200, 1200), members=("rgb_or_1200x1200_001",)
    ),
    "clic-pro-valid": StandardSet(
        "CLIC professional validation",
        r"clic(-?20\d\d)?-?pro(fessional)?-?val(id|idation)?",
        41,
        members=("alberto-montalesi-176097", "zugr-108"),
    ),
    # CompressAI's curves under these two names are not of the validation sets that papers use.
    "clic2020-professional": StandardSet("CompressAI's CLIC 2020 professional", r"(?!)"),
    "clic2020-mobile": StandardSet("CompressAI's CLIC 2020 mobile", r"(?!)"),
    "uvg": StandardSet(
        "UVG",
        r"uvg",
        7,
        size=(1920, 1080),
        members=("beauty", "bosphorus", "honeybee", "jockey", "shakendry", "yachtride"),
        noun="clip",
    ),
}
# The grounds for believing that a curve is of a standard set, where they fall short of proof.
_DOUBTS = {
    "rows": "the number, sizes and names of its images; their pixels could not be checked",
    "file": "its file's own word",
    "path": "its path alone",
    "user": "your word",
}


@dataclass(frozen=True)
class Images:
    """`standard` is a key of SETS; `grounds` is `pixels`, `published` or a key of _DOUBTS."""

    standard: str | None = None
    grounds: str | None = None
    fingerprint: str | None = None
    count: int | None = None
    sizes: frozenset[tuple[int, int]] = frozenset()
    path: str | None = None
    split: str | None = None
    loader: str | None = None
    #: Whether its rows are those of clips.
    clips: bool = False

    @property
    def title(self) -> str:
        if self.standard:
            return SETS[self.standard].title
        if self.path and Path(self.path).match("skimage/data"):
            return "Sample photos"
        return (self.path and Path(self.path).name) or self.loader or "Unnamed images"

    @property
    def noun(self) -> str:
        return SETS[self.standard].noun if self.standard else "clip" if self.clips else "image"

    @property
    def key(self) -> str | None:
        return self.standard or self.fingerprint

    @property
    def counted(self) -> str:
        """Such as `24 images`, or nothing if their number is not known."""
        return plural(self.count, self.noun) if self.count else ""

    def __str__(self) -> str:
        if self.standard or not self.count:
            return self.title
        return f"{self.counted} in {self.path}" if self.path else self.counted


class OtherImages(InputError):
    """Two curves that are known to be of different images."""


def recognise(images: Images, rows: Sequence[Mapping[str, Any]]) -> Images:
    """Our own results: by their pixels where we have the set's, else by what the rows say."""
    sizes = frozenset((row["width"], row["height"]) for row in rows)
    images = replace(images, sizes=sizes, count=images.count or len(rows) or None)
    names = {PurePosixPath(row["name"]).stem.lower() for row in rows}
    if any("frames" in row for row in rows):  # their names go on with the size and the format
        images, names = replace(images, clips=True), {name.partition("_")[0] for name in names}
    for name, known in SETS.items():
        if known.fingerprint and known.fingerprint == images.fingerprint:
            return replace(images, standard=name, grounds="pixels")
        if known.members and names.issuperset(known.members) and may_be(images, name):
            return replace(images, standard=name, grounds="rows")
    return images


def set_named_in(text: str) -> str | None:
    words = re.sub(r"[\W_]+", "-", text.lower())
    found = [name for name, s in SETS.items() if re.search(rf"\b({name}|{s.spelling})\b", words)]
    return found[0] if len(found) == 1 else None


def set_called(text: str) -> str:
    if name := set_named_in(text):
        return name
    raise InputError(f"there is no standard set '{text}'. {suggest(text, SETS)}")


def may_be(images: Images, name: str) -> bool:
    """False if anything that we know of the images rules that set out."""
    known = SETS[name]
    if images.standard:
        return images.standard == name
    if images.sizes and images.noun != known.noun:
        return False
    sizes = [(size, known.size) for size in images.sizes]
    facts = ((images.fingerprint, known.fingerprint), (images.count, known.count), *sizes)
    return all(ours == theirs for ours, theirs in facts if ours and theirs)


def may_match(a: Images, b: Images) -> bool:
    if a.fingerprint and b.fingerprint:
        return a.fingerprint == b.fingerprint
    if a.standard or b.standard:
        return may_be(b, a.standard) if a.standard else may_be(a, str(b.standard))
    return not (a.count and b.count) or a.count == b.count


def check_same(named: Sequence[tuple[str, Images]]) -> list[str]:
    """Refuses two curves of different images. Returns what could not be checked."""
    (first, a), (second, b) = named
    if not may_match(a, b):
        by_path = "path" in (a.grounds, b.grounds)
        raise OtherImages(
            f"{first} was measured on {a}, and {second} on other images ({b}). "
            + ("If a file's path misleads, move it or write FILE@SET. " if by_path else "")
            + "Measure both on the same images; `evaluate` does that for JPEG, WebP and others."
        )
    if a.fingerprint and b.fingerprint:
        return []
    if not (a.standard and b.standard):
        return [f"It could not be checked that {first} and {second} are of the same images."]
    return [
        f"{name} is taken to be of {images} on {_DOUBTS[images.grounds]}."
        for name, images in named
        if images.grounds in _DOUBTS
    ]
