"""Plotly figures of a model's latents. They hold lists, because Aim draws arrays blank."""

import html
from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go
import torch
from torch import Tensor


def _figure(title: str, x: str, y: str) -> go.Figure:
    figure = go.Figure(layout={"template": "none", "margin": {"t": 50, "r": 20}})
    return figure.update_layout(title=html.escape(title), xaxis_title=x, yaxis_title=y)


def rate_by_channel(bpp: Mapping[str, Tensor], images: int) -> go.Figure:
    """Plot the bits per pixel of each latent's channels as bars, costliest first."""
    title = f"Rate by channel, over {images} images"
    figure = _figure(title, "channel, costliest first", "bits per pixel")
    for name, rates in bpp.items():
        values, channels = rates.sort(descending=True)
        labels = [f"channel {channel}" for channel in channels.tolist()]
        figure.add_bar(y=values.tolist(), hovertext=labels, name=html.escape(name))
    return figure.update_layout(showlegend=True)


@torch.no_grad()
def densities(name: str, bottleneck: Any, count: int = 16) -> go.Figure:
    """Plot the probability that an entropy bottleneck gives each value, in its widest channels."""
    quantiles = bottleneck.quantiles[:, 0]
    reach = float((quantiles[:, 2] - quantiles[:, 0]).max().clamp(4, 400)) / 2
    values = quantiles[:, 1:2] + torch.linspace(-reach, reach, 801, device=quantiles.device)
    likelihood = bottleneck._likelihood(values[:, None])  # noqa: SLF001 - `forward` quantises
    mass = (likelihood[0] if isinstance(likelihood, tuple) else likelihood)[:, 0]
    figure = _figure(f"Densities of {name}", "latent value", "probability of a unit bin")
    for channel in mass.amax(1).argsort()[:count].tolist():
        kept = mass[channel] > 1e-4
        x, y = values[channel, kept].tolist(), mass[channel, kept].tolist()
        figure.add_scatter(x=x, y=y, mode="lines", name=f"channel {channel}")
    return figure
