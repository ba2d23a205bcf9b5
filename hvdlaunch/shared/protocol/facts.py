"""What an agent found on its host. Plans and checks are pure functions of these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Some desktops compute a little, and MPS serves whoever does.
_HARMLESS = ("Xorg", "Xwayland", "gnome-shell", "gnome-remote-desktop", "kwin", "nvidia-cuda-mps")


class GpuProcess(NamedTuple):
    pid: int
    name: str
    memory_mib: int | None


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str = "GPU"
    memory_mib: int | None = None
    driver: str | None = None
    capability: str | None = None
    processes: tuple[GpuProcess, ...] = ()
    """Those that compute on it."""
    near_cpus: tuple[int, ...] = ()
    """Those of its NUMA node, where that is known."""

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")


class Interface(NamedTuple):
    name: str
    address: str
    network: str
    speed: int
    """In Mb/s, or 0 where the system does not say."""


class Package(NamedTuple):
    location: str
    version: str | None
    distributions: dict[str, str]
    shadows: str | None
    """Where another copy is, later on the path."""
    build: dict[str, Any]


class TrainerFacts(NamedTuple):
    """The files that a preset asked about, by path. None if one cannot be read."""

    texts: dict[str, str | None]
    rows: dict[str, int | None]
    home: str


@dataclass(frozen=True)
class HostFacts:
    workdir: str = "."
    home: str = "~"
    workdir_problem: str | None = None
    bundle: str = "<hvdlaunch>"
    """The folder that holds the agent, the hook and the example."""
    python: str = "python3"
    python_version: str = ""
    packages: dict[str, Package] = field(default_factory=dict)

    nvidia_hardware: bool = False
    has_nvidia_smi: bool = False
    gpus: tuple[Gpu, ...] = ()
    lost_gpus: Sequence[tuple[int, str]] = ()
    """Each one's index and bus address."""
    cuda_libraries: Sequence[str] = ()
    gpu_problem: str | None = None
    """What nvidia-smi complained of."""
    visible_devices: str | None = None
    granted_devices: str | None = None
    """CUDA_VISIBLE_DEVICES as Slurm set it."""

    open_mpi: str | None = None
    mpi_has_pmix: bool = False
    slurm_has_pmix: bool = False

    network_id: str = ""
    """Equal on hosts that are really one machine, which share a loopback."""
    interfaces: tuple[Interface, ...] = ()
    own_address: str | None = None
    """What its name resolves to, or "". Looked up only for a Horovod that would bind there."""

    in_container: bool = False
    shm_bytes: int | None = None
    disk_bytes: int | None = None
    descriptors: int | None = None
    cores: Sequence[Sequence[int]] = ()
    """The CPUs that the job may use, by core."""

    program_found: bool = True
    script_checksum: str | None = None
    file_sizes: dict[str, int | None] = field(default_factory=dict)
    """For each file that was asked about. None if it cannot be read."""
    needs: Sequence[str] = ()
    """Which of tensorflow and horovod the job is sure to import."""
    variables_mentioned: tuple[str, ...] = ()
    """What follows HVDLAUNCH_ anywhere in the script."""

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> HostFacts:
        nested = {
            "packages": {name: Package(**found) for name, found in fields["packages"].items()},
            "gpus": tuple(
                Gpu(
                    **{
                        **gpu,
                        "processes": _foreign(gpu["processes"]),
                        "near_cpus": tuple(gpu.get("near_cpus", ())),
                    }
                )
                for gpu in fields["gpus"]
            ),
            "interfaces": tuple(Interface(*interface) for interface in fields["interfaces"]),
        }
        return cls(**{**fields, **nested})


def _foreign(processes: Sequence[Sequence[Any]]) -> tuple[GpuProcess, ...]:
    found = (GpuProcess(*process) for process in processes)
    return tuple(each for each in found if not each.name.rpartition("/")[2].startswith(_HARMLESS))
