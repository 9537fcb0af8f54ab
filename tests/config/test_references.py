import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, run

from compressai_runner import InputError, export, list_runs, load_bundle, load_config, run_config
from compressai_runner.cli import main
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
ASKING = """
from compressai.models import FactorizedPrior

class Net(FactorizedPrior):
    def forward(self, x, mood="calm"):
        return super().forward(x)
"""
NET = "referring.Net"
MODEL = f"model={{type: {NET}, width: ${{env:WIDTH}}, flavour: ${{env:FLAVOUR}}, hub_token: x}}"
OWN = (
    *(MODEL, "model.hub_token=${env:HUB}", "steps=1"),
    "loggers.own={type: referring.Logger, other: 'to ${env:PLAIN}', chat: ${env:CHAT}}",
)
VALUES = {"WIDTH": "4", "FLAVOUR": "walnut-tea", "HUB": "walnut-hub", "PLAIN": "walnut-desk"}
# As the releases that kept them in configs and bundles worked them out.
EARLIER_DIGESTS = {
    "${env:FLAVOUR}": hashlib.pbkdf2_hmac("sha256", b"walnut-tea", b"env", 50_000, 3).hex()
}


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_that_stored_the_values_goes_on_with_references(train, monkeypatch):
    train(f"model={{type: {NET}, width: 4, flavour: walnut-tea, hub_token: x}}", "steps=1")
    shutil.copy("runs/tiny/checkpoints/last.pt", "runs/tiny/checkpoints/old.pt")
    assert train(*OWN, "steps=2").step == 2
    assert "walnut" not in Path("runs/tiny/config.yaml").read_text()
    assert open_source("runs/tiny/checkpoints/old.pt")[0].model.flavour == "walnut-tea"


@pytest.mark.slow
def test_a_run_whose_config_has_digests_resumes_and_still_notices_a_change(train, monkeypatch):
    train(*OWN)
    config, record = Path("runs/tiny/config.yaml"), Path("runs/tiny/run.json")
    text = config.read_text().replace("format_version: 1", "format_version: 2")
    config.write_text(f"{text}env_digests: {json.dumps(EARLIER_DIGESTS)}\n")
    record.write_text(record.read_text().replace("env_digests", "unknown"))
    for steps in (2, 3):
        monkeypatch.setenv("FLAVOUR", "walnut-oil")
        with pytest.raises(InputError, match=r"model\.flavour"):
            check_same_run(load_config(config), "")
        monkeypatch.setenv("FLAVOUR", "walnut-tea")
        assert run_config(load_config(config, [f"steps={steps}"])).step == steps
    assert "env_digests" not in config.read_text()


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_codec_opens_elsewhere_or_names_the_variable_that_it_needs(train, monkeypatch, capsys):
    train(*OWN, f"imports={Path('referring.py').absolute()}")
    export("runs/tiny", "codec.bundle")
    assert "${env:FLAVOUR} for model.flavour" in capsys.readouterr().out
    content = torch.load("codec.bundle", weights_only=True)
    assert content["config"] == {"imports": ["referring.py"]}
    assert load_bundle("codec.bundle", model=NET, run_code=True).model.flavour == "walnut-tea"
    named = f"{{type: {NET}, flavour: ${{env:FLAVOUR}}}}"
    assert load_bundle("codec.bundle", model=named).model.flavour == "walnut-tea"
    assert not files_with_a_value()
    with pytest.raises(InputError, match="If you trust the file"):  # it may be somebody else's
        load_bundle("codec.bundle", model=NET)

    earlier = {"bundle_version": 4, "config": {"env_digests": EARLIER_DIGESTS}}
    torch.save(content | earlier, "earlier.bundle")
    assert load_bundle("earlier.bundle", model=NET).model.flavour == "walnut-tea"
    monkeypatch.setenv("FLAVOUR", "private")
    with pytest.raises(InputError, match="If you trust the file"):
        load_bundle("earlier.bundle", model=NET)
    assert open_source("runs/tiny")[0].model.flavour == "private"
    assert "had another value in training" in capsys.readouterr().err

    for name in VALUES:
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match=r"model\.flavour .* Export FLAVOUR, or add --model"):
        open_source("runs/tiny")
    given = f"{{type: {NET}, flavour: plum}}"
    assert load_bundle("codec.bundle", model=given).model.flavour == "plum"


@pytest.mark.slow
def test_a_stock_models_bundle_needs_no_variable_and_has_no_config(train, monkeypatch):
    train("model.N=${env:WIDTH}", "steps=1", OWN[-1])
    for name in VALUES:
        monkeypatch.delenv(name)
    content = torch.load(export("runs/tiny", "codec.bundle"), weights_only=True)
    assert (content["config"], content["bundle_version"], content["model"]["N"]) == (None, 5, 4)


def test_a_member_of_a_study_gets_its_references(tiny):
    warm = "study.warm_start={parent: 1, steps: 1, overrides: ['loggers.own.other=${env:HUB}']}"
    sweep = ["sweep.task.lmbda=[1, 2]", "sweep.model.N=[${env:WIDTH}]"]
    child = load_study(tiny, [OWN[-1], *sweep, warm]).members[1].config
    *_, references = json.loads(worker.packed(child, {})[worker.VARIABLE])
    assert ["other", "walnut-hub", "${env:HUB}"] in references


@pytest.mark.parametrize("key", ["sweep.freeze", "study.slurm.setup"])
def test_a_private_value_may_not_name_a_member_or_enter_a_job_script(tiny, key):
    with pytest.raises(InputError, match=rf"{key}: .* would show the value of \${{env:FLAVOUR}}"):
        load_study(tiny, ["sweep.task.lmbda=[1, 2]", f"{key}=[${{env:FLAVOUR}}]"])


def holding(word, *folders):
    """List the files that have a word in their name or their bytes, also once they are unzipped."""
    found = []
    for file in (file for folder in folders for file in Path(folder).rglob("*") if file.is_file()):
        contents = [str(file.relative_to(file.parents[-2])).encode(), file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents += map(archive.read, archive.namelist())
        if any(word in content for content in contents):
            found.append(str(file))
    return found


@pytest.mark.slow
def test_a_private_path_is_in_no_file_and_its_images_are_still_found(
    tiny, photos, started, monkeypatch, capsys
):
    shutil.copytree(photos / "test", "pecan-real")
    Path("pecan-link").symlink_to("pecan-real")
    for name in ("1.png", "2.png"):
        Path("pecan-real", name).unlink()
    monkeypatch.setenv("PRIVATE", "pecan-link/")
    monkeypatch.setenv("COMPRESSAI_RUNNER_CACHE", "cache")
    settings = [f"loaders.{name}.path=${{env:PRIVATE}}" for name in ("train", "valid", "infer")]
    settings += ["loggers.aim={}", "loggers.tensorboard={}", "callbacks.provenance={}", "steps=1"]
    settings += [
        "sweep.task.lmbda=[0.01]",
        "study.anchors=[jpeg]",
        "callbacks.rd_plot={references: [jpeg]}",
    ]
    assert main(["sweep", "--config", str(tiny), *settings]) == 0
    assert main(["evaluate", "runs/tiny", "--data", "pecan-real", "--out", "out/r.json"]) == 0
    assert json.loads(Path("out/r.json").read_text())["data"]["path"] == "${env:PRIVATE}"

    report = ["report", "out/r.json", "--anchor", "webp", "--out", "out/report"]
    assert main(report) == 0 and "data:image/png" in Path("out/report/index.html").read_text()
    assert len([*Path("cache/anchors").glob("*.json")]) == 2
    assert holding(b"pecan", "runs", "cache", "out") == []
    assert "pecan" not in str(capsys.readouterr())

    monkeypatch.delenv("PRIVATE")
    assert main(["bdrate", "avif", "out/r.json"]) != 0
    assert "Export PRIVATE" in capsys.readouterr().err


@pytest.mark.slow
def test_a_bundle_is_refused_if_its_codec_needs_a_private_value(train):
    Path("asking.py").write_text(ASKING)
    train("model={type: asking.Net, N: 4, M: 6}", "task.forward.mood=${env:FLAVOUR}", "steps=1")
    with pytest.raises(InputError, match=r"task\.forward\.mood is a secret or is from the env"):
        export("runs/tiny", "codec.bundle")
    assert not Path("codec.bundle").exists()
