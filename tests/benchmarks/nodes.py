"""Drills on two nodes, which are network namespaces with a host name each and a veth pair between them.

pytest -n 0 tests/benchmarks/nodes.py    # as root, with iproute2
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
from support.cases import STEPS, assert_same_run
from support.launch import ROOT, TIMEOUT, checkpoint, rows

pytestmark = pytest.mark.parametrize("case", ["train_vqvae.py"], indirect=True)
SPACES = [f"plaintrain-{os.getpid()}-{node}" for node in (0, 1)]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture(autouse=True)
def network():
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with contextlib.ExitStack() as cleanup:
        for space in SPACES:
            ip(f"netns add {space}")
            cleanup.callback(ip, f"netns delete {space}")
        ip(f"-n {SPACES[0]} link add wire type veth peer name wire netns {SPACES[1]}")
        for node, space in enumerate(SPACES):
            ip(f"-n {space} address add 192.0.2.{node + 1}/24 dev wire")
            ip(f"-n {space} link set wire up")
            ip(f"-n {space} link set lo up")
        yield


@contextlib.contextmanager
def launchers(case, folder, loopback=False, environment=None):
    """torchrun on each node. With `loopback`, a node's own name resolves as Debian's installer has it."""
    started = []
    for node, space in enumerate(SPACES):
        addresses = ["127.0.1.1" if loopback and other == node else f"192.0.2.{other + 1}" for other in (0, 1)]
        (folder / f"hosts{node}").write_text(f"127.0.0.1 localhost\n{addresses[0]} node0\n{addresses[1]} node1\n")
        torchrun = f"{sys.executable} -m torch.distributed.run --nnodes=2 --node_rank={node} --master_addr=192.0.2.1"
        shell = f"hostname node{node} && mount --bind hosts{node} /etc/hosts && "
        shell += f"{torchrun} {shlex.quote(str(ROOT / case.script))} {case.flags} > node{node}.log 2>&1"
        # As the first process of its own PID namespace, the shell takes the whole node with it when it is killed.
        isolated = ["ip", "netns", "exec", space, "unshare", "--uts", "--mount-proc", "--pid", "--kill-child"]
        started.append(subprocess.Popen([*isolated, "sh", "-c", shell], cwd=folder, env=environment))
    try:
        yield started
    finally:
        for launcher in started:
            launcher.send_signal(signal.SIGKILL)
            launcher.wait()


def test_train_cut_the_link_and_resume(case, tmp_path):
    out = tmp_path / "run"
    with launchers(case, tmp_path) as nodes:
        while len(rows(out)) < 30:
            assert nodes[0].poll() is None, (tmp_path / "node0.log").read_text()
            time.sleep(0.01)
        ip(f"-n {SPACES[1]} link set wire down")
        time.sleep(5)
        assert 25 <= checkpoint(out)["step"] <= rows(out)[-1]["step"] < STEPS
    ip(f"-n {SPACES[1]} link set wire up")
    with launchers(case, tmp_path) as nodes:
        assert [node.wait(TIMEOUT) for node in nodes] == [0, 0]
    assert "resuming at step" in (tmp_path / "node0.log").read_text()
    assert_same_run(out, case.unbroken)


def test_a_host_name_on_loopback_gets_its_remedy(case, tmp_path):
    logs = [tmp_path / f"node{node}.log" for node in (0, 1)]
    with launchers(case, tmp_path, loopback=True) as nodes:
        deadline = time.monotonic() + TIMEOUT
        while not any(node.poll() for node in nodes):  # the one that dials fails, while the other waits for its call
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert any("GLOO_SOCKET_IFNAME" in log.read_text() for log in logs)
    with launchers(case, tmp_path, loopback=True, environment=os.environ | {"GLOO_SOCKET_IFNAME": "wire"}) as nodes:
        assert [node.wait(TIMEOUT) for node in nodes] == [0, 0]
    assert_same_run(tmp_path / "run", case.unbroken)
