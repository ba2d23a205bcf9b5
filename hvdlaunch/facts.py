"""What an agent found on its host. Plans and checks are pure functions of these."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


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
    processes: tuple[GpuProcess, ...] = ()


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
    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str | None = None
    """What nvidia-smi complained of."""
    visible_devices: str | None = None
    granted_devices: str | None = None
    """CUDA_VISIBLE_DEVICES as Slurm set it."""

    open_mpi: str | None = None
    mpi_has_pmix: bool = False
    slurm_has_pmix: bool = False
    horovod_has_mpi: bool | None = None

    network_id: str = ""
    """Equal on hosts that are really one machine, which share a loopback."""
    interfaces: tuple[Interface, ...] = ()

    program_found: bool = True
    files: dict[str, str | None] = field(default_factory=dict)
    """For each file that was asked about, its checksum or "present", or None if it is missing."""
    variables_mentioned: tuple[str, ...] = ()
    """What follows HVDLAUNCH_ anywhere in the script."""

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> HostFacts:
        nested = {
            "packages": {name: Package(**found) for name, found in fields["packages"].items()},
            "gpus": tuple(
                Gpu(**{**gpu, "processes": tuple(GpuProcess(*item) for item in gpu["processes"])})
                for gpu in fields["gpus"]
            ),
            "interfaces": tuple(Interface(*interface) for interface in fields["interfaces"]),
        }
        return cls(**{**fields, **nested})
