import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, run

from compressai_runner import InputError, export, list_runs, load_bundle, load_config, run_config
from compressai_runner.codecs.sources import open_source
from compressai_runner.experiment import check_same_run
from compressai_runner.study import worker
from compressai_runner.study.plan import load_study

pytestmark = pytest.mark.usefixtures("untried_exports", "forget")
PARTS = """
from compressai.models import FactorizedPrior

class Net(FactorizedPrior):
    def __init__(self, width, flavour, hub_token):
        super().__init__(width, 6)
        self.flavour = flavour

class Logger:
    def __init__(self, other, chat):
        self.other = other

    def log_hparams(self, hparams, runner=None):
        assert runner.hparams["loggers"]["own"]["chat"] == 42
        raise OSError(f"no answer from {self.other}")
"""
NET = "referring.Net"
MODEL = f"model={{type: {NET}, width: ${{env:WIDTH}}, flavour: ${{env:FLAVOUR}}, hub_token: x}}"
OWN = (
    *(MODEL, "model.hub_token=${env:HUB}", "steps=1"),
    "loggers.own={type: referring.Logger, other: 'to ${env:PLAIN}', chat: ${env:CHAT}}",
)
VALUES = {"WIDTH": "4", "FLAVOUR": "walnut-tea", "HUB": "walnut-hub", "PLAIN": "walnut-desk"}


@pytest.fixture(autouse=True)
def variables(monkeypatch, in_own_folder):
    Path("referring.py").write_text(PARTS)
    for name, value in (VALUES | {"CHAT": "42"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def train(train):
    light = ("loaders.valid=null", "callbacks.pictures=null", "callbacks.rd_plot=null")
    return lambda *overrides: train(*light, *overrides)


def files_with_a_value():
    return run(["grep", "-rl", "walnut", "."]).stdout


def test_a_run_records_references_and_notices_a_change_that_matters(train, monkeypatch):
    runner = train(*OWN, "callbacks.provenance={}")
    assert runner.model.flavour == "walnut-tea" and not files_with_a_value()
    assert checkpoint("runs/tiny")["hparams"]["loggers"]["own"]["other"] == "to ${env:PLAIN}"
    assert "no answer from to ${env:PLAIN}" in Path("runs/tiny/train.log").read_text()
    for file in ("config.yaml", "provenance/1/config.yaml"):
        assert load_config(f"runs/tiny/{file}").data == runner.hparams

    monkeypatch.setenv("FLAVOUR", "walnut-oil")
    with pytest.raises(InputError, match=r"model.flavour: \${env:FLAVOUR} as it was then -> "):
        train(*OWN)
    with pytest.raises(InputError, match=r"model\.flavour"):
        run_config(load_config("runs/tiny/config.yaml"))
    train(*OWN, "name=oil")
    flavours = {each.differences["model.flavour"] for each in list_runs()}
    assert len(flavours) == 2 and "walnut" not in str(flavours)

    monkeypatch.setenv("HUB", "another")
    monkeypatch.delenv("PLAIN")
    assert train(*OWN[:2], "model.flavour=walnut-tea", "steps=2").step == 2


def test_a_run_that_stored_the_values_goes_on_with_references(train, monkeypatch):
    train(f"model={{type: {NET}, width: 4, flavour: walnut-tea, hub_token: x}}", "steps=1")
    shutil.copy("runs/tiny/checkpoints/last.pt", "runs/tiny/checkpoints/old.pt")
    assert train(*OWN, "steps=2").step == 2
    assert "walnut" not in Path("runs/tiny/config.yaml").read_text()
    assert open_source("runs/tiny/checkpoints/old.pt")[0].model.flavour == "walnut-tea"


def test_a_stage_that_has_begun_notices_a_change_and_a_later_one_is_free(train, monkeypatch):
    monkeypatch.setenv("PART", "g_a")
    stages = "stages={one: {steps: 1, freeze: ${env:PART}}}"
    train(stages)
    assert "g_a" not in Path("runs/tiny/config.yaml").read_text()
    check_same_run(
        load_config("runs/tiny/config.yaml", ["steps=null", "stages.two={steps: 1}"]), ""
    )
    monkeypatch.setenv("PART", "g_s")
    with pytest.raises(InputError, match="stage one: freeze"):
        train(stages, "stages.two={steps: 1}")


def test_a_codec_opens_elsewhere_or_names_the_variable_that_it_needs(train, monkeypatch, capsys):
    train(*OWN, f"imports={Path('referring.py').absolute()}")
    export("runs/tiny", "codec.bundle")
    assert "${env:FLAVOUR} for model.flavour" in capsys.readouterr().out
    config = torch.load("codec.bundle", weights_only=True)["config"]
    assert config.keys() == {"imports", "env_digests"} and config["imports"] == ["referring.py"]
    assert load_bundle("codec.bundle", model=NET).model.flavour == "walnut-tea"
    assert not files_with_a_value()

    monkeypatch.setenv("FLAVOUR", "private")  # which somebody else's file must not read
    with pytest.raises(InputError, match="another value in training"):
        load_bundle("codec.bundle", model=NET)
    assert open_source("runs/tiny")[0].model.flavour == "private"
    assert "had another value in training" in capsys.readouterr().err

    for name in VALUES:
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match=r"model\.flavour .* Export FLAVOUR, or add --model"):
        open_source("runs/tiny")
    given = f"{{type: {NET}, flavour: plum}}"
    assert load_bundle("codec.bundle", model=given).model.flavour == "plum"


def test_a_stock_models_bundle_needs_no_variable_and_has_no_config(train, monkeypatch):
    train("model.N=${env:WIDTH}", "steps=1", OWN[-1])
    for name in VALUES:
        monkeypatch.delenv(name)
    content = torch.load(export("runs/tiny", "codec.bundle"), weights_only=True)
    assert (content["config"], content["bundle_version"], content["model"]["N"]) == (None, 2, 4)


def test_a_member_of_a_study_gets_its_references(tiny, capsys):
    warm = "study.warm_start={parent: 1, steps: 1, overrides: ['loggers.own.other=${env:HUB}']}"
    sweep = ["sweep.task.lmbda=[1, 2]", "sweep.freeze=[${env:FLAVOUR}]"]
    child = load_study(tiny, [OWN[-1], *sweep, warm]).members[1].config
    *_, references = json.loads(worker.packed(child)[worker.VARIABLE])
    assert ["other", "walnut-hub", "${env:HUB}"] in references
    assert "sweep.freeze names the members' folders" in capsys.readouterr().err
