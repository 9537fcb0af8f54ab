import copy

import pytest
import pytorch_optimizer
import torch
from helpers import assert_identical
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from compressai_runner import InputError
from compressai_runner.optim.eigenbases import Eigenbases, first_state, iterated
from compressai_runner.optim.optimizers import soap
from compressai_runner.training.step.cuda_graph import CudaGraphs

# Each first gradient has full rank along each axis, so its eigenbases are unique.
SHAPES = [
    (6, 4, 3, 3),
    (4, 6, 5, 3),
    (6, 4, 3, 3),
    (5, 5),
    (7,),
    (3, 3, 1),
    (4, 4, 1, 1),
    (2, 3, 9, 9),
]
SETTINGS = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1, "precondition_frequency": 3}


def parameters(device="cpu"):
    torch.manual_seed(0)
    return [
        torch.nn.Parameter(torch.randn(shape, dtype=torch.float64).to(device)) for shape in SHAPES
    ]


def advance(optimizer, steps):
    held = optimizer.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        for parameter in held:
            parameter.grad = torch.randn_like(parameter) + parameter.detach()
        optimizer.step()
    return held


def test_it_takes_the_steps_of_the_librarys_soap():
    ours = advance(soap(parameters(), **SETTINGS), range(1, 20))
    theirs = advance(pytorch_optimizer.SOAP(parameters(), **SETTINGS), range(1, 20))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)  # its QR is in float32
    assert all((new - old).abs().mean() > 0.01 for new, old in zip(ours, parameters(), strict=True))


@pytest.mark.parametrize("stop", [1, 2, 7])
@pytest.mark.parametrize("first", [soap, pytorch_optimizer.SOAP])
def test_it_goes_on_from_its_own_state_and_from_the_librarys(first, stop):
    before = first(parameters(), **SETTINGS)
    after = soap(copy.deepcopy(advance(before, range(1, stop + 1))), **SETTINGS)
    after.load_state_dict(copy.deepcopy(before.state_dict()))
    resumed, unbroken = (advance(each, range(stop + 1, 14)) for each in (after, before))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0 if first is soap else 1e-6)


def test_the_librarys_soap_cannot_be_replayed_which_is_why_there_is_ours(stand_in):
    def drift(make, **group):
        replayed, plain = (make(parameters("cuda"), **SETTINGS) for _ in range(2))
        held, wanted = advance(replayed, [1, 2]), advance(plain, [1, 2])
        replayed.param_groups[0].update(group)
        _, replay = CudaGraphs(torch.device("cuda", 0)).capture(replayed.step)
        for _ in range(8):
            replay()
            getattr(replayed, "update_preconditioner", lambda: None)()
            plain.step()
        return max((a - b).abs().max() for a, b in zip(held, wanted, strict=True))

    assert drift(soap, capturable=True) == 0
    assert drift(pytorch_optimizer.SOAP) > 0.01


def test_a_parameter_may_join_late_or_rest():
    held = parameters()
    optimizer = soap(held, **SETTINGS)
    for step in range(12):
        before = copy.deepcopy(held)
        for number, parameter in enumerate(held):
            parameter.grad = None if number == step // 4 else torch.randn_like(parameter)
        optimizer.step()
        assert_identical(held[step // 4], before[step // 4])
    assert all(not torch.equal(new, old) for new, old in zip(held[:2], before[:2], strict=True))


def covariance_and_basis(side, rank, decades, graded):
    """A float32 covariance that spans those decades, and a basis near its eigenvectors."""
    spread = torch.logspace(0, -decades / 2, side, dtype=torch.float64)[:, None]
    rows = spread * torch.randn(side, rank).double()
    if not graded:
        rows = torch.linalg.qr(torch.randn(side, side).double()).Q @ rows
    earlier = rows + 0.3 * rows @ torch.randn(rank, rank).double() / rank**0.5
    basis = torch.linalg.eigh(earlier @ earlier.T).eigenvectors.flip(1)
    return (rows.float() @ rows.float().T)[None], basis.float()[None]


@given(
    side=st.integers(2, 100),
    rank=st.integers(1, 200),
    decades=st.integers(0, 30),
    graded=st.booleans(),
    unrelated=st.booleans(),
    seed=st.integers(0, 99),
)
@example(side=192, rank=1, decades=8, graded=True, unrelated=True, seed=0)
def test_float32_bases_are_those_of_qr_however_singular_the_covariance(
    side, rank, decades, graded, unrelated, seed
):
    torch.manual_seed(seed)
    covariance, basis = covariance_and_basis(side, rank, decades, graded)
    if unrelated:
        basis = torch.linalg.qr(torch.randn(1, side, side)).Q
    (q,), (order,) = iterated(basis, covariance)
    torch.testing.assert_close(q.T @ q, torch.eye(side), rtol=0, atol=1e-4)
    moved = covariance[0].double() @ basis[0].double()[:, order]
    assert (q.double().T @ moved).tril(-1).abs().max() < 1e-5 * covariance[0].trace()


def test_channels_with_tiny_gradients_get_their_own_eigenvectors():
    torch.manual_seed(0)
    rows = torch.randn(2, 4, 50) * torch.tensor([8.0, 4, 2, 1])[:, None]
    rows = torch.linalg.qr(torch.randn(2, 4, 4)).Q @ rows
    large, tiny = rows @ rows.mT
    covariance, basis = torch.block_diag(large, 1e-9 * tiny)[None], torch.eye(8)[None]
    for _ in range(20):
        basis, _ = iterated(basis, covariance)
    expected = torch.linalg.eigh(tiny).eigenvectors.flip(1)
    cosines = (basis[0, 4:, 4:] * expected).sum(0).abs()
    torch.testing.assert_close(cosines, torch.ones(4), rtol=0, atol=1e-4)


def test_bases_are_renewed_in_float32_without_its_shortcuts():
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
            if kernel is torch.ops.aten.bmm.default:
                seen.add((args[0].dtype, torch.get_float32_matmul_precision()))
            return kernel(*args, **kwargs or {})

    seen, bases = set(), Eigenbases([first_state(torch.randn(4, 5), 0.01)])
    torch.set_float32_matmul_precision("high")
    try:
        with Products():
            bases.renew(torch.ones(20))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(torch.float32, "highest")}


def test_large_float32_layers_take_the_steps_of_float64_ones():
    torch.manual_seed(0)
    first, gradients = torch.randn(2, 48, 40, 5, 5), torch.randn(6, 2, 48, 40, 5, 5)

    def moved(dtype):
        held = [torch.nn.Parameter(each.to(dtype, copy=True)) for each in first]
        optimizer = soap(held, **SETTINGS)
        for pair in gradients:
            held[0].grad, held[1].grad = pair.to(dtype)
            optimizer.step()
        return torch.stack(held).float() - first

    found, expected = moved(torch.float32), moved(torch.float64)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_zero_gradients_leave_all_finite():
    held = parameters()
    optimizer = soap(held, lr=0.01, precondition_frequency=2)
    for parameter in held * 6:
        parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
    assert_identical(held, parameters())


def test_a_complex_parameter_is_refused():
    weight = torch.nn.Parameter(torch.ones(2, 2, dtype=torch.complex64))
    weight.grad = torch.ones_like(weight)
    with pytest.raises(InputError, match="Use adam"):
        soap([weight]).step()
