"""`--controller mpi` on real Open MPI. The transport contract also runs under it."""

import importlib.util
import os

import pytest

from tests.support import needs
from tests.support.launching import HVDLAUNCH, SCRIPTS

MPI = ("train", "--controller", "mpi")


@pytest.fixture
def mpi4py(horovod):
    if not importlib.util.find_spec("mpi4py"):
        needs.lacking("mpi4py; `hvdlaunch setup --mpi` builds it")


def test_one_world_on_ssh_hosts_that_cannot_log_in_to_each_other(head, mpi4py):
    done = head.run(*MPI, "-H", "a:2,b:1", SCRIPTS / "with_mpi4py.py")
    assert done.lines() == ["6 a a b"] * 3


def test_one_world_in_slurm(login, mpi4py):
    done = login.spawn("salloc", "-n3", "-w", "b,c", HVDLAUNCH, *MPI, SCRIPTS / "with_mpi4py.py")
    assert done.finish(0).lines() == ["6 b b c"] * 3


def test_the_library_trains_under_it_and_a_failure_is_blamed_rightly(head, horovod):
    done = head.run(*MPI, "-H", "a:1,b:1", SCRIPTS / "resumable.py", "saved", "die:5", status=137)
    assert "error: rank 1 on b was killed by SIGKILL" in done.err
    assert len(list((head.folder / "saved").iterdir())) == 1


def test_a_horovod_without_mpi_is_named_before_the_launch(local):
    needs.program("mpirun")
    local.write("horovod/__init__.py", "")
    local.write("horovod/tensorflow/mpi_lib.so", open("/bin/true", "rb").read())  # noqa: SIM115
    local.write("train.py", "open('ran', 'w')")
    done = local.run(*MPI, "train.py", status=69)
    assert "Horovod was built without MPI" in done.err
    assert "hvdlaunch setup --mpi" in done.err
    assert not (local.folder / "ran").exists()


def test_a_missing_open_mpi_is_named(local):
    assert (
        "Open MPI is not on its PATH"
        in local.run(*MPI, "-x", "PATH=/no", "/bin/true", status=69).err
    )
    env = {"PATH": os.path.dirname(HVDLAUNCH)}
    assert (
        "needs Open MPI's compilers"
        in local.spawn(HVDLAUNCH, "setup", "--mpi", env=env).finish(1).err
    )


def test_an_open_mpi_without_pmix_is_named(login):
    """The real Open MPI, shown a folder of components that lacks the one for PMIx."""
    (login.folder / "components").mkdir()
    hidden = f"OMPI_MCA_mca_base_component_path={login.folder}/components"
    done = login.spawn("salloc", HVDLAUNCH, *MPI, "-x", hidden, "true").finish(69)
    assert "has no PMIx, which srun needs" in done.err
