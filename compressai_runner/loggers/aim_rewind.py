"""Removes the later steps of an Aim run's sequences, which Aim has no method for."""

import math
from typing import Any

# Texts record how each attempt started, and the log's steps are its lines.
_KEPT = ("aim.text", "aim.log_line", "aim.log_record")


def drop_after(run: Any, step: int) -> None:
    """Remove the metrics, images, figures and histograms that `run` has after this step."""
    sequences = run._tracker.sequence_infos  # noqa: SLF001 (Aim has no public way)
    for (context, name), sequence in list(sequences.items()):
        if not sequence.initialized or sequence.count <= step + 1 or sequence.dtype in _KEPT:
            continue
        is_metric = sequence.step_view is not None  # only a metric's keys are not its steps
        views = [sequence.val_view, sequence.epoch_view, sequence.time_view]
        if is_metric:
            steps = dict(sequence.step_view.items())
            views.append(sequence.step_view)
        else:
            steps = {key: key for key, _ in sequence.time_view.items()}
        for key in [key for key in steps if steps[key] > step]:
            del steps[key]
            for view in views:
                del view.tree[key]
        if not steps:
            del sequences[context, name]
            _forget(run, context, name, sequence.dtype)
            continue
        last = max(steps, key=steps.__getitem__)
        summary = {"last_step": steps[last]}
        if is_metric:  # the runs table shows these
            values = dict(sequence.val_view.items())
            numbers = [value for value in values.values() if not math.isnan(value)]
            sequence.min = min(numbers, default=math.inf)
            sequence.max = max(numbers, default=-math.inf)
            summary |= {"last": values[last], "min": sequence.min, "max": sequence.max}
        for key, value in summary.items():
            run.meta_run_tree["traces", context, name, key] = value
        sequence.count = steps[last] + 1


def _forget(run: Any, context: int, name: str, dtype: str) -> None:
    from aim.sdk.sequences.sequence_type_map import SEQUENCE_TYPE_MAP

    del run.meta_run_tree["traces", context, name]
    del run.meta_run_tree["typed_traces", SEQUENCE_TYPE_MAP.get(dtype, "sequence"), context, name]
