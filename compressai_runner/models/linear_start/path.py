"""Finds the convolutions that carry a picture through a model, from the graph of one call."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from compressai_runner.models.outputs import lacks, predicted_bits

# The input above which a rectifier is about the identity, by the name of its node in the graph.
_KNEES = {"Relu": 0, "LeakyRelu": 0, "Prelu": 0, "Elu": 0, "Gelu": 3, "Mish": 3, "Silu": 6}


class UnsuitedError(Exception):
    """The model cannot start as a linear transform, for the reason given."""


@dataclass(eq=False)
class Layer:
    """One call of a module that has a `weight`."""

    name: str
    module: Any
    #: The node of the graph that made its input.
    source: Node
    #: The channels of its input and of its output, and how many pixels wide a position is in each.
    channels: tuple[int, int] = (0, 0)
    scales: tuple[int, int] = (0, 0)
    #: That of a rectifier, such as ReLU, between it and the next layer of the path.
    knee: float | None = None

    @property
    def carries(self) -> bool:
        """Whether it is a convolution whose kernel can join each input to an output."""
        conv = self.module
        if not isinstance(conv, nn.Conv2d | nn.ConvTranspose2d) or hasattr(conv, "mask"):
            return False
        is_square = all(len(set(each)) == 1 for each in (conv.kernel_size, conv.stride))
        is_plain = is_square and conv.groups == 1 and conv.dilation == (1, 1)
        return is_plain and conv.kernel_size[0] >= self.padding + conv.stride[0]

    @property
    def weight(self) -> Tensor:
        """A view of the weight as (outputs, inputs, size, size)."""
        weight = self.module.weight
        return weight.transpose(0, 1) if isinstance(self.module, nn.ConvTranspose2d) else weight

    @property
    def padding(self) -> int:
        padding, size = self.module.padding, self.module.kernel_size[0]
        return {"same": (size - 1) // 2, "valid": 0}.get(padding, padding[0])


@dataclass(eq=False)
class Path:
    """The way from the picture to `x_hat` that passes the fewest layers."""

    #: The layers before the quantiser, and those after it.
    analysis: list[Layer]
    synthesis: list[Layer]
    #: The last layer of each branch that joins the path, and of each that gates one by a sigmoid.
    branches: list[Layer]
    gates: list[Layer]
    #: The other modules that the path passes through, such as GDN.
    passed: list[Any]
    #: The parameters of the entropy model: those that move the rate, but not the latents.
    entropy: list[Tensor]

    @property
    def layers(self) -> list[Layer]:
        return [*self.analysis, *self.synthesis]


class _Graph:
    """The autograd graph of one call, in which each layer is a single step."""

    def __init__(self, model: nn.Module, run: Callable[[], Any]) -> None:
        self.layers: dict[Node, Layer] = {}
        self.others: dict[Node, nn.Module] = {}
        self.picture: Any = None
        self.output: Any = None
        self._names = {module: name for name, module in model.named_modules()}
        with contextlib.ExitStack() as hooks, torch.enable_grad():
            hooks.enter_context(model.register_forward_pre_hook(self._enter))
            for module in self._names:
                hooks.enter_context(module.register_forward_hook(self._note))
            run()

    def _enter(self, model: nn.Module, args: Any) -> Any:
        if not (args and isinstance(args[0], Tensor) and args[0].ndim == 4):
            raise UnsuitedError("its first argument is not a batch of images")
        self.picture = args[0].detach().requires_grad_()
        return self.picture.clone(), *args[1:]

    def _note(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._names[module]:
            self.output = output
        elif args and all(getattr(each, "grad_fn", None) for each in (args[0], output)):
            if not isinstance(getattr(module, "weight", None), Tensor):
                self.others.setdefault(output.grad_fn, module)
                return
            layer = Layer(self._names[module], module, args[0].grad_fn)
            if args[0].ndim == output.ndim == 4:
                height = self.picture.shape[2]
                layer.channels = args[0].shape[1], output.shape[1]
                layer.scales = round(height / args[0].shape[2]), round(height / output.shape[2])
            self.layers.setdefault(output.grad_fn, layer)

    def before(self, node: Node) -> list[Node]:
        if layer := self.layers.get(node):
            return [layer.source]
        return [each for each, _ in node.next_functions if each is not None]

    def behind(self, nodes: Iterable[Node], passes: Callable[[Node], bool]) -> Iterator[Node]:
        """Yield the nodes, and all from which they are computed by way of nodes that pass."""
        waiting, seen = list(nodes), set()
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                yield node
                waiting += self.before(node) if passes(node) else []

    def parameters(self, node: Node) -> list[Tensor]:
        """Return the parameters that a node is computed from."""
        nodes = list(self.behind([node], lambda _: True))
        layers = [self.layers[each].module for each in nodes if each in self.layers]
        leaves = [each.variable for each in nodes if hasattr(each, "variable")]
        return [*leaves, *(each for layer in layers for each in layer.parameters())]

    def shortest(self, end: Node, start: Node) -> list[Node]:
        """Return the nodes of the way with the fewest unfit layers, then layers, then nodes."""
        tickets = itertools.count()
        waiting: list[Any] = [((0, 0, 0), next(tickets), end, None)]
        after: dict[Node, Node | None] = {}
        while waiting and start not in after:
            (unfit, layers, nodes), _, node, later = heapq.heappop(waiting)
            if node not in after:
                after[node], layer = later, self.layers.get(node)
                cost = unfit + bool(layer and not layer.carries), layers + bool(layer), nodes + 1
                for each in self.before(node):
                    heapq.heappush(waiting, (cost, next(tickets), each, node))
        if start not in after:
            raise UnsuitedError("no gradient leads from its output back to the picture")
        way = [start]
        while later := after[way[-1]]:
            way.append(later)
        return way


def find_path(model: nn.Module, run: Callable[[], Any]) -> Path:
    """Return the model's path. `run` must call the model on a batch, in training mode."""
    graph = _Graph(model, run)
    if missing := lacks(graph.output if isinstance(graph.output, Mapping) else ()):
        raise UnsuitedError(f"its forward returns no {missing}")
    with torch.enable_grad():
        rate: Any = getattr(predicted_bits(graph.output, graph.picture), "grad_fn", None)
    start, end = get_gradient_edge(graph.picture).node, graph.output["x_hat"].grad_fn
    if not (end and rate and start in graph.behind([rate], lambda _: True)):
        raise UnsuitedError("no gradient leads from its output back to the picture")
    way = graph.shortest(end, start)

    def is_only_way_to_rate(node: Node) -> bool:
        return start not in graph.behind([rate], lambda each: each is not node)

    latents = next(filter(is_only_way_to_rate, reversed(way[1:])))
    middle = way.index(latents) + 1
    analysis, synthesis = _layers_on(graph, way[:middle]), _layers_on(graph, way[middle:])
    if not (analysis and synthesis):
        raise UnsuitedError("the picture passes no convolution on one side of its latents")
    on_way = set(way)

    def beside(nodes: Iterable[Node]) -> list[Node]:
        """Return what the nodes take from off the path, as far back as the nearest layers."""
        inputs = [each for node in nodes for each in graph.before(node)]
        found = graph.behind(inputs, lambda node: node not in on_way and node not in graph.layers)
        return [node for node in found if node not in on_way]

    sigmoids = [node for node in beside(way) if node.name().startswith("Sigmoid")]
    branches, gates = (
        [graph.layers[node] for node in beside(nodes) if node in graph.layers]
        for nodes in (way, sigmoids)
    )
    passed = [graph.others[node] for node in way if node in graph.others]
    of_rate = set(graph.parameters(rate)) - set(graph.parameters(latents))
    entropy: list[Tensor] = [each for each in model.parameters() if each in of_rate]
    return Path(analysis, synthesis, branches, gates, passed, entropy)


def _layers_on(graph: _Graph, way: list[Node]) -> list[Layer]:
    layers: list[Layer] = []
    for node in way:
        if layer := graph.layers.get(node):
            if not layer.carries:
                kind = type(layer.module).__name__
                raise UnsuitedError(
                    f"the picture passes through {layer.name}, a {kind} that cannot hand it on"
                )
            layers.append(layer)
        for name, knee in _KNEES.items():
            if layers and node.name().startswith(name):
                layers[-1].knee = knee
    return layers
