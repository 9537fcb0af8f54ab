"""The report's one page. It holds all that it needs, Plotly included."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from compressai_runner.visuals.charts import plotly_json


def page(parts: Sequence[Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        parts=parts, plotly=get_plotlyjs(), figure=plotly_json, zip=zip
    )
