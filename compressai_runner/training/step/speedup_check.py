"""Compares each speed-up with the step without it, on the run's own device, weights and batch.

It starts from the plain step and adds one speed-up at a time. No pass here trains, or leaves any
other trace. Graphs are checked where they are replayed, in `replay.py`.
"""

import contextlib
import gc
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compressai_runner.models.entropy import is_a
from compressai_runner.models.reentrant import gradients_dropped
from compressai_runner.models.restoring import restored
from compressai_runner.support import rng
from compressai_runner.support.errors import InputError, describe, is_out_of_memory
from compressai_runner.support.tf32 import without_tf32
from compressai_runner.training.batches import batch_size, take
from compressai_runner.training.step import distance
from compressai_runner.training.step.distance import Distance, Finding, Tolerance
from compressai_runner.training.step.passes import Passes
from compressai_runner.training.step.same_noise import SameNoise
from compressai_runner.training.step.speedups import Speedups

#: The speed-ups, in the order of checking. Fast layers go first, to be compared in float32.
CHECKED = ("fast_layers", "precision", "compile")
# A difference in the last bit can flip a rounding or a ReLU, and so change a gradient by chance.
# A real fault persists, so a failed comparison is repeated with slightly moved weights.
_ATTEMPTS = 3
_NUDGE = 2**-8  # the most that rounding to bf16 moves a number
_FP16_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0, 2.0**-4, 2.0**-8)
_NO_MEMORY = "it cannot be checked, since the plain step does not fit in memory"
_NOT_REPEATABLE = (
    "it cannot be checked, since the plain step differs from itself: {}. Draw random numbers from "
    "torch's own generator, and keep what changes in a buffer"
)


@dataclass
class Verdict:
    """The speed-ups that a run may use, and what the check found for each, by `engine` key."""

    speedups: Speedups
    findings: dict[str, Finding] = field(default_factory=dict)


def check_speedups(
    passes: Passes, parameters: list[Tensor], batch: Any, wanted: Speedups, fixed: Collection[str]
) -> Verdict | None:
    """Return which `wanted` speed-ups may be used. Those in `fixed` stay even if they differ.

    Returns None if the plain step is not finite on this batch, which leaves nothing to compare.
    """
    while True:
        try:
            return _Check(passes, parameters, batch, fixed).run(wanted)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # The plain step needs more memory than the fast one, for which the batch was chosen.
        gc.collect()
        if passes.engine.any_rank(batch_size(batch) < 2):
            return _unchecked(wanted, fixed)
        batch = take(batch, slice(batch_size(batch) // 2))


def _unchecked(wanted: Speedups, fixed: Collection[str]) -> Verdict:
    """Return the verdict for when the plain step does not fit in memory even with one sample.

    The speed-ups that save memory stay on, since the run could not train without them.
    """
    findings = {key: Finding(_NO_MEMORY) for key in CHECKED if wanted.uses(key)}
    return Verdict(wanted if "compile" in fixed else wanted.without("compile"), findings)


@dataclass(frozen=True)
class _Outcome:
    """The loss and the gradients of one forward and backward pass."""

    loss: Tensor
    gradients: distance.Named

    def is_finite(self) -> bool:
        tensors = [self.loss, *(gradient for _, gradient in self.gradients)]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())

    def distance_from(self, other: "_Outcome") -> Distance:
        layers = distance.relative_errors(self.gradients, other.gradients)
        return Distance(distance.largest_error([self.loss], [other.loss]), layers)


class _Check:
    """Compares the speed-ups on one batch, and caches the outcome of each pass."""

    def __init__(
        self, passes: Passes, parameters: list[Tensor], batch: Any, fixed: Collection[str]
    ) -> None:
        self.passes, self.engine = passes, passes.engine
        self.parameters, self.batch, self.fixed = parameters, batch, fixed
        self._outcomes: dict[tuple[Speedups, int, bool], _Outcome] = {}
        self._plain = Speedups()
        self._repeatable = True

    def run(self, wanted: Speedups) -> Verdict | None:
        """Add the wanted speed-ups one at a time, and keep those that match or are fixed."""
        if replace(wanted, graph=False) == self._plain:
            return Verdict(wanted)
        verdict = Verdict(self._plain)
        try:
            self._outcome(self._plain)
        except Exception as error:  # some kernels, such as flash attention, take only half
            if wanted.precision == "fp32" or _is_fatal(error):
                raise
            verdict.speedups = self._plain = Speedups(wanted.precision)
            verdict.findings["precision"] = Finding(f"float32 fails: {describe(error)}")
        if self.engine.any_rank(not self._outcome(self._plain).is_finite()):
            return None
        for key in CHECKED:
            if getattr(wanted, key) != getattr(verdict.speedups, key):
                self._add(verdict, key, getattr(wanted, key))
        if wanted.graph and not self._repeatable:
            problems = (each.problem for each in verdict.findings.values() if each.problem)
            verdict.findings["graph"] = Finding(next(problems))
        verdict.speedups = replace(verdict.speedups, graph=wanted.graph)
        return verdict

    def _add(self, verdict: Verdict, key: str, value: Any) -> None:
        """Compare the step with this speed-up to the one without, and note the result."""
        without = verdict.speedups
        candidate = replace(without, **{key: value})
        try:
            verdict.findings[key] = finding = self._compare(candidate, without)
        except Exception as error:
            is_named = key == "precision" and self.engine.config.precision != "auto"
            if _is_fatal(error) or (is_named and not without.fast_layers):
                raise
            failure = Finding(describe(getattr(error, "inner_exception", error)))
            verdict.findings["fast_layers" if is_named else key] = failure
            if is_named:  # it is never dropped, so see whether the fast layers are to blame
                verdict.speedups = without.without("fast_layers")
                self._add(verdict, key, value)
            return
        if not finding.problem or key in self.fixed:
            verdict.speedups = candidate

    def _compare(self, candidate: Speedups, without: Speedups) -> Finding:
        # Compiled code cannot run under SameNoise, and a change of TF32 would compile it again. So
        # it is compared exactly as it will train, and may differ as much as rounding makes it.
        as_in_training = candidate.compile
        tolerance = self._tolerance(candidate, without)
        first: Finding | None = None
        for attempt in range(_ATTEMPTS):
            expected = self._outcome(without, attempt, as_in_training)
            found = self._outcome(candidate, attempt, as_in_training).distance_from(expected)
            ranks = self.engine.from_all_ranks(Finding(tolerance.excess(found), found, tolerance))
            finding: Finding = next((each for each in ranks if each.problem), ranks[0])
            if not finding.problem:
                return finding
            first = first or finding
        assert first
        again = self._compute(without, 0, as_in_training)
        excess = tolerance.excess(again.distance_from(self._outcome(without, 0, as_in_training)))
        if excess := next(filter(None, self.engine.from_all_ranks(excess)), None):
            self._repeatable = False
            return Finding(_NOT_REPEATABLE.format(excess))
        return replace(first, problem=f"against the plain step, {first.problem}")

    def _tolerance(self, candidate: Speedups, without: Speedups) -> Tolerance:
        """Return the allowed error: a fixed part, plus what rounding does to this step.

        Near a minimum, the gradient is a small difference of large terms. Rounding the weights to
        bf16 can then double a layer's, and yet the model trains as well.
        """
        if candidate.precision == "fp32" and not candidate.compile:
            return distance.FLOAT32
        plain = [self._outcome(self._plain, attempt) for attempt in range(_ATTEMPTS)]
        if not candidate.compile or self._plain.precision != "fp32":
            nudged = [outcome.distance_from(plain[0]) for outcome in plain[1:]]
            return replace(distance.HALF, rounding=Distance.largest(nudged))
        rounded = [
            self._compute(without, attempt, as_in_training=False, tf32=True).distance_from(outcome)
            for attempt, outcome in enumerate(plain)
        ]
        return replace(distance.FLOAT32, rounding=Distance.largest(rounded))

    def _outcome(
        self, speedups: Speedups, attempt: int = 0, as_in_training: bool = False
    ) -> _Outcome:
        key = speedups, attempt, as_in_training
        if key not in self._outcomes:
            self._outcomes[key] = self._compute(*key)
        return self._outcomes[key]

    def _compute(
        self, speedups: Speedups, attempt: int, as_in_training: bool, tf32: bool = False
    ) -> _Outcome:
        """Run one pass. fp16 gets the largest loss scale that does not overflow, as in training."""
        self.passes.use(speedups)
        for scale in _FP16_SCALES if speedups.precision == "fp16" else (1.0,):
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._failing_together())
                stack.enter_context(restored(self.passes.owners))
                stack.enter_context(rng.preserved(self.engine.device))
                if not as_in_training:
                    stack.enter_context(SameNoise())
                if not as_in_training and not tf32:
                    stack.enter_context(without_tf32())
                outcome = self._pass(attempt, scale)
            if not self.engine.any_rank(not outcome.is_finite()):
                break
        return outcome

    def _pass(self, attempt: int, scale: float) -> _Outcome:
        names = self.passes.parameter_names()
        if attempt:
            _nudge([p for p in self.parameters if p in names], attempt)
        batch = tree_map_only(Tensor, torch.clone, self.batch)
        with gradients_dropped({*names, *self.parameters}):
            metrics, _ = self.passes.run(batch, self.parameters, lambda loss: loss * scale)
            gradients = {
                p: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() / scale
                for p in self.parameters
            }
        layer: Any
        for model in self.passes.components.models.values():
            for layer in model.modules():
                # The plain layer has gradients for the weights that it then sets to zero again.
                if is_a(layer, "MaskedConv2d") and layer.weight in gradients:
                    gradients[layer.weight] *= layer.mask
        named = [(names.get(p, f"parameter {n}"), g) for n, (p, g) in enumerate(gradients.items())]
        return _Outcome(metrics["loss"], named)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Raise on all ranks if the block fails on one, so that all go on to the same next pass."""
        try:
            yield
        except Exception as error:
            self.engine.from_all_ranks((is_out_of_memory(error), describe(error)))
            raise
        for memory, message in filter(None, self.engine.from_all_ranks(None)):
            raise (MemoryError if memory else RuntimeError)(f"on another rank: {message}")


@torch.no_grad()
def _nudge(parameters: list[Tensor], seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
        parameter.mul_(1 + _NUDGE * noise)


def _is_fatal(error: Exception) -> bool:
    """Return whether an error is one that dropping a speed-up would not cure."""
    return is_out_of_memory(error) or isinstance(error, InputError)
