"""Shows progress and results in Jupyter, in forms that a saved notebook keeps without scripts."""

import base64
import html
import io
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm


def in_jupyter() -> bool:
    """Return whether this process is the kernel of a notebook."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class CellBar(tqdm):
    """A progress bar that is one output of a cell, so that printed lines do not break it up.

    tqdm's own for notebooks needs ipywidgets, and is lost when the notebook is saved.
    """

    _output: Any = None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"file": io.StringIO(), "ascii": False, "ncols": 120})

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        content = {"text/plain": str(self) if msg is None else msg}
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = display(content, raw=True, display_id=True)


def table(title: str, rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """Return HTML for a table whose first row is its headings, with notes below it."""

    def tagged(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows[1:])
    head = f"<thead><tr>{tagged('th', rows[0])}</tr></thead>"
    return f"{tagged('b', [title])}<table>{head}<tbody>{body}</tbody></table>{tagged('p', notes)}"


def plot(
    curves: Sequence[tuple[str, Sequence[tuple[float, float]]]],
    x_title: str,
    y_title: str,
    shaded: tuple[float, float] | None = None,
) -> str:
    """Return HTML for a picture of labelled curves. `shaded` is a range of y."""
    from matplotlib.figure import Figure

    figure = Figure((5.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel=x_title, ylabel=y_title)
    for (_, points), marker in zip(curves, "os", strict=False):
        axes.plot(*zip(*sorted(points), strict=True), marker=marker, markersize=4)
    if shaded:
        axes.axhspan(*shaded, color="#eeeeee", zorder=0)
    axes.grid(color="#dddddd")
    # Given to `legend`, a name that starts with `_` would be dropped, and `$x$` be a formula.
    for text, (label, _) in zip(axes.legend(["-"] * len(curves)).get_texts(), curves, strict=True):
        text.set(text=label[:60], parse_math=False)
    figure.savefig(file := io.BytesIO(), format="png", dpi=150)
    picture = base64.b64encode(file.getvalue()).decode()
    return f'<img src="data:image/png;base64,{picture}" width="550" alt="Quality against rate">'
