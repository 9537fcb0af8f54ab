"""Runs a small study on a real SLURM of its own, and disturbs it in every way that we know.

    apt-get install slurm-wlm munge && make .venv/.installed-dev
    python tools/slurm_test.py                # the trial
    python tools/slurm_test.py --serve        # only the cluster, until Ctrl-C

The cluster is this machine, under two node names. Its daemons listen on loopback, keep their state
in a temporary folder, and are stopped at the end. No system service or file is touched.
"""

import argparse
import contextlib
import getpass
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SLURM_CONF = """\
ClusterName=trial
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeHostname={host} NodeAddr={address} Port={ports[1]} CPUs=2
NodeName=localhost NodeHostname={host} NodeAddr={address} Port={ports[2]} CPUs=2
PartitionName=main Nodes={host} Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes={host} PriorityTier=2 PreemptMode=OFF
PartitionName=both Nodes=ALL
"""
STUDY = """\
base: quickstart
name: trial
steps: 1e6
steps_per_epoch: 1e6
log_every: 1
model: {N: 8, M: 12}
loaders: {train: {crop: 64, batch_size: 2}, infer: null}
schedulers: {net: null}
engine: {compile: false}
sweep: {task.lmbda: [0.01]}
study: {launcher: slurm, slurm: {time: 30, signal_delay_s: 60, cpus_per_task: 2}}
"""
SWEEP = [sys.executable, "-m", "compressai_runner", "sweep", "--config", "study.yaml"]
MEMBER = Path("runs/trial/task.lmbda=0.01")


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def wait_for(what, condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"timed out while waiting for {what}")
        time.sleep(0.5)


def free_port(address):
    with socket.create_server((address, 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def cluster(folder):
    host = socket.gethostname()
    address = socket.gethostbyname(host)
    if not ipaddress.ip_address(address).is_loopback:  # SLURM binds to what the name resolves to
        sys.exit(f"{host} resolves to {address}. Map it to 127.0.0.1 in /etc/hosts.")
    folder.chmod(0o755)  # munge wants a way to its socket
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    ports, user = [free_port(address) for _ in range(3)], getpass.getuser()
    settings = {"host": host.partition(".")[0], "address": address, "ports": ports, "user": user}
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, **settings))
    (folder / "state").mkdir()
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    os.environ["PATH"] += ":/usr/sbin"
    munged = ["munged", "--foreground", f"--socket={folder}/munge.socket"]
    munged += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            return stack.enter_context(running(command, stdout=log, stderr=log))

        start(*munged)
        wait_for("munged", (folder / "munge.socket").exists, 20)
        daemons = [start("slurmctld", "-D")]
        daemons += [start("slurmd", "-D", "-N", node) for node in (settings["host"], "localhost")]
        wait_for("the nodes", lambda: output("sinfo", "-h", "-o", "%T") == "idle", 60)
        for daemon in daemons:
            for connection in psutil.Process(daemon.pid).net_connections():
                assert ipaddress.ip_address(connection.laddr.ip).is_loopback, connection
        try:
            yield
        finally:
            output("scancel", f"--user={user}")  # on this cluster, which has only our jobs
            wait_for("the jobs to end", lambda: not output("squeue", "-h"), 90)


def record():
    file = MEMBER / "run.json"
    return json.loads(file.read_text()) if file.exists() else {}


def steps():
    file = MEMBER / "metrics.jsonl"
    rows = map(json.loads, file.read_bytes().split(b"\n")[:-1] if file.exists() else [])
    return [row["step"] for row in rows if row["per"] == "step"]


def job():
    (only,) = output("squeue", "-h", "-p", "main", "-o", "%i").split()
    return only


def end_in(seconds):
    end = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time.time() + seconds))
    output("scontrol", "update", f"JobId={job()}", f"EndTime={end}")


def await_training(attempt):
    hurried = set()

    def has_gone_on():
        # SLURM holds a requeued job back for two minutes. Within the same second, the node would
        # take it for the one that it has just ended.
        pending = set(output("squeue", "-h", "-p", "main", "-t", "PD", "-o", "%i").split())
        for waiting in pending - hurried if attempt > 1 else ():
            output("scontrol", "update", f"JobId={waiting}", "StartTime=now+5")
            hurried.add(waiting)
        now = record()
        return now.get("attempt") == attempt and len(steps()) >= now.get("step", 0) + 10

    wait_for(f"attempt {attempt} to train", has_gone_on)


def await_save(what):
    wait_for(f"a save after {what}", lambda: record()["status"] == "interrupted")
    assert record()["step"] == steps()[-1], "steps were lost"
    print(f"ok: {what}: saved at step {record()['step']}", flush=True)


def disturbances():
    import torch

    with running(SWEEP) as sweep:
        await_training(1)
        first = job()
        output("scontrol", "requeue", first)
        await_save("scontrol requeue")
        await_training(2)
        output("sbatch", "-p", "urgent", "-c", "2", "--wrap", "true")
        await_save("preemption")
        await_training(3)
        sweep.kill()
    with running(SWEEP, stdout=subprocess.PIPE, text=True) as sweep:
        assert any(f"(job {first})" in line for line in sweep.stdout) and job() == first
        print("ok: after kill -9, the next sweep adopted the job", flush=True)
        end_in(100)
        await_save("the time-limit signal")
        await_training(4)
        assert job() == first
        sweep.send_signal(signal.SIGINT)
        await_save("Ctrl-C")
        assert sweep.wait() == 130 and not output("squeue", "-h")

    total = f"steps={record()['step'] + 20}"
    subprocess.run([*SWEEP, total], check=True)
    subprocess.run([*SWEEP, total, "name=unbroken", "study.launcher=local"], check=True)
    assert steps() == list(range(1, record()["step"] + 1)), "steps were repeated or lost"
    ours, unbroken = (
        torch.load(run / "checkpoints/last.pt", weights_only=True)["models"]
        for run in (MEMBER, Path("runs/unbroken", MEMBER.name))
    )
    torch.testing.assert_close(ours, unbroken, rtol=0, atol=0)
    print(f"ok: after {record()['attempt']} attempts, the weights of an unbroken run", flush=True)


def ranks():
    shapes = {"two-nodes": "study.slurm={partition: both, nodes: 2}", "two-ranks": "study.ranks=2"}
    for name, shape in shapes.items():
        subprocess.run([*SWEEP, "steps=10", f"name={name}", shape], check=True)
        assert "2 ranks" in Path("runs", name, MEMBER.name, "train.log").read_text()
        print(f"ok: {name} under torchrun", flush=True)


def recipe():
    """The manual's job, on two CPU ranks, with its time limit brought forward."""
    page = (Path(__file__).resolve().parents[1] / "docs/train/clusters.md").read_text()
    script = page.partition("```bash\n")[2].partition("```")[0]
    for gpus, cpus in {
        "--gpus-per-node=4 --cpus-per-task=32": "--cpus-per-task=2",
        "torchrun --standalone": f"{sys.executable} -m torch.distributed.run",
        "--nproc-per-node 4": "--nproc-per-node 2",
        "my.yaml": f"study.yaml sweep=null name=trial/{MEMBER.name}",
    }.items():
        script = script.replace(gpus, cpus)
    Path("job.sh").write_text(script)
    output("sbatch", "job.sh")
    await_training(1)
    end_in(130)
    await_save("the time-limit signal to the manual's job")
    wait_for("the job to end", lambda: not output("squeue", "-h"), 60)
    shutil.rmtree(MEMBER.parent)


def two_ranks_at_the_limit():
    with running([*SWEEP, "study.ranks=2"]) as sweep:
        await_training(1)
        end_in(70)
        await_save("the time-limit signal to a member with two ranks")
        await_training(2)
        sweep.send_signal(signal.SIGINT)
        await_save("Ctrl-C, with two ranks")
        sweep.wait()
    shutil.rmtree(MEMBER.parent)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--serve", action="store_true", help="only start the cluster")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and all logs")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # the same arithmetic in every attempt
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # both nodes are this machine
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="slurm-") as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=not arguments.keep)
        os.chdir(folder)
        with cluster(folder):
            if not arguments.serve:
                Path("study.yaml").write_text(STUDY)
                recipe()
                two_ranks_at_the_limit()
                ranks()
                disturbances()
                return
            print(f"export SLURM_CONF={folder}/slurm.conf", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()


if __name__ == "__main__":
    main()
