import getpass
import json
import socket
import sys
from pathlib import Path

import pytest
import torch
from helpers import git, run

from compressai_runner import load_config

FOLDER = Path("runs/tiny/provenance/1")
ON = "callbacks.provenance={}"


def repo(folder="."):
    Path(folder).mkdir(exist_ok=True)
    git("init", "-q", cwd=folder)
    Path(folder, "tracked.py").write_text("old\n")
    git("add", "tracked.py", cwd=folder)
    git("commit", "-qm", "first", cwd=folder)
    Path(folder, "tracked.py").write_text("new\n")


@pytest.mark.slow
def test_each_attempt_records_what_it_takes_to_repeat_it(train, capsys):
    repo()
    repo("other")
    source = "from compressai.models import ScaleHyperprior\nclass Net(ScaleHyperprior): pass\n"
    Path("untracked_model.py").write_text(source)
    settings = [
        "model={type: untracked_model.Net, N: 8, M: 12}",
        "callbacks.provenance.repos=other",
    ]
    runner = train(*settings)
    assert load_config(FOLDER / "config.yaml").data == runner.hparams
    assert (FOLDER / "source/untracked_model.py").read_text() == source
    assert f"torch=={torch.__version__.split('+')[0]}" in (FOLDER / "requirements.txt").read_text()
    assert "compressai " in (FOLDER / "pip_list.txt").read_text()
    assert git("rev-parse", "HEAD") in (FOLDER / "git/workdir.diff").read_text()
    assert "+new" in (FOLDER / "git/other.diff").read_text()
    assert not (FOLDER / "git/compressai.diff").exists()
    git("checkout", "tracked.py")
    git("apply", FOLDER / "git/workdir.diff")
    assert Path("tracked.py").read_text() == "new\n"

    count = sum(parameter.numel() for parameter in runner.model.parameters())
    console = capsys.readouterr().out
    assert f"{count:,} parameters" in console and "g_a.0.weight" not in console
    assert "[8, 3, 5, 5]" in (FOLDER / "model.txt").read_text()
    assert json.loads(Path("runs/tiny/hparams.json").read_text())["stats"] == {"num_params": count}

    train(*settings, "steps=7", "callbacks.model_summary.full=true")
    assert "g_a.0.weight" in capsys.readouterr().out
    system = json.loads(Path("runs/tiny/provenance/2/system.json").read_text())
    expected = {"step": 6, "epoch": 2, "rank": 0, "device": "cpu"}
    assert (
        system.items()
        >= (expected | {"user": getpass.getuser(), "host": socket.gethostname()}).items()
    )


@pytest.mark.slow
def test_only_the_names_of_changed_scripts_and_notes_are_kept_unless_a_key_asks(train, monkeypatch):
    repo()
    Path("sub").mkdir()
    for name in ("run.sh", ".env", "notes.md", "look.ipynb", "sub/untracked.sh"):
        Path(name).write_text("mysql -pwalnut1\nsshpass -p walnut2\nopen with walnut3\n")
    Path("sub/wide.YAML").write_text("N: 192\n")
    git("add", "run.sh", ".env", "notes.md", "look.ipynb", "sub/wide.YAML")
    monkeypatch.chdir("sub")
    train(ON, "steps=1")
    diff = (FOLDER / "git/workdir.diff").read_text()
    assert all(text in diff for text in ("+new", "+N: 192", "run.sh", ".env", "untracked.sh"))
    assert run(["grep", "-rl", "walnut", "runs"]).stdout == ""
    train("callbacks.provenance.whole_diff=true", "steps=2")
    diff = Path("runs/tiny/provenance/2/git/workdir.diff").read_text()
    assert "walnut3" in diff and "walnut1" not in diff and "walnut2" not in diff


def test_no_git_never_stops_a_run(train, monkeypatch):
    repo()
    monkeypatch.setenv("PATH", "")
    assert train(ON).step == 6
    assert (
        (FOLDER / "git/workdir.diff").read_text().startswith("# No diff, since git cannot be run")
    )
    assert (FOLDER / "pip_list.txt").exists()


@pytest.mark.slow
def test_where_there_is_no_diff_one_line_says_why(train, monkeypatch):
    def last_line(name, *settings):
        train(ON, "steps=1", "loaders.valid=null", f"name={name}", *settings)
        return Path(f"runs/{name}/provenance/1/git/workdir.diff").read_text().splitlines()[-1]

    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    assert last_line("outside").startswith("# No diff, since git says: not a git repository")
    repo()
    git("checkout", "tracked.py")
    said = "# No diff, since no tracked {} differs from this commit."
    assert last_line("clean") == said.format("source file or config")
    assert last_line("whole", "callbacks.provenance.whole_diff=true") == said.format("file")


def test_the_packages_are_recorded_where_there_is_no_pip(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(sys, "executable", "no-python")
    monkeypatch.setenv("PATH", "")
    train(ON)
    assert "catalyst==22.4" in (FOLDER / "requirements.txt").read_text().splitlines()


@pytest.mark.slow
def test_a_repo_with_no_commit_and_a_huge_diff_is_recorded_in_part(train):
    git("init", "-q")
    Path("huge.py").write_bytes(b"not UTF-8: \xff\n" * 1_000_000)
    git("add", "huge.py")
    train(ON)
    diff = (FOLDER / "git/workdir.diff").read_text()
    assert "commit: none yet" in diff and "+not UTF-8" in diff and "[cut after" in diff
    assert len(diff) < 2_100_000


@pytest.mark.slow
def test_no_secret_reaches_any_file(train, monkeypatch):
    repo()
    git("remote", "add", "origin", "https://me:hunter2remote@example.invalid/r.git")
    Path("tracked.py").write_text("API_KEY=hunter2diff\n")
    Path("keyed.py").write_text("class Logger:\n    def __init__(self, api_key, note): pass\n")
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2environment")
    logger = (
        "loggers.keyed={type: keyed.Logger, api_key: hunter2config, note: ${env:SERVICE_TOKEN}}"
    )
    monkeypatch.setattr(sys, "orig_argv", ["python", logger, "--password", "hunter2argument"])
    train(ON, logger, "loggers.aim={}", "loggers.tensorboard={}")
    assert "example.invalid" in (FOLDER / "git/workdir.diff").read_text()
    assert run(["grep", "-rl", "hunter2", "runs"]).stdout == ""
