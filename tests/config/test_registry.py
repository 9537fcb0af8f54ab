import dataclasses
import functools
import re
import sys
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


def test_a_files_siblings_come_before_installed_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "tabnanny", raising=False)
    Path("paper").mkdir()
    Path("paper/tabnanny.py").write_text("from torch.nn import Tanh\n")
    Path("paper/with_sibling.py").write_text("from tabnanny import Tanh as Net\n")
    assert isinstance(MODELS.build("paper/with_sibling.py:Net", "model"), nn.Tanh)
    del sys.modules["tabnanny"]


def test_two_folders_with_a_module_of_one_name_are_not_mixed_up_in_silence(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for folder, layer in (("first", "Tanh"), ("second", "ReLU")):
        Path(folder).mkdir()
        Path(folder, "twin_layers.py").write_text(f"from torch.nn import {layer} as Net\n")
        Path(folder, f"{folder}_paper.py").write_text("from twin_layers import Net\n")
        MODELS.build(f"{folder}/{folder}_paper.py:Net", "model")
    assert re.search(r"first/twin_layers.py is loaded, so .*second/twin", capsys.readouterr().err)
    with pytest.raises(InputError, match="another module is called 'twin_layers'"):
        MODELS.build("second/twin_layers.py:Net", "model")


def test_a_mapping_serves_as_a_config_object_and_the_config_stays_as_it_was():
    @dataclasses.dataclass
    class Sizes:
        N: int
        M: int = 3

    def make(config, sizes: Sizes):
        return config.depths.pop(), config["inner"].width, sizes

    registry = Registry("thing", {})
    registry.register("mine")(make)
    spec = {"type": "mine", "config": {"depths": [1, 2], "inner": {"width": 7}}, "sizes": {"N": 2}}
    assert registry.build(spec, "k") == registry.build(spec, "k") == (2, 7, Sizes(2, 3))
    with pytest.raises(InputError, match="has no 'depths', only depth"):
        registry.build(spec | {"config": {"depth": 1}}, "k")
    with pytest.raises(InputError, match=r"k\.sizes\.n: Sizes has no such argument"):
        registry.build(spec | {"sizes": {"n": 2}}, "k")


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
    for name in registry.builtins
]


@pytest.mark.parametrize(("registry", "name"), BUILTINS, ids=[name for _, name in BUILTINS])
def test_a_signature_read_from_source_is_the_real_one(registry, name):
    read = signatures.read_defaults(registry.builtins[name])
    real, takes_any = signatures.parameters(registry.resolve(name, "k"))
    assert read == (None if takes_any else {n: p.default for n, p in real.items()})
