import functools
import re
from pathlib import Path

import pytest
from torch import nn

from compressai_runner import MODELS, OPTIMIZERS, InputError
from compressai_runner.config import components, signatures
from compressai_runner.config.registry import Registry


def test_a_slot_takes_a_name_a_config_a_factory_or_an_object():
    ready = nn.Linear(1, 1)
    assert MODELS.build(ready, "model") is ready
    assert MODELS.build(functools.partial(nn.Linear, 2, 3), "model").out_features == 3
    assert MODELS.build(lambda: ready, "model") is ready
    assert isinstance(MODELS.build("torch.nn.ReLU", "model"), nn.ReLU)
    assert MODELS.build({"type": "MBT2018", "N": 8, "M": 12}, "model").M == 12


def test_a_registered_name_gets_what_its_signature_asks_for():
    registry = Registry("thing", {}, supplied=("logdir",))
    registry.register("mine")(lambda logdir, size=1: (logdir, size))
    assert registry.build({"type": "mine", "size": 2}, "k", logdir="here", other=0) == ("here", 2)


def test_a_class_is_found_by_its_file():
    Path("my models").mkdir()
    Path("my models/by_file.py").write_text("from torch.nn import Identity as Net\n")
    assert isinstance(MODELS.build("my models/by_file.py:Net", "model"), nn.Identity)


def test_no_means_false_where_a_flag_is_expected():
    spec = {"type": "torch.nn.Linear", "in_features": 1, "out_features": 1, "bias": "no"}
    assert MODELS.build(spec, "model").bias is None


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "bmshj2018-hyperprio"}, "Did you mean 'bmshj2018-hyperprior'?"),
        ({"type": "bmshj2018-hyperprior"}, "needs N and M"),
        ({"type": "mbt2018", "n": 8}, "model.n: JointAutoregressiveHierarchicalPriors has no such"),
        ({"type": "mbt2018", "N": "wide"}, "model.N: expected a valid integer"),
        ({"type": "mbt2018", "N": -1}, "mbt2018(N=-1) failed"),
        ({"type": "no_such_module.Net"}, "cannot import no_such_module.Net"),
        ({"type": "torch.nn.Lineer"}, "Did you mean 'Linear'?"),
        ({"type": "absent.py:Net"}, "there is no file absent.py"),
    ],
)
def test_a_wrong_component_is_explained(spec, message):
    with pytest.raises(InputError, match=re.escape(message)):
        MODELS.build(spec, "model")


def test_our_own_components_have_their_types_checked():
    with pytest.raises(InputError, match=r"net\.lr: expected greater than 0"):
        OPTIMIZERS.prepare({"type": "soap", "lr": -1}, "net")


BUILTINS = [
    (registry, name)
    for registry in vars(components).values()
    if isinstance(registry, Registry)
    for name in registry._builtins
]


@pytest.mark.parametrize(("registry", "name"), BUILTINS, ids=[name for _, name in BUILTINS])
def test_a_signature_read_from_source_is_the_real_one(registry, name):
    read = signatures.read_defaults(registry._builtins[name])
    real, takes_any = signatures.parameters(registry._resolve(name, "k"))
    assert read == (None if takes_any else {n: p.default for n, p in real.items()})
