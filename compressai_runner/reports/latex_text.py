"""Turns any text into LaTeX that compiles without a package, and estimates how wide it is set."""

import functools
import re
import unicodedata

from matplotlib import font_manager

#: The tables' type size, in points.
SIZE = 8
# Computer Modern is wider at 8 points than a scaled 10 is. Times is narrower than either.
_EM = SIZE * 1.07

_ASCII = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[*"},  # at a row's start, `\\` would take them as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "`": "{}`",
}
# Symbols that LaTeX itself has in math, each with its command.
_SYMBOLS = """
    ∈in ∉notin \u00d7times ÷div ±pm ·cdot ⋅cdot •bullet ∞infty ≤leq ≥geq ≠neq ≈approx ≡equiv
    \u223csim ∝propto →rightarrow ←leftarrow ↑uparrow ↓downarrow ↔leftrightarrow ⇒Rightarrow
    ∆Delta ∇nabla ∂partial ∑sum ∏prod √surd ✓surd ✗times \u222acup ∩cap ⊂subset ∅emptyset
    ⊕oplus ⊗otimes ⊙odot †dagger ‡ddagger ★star \u2217ast \u2113ell ‖Vert ∀forall ςvarsigma
"""
_LETTERS = "ßss æae ÆAE œoe ŒOE øo ØO łl ŁL \u0131i §S ¶P"
_TEXT = {
    **{each[0]: f"$\\{each[1:]}$" for each in _SYMBOLS.split()},
    **{each[0]: f"{{\\{each[1:]}}}" for each in _LETTERS.split()},
    "\u2212": "$-$",
    "\u2013": "--",
    "\u2014": "---",
    "°": r"$^\circ$",
    "\u2044": "/",
    "\u2018": "`",
    "\u2019": "'",
    "\u201c": "``",
    "\u201d": "''",
}
# The combining accents that LaTeX's default font encoding has.
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvc", strict=True))
# LaTeX has no command for the Greek letters that look like Latin ones.
_GREEK = "Alpha Beta Epsilon Zeta Eta Iota Kappa Mu Nu Omicron Rho Tau Chi omicron"
_LIKE_LATIN = dict(zip(_GREEK.split(), "ABEZHIKMNOPTXo", strict=True))


def one_line(text: str) -> str:
    """Return text with one space for each run of spaces, line ends and control characters."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)


def escaped(text: str) -> str:
    """Return LaTeX that prints this text, without ligatures."""
    parts = re.split(r"(?<=-)(?=-)|(?<=')(?=')", unicodedata.normalize("NFC", one_line(text)))
    return "{}".join("".join(_character(char)[0] for char in part) for part in parts)


def width(text: str) -> float:
    """Return the width of a line of this text in points, erring on the wide side."""
    return _EM * sum(_character(char)[1] for char in unicodedata.normalize("NFC", one_line(text)))


@functools.lru_cache(maxsize=4096)
def _character(char: str) -> tuple[str, float]:
    """Return a character's LaTeX, and its width in ems."""
    if char.isascii():
        return (_ASCII[char], 0.84) if char in _ASCII else (char, _advance(char))
    if char in _TEXT:
        return _TEXT[char], 1.06
    name = unicodedata.name(char, "")
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", name):
        letter = greek[2].lower().replace("lamda", "lambda")
        letter = letter.title() if greek[1] == "CAPITAL" else letter
        if "\u0391" <= char <= "\u03c9":
            return _LIKE_LATIN.get(letter, f"$\\{letter}$"), 0.92
    parts = unicodedata.normalize("NFKD", char)
    base, rest = parts[0], parts[1:]
    if base.isascii() and base.isalpha() and rest in _ACCENTS:
        return f"\\{_ACCENTS[rest]}{{{base}}}", _advance(base)
    if parts != char and not any(map(unicodedata.combining, parts)):  # such as ² or a ligature
        script = {"SUPERSCRIPT": "^", "SUBSCRIPT": "_"}.get(name.partition(" ")[0])
        text = escaped(parts)
        return f"${script}{{\\mbox{{\\tiny {text}}}}}$" if script else text, width(parts) / _EM
    # pdfLaTeX has no such letter, and prints its code. XeLaTeX and LuaLaTeX have \Uchar.
    code = f"[U+{ord(char):04X}]"
    own = char if char.isprintable() else ""
    return f"{{\\ifdefined\\Uchar {own}\\else {code}\\fi}}", width(code[1:]) / _EM + 0.3


def _advance(char: str) -> float:
    """Return a letter's width in Computer Modern, which comes with Matplotlib, in ems."""
    font = font_manager.get_font(font_manager.findfont("cmr10"))
    font.set_size(100, 72)
    return 0.34 if char == " " else font.load_char(ord(char)).linearHoriAdvance / 2**16 / 100
