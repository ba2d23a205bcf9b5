"""Real Slurm on the test cluster: slurmctld on the head, and slurmd on each host.

Nodes have the same names as the hosts. Each has four CPUs, and character devices serve as its
GPUs: two on a and b, and one on c. Those on b and c can be had in parts. Node d is host
c again, in a partition of its own, as at a site where Slurm knows of no GPUs.
"""

import os
import re
import subprocess

import hvdlaunch
from tests.support import needs, nvidia_smi
from tests.support.launching import HVDLAUNCH, clean_environment, wait_until

GPUS = {"a": 2, "b": 2, "c": 1}
_SHARED = {"b": ",mps:200", "c": ",shard:4"}
_DEVICES = ("/dev/null", "/dev/zero")


class Slurm:
    def __init__(self, cluster):
        for name in ("munged", "slurmctld", "slurmd", "sbatch"):
            needs.program(name)
        self._cluster = cluster
        self._folder = folder = cluster.folder / "slurm"
        (folder / "state").mkdir(parents=True)
        self.env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"/mnt/gpu:{os.path.dirname(HVDLAUNCH)}:{os.environ['PATH']}",
        }
        self._configure()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = {name: folder / f"munge.{name}" for name in ("key", "pid", "log", "seed")}
        options = [f"--{name}-file={path}" for name, path in files.items()]
        self._daemons = [
            self._start(cluster.head, "munged", "-Ff", f"--socket={folder}/munge", *options)
        ]
        wait_until((folder / "munge").exists, 20, "munged")
        self._daemons.append(self._start(cluster.head, "slurmctld", "-D"))
        self._nodes = []
        for number, (name, gpus) in enumerate(GPUS.items()):
            nvidia_smi.install(cluster[name].disk / "gpu", gpus, host=number)
            (folder / f"tmp-{name}").mkdir()
            self._nodes.append(self._start(cluster[name], "slurmd", "-D", "-N", name))
        (folder / "tmp-d").mkdir()
        self._nodes.append(self._start(cluster["c"], "slurmd", "-D", "-N", "d"))
        wait_until(lambda: self("sinfo", "-ho", "%T %D", check=False) == "idle 4", 60, "Slurm")

    def _configure(self):
        folder, head = self._folder, self._cluster.head
        nodes = "".join(
            f"NodeName={name} NodeAddr={self._cluster[name].address} CPUs=4 RealMemory=4000 "
            f"Gres=gpu:{gpus}{_SHARED.get(name, '')}\n"
            for name, gpus in GPUS.items()
        )
        (folder / "slurm.conf").write_text(f"""
ClusterName=tests
SlurmctldHost=head({head.address})
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}/tmp-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu,mps,shard
MpiDefault=none
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
{nodes}
NodeName=d NodeAddr={self._cluster["c"].address} Port=6828 CPUs=4 RealMemory=4000
PartitionName=main Nodes=a,b,c Default=YES PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=a,b,c PriorityTier=2
PartitionName=plain Nodes=d
""")
        (folder / "gres.conf").write_text(
            "".join(
                f"NodeName={name} Name=gpu File={device}\n"
                for name, gpus in GPUS.items()
                for device in _DEVICES[:gpus]
            )
            + "NodeName=b Name=mps Count=200\nNodeName=c Name=shard Count=4\n"
        )

    def _start(self, machine, daemon, *options):
        """The daemons end with the tests, even if those are killed."""
        env = {"PATH": f"/mnt/gpu:{needs.SYSTEM_PATH}", "SLURM_CONF": self.env["SLURM_CONF"]}
        # A job script runs the launcher on a node, so jobs see the source that logins do not.
        unhide = ["unshare", "--mount", "sh", "-c", 'umount "$0"; exec "$@"', hvdlaunch.__path__[0]]
        command = [
            "setpriv",
            "--pdeathsig",
            "KILL",
            *machine.enter,
            *(unhide if daemon == "slurmd" else []),
            needs.program(daemon),
            *options,
        ]
        return subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def __call__(self, *command, check=True):
        env = {**clean_environment(), **self.env}
        done = subprocess.run(
            [*self._cluster.head.enter, *command], env=env, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def allocate(self, *options):
        """The variables of a new allocation, which lasts until `clear`."""
        job = self("salloc", "--no-shell", *options) or self("squeue", "-ho", "%A")
        known = self.job(job)
        nodes, tasks = int(known["NumNodes"]), int(known["NumTasks"])
        each = f"{tasks // nodes}(x{nodes})"
        return {
            "SLURM_JOB_ID": job,
            "SLURM_JOB_NODELIST": known["NodeList"],
            "SLURM_NTASKS": str(tasks),
            "SLURM_TASKS_PER_NODE": each,
            "SLURM_JOB_CPUS_PER_NODE": each,
        }

    def job(self, number):
        return dict(re.findall(r"(\S+?)=(\S*)", self("scontrol", "-o", "show", "job", number)))

    def wait(self, number, *states, seconds=150):
        states = states or ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        wait_until(lambda: self.job(number)["JobState"] in states, seconds, f"one of {states}")
        return self.job(number)

    def clear(self):
        self("scancel", "--user=root")
        wait_until(lambda: not self("squeue", "-h"), 60, "an empty queue")

    def close(self):
        self("scontrol", "shutdown", check=False)
        for daemon in (*self._nodes, *reversed(self._daemons)):
            daemon.terminate()
            daemon.wait()
