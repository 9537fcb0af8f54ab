"""Named extensions, and the optional hooks that they may have beside Catalyst's events."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from catalyst import dl
from catalyst.core.misc import callback_isinstance

from compressai_runner.support.errors import InputError, suggest

# Each hook, and the value that it can ask for besides `runner`, `memo` and other extensions.
HOOKS: dict[str, str | None] = {
    "on_reset": None,
    "on_resume": None,
    "on_rollback": None,
    "on_new_data": "loader_key",
    "before_run": None,
    "after_run": None,
    "before_step": None,
    "after_step": None,
    "after_loader": None,
    "should_break": None,
    "should_continue": "batch",
    "input_proc": "batch",
    "batch_context": "batch",
    "output_proc": "output",
    "before_evaluation": None,
    "after_load_weights": None,
    "on_checkpoint": "checkpoint",
    "after_checkpoint": "path",
}
EVENTS = [name for name in vars(dl.ICallback) if name.startswith("on_")]

_Call = Callable[[Any], Any]


class Extensions:
    """Holds a runner's callbacks and extensions by name, and calls their hooks in order.

    A hook's arguments are resolved when the set of extensions changes, not at each call. `runner`
    is only passed on to the hooks that ask for it.
    """

    def __init__(self, runner: object, memo: dict[str, Any]) -> None:
        self._shared = {"runner": runner, "memo": memo}
        self.named: dict[Any, Any] = {}
        self._calls: dict[str, list[_Call]] = {hook: [] for hook in (*HOOKS, *EVENTS)}

    def replace(self, extensions: Mapping[Any, Any]) -> None:
        """Use these extensions from now on. If one of them is wrong, nothing changes."""
        ordered = sorted(extensions.items(), key=lambda item: _order(item[1]))
        calls: dict[str, list[_Call]] = {hook: [] for hook in self._calls}
        for name, extension in ordered:
            present = [hook for hook in calls if hasattr(extension, hook)]
            if not present and not hasattr(extension, "state_dict"):
                hooks = ", ".join(HOOKS)
                raise InputError(
                    f"it has no Catalyst event, nor one of: {hooks}.", f"callbacks.{name}"
                )
            for hook in present:
                method = getattr(extension, hook)
                is_event = hook in EVENTS
                calls[hook].append(
                    method if is_event else self._bind(name, hook, method, extensions)
                )
        self.named, self._calls = dict(ordered), calls

    def _bind(self, name: Any, hook: str, method: Any, extensions: Mapping[Any, Any]) -> _Call:
        available = {str(key): value for key, value in extensions.items()} | self._shared
        own = HOOKS[hook]
        fixed, wants_own = {}, False
        for argument, parameter in inspect.signature(method).parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if argument == own:
                wants_own = True
            elif argument in available:
                fixed[argument] = available[argument]
            elif parameter.default is parameter.empty and not variadic:
                cure = suggest(argument, [*available, *([own] if own else [])])
                raise InputError(
                    f"{hook} asks for '{argument}', which is not there. {cure}", f"callbacks.{name}"
                )
        if own and wants_own:
            return lambda value: method(**fixed, **{own: value})
        return lambda value: method(**fixed)

    def check(self, extension: Any) -> None:
        """Let one of our own callbacks check its settings against the run."""
        if hasattr(extension, "check_settings"):
            extension.check_settings(self._shared["runner"])

    def has(self, hook: str) -> bool:
        """Return whether any extension has this hook."""
        return bool(self._calls[hook])

    def include(self, *kinds: type) -> bool:
        """Return whether there is a callback of one of these classes, wrapped or not."""
        return any(callback_isinstance(each, kinds) for each in self.named.values())

    def call(self, hook: str, value: Any = None) -> list[Any]:
        """Call a hook or Catalyst event on each extension that has it, and return the results."""
        return [call(value) for call in self._calls[hook]]

    def pipe(self, hook: str, value: Any) -> Any:
        """Pass `value` through each hook in turn. One that returns None leaves it as it is."""
        for call in self._calls[hook]:
            result = call(value)
            value = value if result is None else result
        return value

    @contextlib.contextmanager
    def around(self, batch: Any) -> Iterator[None]:
        """Run the block inside the context managers that the `batch_context` hooks return."""
        with contextlib.ExitStack() as stack:
            for context in self.call("batch_context", batch):
                stack.enter_context(context)
            yield


@dataclass(frozen=True)
class Events:
    """All that the loop calls of the runner, whose methods a user may have overridden."""

    extensions: Extensions
    #: Calls one of Catalyst's events, on the runner and on the callbacks.
    fire: Callable[[str], None]
    handle_batch: Callable[[Any], Any]
    #: Calls `train_end` or its like, by that name, with a loader's outputs.
    handle_outputs: Callable[[str, list[Any]], Any]
    #: Gives the metrics of the loader that has just run, other than the meters' means.
    score_loader: Callable[[], dict[str, float]]
    log_metrics: Callable[[Mapping[str, Any], str], None]


def _order(extension: Any) -> int:
    return getattr(extension, "order", dl.CallbackOrder.External)
