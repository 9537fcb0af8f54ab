"""Interactive figures. They hold lists, because Aim draws figures made of arrays blank."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
import torch
from torch import Tensor

from compressai_runner.curves.result import Curve, axis_title
from compressai_runner.curves.result_file import Result

_OURS = "#d62728"
_EARLIER_CURVES = 4
_REFERENCES = ("#1f77b4", "#2ca02c")
# Other published curves wait in the legend for a click.
_SHOWN = {"vtm": "#222222", "bpg": "#999999", "elic": "#9467bd", "elic-ms-ssim": "#9467bd"}
_SHOWN |= {"x265": "#999999", "ssf2020": "#9467bd"}


def _figure(title: str, x: str, y: str) -> go.Figure:
    figure = go.Figure(layout={"template": "none", "margin": {"t": 50, "r": 20}})
    return figure.update_layout(title=html.escape(title), xaxis_title=x, yaxis_title=y)


def rate_distortion(
    result: Result,
    history: Sequence[Mapping[str, Any]],
    references: Sequence[Result],
    metric: str,
    title: str,
    published: Mapping[str, Curve],
) -> go.Figure:
    """The run's mean at each inference so far, each image now, and curves on the same images."""
    estimated = " (estimate)" * (result["protocol"]["rate"] == "estimate")
    video = "video" in result["protocol"]
    published = {name: c for name, c in published.items() if c.rate_key in result["results"]}
    rate = next((curve.rate_key for curve in published.values()), "bpp")  # UVG's have only kbit/s
    figure = _figure(title, axis_title(rate), axis_title(metric))
    for curve, colour in zip(references, _REFERENCES, strict=False):
        points = curve["results"]
        figure.add_scatter(
            x=points[rate], y=points[metric], name=curve["name"], mode="lines+markers",
            line={"color": colour}, marker={"size": 4},
        )  # fmt: skip
    rows = [row for row in result["images"] if row[metric] is not None]
    figure.add_scatter(
        x=[row[rate] for row in rows], y=[row[metric] for row in rows],
        name=("each clip" if video else "each image") + estimated,
        text=[html.escape(row["name"]) for row in rows], mode="markers",
        marker={"color": _OURS, "opacity": 0.4, "size": 6},
    )  # fmt: skip
    own = html.escape(result["name"]) + estimated
    if len(result["points"]) > 1:
        _add_curves(figure, result, history, metric, own)
    else:
        figure.add_scatter(
            x=[point[rate] for point in history], y=[point[metric] for point in history],
            text=[f"step {point['step']}" for point in history], name=own,
            mode="lines+markers", line={"color": _OURS, "dash": "dot", "width": 1},
            marker={"symbol": "diamond", "size": [6] * (len(history) - 1) + [13]},
        )  # fmt: skip
    for name, anchor in published.items():
        rates, qualities = map(list, zip(*anchor.pairs(metric), strict=True))
        figure.add_scatter(
            x=rates, y=qualities, name=f"{anchor.name}, published", mode="lines",
            line={"color": _SHOWN.get(name), "dash": "dash", "width": 1.5},
            visible=True if name in _SHOWN else "legendonly",
        )  # fmt: skip
    # The references run on to several bits a pixel, which would squeeze the run into a corner.
    right = max(0.2 if video else 1.0, 1.3 * max(row[rate] for row in result["images"]))
    shown = [row[metric] for row in (*rows, *history)]
    for line in (t for t in figure.data if "lines" in t.mode and t.visible != "legendonly"):
        shown += [y for x, y in zip(line.x, line.y, strict=True) if x <= 1.3 * right]
    return figure.update_layout(
        xaxis_range=[0, right], yaxis_range=[min(shown) - 1, max(shown) + 1]
    )


def _add_curves(
    figure: go.Figure, result: Result, history: Sequence[Mapping[str, Any]], metric: str, name: str
) -> None:
    """A run of several rate points: its curve now, and faintly those of the last inferences."""
    *earlier, _ = dict.fromkeys(point["step"] for point in history)
    for step in earlier[-_EARLIER_CURVES:]:
        points = [point for point in history if point["step"] == step]
        figure.add_scatter(
            x=[point["bpp"] for point in points], y=[point[metric] for point in points],
            name=f"at step {step}", mode="lines", opacity=0.4,
            line={"color": _OURS, "dash": "dot", "width": 1},
        )  # fmt: skip
    figure.add_scatter(
        x=result["results"]["bpp"], y=result["results"][metric], name=name,
        text=[f"level {point.get('level', n)}" for n, point in enumerate(result["points"])],
        mode="lines+markers", line={"color": _OURS}, marker={"symbol": "diamond", "size": 9},
    )  # fmt: skip


def rate_by_channel(bpp: Mapping[str, Tensor], images: int) -> go.Figure:
    title = f"Rate by channel, over {images} images"
    figure = _figure(title, "channel, dearest first", "bits per pixel")
    for name, rates in bpp.items():
        values, channels = rates.sort(descending=True)
        labels = [f"channel {channel}" for channel in channels.tolist()]
        figure.add_bar(y=values.tolist(), hovertext=labels, name=html.escape(name))
    return figure.update_layout(showlegend=True)


@torch.no_grad()
def densities(name: str, bottleneck: Any, count: int = 16) -> go.Figure:
    """The probability that the bottleneck gives each value, for its widest channels."""
    quantiles = bottleneck.quantiles[:, 0]
    reach = float((quantiles[:, 2] - quantiles[:, 0]).max().clamp(4, 400)) / 2
    values = quantiles[:, 1:2] + torch.linspace(-reach, reach, 801, device=quantiles.device)
    likelihood = bottleneck._likelihood(values[:, None])
    mass = (likelihood[0] if isinstance(likelihood, tuple) else likelihood)[:, 0]
    figure = _figure(f"Densities of {name}", "latent value", "probability of a unit bin")
    for channel in mass.amax(1).argsort()[:count].tolist():
        kept = mass[channel] > 1e-4
        x, y = values[channel, kept].tolist(), mass[channel, kept].tolist()
        figure.add_scatter(x=x, y=y, mode="lines", name=f"channel {channel}")
    return figure
