"""What several test files share."""

import json
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

REPO = Path(__file__).parents[1]
QUIET = dict.fromkeys(["provenance", "model_summary", "pictures", "rd_plot"])
ADAM = {"optimizer": {"net": {"type": "adam", "lr": 3e-3}, "aux": "adam"}}
ADAM |= {"scheduler": "warmup_decay"}


def checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.pt", weights_only=True)


def rows(run, **wanted):
    found = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [row for row in found if wanted.items() <= row.items()]


def record(run):
    return json.loads((Path(run) / "run.json").read_text())


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_alike(a, b):
    """Of two runners. A graph takes the learning rate as float32, and SOAP magnifies a last bit."""
    torch.testing.assert_close(a.named_parameters(), b.named_parameters(), rtol=0, atol=2e-4)
    assert a.epoch_metrics["train"] == pytest.approx(b.epoch_metrics["train"], rel=1e-4)


def replays(runner):
    """How often the latest graph of the gradients, and that of the update, was replayed."""
    return runner._step.replayed_gradients.replays, runner._step.replayed_update.replayed.replays


def assert_same_run(a, b):
    """Weights, optimisers and every row of metrics but for the timers'."""
    first, second = checkpoint(a), checkpoint(b)
    assert first["step"] == second["step"]
    assert_identical(first["models"], second["models"])
    assert_identical(first["training_weights"], second["training_weights"])
    assert_identical(first["optimizers"]["net"]["state"], second["optimizers"]["net"]["state"])
    assert_identical(checkpoint(a, "best")["models"], checkpoint(b, "best")["models"])
    untimed = [
        [{k: v for k, v in r.items() if "time" not in k} for r in rows(run)] for run in (a, b)
    ]
    assert untimed[0] == untimed[1]
    for file in ("train_steps.csv", "train_epochs.csv", "valid_epochs.csv"):
        assert Path(a, "csv", file).read_text() == Path(b, "csv", file).read_text()


def diagnosed(config, *overrides, only=None):
    """The doctor's report, from this process and with short timings. `only` names the checks."""
    from compressai_runner.doctor import checks, probes, report

    found = report.new_report()
    for name in report.CHECKS.keys() - (only or report.CHECKS):
        found["checks"][name]["note"] = "left out"
    (folder := Path("doctor")).mkdir()
    with mock.patch.object(probes, "_MOST_SECONDS", 0.05):
        assert checks.run_checks(config, overrides, found, folder.resolve()), found["checks"]
    return found | {"problems": report.problems_in(found)}


def wait_for(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, f"the process ended with {process.returncode}"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def run(command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def git(*arguments, cwd="."):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return run(["git", *identity, *arguments], cwd=cwd, check=True).stdout.strip()


def points(count=22):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 4, generator=generator)
    return x, (x[:, 0] + x[:, 1] > 0).long()


def classification(dropout=0.0, shuffle=False, lr=0.05):
    """Arguments for `BaseRunner.train`, the same at each call. A pass has 6 batches."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 2))
    return {
        "model": model,
        "criterion": nn.CrossEntropyLoss(),
        "optimizer": torch.optim.Adam(model.parameters(), lr),
        "loaders": {
            "train": DataLoader(TensorDataset(*points(22)), 4, shuffle=shuffle),
            "valid": DataLoader(TensorDataset(*points(10)), 4),
        },
        "callbacks": {"provenance": None},
        "cpu": True,
    }


def with_callbacks(arguments, **callbacks):
    return arguments | {"callbacks": arguments["callbacks"] | callbacks}


class Scripted:
    """Gives `valid.score` a chosen value in each epoch, and keeps each epoch's weights."""

    order = 0

    def __init__(self, scores):
        self.scores = scores
        self.weights = {}

    def on_loader_end(self, runner):
        if runner.is_valid_loader:
            runner.loader_metrics["score"] = self.scores[runner.epoch_step - 1]
            state = runner.model_module.state_dict()
            self.weights[runner.epoch_step] = {key: value.clone() for key, value in state.items()}


class Crash(Exception):
    pass


class CrashAfter:
    def __init__(self, step):
        self.step = step

    def before_step(self, runner):
        if runner.step == self.step + 1:
            raise Crash


# In a process of its own, since Aim keeps one index open for each process.
READ_AIM = """
import json, sys, aim
from aim.sdk.index_manager import RepoIndexManager
repo, runs = aim.Repo(sys.argv[1]), {}
for run_hash in repo.list_all_runs():
    RepoIndexManager.get_index_manager(repo).index(run_hash)
for run_hash in repo.list_all_runs():  # reading opens the index, which then stays as it is
    run = aim.Run(run_hash, repo=repo, read_only=True)
    info = run.collect_sequence_info(("images", "figures", "distributions", "texts"))
    metrics = {}
    for metric in run.metrics():
        steps, (values, *_) = metric.data.items_list()
        name = " ".join([metric.name, *sorted(metric.context.to_dict().values(), reverse=True)])
        metrics[name] = sorted(zip(steps, values))
    media = {kind: sorted(each["name"] for each in found) for kind, found in info.items()}
    runs[run.name] = {"hash": run_hash, "experiment": run.experiment, "hparams": run["hparams"],
                      "metrics": metrics, **media}
print(json.dumps(runs))
"""


def read_aim(repo):
    done = run([sys.executable, "-c", READ_AIM, repo])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def write_tree(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def write_files_of(page):
    """Saves a manual page's blocks that start with a file's name, and returns its other scripts."""
    page, others = REPO / "docs" / page, []
    for language in ("python", "yaml"):
        for block in blocks(page, language):
            if named := re.match(r"# ([\w/]+\.\w+)\n", block):
                Path(named[1]).write_text(block)
            elif language == "python":
                others.append(block)
    return others
