"""A real Slurm of two nodes on loopback, with its own config, key and state."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

import psutil

from nemo_rl.distributed.network import free_ports

SCRIPT = Path(__file__).parents[2] / "examples/slurm/ray.sbatch"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
NODES = ("n1", "n2")
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
# A requeued job is held until the credentials of its last start have expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=2048
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=60
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 RealMemory=8192 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 RealMemory=8192 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
GRES = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"  # Slurm books devices without opening them


def is_installed():
    return all(shutil.which(program, path=PATH) for program in PROGRAMS)


def wait_until(condition, describe, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.2)
    return found


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.variables = inherited | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}

    def run(self, *command, cwd=None, variables=None):
        done = subprocess.run(
            list(map(str, command)), env=self.variables | (variables or {}), cwd=cwd, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, folder, *command, options=(), variables=None):
        sbatch = ["sbatch", "--parsable", "--nodes=2", *options, SCRIPT]
        return Job(self, self.run(*sbatch, *command, cwd=folder, variables=variables), folder)

    def cancel_all(self):
        if jobs := self.run("squeue", "--noheader", "--format=%i").split():
            self.run("scancel", *jobs)
            wait_until(lambda: not self.run("squeue", "--noheader"), self.logs, 90)

    def logs(self):
        return "\n".join(path.read_text()[-3000:] for path in self.folder.glob("*.log"))


class Job:
    def __init__(self, slurm, number, folder):
        self.slurm, self.number, self.folder = slurm, number, folder

    @property
    def output(self):
        log = self.folder / f"slurm-{self.number}.out"
        return log.read_text() if log.exists() else ""

    def show(self):
        words = self.slurm.run("scontrol", "--oneliner", "show", "job", self.number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def has_ended(self):
        return self.show()["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait_for(self, condition):
        found = wait_until(lambda: condition() or self.has_ended(), lambda: self.output + self.slurm.logs())
        assert condition(), self.output
        return found

    def finish(self):
        """Its exit status, once it has left nothing behind."""
        self.wait_for(self.has_ended)
        wait_until(lambda: not self.processes(), lambda: [process.cmdline() for process in self.processes()], 20)
        assert not list(self.folder.glob(f".nemo-rl-{self.number}-*"))
        return int(self.show()["ExitCode"].split(":")[0])

    def processes(self, node=None):
        wanted = {"SLURM_JOB_ID": self.number, "SLURM_CONF": self.slurm.variables["SLURM_CONF"]}
        wanted |= {"SLURMD_NODENAME": node} if node else {}
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if wanted.items() <= process.environ().items():
                    found.append(process)
        return found


@contextmanager
def running_slurm():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))  # for sockets
        slurm, ports = Slurm(folder), list(islice(free_ports(20000, 30000), 3))
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host, ports=ports, user=getpass.getuser()))
        (folder / "gres.conf").write_text(GRES)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        for name in ("state", *NODES):
            (folder / name).mkdir()

        def start(name, *command):
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            daemon = stack.enter_context(subprocess.Popen(command, env=slurm.variables, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        start("munged", "munged", "--foreground", "--force", *options)  # which lets the folder be ours alone
        wait_until((folder / "munge.socket").exists, slurm.logs, 30)
        start("slurmctld", "slurmctld", "-D")
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%t %D") == "idle 2", slurm.logs, 60)
        stack.callback(slurm.cancel_all)
        yield slurm
