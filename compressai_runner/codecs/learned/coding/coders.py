"""The three ways to run a model's `compress` and `decompress`. See docs/evaluate/bundles.md."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import torch
from compressai.entropy_models import GaussianConditional
from torch import Tensor, nn

from compressai_runner.codecs.learned.coding import arithmetic
from compressai_runner.codecs.learned.coding.float64 import Float64, State
from compressai_runner.codecs.learned.coding.margin import Margin
from compressai_runner.codecs.learned.coding.transforms import (
    Calls,
    Transform,
    found_transforms,
    hyper_analyses,
    named_transforms,
    wrapped,
)
from compressai_runner.codecs.learned.coding.wavefront import Loop, by_fronts, serial_loops
from compressai_runner.codecs.learned.formats.container import Scheme
from compressai_runner.codecs.learned.formats.findings import Parts
from compressai_runner.config.schema import Word
from compressai_runner.config.signatures import convert
from compressai_runner.models.entropy import entropy_models
from compressai_runner.models.speed import layout
from compressai_runner.models.weights.architectures import is_tested
from compressai_runner.support.errors import describe, is_out_of_memory
from compressai_runner.support.patching import patched

#: `fast` is float32, `portable` is float64, and `own` is the model's code with nothing replaced.
CoderName = Annotated[Literal["fast", "portable", "own"], Word]
# A smaller image takes too little time for the layout to matter.
_FEW_PIXELS = 2**17
#: The bytes that a trial took, and its decoded pixels.
Outcome = tuple[int, Tensor]


def coder_named(name: str | None) -> str | None:
    """Check the name of a coder that a user has given, and return its usual spelling."""
    return None if name is None else convert(name, CoderName, "coder")


class CodingPath:
    """The parts of a model that a coder treats specially: its transforms and its serial loops.

    `state` is the model's before it ran. `shared` are transforms by name that both sides run, so
    that probabilities may depend on them. They keep all threads, as files of version 2 had them,
    but get neither float32 nor tiles.
    """

    def __init__(
        self,
        model: nn.Module,
        state: State,
        transforms: Sequence[Transform],
        loops: Sequence[Loop] = (),
        shared: Sequence[Transform] = (),
    ) -> None:
        self.model, self.loops = model, loops
        self._state, self._one_sided, self._shared = state, transforms, shared
        layers = {layer for each in named_transforms(model) for layer in [*each.modules()][1:]}
        in_layers = {each.is_synthesis for each in transforms if each.module in layers}
        #: Those that tiles and a search may take for the whole way between pixels and latents.
        self.transforms = [each for each in transforms if each.is_synthesis not in in_layers]
        #: Whether the transforms take in the work at the image's own size, on both sides.
        self.has_both_sides = len({each.is_synthesis for each in self.transforms}) == 2
        self._float64 = Float64(state, transforms)
        self._blocks = [
            t for t in self.transforms if t.method == "forward" and layout.is_block(t.module)
        ]

    @classmethod
    def of_parts(cls, model: nn.Module, state: State, parts: Parts) -> "CodingPath":
        """Make the path whose `parts` are these. Raise AttributeError if the model lacks one."""
        transforms, shared = (
            [Transform(model.get_submodule(name), side) for name, side in named.items()]
            for named in (parts.transforms, parts.shared)
        )
        serial = [*map(model.get_submodule, parts.loops)]
        loops = [loop for loop in serial_loops(model) if loop.module in serial]
        return cls(model, state, transforms, loops, shared)

    def with_exact_pictures(self) -> "CodingPath":
        """Return a path whose transforms are only the encoder's, for pictures that feed a state."""
        analyses = [each for each in self._one_sided if not each.is_synthesis]
        return CodingPath(self.model, self._state, analyses, self.loops)

    def parts(self) -> Parts:
        names = {module: name for name, module in self.model.named_modules()}
        return Parts(
            transforms={names[each.module]: each.is_synthesis for each in self._one_sided},
            shared={names[each.module]: each.is_synthesis for each in self._shared},
            loops=[names[loop.module] for loop in self.loops],
        )

    def in_channels_last(
        self, is_wanted: bool, size: tuple[int, int]
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the transforms of a large image have the CPU's faster layout.

        That wins back the time which float64 costs. It changes their last bits, so a float32 coder,
        whose strings are CompressAI's, does without it.
        """
        gains = is_wanted and math.prod(size) >= _FEW_PIXELS
        return wrapped(self._blocks if gains else (), _in_channels_last)

    @contextlib.contextmanager
    def running(self, scheme: Scheme, margin: Margin, shortcuts: bool) -> Iterator[None]:
        """Set the model up for a file of this scheme. Shortcuts change its time, and no bit."""
        with contextlib.ExitStack() as stack:
            if shortcuts:
                stack.enter_context(_table_shortcuts(self.model))
            if scheme.fronts:
                stack.enter_context(by_fronts(self.loops))
            if scheme.float64:
                stack.enter_context(margin.on_tables(self.model))
                stack.enter_context(self._float64.running(margin.round))
            else:
                stack.enter_context(arithmetic.on_one_thread(but=[*self._one_sided, *self._shared]))
            yield


def _in_channels_last(transform: Transform, run: Callable[..., Any], x: Tensor) -> Tensor:
    return layout.block(transform.module, x) if x.is_cpu else run(x)


def find_path(
    model: nn.Module, state: State, size: tuple[int, int], round_trip: Callable[..., Outcome]
) -> CodingPath:
    """Find a model's transforms and serial loops, by trials unless its architecture is tested.

    `round_trip(encoding, decoding)` codes an image of `size`, with each side inside its context.
    """
    transforms, loops = named_transforms(model), serial_loops(model)
    if is_tested(type(model)):
        return CodingPath(model, state, [*transforms, *hyper_analyses(model)], loops)
    methods = [(loop.module, name) for loop in loops for name in loop.replacements]
    encoder, decoder = (Calls(model, size, methods) for _ in range(2))
    try:
        usual = round_trip(encoder.watching(), decoder.watching())
    except Exception:  # the model takes no small image, or a real one will show the same fault
        return CodingPath(model, state, transforms)
    # A subclass may inherit a loop, and yet have its own code for one direction, or layers that
    # take only one position at a time.
    used = encoder.methods | decoder.methods
    loops = [loop for loop in loops if all((loop.module, n) in used for n in loop.replacements)]
    if loops and trial_fault(usual, lambda: round_trip(by_fronts(loops), by_fronts(loops))):
        loops = []
    shared = [each for each in transforms if each.module in encoder.ran & decoder.ran]
    found = [each for each in found_transforms(model, encoder, decoder) if each not in shared]
    inside = {module for each in found for module in each.modules()}
    found += [each for each in hyper_analyses(model) if each.module not in decoder.ran | inside]
    return CodingPath(model, state, found, loops, shared)


def trial_fault(usual: Outcome, round_trip: Callable[[], Outcome]) -> str | None:
    """Say how another way to code a trial fails, or differs from the `usual` by over a little."""
    try:
        size, pixels = round_trip()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return describe(error.__cause__ or error).rstrip(".")
    if abs(size - usual[0]) > 0.02 * usual[0] + 16:
        return f"a trial takes {size:,} bytes in place of {usual[0]:,}"
    levels = (pixels - usual[1]).abs().mean().item()
    return f"a trial's picture changes by {levels:.1f} levels" if levels > 2 else None


@contextlib.contextmanager
def _table_shortcuts(model: nn.Module) -> Iterator[None]:
    """List each table once, and find a scale's table by bisection instead of 63 comparisons."""
    with contextlib.ExitStack() as undo:
        for module in entropy_models(model).values():
            if isinstance(table := getattr(module, "_quantized_cdf", None), Tensor):
                undo.enter_context(patched(table, "tolist", functools.cache(table.tolist)))
            build: Callable[..., Any] | None = getattr(module, "build_indexes", None)
            is_stock = getattr(build, "__func__", None) is GaussianConditional.build_indexes
            if is_stock and (module.scale_table.diff() > 0).all():
                bisecting = functools.partial(_indexes, module)
                undo.enter_context(patched(module, "build_indexes", bisecting))
        yield


def _indexes(module: Any, scales: Tensor) -> Tensor:
    scales = module.lower_bound_scale(scales).contiguous()
    return torch.bucketize(scales, module.scale_table[:-1], out_int32=True)
