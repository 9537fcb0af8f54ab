"""The stand-in refuses what CUDA would. Otherwise the tests that pass on it would show nothing."""

import pytest
import torch

pytestmark = pytest.mark.usefixtures("stand_in")


def captured(function, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream or torch.cuda.Stream()):
        return graph, function()


@pytest.mark.parametrize(
    "mistake",
    [lambda x: x + torch.ones(2), lambda x: x.numpy(), lambda x: torch.nn.Linear(2, 2)(x)],
)
def test_devices_do_not_mix(mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy"):
        mistake(torch.ones(2, device="cuda"))


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: torch.ones(2).to(x)]
)
def test_a_capture_may_not_wait_and_a_failed_one_locks_the_generator(wait):
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        captured(lambda: wait(x))
    with pytest.raises(RuntimeError, match="Offset increment"):
        torch.rand_like(x)


def test_a_capture_runs_nothing_and_a_replay_no_python():
    total, step = torch.zeros(1, device="cuda"), 1
    graph, _ = captured(lambda: total.add_(step))
    assert total.item() == 0
    step = 10
    graph.replay()
    assert total.item() == 1


def test_destroying_a_graph_breaks_another_on_its_stream():
    x, stream = torch.ones(2, 2, device="cuda"), torch.cuda.Stream()
    first, second = (captured(lambda: x @ x, stream)[0] for _ in range(2))
    first.replay()
    del second
    with pytest.raises(RuntimeError, match="illegal memory access"):
        first.replay()
