"""`lint-imports` checks the layers. Only running the imports shows which of them are put off."""

import json
import sys
from pathlib import Path

import pytest
from helpers import run

IMPORT_ALL = """
import importlib, pkgutil, sys

for name in ("config", "curves"):
    package = importlib.import_module(f"compressai_runner.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(*sorted({"torch", "catalyst", "compressai", "aim", "yaml"} & sys.modules.keys()))
"""


def test_configs_are_checked_and_curves_compared_without_the_slow_imports():
    assert run([sys.executable, "-c", IMPORT_ALL]).stdout.split() == ["yaml"]


SLOW = {"torch_geometric", "torchvision", "sklearn", "comet_ml", "pandas", "scipy.stats"}
SLOW |= {"mlflow", "wandb"}
DECODE = """
import sys
from compressai_runner.cli import main

assert main(["decode", *sys.argv[1:]]) == 0
print(*sys.modules)
"""


@pytest.mark.slow
def test_decoding_imports_neither_the_compiler_nor_what_compressai_has_for_point_clouds(tmp_path):
    stored = Path(__file__).parent / "released/codec-3"
    words = stored / "codec.bundle", stored / "photo.bin", tmp_path / "photo.png"
    imported = set(run([sys.executable, "-c", DECODE, *words]).stdout.split())
    assert "compressai.models" in imported
    assert not imported & {*SLOW, "torch._dynamo"}


USE_WHAT_WAS_PUT_OFF = """
import json, sys
import compressai_runner, compressai, catalyst.dl, catalyst.contrib.utils as utils

early = list(sys.modules)
from compressai.registry.transforms import TRANSFORMS
import torch_geometric

assert compressai.registry.TRANSFORMS is TRANSFORMS
assert issubclass(compressai.transforms.RandomPermutation, torch_geometric.transforms.BaseTransform)
print(json.dumps({
    "early": early,
    "transforms": list(TRANSFORMS),
    "quantile": compressai.entropy_models.GaussianConditional._standardized_quantile(0.975),
    "recall": utils.get_classification_report([0, 1, 1], [0, 1, 0])["recall"][1],
    "offered": [hasattr(catalyst.dl, name) for name in ("CometLogger", "SklearnModelCallback")],
}))
"""


@pytest.mark.slow
def test_what_is_put_off_works_when_a_user_wants_it():
    found = json.loads(run([sys.executable, "-c", USE_WHAT_WAS_PUT_OFF]).stdout)
    assert not SLOW & set(found["early"])
    # One each of torchvision's, torch_geometric's and CompressAI's.
    assert {"ToTensor", "Center", "RandomPermutation"} <= set(found["transforms"])
    assert found["quantile"] == pytest.approx(1.959964)
    assert found["recall"] == 0.5
    assert found["offered"] == [True, True]


@pytest.mark.slow
def test_catalyst_still_finds_out_that_a_package_is_missing():
    code = (
        "import sys, compressai_runner; sys.modules['sklearn'] = None; import catalyst; "
        "print(catalyst.SETTINGS.ml_required)"
    )
    assert run([sys.executable, "-c", code]).stdout.split() == ["False"]
