"""What a reader of a curve must be told beside its figures, on the console and in every table."""

from collections.abc import Iterable, Iterator

from compressai_runner.curves import exact
from compressai_runner.curves.result import Result
from compressai_runner.support.console import listed


def remarks(curves: Iterable[Result]) -> list[str]:
    """Return each sentence once: what is left out of these curves, and what flatters them."""
    return list(dict.fromkeys(sentence for curve in curves for sentence in _of(curve)))


def _of(curve: Result) -> Iterator[str]:
    points = [point for each in curve.seeds or [curve] for point in each.points]
    yield from (note for each in (curve, *curve.seeds) for note in each.notes)
    if counted := exact.note(curve):
        yield counted
    if edited := sorted({str(file) for p in points for file in p.settings.get("edited_code", ())}):
        yield f"{curve.name} is scored with other code than trained it, in {listed(edited)}."
    if seen := sorted({str(name) for p in points for name in p.settings.get("trained_on") or ()}):
        yield (
            f"{curve.name} was trained on {len(seen)} of the {curve.images.counted} that score it "
            f"({listed(seen, 3)}), which flatters it."
        )
