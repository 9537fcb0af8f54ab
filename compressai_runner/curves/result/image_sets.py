"""Identifies the images that a curve was measured on, and checks that two curves share them."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from compressai_runner.curves.result.sets import SETS, set_named_in
from compressai_runner.support.console import plural
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import slug

# The grounds for believing that a curve is of a standard set, where they fall short of proof.
_DOUBTS = {
    "rows": "the number, sizes and names of its images; their pixels could not be checked",
    "file": "its file's own word",
    "title": "its title alone",
    "path": "its path alone",
    "user": "your word",
}
# Test sets that a title may name, without naming one of SETS in full.
_OTHER_SETS = re.compile(
    r"(?<![a-z])(clic|div2k|urban100|set5|set14|bsds?\d+|imagenet|coco|celeba|ffhq|cityscapes"
    r"|mcl.?jcv|class[\W_]?[a-f])(?![a-z])",
    re.IGNORECASE,
)
# The sets that a text says the model was trained on.
_TRAINING = re.compile(
    r"(train(ed|ing)|tuned)[\s_-]+(on|with|for|from|using)"
    r"((?!test|eval|measured|result|kodak|tecnick|uvg|\.\s)[^;)\n]){0,200}"
    r"|(?<![a-z])train(ing)?([\W_]*(data[\W_]?)?(set|data))?[\W_]+[^\W_]+"
    r"|(?<![^\W_])[^\W_]+[ _]pre-?training",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ImageSet:
    """Holds what is known of the images or clips that a curve was measured on.

    `standard` is a key of SETS, if they are a standard set. `grounds` says how that is known: it is
    `pixels`, `published` or a key of _DOUBTS.
    """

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
    #: What a file calls its images, if that is not one standard set, such as `CLIC`.
    claim: str | None = None

    def __post_init__(self) -> None:
        # Here, since titles and file names are made of the path. `file_of` expands it again.
        object.__setattr__(self, "path", without_values(self.path))

    @property
    def title(self) -> str:
        if self.standard:
            return SETS[self.standard].title
        if self.path and Path(self.path).match("skimage/data"):
            return "Sample photos"
        name = (self.path and Path(self.path).name.strip(".")) or self.loader or self.claim
        return name or "Unnamed images"

    @property
    def noun(self) -> str:
        return SETS[self.standard].noun if self.standard else "clip" if self.clips else "image"

    @property
    def key(self) -> str | None:
        """What curves of these images are grouped by, or None if nothing is known of them."""
        return self.standard or self.fingerprint or (self.claim and slug(self.claim))

    @property
    def is_guessed(self) -> bool:
        """Whether all that is known is from loose words, which the user's `@SET` overrides."""
        return self.grounds in ("title", "path")

    @property
    def counted(self) -> str:
        """The number of images as text, such as `24 images`, or empty if it is not known."""
        return plural(self.count, self.noun) if self.count else ""

    def __str__(self) -> str:
        if self.standard or not self.count:
            return self.title
        return f"{self.counted} in {self.path}" if self.path else self.counted


class OtherImages(InputError):
    """Two curves are of different images, so they cannot be compared."""


def claimed_in(text: str, grounds: str) -> ImageSet | None:
    """Return the images that a title or path names, if it names one set of them.

    On the grounds `file`, the text is known to be a set's name, so any name counts.
    """
    text = text if grounds == "file" else _TRAINING.sub(" ", text)
    standard, others = set_named_in(text), {name.upper() for name in _OTHER_SETS.findall(text)}
    others = {name for name in others if name.lower() not in (standard or "")}
    if len(others) + bool(standard) == 1:
        return ImageSet(standard, grounds, claim=min(others, default=None))
    if grounds == "file" and slug(text):
        return ImageSet(grounds="title", claim=text.strip())
    return None


def recognise(images: ImageSet, rows: Sequence[Mapping[str, Any]]) -> ImageSet:
    """Add the rows' sizes to `images`, and name the standard set that they are, if any.

    A set is recognised by its pixels if we have its fingerprint, or else by the rows' number, sizes
    and names.
    """
    sizes = frozenset((row["width"], row["height"]) for row in rows)
    images = replace(images, sizes=sizes, count=images.count or len(rows) or None)
    names = {PurePosixPath(row["name"]).stem.lower() for row in rows}
    if any(row.get("frames") for row in rows):  # their names go on with the size and the format
        images, names = replace(images, clips=True), {name.partition("_")[0] for name in names}
    for name, known in SETS.items():
        if known.fingerprint and known.fingerprint == images.fingerprint:
            return replace(images, standard=name, grounds="pixels")
        if known.members and names.issuperset(known.members) and may_be(images, name):
            return replace(images, standard=name, grounds="rows")
    return images


def may_be(images: ImageSet, name: str) -> bool:
    """Return whether the images could be the standard set `name`, by all that is known of them."""
    known = SETS[name]
    if images.standard:
        return images.standard == name
    if images.claim:  # `CLIC` may be any of CLIC's sets
        return name.startswith(slug(images.claim))
    if images.sizes and images.noun != known.noun:
        return False
    sizes = [(size, known.size) for size in images.sizes]
    facts = ((images.fingerprint, known.fingerprint), (images.count, known.count), *sizes)
    return all(ours == theirs for ours, theirs in facts if ours and theirs)


def may_match(a: ImageSet, b: ImageSet) -> bool:
    """Return whether two sets could be the same images, by all that is known of them."""
    if a.fingerprint and b.fingerprint:
        return a.fingerprint == b.fingerprint
    if a.standard or b.standard:
        return may_be(b, a.standard) if a.standard else may_be(a, str(b.standard))
    if a.claim and b.claim:
        return a.key == b.key
    return not (a.count and b.count) or a.count == b.count


def check_same(named: Sequence[tuple[str, ImageSet]]) -> list[str]:
    """Raise OtherImages if two curves' images differ, and return notes on what is unchecked."""
    (first, a), (second, b) = named
    if not may_match(a, b):
        guessed = a.is_guessed or b.is_guessed
        raise OtherImages(
            f"{first} was measured on {a}, and {second} on other images ({b}). "
            + ("If a file's title or path misleads, write FILE@SET. " if guessed else "")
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


def fingerprint(digests: Iterable[str]) -> str:
    """Identify a set of images by their pixels, whatever their names, order or format."""
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()
