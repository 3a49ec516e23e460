"""Studies at their real size, and work that is shared between two hosts."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from helpers import english
from saved_files import written

import lmkiln

pytestmark = pytest.mark.soak

SHAPE = {"layers": 2, "width": 64, "context": 32, "vocab_size": 320}
FLAGS = [f"--model.{name}={value}" for name, value in SHAPE.items()]


@pytest.fixture
def text(tmp_path):
    return written(tmp_path / "text.txt", english(400_000))


def test_the_budget_that_a_blind_study_names_is_informative(text, tmp_path):
    short = lmkiln.compare(text, tmp_path / "short", ["a"], seeds=1, steps=10)
    assert not short["informative"]
    assert lmkiln.compare(text, tmp_path / "enough", ["a"], seeds=1, **short["budget_needed"])["informative"]


class Hosts:
    """Two network namespaces, with a cable between them."""

    def __init__(self):
        self.names, self.launchers = [f"lmkiln{os.getpid()}{side}" for side in "ab"], []

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.names[host], *command.split()], check=True)

    def connect(self):
        self.ip(0, f"link add cable type veth peer name cable netns {self.names[1]}")
        for host in (0, 1):
            for command in (f"address add 10.213.0.{host + 1}/24 dev cable", "link set cable up", "link set lo up"):
                self.ip(host, command)

    def torchrun(self, *arguments, own=((), ())):
        """One process on each. `own` are the arguments that differ between them."""
        for host, name in enumerate(self.names):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={host}", "--master-addr=10.213.0.1", f"--local-addr=10.213.0.{host + 1}"]
            command += ["-m", "lmkiln", *map(str, [*arguments, *own[host]]), "--threads=1", "--json"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            self.launchers.append(psutil.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"}, **pipes))
        return self.launchers[-2:]

    def switch_off(self, launcher):
        with suppress(psutil.NoSuchProcess):
            for process in [launcher, *launcher.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        launcher.wait()


@pytest.fixture
def hosts():
    both = Hosts()
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", both.names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        subprocess.run(["ip", "netns", "add", both.names[1]], check=True)
        both.connect()
        yield both
    finally:
        for launcher in both.launchers:
            both.switch_off(launcher)
        for name in both.names:
            subprocess.run(["ip", "netns", "delete", name])


def test_training_on_two_hosts_gives_the_loss_of_one(hosts, text, tmp_path):
    train = {"batch_size": 8, "precision": "f32"}
    flags = [f"--train.{name}={value}" for name, value in train.items()]
    own = [["--out", tmp_path / name] for name in ("first", "unused")]  # only the first host writes
    first, second = hosts.torchrun("train", text, "--steps=40", *FLAGS, *flags, own=own)
    result = json.loads(first.communicate()[0])
    alone = lmkiln.train(text, tmp_path / "one", steps=40, model=SHAPE, train=train).checkpoint.manifest.result
    assert result["val_loss"] == pytest.approx(alone.val_loss, rel=2e-3)
    assert (first.returncode, second.wait()) == (0, 0) and not (tmp_path / "unused").exists()


@pytest.mark.parametrize("lost", [0, 1])
def test_a_study_on_two_hosts_survives_the_loss_of_either(lost, hosts, text, tmp_path):
    variants, study = ["a", "b:model.mlp=gelu"], tmp_path / "two"
    launchers = hosts.torchrun(
        "compare", text, "--out", study, "--steps=200", "--seeds=2", *FLAGS, *(f"--variant={each}" for each in variants)
    )
    while len(list(study.glob(".claims/**/resume.safetensors"))) < 2:
        assert [each.poll() for each in launchers] == [None, None]
        time.sleep(0.02)
    hosts.ip(lost, "link set cable down")
    hosts.switch_off(launchers[lost])
    shared = json.loads(launchers[1 - lost].stdout.readline())  # torchrun itself goes on waiting for the other host
    alone = lmkiln.compare(text, tmp_path / "one", variants, steps=200, seeds=2, model=SHAPE, threads=1)
    assert [each["bits_per_byte"] for each in shared["variants"]] == [
        each["bits_per_byte"] for each in alone["variants"]
    ]
    assert json.loads((study / "results.json").read_bytes()) == shared


def test_hosts_that_do_not_share_the_folder_are_told_so(hosts, text, tmp_path):
    own = [["--out", tmp_path / name] for name in ("here", "there")]
    first, _ = hosts.torchrun("compare", text, "--steps=5", "--variant=a", *FLAGS, own=own)
    assert "file system that they share" in first.communicate()[1]
