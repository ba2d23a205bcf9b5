"""GPUs in Slurm as different sites have them."""

import pytest

from tests.support import nvidia_smi

SHOW = "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("options", "host"),
    [(["--partition=plain"], 2), (["--gres=shard:2"], 2), (["--gres=mps:50"], 1)],
    ids=["no-gres", "shard", "mps"],
)
def test_a_job_with_no_whole_gpu_of_its_own_still_trains_on_one(slurm, login, options, host):
    done = login.run("train", *SHOW, env=slurm.allocate(*options))
    assert done.lines() == [nvidia_smi.uuid(0, host)]


def test_a_step_with_fewer_gpus_than_its_job(slurm, login, cluster):
    env = slurm.allocate("--nodelist=a", "--gres=gpu:2")
    nvidia_smi.install(cluster["a"].disk / "gpu", 1)
    try:
        refused = login.run("train", *SHOW, env=env, status=69)
        assert "has 2 GPUs there, but its step was given only 1 [slurm-gpus]" in refused.err
        assert len(login.run("train", "--skip-check", "slurm-gpus", *SHOW, env=env).lines()) == 1
    finally:
        nvidia_smi.install(cluster["a"].disk / "gpu", 2)
