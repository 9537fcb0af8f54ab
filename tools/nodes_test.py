"""Trains on two nodes whose host name resolves to loopback. They are network namespaces.

    apt-get install iproute2
    sudo python tools/nodes_test.py

The namespaces are joined only to each other, and are deleted at the end.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

TRAIN = [
    *("-m", "compressai_runner.train", "--config", "quickstart", "steps=4", "model={N: 8, M: 12}"),
    *("loaders={train: {crop: 64, batch_size: 2}, infer: null}", "loggers.aim=null"),
]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def two_nodes():
    nodes = [f"nodes-test-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            ip(f"netns add {node}")
            stack.callback(ip, f"netns delete {node}")
        ip(f"-n {nodes[0]} link add eth0 type veth peer name eth0 netns {nodes[1]}")
        for number, node in enumerate(nodes):
            ip(f"-n {node} address add 10.99.0.{number + 1}/24 dev eth0")
            ip(f"-n {node} link set eth0 up")
            ip(f"-n {node} link set lo up")
        yield nodes


def train(nodes, **variables):
    """Return whether the run finished, and what it printed. The first failure ends both nodes."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("a+") as log:
        options = {"cwd": folder, "env": os.environ | variables, "stdout": log, "stderr": log}
        processes = []
        for number, node in enumerate(nodes):
            place = [f"--node-rank={number}", "--master-addr=10.99.0.1"]
            command = ["ip", "netns", "exec", node, *torchrun, *place, *TRAIN]
            processes.append(subprocess.Popen(command, **options))
        while None in (codes := [each.poll() for each in processes]) and not any(codes):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        for process in processes:
            process.terminate()
            process.wait()
        log.seek(0)
        return codes == [0, 0], log.read()


def main():
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        sys.exit("Map this host's name to 127.0.1.1 in /etc/hosts, as Debian does.")
    with two_nodes() as nodes:
        finished, said = train(nodes)
        assert finished and "2 ranks" in said, said
        print("ok: two nodes train, with no variable set", flush=True)
        finished, said = train(nodes, GLOO_SOCKET_IFNAME="lo")
        assert not finished and "set GLOO_SOCKET_IFNAME" in said, said
        print("ok:", next(line for line in said.splitlines() if "set GLOO" in line))


if __name__ == "__main__":
    main()
