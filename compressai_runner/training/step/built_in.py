"""The built-in training step, with each speed-up that computes what the plain step does.

It has two halves: the gradients of one batch, and the update. Each is a graph of its own, so
accumulation is several replays of the first, and ranks average their gradients between the two.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from compressai_runner.models.reentrant import gradients_dropped
from compressai_runner.optim.stepping import held
from compressai_runner.support.allocator import keep_freed_memory
from compressai_runner.support.console import say, warn
from compressai_runner.support.devices import device_name
from compressai_runner.support.errors import describe
from compressai_runner.training.components import Components
from compressai_runner.training.hooks import Extensions
from compressai_runner.training.state import RunState
from compressai_runner.training.step.cuda_graph import CudaGraphs
from compressai_runner.training.step.distance import Finding
from compressai_runner.training.step.passes import Metrics, Passes
from compressai_runner.training.step.replay import Replayed
from compressai_runner.training.step.replayed_update import ReplayedUpdate, addresses
from compressai_runner.training.step.speedup_check import CHECKED, Verdict, check_speedups
from compressai_runner.training.step.speedups import choose_speedups, named_speedups

#: A check costs one step without the graph. It falls on the step after an epoch of the usual
#: length, where callbacks make their changes and the host has just waited for the device anyway.
STEPS_BETWEEN_REPLAY_CHECKS = 1000

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_NAMES = {"fast_layers": "fast layers", "precision": "half precision", "compile": "compiling"}
_DROPPED = {"fast_layers": "no fast layers", "precision": "float32", "compile": "not compiled"}


class Step:
    """Trains on `task.loss`. Its first call checks the speed-ups, and drops those that differ.

    Args:
        state: Where the run stands.
        components: Its models and optimisers, and the task whose `loss` is minimised.
        extensions: Its callbacks, whose `batch_context` a graph would skip.
        batches: The run's length, if it is known.
        earlier: The `record` that a resumed run left in its checkpoint.
    """

    def __init__(
        self,
        state: RunState,
        components: Components,
        extensions: Extensions,
        batches: int | None,
        earlier: Mapping[str, Any] | None,
    ) -> None:
        self._state, self._components, self._extensions = state, components, extensions
        self.engine, self.updater = components.engine, components.updater
        self.passes = Passes(components, task := components.task)
        self._names = list(self.updater.optimizers)
        self._earlier = dict(earlier or {})
        names = sorted(set(self.engine.from_all_ranks(device_name(self.engine.device))))
        self._machine = ", ".join([*names, f"torch {torch.__version__}"])
        self._kept = kept = self._unchanged_since(self._earlier)
        # A user's `train_step` may or may not call this.
        self._built_in = components.has_built_in_step and components.trains
        self.speedups = named_speedups(self.engine)
        if self.updater.wrappers:  # the check's extra passes would put the wrappers out of step
            self._kept = {}
        elif self._built_in:
            self.speedups = choose_speedups(self.engine, batches, kept)
        #: By `engine` key, for the speed-ups that were checked. None before the check.
        self.findings: dict[str, dict[str, Any]] | None = None
        graphs = self._graphs()
        self.replayed_update = ReplayedUpdate(self.updater, graphs) if graphs else None
        self.replayed_gradients = Replayed(
            "the forward and backward pass",
            self._forward_and_backward,
            self._graphs(),
            roots=lambda: {"model": components.model, "task": task},
            settings=self._settings,
            obstacle=self._obstacle,
            writes=self._named_gradients,
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Apply the speed-ups to the models inside the block, and free the graphs at its end."""
        if self.speedups.fast_layers and self.engine.device.type == "cpu":
            keep_freed_memory()
        try:
            self.passes.use(self.speedups.without("compile"))
            yield
        finally:
            self.passes.close()
            for half in self._halves().values():
                half.release()
        if self.replayed_update:
            for optimizer in self.updater.optimizers.values():
                optimizer.zero_grad()

    def __call__(self, batch: Any) -> Metrics:
        if self.findings is None:
            self._check(self.passes.task.excerpt(batch))
        return self.passes.task.train_on(batch, self._update)

    def _update(self, batch: Any, is_usual: bool) -> Metrics:
        if not is_usual:
            # A graph's gradients stay as zeros, with which an optimiser would move unused weights.
            with gradients_dropped(held(self.updater.optimizers.values())):
                metrics, finite = self._forward_and_backward(batch)
                self.engine.note_loss(finite)
                self.updater.apply(self._names)
            return metrics
        recheck = self._state.step % STEPS_BETWEEN_REPLAY_CHECKS == 1
        if self.findings is None:  # still unchecked, since this batch is not finite
            metrics, finite = self._forward_and_backward(batch)
        else:
            metrics, finite = self._compute_gradients(batch, recheck)
        self.engine.note_loss(finite)
        replay = self.replayed_update
        update = functools.partial(replay, recheck=recheck) if replay else None
        self.updater.apply(self._names, update)
        return metrics

    def record(self) -> dict[str, Any]:
        """Return which speed-ups are in use and why, as `engine` in run.json and checkpoints."""
        if self.findings is None:
            return {"engine": self._earlier} if self._earlier else {}
        halves = self._halves() if self.speedups.graph else {}
        in_use = {"update_graph": False} | {k: bool(half.graphs) for k, half in halves.items()}
        checks = {key: half.finding.as_record() for key, half in halves.items()}
        record = {
            **asdict(self.speedups),
            **in_use,
            "checks": self.findings | checks,
            "asked": self.engine.config.model_dump(exclude={"device"}),
            "device": self.engine.device.type,
            "machine": self._machine,
        }
        return {"engine": record}

    # The check, at the first batch.

    def _unchanged_since(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Return a resumed run's earlier speed-ups, except those whose setting has changed."""
        if earlier.get("device") != self.engine.device.type:
            return {}
        asked = self.engine.config.model_dump()
        return {key: earlier[key] for key, then in earlier["asked"].items() if then == asked[key]}

    def _check(self, batch: Any) -> None:
        wanted = self.speedups
        # On the same machine, a resumed run keeps its speed-ups. Elsewhere they must pass again.
        fixed = set(self._kept) if self._earlier.get("machine") == self._machine else set()
        if self.engine.config.precision != "auto":
            fixed.add("precision")
        if wanted.compile:
            say("Compiling the step, which can take minutes.")
        parameters = self.updater.trained_by(self._names)
        verdict: Verdict | None = Verdict(wanted)
        if not self.updater.wrappers:
            verdict = check_speedups(self.passes, parameters, batch, wanted, fixed)
        if verdict is None and not fixed.issuperset(CHECKED):
            self.passes.use(named_speedups(self.engine).without("compile"))
            return  # this step will be skipped; the next batch gets the check
        self.speedups, findings = (verdict.speedups, verdict.findings) if verdict else (wanted, {})
        self.passes.use(self.speedups)
        before = self._earlier.get("checks", {})
        self.findings = {key: before[key] for key in CHECKED if key in before and key in self._kept}
        self.findings |= {key: findings[key].as_record() for key in CHECKED if key in findings}
        self._announce(self.findings)
        halves = self._halves() if self.speedups.graph else {}
        for key, half in halves.items():
            if problem := "graph" in fixed and before.get(key, {}).get("problem"):
                half.give_up(problem)
            elif key in findings:
                half.give_up(str(findings[key].problem))
        if self._state.folder:
            self._state.folder.note(**self.record())

    def _announce(self, findings: dict[str, dict[str, Any]]) -> None:
        matched = []
        for key, finding in findings.items():
            if not finding["problem"]:
                matched.append(_NAMES[key])
            elif not self.speedups.uses(key):
                say(f"engine: {_DROPPED[key]}: {finding['problem']}")
            else:
                why = "the run began so" if key in self._kept else "the run may not fit otherwise"
                if key == "precision" and self.engine.config.precision != "auto":
                    why = "the config names it"
                warn(f"keeping {_NAMES[key]}, since {why}, but {finding['problem']}")
        if matched:
            say(f"checked: the loss and gradients match the plain step's with {', '.join(matched)}")
        if self._built_in:
            say(f"engine: {self.speedups}")

    # The gradients.

    def _forward_and_backward(self, batch: Any) -> tuple[Metrics, Tensor]:
        return self.passes.run(batch, self.updater.trained_by(self._names), self._scaled)

    def _scaled(self, loss: Tensor) -> Tensor:
        return self.engine.grad_scaler.scale(loss / self.updater.batches_in_step)

    def _compute_gradients(self, batch: Any, recheck: bool) -> tuple[Metrics, Tensor]:
        """Compute the gradients, and fall back to uncompiled code if recompiling fails.

        A batch of another size, or a changed attribute, makes torch compile again.
        """
        try:
            return self.replayed_gradients(batch, recheck=recheck)
        except torch._dynamo.exc.TorchDynamoException as error:  # noqa: SLF001
            if not self.speedups.compile or self.findings is None:
                raise
            cause = describe(getattr(error, "inner_exception", error))
        say(f"engine: {_DROPPED['compile']}: {cause}")
        self.findings["compile"] = Finding(cause).as_record()
        self.speedups = self.speedups.without("compile")
        self.passes.use(self.speedups)
        return self.replayed_gradients(batch, recheck=recheck)

    # What the graphs need to know.

    def _graphs(self) -> CudaGraphs | None:
        return CudaGraphs(self.engine.device) if self.speedups.graph else None

    def _halves(self) -> dict[str, Replayed]:
        update = {"update_graph": self.replayed_update.replayed} if self.replayed_update else {}
        return {"graph": self.replayed_gradients, **update}

    def _named_gradients(self) -> list[tuple[str, Tensor]]:
        names = self.passes.parameter_names()
        parameters = held(self.updater.optimizers.values())
        return [(names.get(p, "a parameter"), p.grad) for p in parameters if p.grad is not None]

    def _settings(self) -> dict[str, Any]:
        parameters = held(self.updater.optimizers.values())
        return {
            "the number of batches in a step": self.updater.batches_in_step,
            "a callback's batch_context": self._extensions.has("batch_context"),
            "a parameter's hook": [_has_any(p, _TENSOR_HOOKS) for p in parameters],
            **addresses(parameters),
        }

    def _obstacle(self) -> str | None:
        """Return a reason not to use a graph if the step has a hook, which a replay would skip."""
        hooked = ["batch_context"] if self._extensions.has("batch_context") else []
        for model in self._components.models.values():
            modules, parameters = model.named_modules(), model.named_parameters()
            hooked += [n or "the model" for n, m in modules if _has_any(m, _MODULE_HOOKS)]
            hooked += [n for n, p in parameters if _has_any(p, _TENSOR_HOOKS)]
        if hooked:
            return f"there is a hook inside the step ({hooked[0]})"
        return self.passes.task.graph_obstacle


def _has_any(owner: Any, names: tuple[str, ...]) -> bool:
    return any(getattr(owner, name) for name in names)
