"""What a paper's figure hides, and how long names are fitted."""

import numpy as np
import pytest
from curve_files import foreign
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner import report
from compressai_runner.reports import paper
from compressai_runner.visuals.charts import Chart, Series, logged_table
from compressai_runner.visuals.labels import shortened, wrapped


@pytest.fixture
def drawn(monkeypatch):
    figures, savefig = [], paper.Figure.savefig
    monkeypatch.setattr(
        paper.Figure, "savefig", lambda f, *a, **k: figures.append(f) or savefig(f, *a, **k)
    )
    return figures


def hidden_points(figure):
    """How many points along the curves lie under an inset, its labels or a legend."""
    axes = figure.axes[0]
    covers = [*axes.child_axes, *figure.legends, *filter(None, [axes.get_legend()])]
    count = 0
    for line in axes.lines:
        xs = np.linspace(min(line.get_xdata()), max(line.get_xdata()), 500)
        points = axes.transData.transform(np.c_[xs, np.interp(xs, *line.get_data())])
        shown = [point for point in points if axes.bbox.contains(*point)]
        count += sum(cover.get_tightbbox().count_contains(shown) for cover in covers)
    return count


def test_an_inset_covers_no_anchor_and_enlarges_the_result_beside_the_nearest(drawn):
    report("elic", ["jpeg", "webp", "vtm"], "out", inset=(0.4, 0.5))
    (axes,) = drawn[0].axes
    (inset,) = axes.child_axes
    assert hidden_points(drawn[0]) == 0 and axes.bbox.contains(*inset.bbox.max)
    assert inset.get_ylim() == pytest.approx((33.1, 34.7), abs=0.2)  # VTM's start, ELIC's end


@pytest.mark.parametrize("inset", [None, ((0.4, 0.5), (0.4, 0.6))])
def test_where_curves_fill_the_plot_the_inset_and_the_legend_go_outside(drawn, inset):
    lines = [[(0, y), (1, y + 0.05)] for y in (0.1, 0.3, 0.5, 0.7, 0.9)]
    series = [Series(f"curve {n}", each, "#000", "circle", "solid") for n, each in enumerate(lines)]
    paper.pdf(Chart("c", "", "x", "y", series, ((0, 1), (0, 1)), inset))
    (figure,) = drawn
    assert hidden_points(figure) == 0
    assert figure.get_tightbbox().ymax <= figure.get_figheight()
    assert figure.axes[0].get_position().height * figure.get_figheight() > 2


def test_names_that_differ_only_far_from_their_start_have_distinct_labels(drawn):
    shared = ", ".join(f"model.key{n}=1" for n in range(20))
    names = [f"{shared}, model.N={n}, {shared}" for n in (128, 192)]
    report([foreign(f"{n}.json", name=name) for n, name in enumerate(names)], None, "out")
    labels = [" ".join(text.get_text().split()) for text in drawn[0].legends[0].get_texts()]
    start = "model.key0=1, model.key1=1, model.key2=1,"
    assert labels == [f"{start} … model.N={n}, … model.key19=1" for n in (192, 128)]


def test_a_name_breaks_between_words_and_else_at_a_hyphen_or_another_mark():
    assert wrapped("bmshj2018-hyperprior-vbr", 22) == ["bmshj2018-hyperprior-", "vbr"]
    assert wrapped("tuned for MS-SSIM", 14) == ["tuned for", "MS-SSIM"]
    assert wrapped("ema_decay=0.9999", 13) == ["ema_decay=", "0.9999"]


def test_a_table_for_aim_breaks_long_names_and_grows_with_their_lines():
    name, header = "groups_16_16_32_" * 7, ["Curve", "Anchor", "BD-rate", "Range"]
    rest = ["JPEG (measured)", "-10.00%", "26.43 to 36.62 dB"]
    short, long = (logged_table("", header, [[each, *rest]] * 9) for each in ("a", name))
    first, *others = (column[0].split("<br>") for column in long.data[0].cells.values)
    assert "".join(first) == name and max(map(len, first)) < 60
    assert others == [[cell] for cell in rest]
    assert long.layout.height - short.layout.height >= 9 * 15 * (len(first) - 1)


LETTERS = st.text("ab_- .=1", max_size=40)


@given(LETTERS, st.lists(LETTERS, min_size=2, max_size=5), st.integers(1, 40))
def test_shortened_names_stay_distinct_and_wrapped_ones_lose_nothing(shared, middles, limit):
    names = [shared * 9 + middle + shared * 3 for middle in middles]
    assert len(set(shortened(names))) == len(set(names))
    lines = wrapped(names[0], limit)
    assert max(map(len, lines)) <= limit
    assert "".join(lines).replace(" ", "") == names[0].replace(" ", "")
