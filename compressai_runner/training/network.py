"""Chooses the network interface by which gloo reaches other nodes.

gloo listens at whatever the host's name resolves to, which on Debian and in many containers is
loopback (github.com/pytorch/pytorch/issues/68726). NCCL goes by the interfaces' names instead, as
its manual says under NCCL_SOCKET_IFNAME.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

import psutil

from compressai_runner.support.errors import RunError, describe

_VARIABLE = "GLOO_SOCKET_IFNAME"
_NCCL_PREFERS = ("ib", "^docker,lo,virbr", "docker")


@contextlib.contextmanager
def connecting_nodes(uses_nccl: bool) -> Iterator[None]:
    """Have the gloo groups that the block makes connect as NCCL would, or say why they cannot."""
    ranks = os.environ.get("WORLD_SIZE")
    if os.environ.get("LOCAL_WORLD_SIZE", ranks) == ranks:  # one node
        yield
        return
    names = _interfaces()
    if (uses_nccl or not _has_reachable_name()) and (name := interface_of_nccl(names)):
        os.environ.setdefault(_VARIABLE, name)
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"the nodes could not connect by {os.environ.get(_VARIABLE, 'their host names')} "
            f"({describe(error)}). On each node, set {_VARIABLE} to the interface that reaches the "
            f"others. This one has {', '.join(names)}."
        ) from error


def interface_of_nccl(names: list[str]) -> str | None:
    """Return the interface that NCCL would take, of these."""
    chosen = os.environ.get("NCCL_SOCKET_IFNAME")
    for rule in [chosen] if chosen else _NCCL_PREFERS:
        words = tuple(rule.lstrip("^=").split(","))
        for name in names:
            is_listed = name in words if "=" in rule else name.startswith(words)
            if is_listed != rule.startswith("^"):
                return name
    return None


def _interfaces() -> list[str]:
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    return [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in up and any(each.family != psutil.AF_LINK for each in addresses)
    ]


def _has_reachable_name() -> bool:
    """Return whether the host's name resolves to an address of its own, other than loopback."""
    try:
        address = socket.gethostbyname(socket.gethostname())
        socket.create_server((address, 0)).close()
    except OSError:
        return False
    return not address.startswith("127.")
