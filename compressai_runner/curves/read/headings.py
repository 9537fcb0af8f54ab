"""Says what a column of someone's curve holds, from its heading or from the user's `--columns`."""

import functools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from compressai_runner.curves.result.measures import standard_name
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

#: The heading of a column that is to be passed over.
SKIP = "-"
#: The name of an image or a clip: a file's name, or one with a number or a size in its usual place.
IMAGE_NAME = re.compile(
    r"(kodim|im(g|age)?).?\d+|.*\.(png|jpe?g|bmp|ppm|tiff?|yuv|y4m)|.+_\d{3,4}x\d{3,4}_\d.*",
    re.IGNORECASE,
)
SETTING = r"qp?|crf|quality( level)?|level|(rd )?la?mbda|λ|setting|rate idx"

# Each pattern is of whole words, in a heading that has single spaces between them.
_SPELLINGS = {
    r"(psnr|ssim)(yuv|rgb|y|u|v)": r"\1 \2",
    r"msssim": "ms ssim",
    r"r g b": "rgb",
    r"d b": "db",
    r"lum(a|inance)": "y",
    r"(yuv|y ?cbcr)( ?4 ?(2 ?0|4 ?4))?": "yuv",
    r"cb": "u",
    r"cr": "v",
    r"(yuv )?4 1 1": "yuv",
    r"(yuv ?)?6 ?1 ?1": "yuv-611",
    r"all frames?": "mean",
}
_RATES = {
    r"bpp|(bits?|b) (per )?(pixel|pix|px|pel)": ("bpp", 1.0),
    r"k(bps|b s|bits? (per )?s(ec|econd)?)": ("bitrate", 1.0),
    r"m(bps|b s|bits? (per )?s(ec|econd)?)": ("bitrate", 1e3),
    r"bps|bits? (per )?s(ec|econd)?": ("bitrate", 1e-3),
    r"bit ?rates?": ("bitrate", 1.0),
}
_METRIC = r"psnr|ms ssim|ssim|lpips|dists|vmaf|fid|kid"
_PLANES = {"y", "u", "v", "yuv", "yuv-611", "rgb"}
# The words that leave a measure what it is. Any other makes it another measure.
_NEUTRAL = r"av[eg]|average|mean|total|real|actual|test|e?val|then|in|db|srgb|channel|distortion"
_ROLES = {
    "codec": r"(codec|method|model|curve|encoder|algorithm|variant|scheme)s?( name)?|name|label",
    "set": r"(test )?(data ?)?set|ds name",
    "seed": r"seeds?",
    "image": r"(image|img|picture|instance|sequence|seq|clip|video)( ?(name|id|idx|index|path))?",
    "setting": SETTING,
}
# The words of a sentence such as `The first column contains bits per pixel`.
_SENTENCE = r"the|first|second|third|fourth|columns?|contains|has|holds|is|values"


@dataclass(frozen=True)
class Heading:
    """Holds what a heading says.

    `kind` is `rate`, `quality`, a key of _ROLES, `skip` or `other`. `name` is our spelling of the
    measure, with a colour space only if the heading has one. `scale` brings its values to our
    unit. `label` has the words that we do not know, such as those of `PSNR-HVS` and `bpp_y`.
    """

    text: str
    kind: str
    name: str
    label: str = ""
    scale: float = 1.0

    @property
    def is_measure(self) -> bool:
        return self.kind in ("rate", "quality")


def words_of(text: str) -> str:
    """Return a text's words in lower case and in one spelling, with single spaces between them."""
    text = re.sub(r"B/s|Bps", " bytes", text)  # in lower case they would be bits
    words = re.sub(r"[\W_]+", " ", text.lower()).strip()
    for pattern, spelling in _SPELLINGS.items():
        words = re.sub(rf"\b(?:{pattern})\b", spelling, words)
    return words


@functools.lru_cache(maxsize=1024)
def heading_of(text: str) -> Heading:
    """Read a heading such as `Rate (bpp)`, `Y-PSNR [dB]` or `Method`."""
    name, words = standard_name(text), words_of(text)
    if not words:
        return Heading(text, "skip", name)
    if name in ("bpp-payload", "bpp-estimate") or name.startswith("band-"):  # from our own files
        return Heading(text, "other", name)
    if found := re.search(rf"\b({_METRIC})s?\b", words):
        rest = _without(words.replace(found[0], " ", 1), _NEUTRAL).split()
        parts = found[1].split()
        if found[1] == "ms ssim" and "db" in words.split():
            parts.append("db")
        if plane := next((word for word in rest if word in _PLANES), None):
            parts.append(plane)
        return Heading(text, "quality", "-".join(parts), " ".join(w for w in rest if w != plane))
    for pattern, (rate, scale) in _RATES.items():
        if re.search(rf"\b({pattern})\b", words):
            label = _without(words, f"{pattern}|(bit ?)?rates?|{_NEUTRAL}")
            return Heading(text, "rate", rate, label, scale)
    if re.fullmatch(r"rates?( .*bytes.*)?", _without(words, _NEUTRAL)):
        return Heading(text, "rate", "rate", "in an unknown unit")
    role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, words)), "other")
    return Heading(text, role, name)


def headings_in(text: str) -> list[str]:
    """Return the clauses of a comment that each name a column and say nothing else, in order."""
    clauses = re.split(r"[,;\n]|\. |\b(?:then|and)\b", text)
    found = [heading_of(_without(clause, _SENTENCE)) for clause in clauses]
    return [each.text for each in found if each.kind not in ("other", "skip") and not each.label]


def flag(heading: str, meaning: str) -> str:
    """Return the option that gives a heading another meaning."""
    return f"--columns {shlex.quote(f'{heading}={meaning}')}"


def _without(text: str, words: str) -> str:
    return " ".join(re.sub(rf"\b({words})\b", " ", text, flags=re.IGNORECASE).split())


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
        self.choices = [_choice(text) for text in texts]

    def check_used(self) -> None:
        """Raise InputError for a choice that fitted no file, since it may be mistyped."""
        for choice in self.choices:
            if choice.names and not choice.used:
                raise InputError(
                    f"--columns {choice.text} fits no table without headings. To change a heading, "
                    "write OLD=NEW, as in bitrate=bpp. To replace all, write FILE:bpp,psnr."
                )
            if unused := choice.renamed.keys() - choice.used:
                raise InputError(f"--columns {choice.text}: no file has a column `{min(unused)}`.")


class Reader:
    """Reads the headings of one file, as the user wants them read."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.path = path
        fitting = [c for c in columns.choices if not c.file or c.file.resolve() == path.resolve()]
        self._choices = sorted(fitting, key=lambda choice: not choice.file)

    def listed(self, has_header: bool) -> list[str]:
        """Return the headings of all of a table's columns, if the user has given them."""
        for choice in self._choices:
            if choice.names and (choice.file or not has_header):
                choice.used.add("")
                return choice.names
        return []

    def heading(self, text: str, *, is_final: bool = False) -> Heading:
        """Read a heading. Only a final one, of a column that is taken, uses the user's choice."""
        for choice in self._choices:
            for old, new in choice.renamed.items():
                if _is_called(text, old):
                    if is_final:
                        choice.used.add(old)
                    return replace(heading_of(new), text=text)
        return heading_of(text)


def _choice(text: str) -> _Choice:
    file, _, rest = text.partition(":")
    if not typed_path(file).is_file():
        file = rest = ""
    parts = [part.strip() for part in (rest or text).split(",")]
    pairs = [part.rpartition("=") for part in parts if "=" in part]
    if not all(parts) or 0 < len(pairs) < len(parts) or not all(a and b for a, _, b in pairs):
        raise InputError(
            f"--columns {text}: list all columns, as in qp,bpp,psnr, or change some, as in "
            f"bitrate=bpp. A column named {SKIP} is passed over."
        )
    renamed = {old.strip(): new.strip() for old, _, new in pairs}
    return _Choice(text, typed_path(file) if file else None, [] if pairs else parts, renamed)


def _is_called(text: str, old: str) -> bool:
    """Return whether `old` means this heading. `psnr-y` is `Y-PSNR`, but `psnr` no `psnr_rgb`."""
    heading = heading_of(text)
    is_its_name = heading.kind == "quality" and not heading.label and heading.name == old.lower()
    return is_its_name or words_of(text) == words_of(old)
