"""Makes compiled code draw its random numbers in the order in which Python would.

Otherwise the compiler may swap two draws, and the step could not be compared with the plain one.
torch 2.14 keeps the order by itself; torch 2.11 swaps the noise of a hyperprior's two latents.
"""

import itertools
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.fx_passes import post_grad
from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering
from torch.utils._ordered_set import OrderedSet


def eager_random_numbers() -> dict[str, Any]:
    """Return the compiler settings under which compiled and eager code draw the same numbers."""
    is_built_in = hasattr(post_grad, "_chain_random_ops_for_ordering")
    ordering = {} if is_built_in else {"post_grad_custom_post_pass": _EachDrawAfterTheLast()}
    return {"fallback_random": True, **ordering}


class _EachDrawAfterTheLast(CustomGraphPass):
    """A compiler pass that makes each random operation depend on the one before it."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        seeded = torch.Tag.nondeterministic_seeded
        draws = [node for node in graph.nodes if seeded in getattr(node.target, "tags", ())]
        waits = {later: OrderedSet([earlier]) for earlier, later in itertools.pairwise(draws)}
        preserve_node_ordering(graph, waits)

    def uuid(self) -> bytes:
        """Return this pass's key in the compiler's cache."""
        return get_hash_for_files((__file__,))
