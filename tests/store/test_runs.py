import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from curve_files import save, stored_run
from helpers import classification, record, run, with_callbacks

from compressai_runner import BaseRunner, InputError
from compressai_runner.cli import main
from compressai_runner.config.difference import distinctions
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import list_runs

HOLD = """
import time
from compressai_runner.store.runs import list_runs
from compressai_runner.store.run_folder import RunFolder
with RunFolder("runs/a").claimed():
    print(flush=True)
    time.sleep(600)
"""


@pytest.mark.slow
def test_runs_shows_status_step_best_and_only_the_keys_that_differ(train, capsys):
    train("name=a", "steps=3", "task.lmbda=0.01")
    train("name=group/b", "steps=3", "task.lmbda=0.02", "log_every=1")
    capsys.readouterr()
    assert main(["runs"]) == 0
    best = record("runs/a")["best"]["value"]
    _, a, b = (line.split() for line in capsys.readouterr().out.splitlines())
    assert a == ["a", "finished", "3", "valid.loss", f"{best:.5g}", "at", "3", "task.lmbda=0.01"]
    assert (b[0], b[-2:]) == ("group/b", ["3", "task.lmbda=0.02"])
    assert main(["runs", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[1]["differences"] == {"task.lmbda": 0.02}


def test_a_run_is_running_only_while_its_process_lives():
    save("runs/a/run.json", {"format_version": 1, "status": "running"})
    with subprocess.Popen([sys.executable, "-c", HOLD], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        live = list_runs("runs")[0].status
        process.kill()
    assert (live, list_runs("runs")[0].status) == ("running", "killed")


def test_a_damaged_run_hides_no_other_and_no_secret_is_shown(capsys):
    for name in "abc":
        stored_run(f"runs/{name}", {"model": {"type": name, "api_key": f"{name}-classified"}}, 0.1)
    stored_run("runs/d", {"model": {"type": "a", "api_key": "d-classified"}}, 0.1)
    Path("runs/b/run.json").write_text("{")
    assert [run.status for run in list_runs()] == ["finished", "unreadable", "finished", "finished"]
    assert main(["runs"]) == 0
    assert "classified" not in capsys.readouterr().out
    assert main(["runs", "nowhere"]) == 2


@pytest.mark.slow
def test_a_lost_record_is_worked_out_from_the_checkpoint(train):
    train("steps=3")
    Path("runs/tiny/run.json").write_text("")
    assert [(each.status, each.step) for each in list_runs()] == [("finished", 3)]


def test_looking_for_a_lost_record_runs_no_code_of_a_checkpoint():
    class Marks:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (folder := RunFolder("other")).checkpoints.mkdir(parents=True)
    torch.save({"state": Marks()}, folder.last)
    with pytest.raises(InputError, match="is not a run"):
        folder.read_record()
    assert not Path("ran").exists()


def test_a_components_arguments_tell_apart_only_the_runs_of_its_type():
    soap = {"optimizers.net.type": "soap", "optimizers.net.frequency": 10, "seed": 0}
    adam = {"optimizers.net.type": "adam", "optimizers.net.eps": 1e-8, "seed": 0}
    assert distinctions([soap, adam, adam | {"optimizers.net.eps": 1}]) == [
        {"optimizers.net.type": "soap"},
        {"optimizers.net.type": "adam", "optimizers.net.eps": 1e-8},
        {"optimizers.net.type": "adam", "optimizers.net.eps": 1},
    ]


def test_a_studys_summary_is_not_listed_as_a_run():
    for name in ("study/member", "study/summary", "summary"):
        RunFolder(Path("runs", name)).note(status="finished")
    Path("runs/study/study.json").write_text("{}")
    assert [run.name for run in list_runs()] == ["study/member", "summary"]


def test_a_tilde_that_names_no_user_is_an_ordinary_folder(capsys):
    RunFolder("~no such user/a").note(status="finished")
    assert main(["runs", "~no such user"]) == 0 and "finished" in capsys.readouterr().out


def test_listing_runs_from_a_callback_sees_the_run_alive_and_keeps_its_lock():
    seen = []
    other = "from compressai_runner.store.runs import list_runs; print(list_runs('runs')[0].status)"

    class Looks:
        def after_step(self, runner):
            if runner.step == 2:
                seen.append(list_runs("runs")[0].status)
                seen.append(run([sys.executable, "-c", other]).stdout.strip())

    BaseRunner().train(**with_callbacks(classification(), looks=Looks()), logdir="runs/a")
    assert seen == ["running", "running"]
