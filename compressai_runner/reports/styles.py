"""Chooses each curve's colour, marker and dash, so that no two look alike, even in gray print."""

import functools

import numpy as np
from matplotlib.colors import to_hex, to_rgb

# First Okabe and Ito's, which colour-blind readers tell apart, and then some of Paul Tol's.
_COLOURS = (
    *("#d55e00", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"),
    *("#332288", "#999933", "#882255", "#117733", "#aa4499", "#44aa99"),
)
_FIRST_ANCHOR = "#222222"
#: Plotly's markers, in the order of their use, each with Matplotlib's.
MARKERS = {
    "circle": "o",
    "square": "s",
    "triangle-up": "^",
    "diamond": "D",
    "triangle-down": "v",
    "cross": "P",
    "star": "*",
    "x": "X",
    "triangle-left": "<",
    "pentagon": "p",
    "triangle-right": ">",
    "hexagon": "h",
}
_DASHES = ("solid", "longdash", "longdashdot")
_ANCHOR_DASHES = ("dash", "dot", "dashdot")
# Up to this many results are all solid lines.
_FEW = 3
# How a PDF's colours become gray, and the grays from near black to what still reads on white.
_LUMA = (0.3, 0.59, 0.11)
_DARKEST, _LIGHTEST = 0.1, 0.72


@functools.cache
def styles(tests: int, anchors: int) -> list[tuple[str, str, str]]:
    """Return the colour, the marker and the dash of each result, and then of each anchor."""
    count = tests + anchors
    hues = [_COLOURS[n % len(_COLOURS)] for n in range(count - 1 if anchors else count)]
    if anchors:
        hues.insert(tests, _FIRST_ANCHOR)
    dashes = [_DASHES[n % len(_DASHES)] if tests > _FEW else "solid" for n in range(tests)]
    dashes += [_ANCHOR_DASHES[n % len(_ANCHOR_DASHES)] for n in range(anchors)]
    markers = [list(MARKERS)[(n + n // len(MARKERS)) % len(MARKERS)] for n in range(count)]
    return list(zip(_spread(hues, bool(anchors)), markers, dashes, strict=True))


def _spread(colours: list[str], has_black: bool) -> list[str]:
    """Mix the colours with black or white until their grays are evenly spaced.

    The first is the curve that the figure is about, so it changes least and is never the palest of
    many. The others keep the order of their grays.
    """
    rgb = np.array([to_rgb(colour) for colour in colours])
    grays, is_few = rgb @ _LUMA, len(colours) <= _FEW
    darkest = 0.25 if is_few and not has_black else _DARKEST
    levels = np.linspace(0.52 if is_few else _LIGHTEST, darkest, len(colours))[::-1]
    first = np.abs(levels - grays[0]).argmin()
    others = np.delete(levels, first)[np.argsort(np.argsort(grays[1:], kind="stable"))]
    wanted = [levels[first], *others]
    return [
        to_hex(colour * to / gray if to < gray else 1 - (1 - colour) * (1 - to) / (1 - gray))
        for colour, gray, to in zip(rgb, grays, wanted, strict=True)
    ]
