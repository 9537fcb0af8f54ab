"""Says what a column of someone's curve holds, from its heading or from the user's `--columns`."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from compressai_runner.curves.measures import RATE_TITLES, standard_name
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

#: The heading of a column that is to be passed over.
SKIP = "-"
IMAGE_NAME = re.compile(
    r"(kodim|im(g|age)?).?\d+|.*\.(png|jpe?g|bmp|ppm|tiff?|yuv|y4m)", re.IGNORECASE
)

# Each pattern is of whole words, in a heading that has spaces between them.
_RATES = {
    r"bpp|(bits?|b) (per )?(pixel|pix|px|pel)": ("bpp", 1.0),
    r"k(bps|b s|bits? (per )?s(ec|econd)?|bits?)": ("bitrate", 1.0),
    r"m(bps|b s|bits? (per )?s(ec|econd)?|bits?)": ("bitrate", 1e3),
    r"bps|bits? (per )?s(ec|econd)?": ("bitrate", 1e-3),
    r"bit ?rates?": ("bitrate", 1.0),
    r"rates?": ("rate", 1.0),  # in some unit, which the user has to name
}
_METRIC = r"psnr|ms ?ssim|ssim|lpips|dists|vmaf|fid|kid"
_PLANES = ("y", "u", "v", "yuv", "rgb", "611")
_FILLER = {"rate", "bitrate", "bit", "avg", "average", "mean", "total", "in", "then", "and", "db"}
_ROLES = {
    "codec": r"(codec|method|model|curve|encoder|algorithm|variant|scheme)s?( name)?|name|label",
    "set": r"(test )?(data ?)?set",
    "seed": r"seeds?",
    "image": r"(image|img|picture|sequence|seq|clip|video|file)( ?(name|id))?",
    "setting": r"qp?|crf|quality( level)?|level|la?mbda|λ",
}


@dataclass(frozen=True)
class Heading:
    """Holds what a heading says.

    `kind` is `rate`, `quality`, a key of _ROLES, or `other`. `name` is our spelling of the measure,
    and `scale` brings its values to our unit. `label` is what is left, such as the `vtm` of
    `VTM PSNR`.
    """

    text: str
    kind: str
    name: str
    label: str = ""
    scale: float = 1.0

    @property
    def is_measure(self) -> bool:
        return self.kind in ("rate", "quality")


@functools.lru_cache(maxsize=1024)
def heading_of(text: str) -> Heading:
    """Read a heading such as `Rate (bpp)`, `Y-PSNR [dB]` or `Method`."""
    name = standard_name(text)
    if name in ("bpp-payload", "bpp-estimate") or name.startswith("band-"):  # from our own files
        return Heading(text, "other", name)
    words = re.sub(r"[\W_]+", " ", re.sub(r"6\W1\W1", "611", text.lower())).strip()
    words = re.sub(r"\b(psnr|ssim)(yuv|rgb|y|u|v)\b", r"\1 \2", words.replace("4 1 1", ""))
    words = re.sub(r"\bluma\b", "y", words)
    if found := re.search(rf"\b({_METRIC})s?\b", words):
        rest = _without(words, found)
        planes = [plane for plane in _PLANES if plane in rest]
        in_db = ["db"] * (found[1].startswith("ms") and "db" in words.split())
        name = standard_name("-".join([found[1], *in_db, *planes]))
        return Heading(text, "quality", name, " ".join(w for w in rest if w not in planes))
    for pattern, (rate, scale) in _RATES.items():
        if found := re.search(rf"\b({pattern})\b", words):
            rate = "rate" if re.search(r"B/s|Bps|(?i:byte)", text) and rate != "bpp" else rate
            label = " ".join(_without(words, found))
            if rate in RATE_TITLES or not label or "/" in text:  # `learning rate` is none
                return Heading(text, "rate", rate, label, scale)
    role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, words)), "other")
    return Heading(text, role, name)


def measures_named_in(text: str) -> list[str]:
    """Return the rates and metrics that a sentence names, in order, each as a heading."""
    plane = "(rgb|yuv|y|luma)"
    metric = rf"({plane}[-_ ]?)?({_METRIC})([-_/ (]{{0,2}}{plane})?"
    pattern = rf"\b({metric}|bpp|bits per pixel|kbit/s|kbps)\b"
    found = [match[0] for match in re.finditer(pattern, text, re.IGNORECASE)]
    return list({heading_of(each).name: each for each in found}.values())


def _without(words: str, found: re.Match[str]) -> list[str]:
    rest = f"{words[: found.start()]} {words[found.end() :]}"
    return [word for word in rest.split() if word not in _FILLER]


@dataclass
class _Choice:
    text: str
    file: Path | None
    names: list[str]
    renamed: dict[str, str]
    used: set[str] = field(default_factory=set)


class Columns:
    """The user's word on what the columns of curve files hold.

    Each text is a list of all columns, as in `qp,bpp,psnr`, or of new headings, as in
    `bitrate=bpp`. `FILE:` in front of it confines it to that file.
    """

    def __init__(self, texts: str | Sequence[str] | None = None) -> None:
        texts = [texts] if isinstance(texts, str) else texts or []
        self._choices = [_choice(text) for text in texts]

    def listed(self, path: Path, has_header: bool) -> list[str]:
        """Return the headings of all of a table's columns, if the user has given them."""
        for choice in self._for(path):
            if choice.names and (choice.file or not has_header):
                choice.used.add("")
                return choice.names
        return []

    def renamed(self, path: Path, heading: str, count: bool = True) -> str:
        """Return a heading as the user wants it read. Without `count`, that is no use of it."""
        for choice in self._for(path):
            for old, new in choice.renamed.items():
                # Passing over `psnr` must leave `psnr_rgb`, though both mean the same.
                spelling = str.lower if new == SKIP else standard_name
                if spelling(old) == spelling(heading):
                    choice.used.update([old] * count)
                    return new
        return heading

    def check_used(self) -> None:
        """Raise InputError for a choice that fitted no file, since it may be mistyped."""
        for choice in self._choices:
            if choice.names and not choice.used:
                raise InputError(
                    f"--columns {choice.text} fits no table without headings. To change a heading, "
                    "write OLD=NEW, as in bitrate=bpp. To replace all, write FILE:bpp,psnr."
                )
            for key in sorted(choice.renamed.keys() - choice.used):
                raise InputError(f"--columns {choice.text}: no file has a column `{key}`.")

    def _for(self, path: Path) -> list[_Choice]:
        fitting = [c for c in self._choices if not c.file or c.file.resolve() == path.resolve()]
        return sorted(fitting, key=lambda choice: not choice.file)


def _choice(text: str) -> _Choice:
    file, _, rest = text.partition(":") if typed_path(text.split(":")[0]).is_file() else ("",) * 3
    parts = [part.strip() for part in (rest or text).split(",")]
    pairs = [part.rpartition("=") for part in parts if "=" in part]
    if not all(parts) or 0 < len(pairs) < len(parts) or not all(a and b for a, _, b in pairs):
        raise InputError(
            f"--columns {text}: list all columns, as in qp,bpp,psnr, or change some, as in "
            f"bitrate=bpp. A column named {SKIP} is passed over."
        )
    renamed = {old.strip(): new.strip() for old, _, new in pairs}
    return _Choice(text, typed_path(file) if file else None, [] if pairs else parts, renamed)
