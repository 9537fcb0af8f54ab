import compileall
import contextlib
import gc
import importlib.util
import os
import sys
import textwrap
from pathlib import Path

import pytest

# Two test workers share two cores, and child processes must do the same arithmetic as the tests.
os.environ["OMP_NUM_THREADS"] = "1"
# Catalyst imports Comet wherever it is installed.
os.environ["COMET_ERROR_TRACKING_ENABLE"] = "false"
os.environ["COMET_DISABLE_AUTO_LOGGING"] = "1"
# The other trackers send nothing either.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
os.environ.pop("DRY_RUN", None)

if importlib.util.find_spec("hypothesis"):  # the GPU tests must run without it
    from hypothesis import settings

    quick = {"derandomize": True, "max_examples": 40, "deadline": None, "database": None}
    settings.register_profile("quick", **quick)
    settings.load_profile("quick")


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package."""
    compileall.compile_dir(Path(__file__).parents[1] / "compressai_runner", quiet=2)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` reads tests/gpu alone, which imports nothing but what the product needs."""
    elsewhere = collection_path.is_file() and collection_path.parent.name != "gpu"
    return True if config.option.markexpr == "gpu" and elsewhere else None


def pytest_collection_finish():
    """Spares each later collection the imported libraries' objects, which take it half a second."""
    gc.freeze()


@pytest.fixture
def untried_exports(monkeypatch):
    """Spares tests of other things the second process of each `export`, which takes seconds."""
    from compressai_runner.codecs import exporting

    monkeypatch.setattr(exporting, "try_bundle", lambda *_: None)


@pytest.fixture
def warm():
    """Spares the Python processes that a test starts their slow imports: see warm.py."""
    from warm import warm_starts

    with warm_starts():
        yield


@pytest.fixture
def stand_in():
    import torch
    from pretend_gpu import pretend_gpu

    if torch.cuda.is_available():
        pytest.skip("the stand-in is for machines without a GPU")
    with pretend_gpu() as device:
        yield device


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Runs the test on the stand-in for a GPU, or on a real one where there is one."""
    import torch

    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU: make gpu")
    return request.param


@pytest.fixture
def fit(photos):
    """Trains a tiny model from Python, in float32 and on the GPU if there is one."""
    import torch
    from compressai.models import ScaleHyperprior
    from helpers import QUIET

    from compressai_runner import CompressionRunner

    def fit(model=ScaleHyperprior, callbacks=None, engine=None, graph=True, runner=None, **more):
        torch.manual_seed(0)
        runner = (runner or CompressionRunner)()
        given = {
            "model": model(4, 6) if callable(model) else model,
            "loaders": {"train": {"path": str(photos), "crop": 64, "batch_size": 2, "workers": 0}},
            "steps": 12,
            "callbacks": QUIET | (callbacks or {}),
            "loggers": {"tensorboard": None},
            "engine": {"precision": "fp32", "graph": graph} | (engine or {}),
        }
        runner.train(**given | more)
        return runner

    return fit


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["COMPRESSAI_RUNNER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def forget(tmp_path):
    """A function that unloads the modules in the test's folder. It is called at the end too."""
    from compressai_runner.user_code import importing

    path, searched = [*sys.path], [*importing._searched]

    def forget():
        for name, module in list(sys.modules.items()):
            places = getattr(module, "__dict__", {})
            place = f"{places.get('__file__')} {places.get('__path__')}"
            if str(tmp_path) in place or "/bundle-" in place or name.startswith("compressai_fork"):
                del sys.modules[name]
        sys.path[:], importing._searched[:] = path, searched

    yield forget
    forget()


@pytest.fixture
def cell(tmp_path, monkeypatch, forget):
    """Runs text as a notebook's next cell, by IPython, and returns its value."""
    from IPython import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell takes it
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))

    def run(text):
        (done := shell.run_cell(textwrap.dedent(text), store_history=True)).raise_error()
        return done.result

    return run


@pytest.fixture(autouse=True)
def seeded():
    """A model that a test makes must not depend on which tests ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def outside_data():
    folder = os.environ.get("COMPRESSAI_RUNNER_TEST_DATA")
    if not folder:
        pytest.skip("set COMPRESSAI_RUNNER_TEST_DATA to a folder with kodak/, formats/ and curves/")
    return Path(folder)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Pieces of real photos: ten to train on, and three of unequal sizes to score."""
    import skimage.data
    from PIL import Image

    root = tmp_path_factory.mktemp("photos")
    (root / "train").mkdir()
    (root / "test").mkdir()
    coffee, astronaut = skimage.data.coffee(), skimage.data.astronaut()
    for n in range(10):
        piece = coffee[20 * n : 20 * n + 200, 35 * n : 35 * n + 210]
        Image.fromarray(piece).save(root / "train" / f"{n}.png")
    for n, (height, width) in enumerate([(192, 192), (170, 200), (200, 165)]):
        piece = astronaut[90 * n : 90 * n + height, 100 : 100 + width]
        Image.fromarray(piece).save(root / "test" / f"{n}.png")
    return root


@pytest.fixture(scope="session")
def tiny(photos):
    """A config file for a run of about a second."""
    file = photos.parent / "tiny.yaml"
    file.write_text(f"""\
name: tiny
steps: 6
steps_per_epoch: 3
model: {{type: bmshj2018-hyperprior, N: 8, M: 12}}
loaders:
  train: {{path: {photos}, crop: 64, batch_size: 4}}
  valid: {{path: {photos}}}
engine: {{device: cpu}}
loggers: {{aim: null, tensorboard: null}}
callbacks: {{provenance: null}}
""")
    return file


@pytest.fixture
def train(tiny):
    from compressai_runner import load_config, run_config

    return lambda *overrides: run_config(load_config(tiny, overrides))


@pytest.fixture
def started(monkeypatch):
    """Runs a study's members in this process, and lists them."""
    from compressai_runner.study import local, scheduling, worker

    started = []

    def start(self, member, config):
        started.append((member.label, config.data["phase"]))
        member.log.parent.mkdir(exist_ok=True)
        with member.log.open("a") as log, contextlib.redirect_stderr(log):
            self._codes[member] = worker.work(config, member.code)

    monkeypatch.setattr(local.LocalLauncher, "start", start)
    monkeypatch.setattr(scheduling, "_PAUSE_SECONDS", 0)
    return started
