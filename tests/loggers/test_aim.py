"""What Aim knows of runs that fail, go back, are copied or log to a server, in real repos."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import aim
import numpy as np
import pytest
from aim.storage.context import Context
from aimrocks.errors import RocksIOError
from helpers import Crash, CrashAfter, classification, record, rows, run, wait_for, with_callbacks

from compressai_runner import AimLogger, BaseRunner
from compressai_runner.cli import main, ui
from compressai_runner.loggers import aim_repo
from compressai_runner.loggers.aim_run import AimRun
from compressai_runner.loggers.aim_ui import Upkeep
from compressai_runner.loggers.base import Place
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.processes import kill_group

STEPS = Context({"loader": "train", "per": "step"})


def attempt(name="a", epochs=1, repo="runs", **callbacks):
    given = with_callbacks(classification(), **callbacks)
    loggers = {"aim": AimLogger(repo=repo, name=name)}
    BaseRunner().train(**given, loggers=loggers, num_epochs=epochs, logdir=f"runs/{name}")


def in_aim(root="runs"):
    """What the UI would show of each run, by name."""
    Upkeep(Path(root).resolve()).index()
    repo, found = aim.Repo(str(Path(root).resolve())), {}
    for each in repo.iter_runs():
        loss, lines = each.get_metric("loss", STEPS), each.get_terminal_logs()
        steps, (values, *_) = loss.data.items_list() if loss else ([], [[]])
        images = {
            info["name"]: each.get_image_sequence(info["name"], Context(info["context"])).values
            for info in each.collect_sequence_info("images")["images"]
        }
        found[each.name] = each[...] | {
            "hash": each.hash,
            "tags": sorted(each.tags),
            "description": each.description,
            "dates": (each.creation_time, each.end_time),
            "losses": sorted(zip(steps, values, strict=True)),
            "last": loss and each.meta_run_tree["traces", STEPS.idx, "loss", "last"],
            "images": {name: values.sparse_list()[0] for name, values in images.items()},
            "captions": [values.last_value().caption for values in images.values()],
            "log": [line.data for line in lines.values.values()] if lines else [],
        }
    repo.structured_db.session_cls.remove()
    repo.structured_db.engine.dispose()
    return found


def losses(name):
    return [(row["step"], row["loss"]) for row in rows(f"runs/{name}", per="step")]


class Fails:
    def before_step(self, runner):
        if runner.step == 9:
            raise Crash("a <b>bold</b> fault")


@pytest.mark.slow
def test_a_failed_run_says_so_until_it_is_resumed():
    with pytest.raises(Crash):
        attempt(epochs=2, fails=Fails())
    failed = in_aim()["a"]
    assert (failed["status"], failed["tags"]) == ("failed", ["failed"])
    assert "a <b>bold</b> fault" in failed["error"] and failed["error"] in failed["description"]
    assert any(line.endswith("a &lt;b&gt;bold&lt;/b&gt; fault") for line in failed["log"])

    attempt(epochs=2)
    resumed = in_aim()["a"]
    assert [resumed[key] for key in ("tags", "error", "description")] == [["finished"], None, ""]
    assert len(resumed["log"]) == len(Path("runs/a/train.log").read_text().splitlines())


@pytest.mark.slow
def test_a_diverged_run_that_starts_again_lists_none_of_its_earlier_rollbacks(train):
    quick = ["loggers.aim={}", "divergence.patience=1", "loaders.valid=null"]
    with pytest.raises(RunError, match="Start it again with a lower learning rate"):
        train(*quick, "optimizers.net={type: adam, lr: 1000}")
    assert "Went back" in in_aim()["tiny"]["description"]
    with pytest.raises(Crash):
        train(*quick, f"callbacks.fails={__name__}.FailsAtOnce")
    found = in_aim()["tiny"]
    assert (found["tags"], found["rollbacks"]) == (["failed"], [])
    assert "Went back" not in found["description"]
    train(*quick)
    assert [in_aim()["tiny"][key] for key in ("tags", "description")] == [["finished"], ""]


class FailsAtOnce:
    def before_run(self, runner):
        raise Crash


@pytest.mark.slow
def test_a_caption_begins_with_the_kind_of_picture_and_an_original_has_no_rate(train, photos):
    infer = f"loaders.infer.path={photos}/test/0.png"
    train("steps=1", "loggers.aim={}", "loaders.valid=null", "callbacks.rd_plot=null", infer)
    (row,) = rows("runs/tiny", loader="infer")
    found, scores = in_aim()["tiny"]["captions"], f"{row['bpp']:.3f} bpp, {row['psnr']:.2f} dB"
    kinds = ("reconstruction", "error", "bits", "latent_y", "latent_z")
    assert sorted(found) == sorted(["original, 0", *(f"{kind}, {scores}, 0" for kind in kinds)])


class GoesBack:
    """Puts the loggers back to step 2 after step 5, and logs step 3 anew as the run's last."""

    def after_step(self, runner):
        runner.log_image("each" if runner.step != 4 else "late", np.zeros((2, 2)))
        if runner.step == 2:
            self.states = runner.superlogger.state_dict()
        if runner.step == 5:
            runner.superlogger.rewind(self.states)
            runner.step = 3
            runner.log_metrics({"loss": 7})
            event = {"step": 5, "back_to": 2, "reason": "a test"}
            runner._session.status.update(rollbacks=[event])
            raise Crash


@pytest.mark.slow
def test_going_back_drops_the_later_rows_from_every_open_logger():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(Crash):
        attempt(back=GoesBack())
    found = in_aim()["a"]
    assert [step for step, _ in losses("a")] == [1, 2, 3]
    assert (found["losses"], found["last"]) == (losses("a"), 7)
    assert found["images"] == {"each": [1, 2]} and len(os.listdir("runs/a/images/train")) == 2
    assert "rolled back" in found["tags"] and "from step 5 to 2: a test" in found["description"]
    table = Path("runs/a/csv/train_steps.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in table] == ["step", "1", "2", "3"]
    board = EventAccumulator("runs/a/tensorboard").Reload()
    assert [event.step for event in board.Scalars("train_per_step/loss")] == [1, 2, 3]


@pytest.mark.slow
def test_a_moved_folder_keeps_its_run_and_a_copy_or_a_successor_gets_its_own():
    attempt("a")
    first, before = record("runs/a")["aim_hash"], losses("a")
    shutil.copytree("runs/a", "runs/copy")
    attempt("copy", 2)
    found = in_aim()
    assert (found["a"]["hash"], found["a"]["losses"]) == (first, before)
    assert found["copy"]["hash"] != first and found["copy"]["losses"] == losses("copy")

    Path("runs/a").rename("runs/moved")
    attempt("a")
    (former,) = (each for name, each in in_aim().items() if name.startswith("a (of 2"))
    assert (former["hash"], former["tags"]) == (first, ["finished", "replaced"])

    Path("runs/moved/run.json").write_text("")  # so the checkpoint has to know the run
    attempt("moved", 2)
    found = in_aim()
    assert sorted(found) == ["a", "copy", "moved"]
    assert (found["moved"]["hash"], found["moved"]["tags"]) == (first, ["finished"])


@pytest.mark.slow
def test_a_resume_sends_the_rows_that_aim_has_missed():
    attempt()
    BaseRunner().train(**classification(), num_epochs=2, logdir="runs/a")
    attempt(epochs=3)
    assert in_aim()["a"]["losses"] == losses("a") and len(losses("a")) == 18


@pytest.mark.slow
def test_rebuilding_keeps_hashes_and_dates_and_tells_a_killed_run(capsys):
    attempt("study/a")
    Path("runs/study/study.json").write_text("{}")
    dates = {"created": "2020-01-01T00:00:00+00:00", "updated": "2020-01-02T00:00:00+00:00"}
    killed = record("runs/study/a") | dates | {"status": "running"}
    Path("runs/study/a/run.json").write_text(json.dumps(killed))
    shutil.copytree("runs/study/a", "runs/copy")

    assert ui._repo_for("runs/study") == ui._repo_for("runs/study/a") == Path("runs").resolve()
    assert main(["rebuild", "runs/study"]) == 2
    assert "Run: compressai-runner rebuild runs\n" in capsys.readouterr().err
    assert main(["rebuild", "runs"]) == 0
    found = in_aim()
    assert found["study/a"]["hash"] == killed["aim_hash"] != found["copy"]["hash"]
    assert found["study/a"]["dates"] == (1577836800, 1577923200)
    assert found["study/a"]["tags"] == ["killed"] and record("runs/study/a") == killed


@pytest.mark.slow
def test_rebuilding_keeps_what_was_typed_in_aim_and_survives_a_damaged_repo(capsys):
    attempt()
    typed = AimRun("runs", None, None, run_hash=record("runs/a")["aim_hash"])
    typed.run.name, typed.run.description, typed.run.experiment = "mine", "For table 2.", "paper"
    typed.run.add_tag("keep")
    typed.run.props.add_note("Try N=192.")
    typed.close()
    assert main(["rebuild", "runs"]) == 0
    found = in_aim()["mine"]
    assert (found["description"], found["tags"]) == ("For table 2.", ["finished", "keep"])
    with contextlib.closing(sqlite3.connect("runs/.aim/run_metadata.sqlite")) as database:
        joined = "run JOIN note ON run.id = run_id JOIN experiment e ON e.id = run.experiment_id"
        rest = database.execute(f"SELECT content, e.name FROM {joined}").fetchall()
    assert rest == [("Try N=192.", "paper")]

    shutil.copytree("runs/a", "other/a")
    Path("other/.aim").mkdir()
    Path("other/.aim/run_metadata.sqlite").write_text("damaged" * 100)
    assert main(["rebuild", "other"]) == 0 and "cannot be read" in capsys.readouterr().err
    assert list(in_aim("other")) == ["a"]


@pytest.mark.slow
def test_the_table_has_a_runs_headline_columns_from_its_start_and_then_their_latest_values():
    scored = AimRun("runs", None, "scored")
    scored.hparams({"loaders": {"train": {"crop": 64}, "infer": {"path": "."}}})
    scored.metrics({"loss": 1}, "step", Place(0, 0, "train"))
    columns = scored.run.collect_sequence_info("metric")["metric"]
    assert [each["name"] for each in columns] == ["infer.bpp", "infer.psnr", "loss"]
    scored.metrics({"psnr": 30}, "epoch", Place(0, 0, "infer"))
    assert scored.run.collect_sequence_info("metric")["metric"][1]["values"]["last"] == 30
    scored.close()


@pytest.mark.slow
def test_the_index_never_lacks_a_live_run():
    live, found = AimRun("runs", None, "live"), []
    live.hparams({str(n): n for n in range(500)})
    upkeep, reader = Upkeep(Path("runs").resolve()), aim.Repo(str(Path("runs").resolve()))
    upkeep.index()

    def go_on():
        for step in range(15):
            live.metrics({"loss": step}, "step", Place(step, 1, "train"))
            upkeep.index()

    (writer := threading.Thread(target=go_on)).start()
    while writer.is_alive():
        with contextlib.suppress(RocksIOError):  # a compaction took a file from under the reader
            index = reader.request_tree("meta", read_only=True, skip_read_optimization=True)
            found.append(bool(index.get(("meta", "chunks", live.run.hash, "attrs"))))
        index = None
    assert found and all(found) and len(in_aim()["live"]["losses"]) == 15
    live.close()


FULL_DISK = """
import os, resource, sys
from compressai_runner.loggers.aim_exit import limit_exit_handler
import aim
limit_exit_handler()
run = aim.Run(repo=".", system_tracking_interval=None, capture_terminal_logs=False)
run["status"] = "running"
run.add_tag("running")
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
sys.exit(7)
"""


@pytest.mark.slow
def test_a_process_whose_writes_fail_exits_and_its_run_is_not_called_finished():
    assert run([sys.executable, "-c", FULL_DISK], timeout=100).returncode == 7
    shutil.rmtree(".aim/check_ins")  # rather than wait for its heartbeat to be overdue
    (upkeep := Upkeep(Path.cwd())).index()
    upkeep.check_and_terminate_stalled_runs()
    (found,) = in_aim(".").values()
    assert (found["status"], found["tags"]) == ("killed", ["killed"]) and found["dates"][1]


@pytest.fixture
def server():
    """A real `aim server` on loopback, and its address."""
    Path("served").mkdir()
    aim.Repo("served", init=True).close()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("aim"), "server", "--repo=served"]
    command += ["--host=127.0.0.1", f"--port={port}"]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            wait_for(listens, process)
            yield process, f"aim://127.0.0.1:{port}"
        finally:
            kill_group(process)


@pytest.mark.slow
def test_a_run_resumes_on_a_server_and_ends_though_that_stops(server, monkeypatch, capsys):
    process, address = server
    with pytest.raises(Crash):
        attempt(epochs=2, repo=address, crash=CrashAfter(8))
    attempt(epochs=2, repo=address)
    assert "Aim failed" not in capsys.readouterr().err
    ((name, found),) = in_aim("served").items()
    assert (name, found["tags"], found["losses"]) == ("a", ["finished"], losses("a"))
    assert ui._repo_for(address) == Path("served").resolve()

    class Pauses:
        def after_step(self, runner):
            os.killpg(process.pid, signal.SIGSTOP)

    with monkeypatch.context() as patch:
        patch.setattr("compressai_runner.loggers.aim.PATIENCE_SECONDS", 0.2)
        logger = AimLogger(repo=address)
        given = with_callbacks(classification(), pauses=Pauses())
        BaseRunner().train(**given, loggers={"aim": logger}, num_epochs=3, logdir="runs/a")
    assert record("runs/a")["status"] == "finished"
    assert capsys.readouterr().err.count("did not take the last rows") == 1
    os.killpg(process.pid, signal.SIGCONT)
    assert logger._closed.wait(60)  # or its thread would go on calling a server that is gone
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    with pytest.raises(InputError, match="no Aim server answers"):
        ui._repo_for(address)


def test_a_logger_that_hangs_holds_up_no_run(monkeypatch, capsys):
    class Hangs:
        flushes = 0

        def flush_log(self):
            self.flushes += 1
            threading.Event().wait()

        def close_log(self):
            while True:
                try:  # noqa: SIM105
                    time.sleep(99)
                except Exception:
                    pass

    monkeypatch.setattr("compressai_runner.training.superlogger.PATIENCE_SECONDS", 0.2)
    loggers = {"hangs": Hangs(), "tensorboard": None}
    BaseRunner().train(**classification(), loggers=loggers, num_epochs=2, logdir="runs/a")
    assert record("runs/a")["status"] == "finished" and loggers["hangs"].flushes == 1
    assert capsys.readouterr().err.count("logger 'hangs' did not finish") == 2


@pytest.mark.parametrize(
    ("words", "said"),
    [("", "no runs in it yet. Train one first"), ("--port 99999", "one from 1024 to 65535")],
)
def test_the_ui_says_what_it_lacks(words, said, capsys):
    assert main(["ui", *words.split()]) == 2 and said in capsys.readouterr().err


def type_in_the_ui(**columns):
    """Changes the only run as the UI's process does, in the repo's database."""
    with contextlib.closing(sqlite3.connect("runs/.aim/run_metadata.sqlite")) as database, database:
        for column, text in columns.items():
            database.execute(f"UPDATE run SET {column} = ?", (text,))


@pytest.mark.slow
def test_a_name_and_a_description_typed_in_the_ui_outlast_a_failure_and_a_resume():
    class Types:
        def after_step(self, runner):
            if runner.step == 8:
                time.sleep(0.5)  # until Aim has the start's status
                type_in_the_ui(name="Baseline", description="For Table 2")

    with pytest.raises(Crash):
        attempt(epochs=2, types=Types(), fails=Fails())
    assert re.fullmatch(r"For Table 2\nError: .*fault.*", in_aim()["Baseline"]["description"])
    attempt(epochs=2)
    assert {name: run["description"] for name, run in in_aim().items()} == {
        "Baseline": "For Table 2"
    }


@pytest.mark.slow
def test_scoring_a_run_on_other_images_leaves_its_settings(train, photos):
    quick = ["steps=1", "loggers.aim={}", "callbacks={pictures: null, rd_plot: null}"]
    train(*quick)
    before = Path("runs/tiny/hparams.json").read_text(), in_aim()["tiny"]["hparams"]
    train(*quick, "phase=infer", f"loaders.infer.path={photos}/test/0.png")
    assert Path("runs/tiny/eval/infer.json").exists()
    assert (Path("runs/tiny/hparams.json").read_text(), in_aim()["tiny"]["hparams"]) == before


@pytest.mark.slow
def test_a_new_repo_has_the_tables_that_aim_would_make_and_takes_no_process(tmp_path, monkeypatch):
    def content(root):
        with contextlib.closing(sqlite3.connect(root / ".aim/run_metadata.sqlite")) as database:
            # Alembic writes a table's constraints in any order.
            lines = (line for sql in database.iterdump() for line in sql.splitlines())
            return sorted(line.strip(" ,") for line in lines), (root / ".aim/VERSION").read_text()

    for name in ("theirs", "ours"):
        (tmp_path / name).mkdir()
    aim.Repo(str(tmp_path / "theirs"), init=True).close()
    monkeypatch.delattr("subprocess.Popen")
    aim_repo.create(tmp_path / "ours")
    assert content(tmp_path / "ours") == content(tmp_path / "theirs")
