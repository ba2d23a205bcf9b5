"""How a host's CPUs are divided."""

import os

import pytest

from hvdlaunch.host.probes.machine import cores
from hvdlaunch.launcher.plan.build import make_plan
from hvdlaunch.launcher.plan.cpus import share_cpus
from hvdlaunch.launcher.plan.model import RunIdentity
from hvdlaunch.launcher.spec.model import HostSpec, JobSpec
from hvdlaunch.shared.protocol.facts import Gpu, HostFacts
from tests.support import needs

# Two sockets of four cores, each core with two threads.
CORES = [[core, core + 8] for core in range(8)]
NEAR = [(0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)]


def shared(near, ranks):
    gpus = tuple(Gpu(index, f"GPU-{index}", near_cpus=cpus) for index, cpus in enumerate(near))
    facts = HostFacts(cores=CORES, gpus=gpus, nvidia_hardware=bool(gpus))
    plan = make_plan(JobSpec((HostSpec("a", ranks),)), RunIdentity("id", "."), {"a": facts})
    return share_cpus(plan.hosts[0])


def test_ranks_get_whole_cores_near_their_gpus():
    assert shared([NEAR[1], NEAR[0], NEAR[1], NEAR[0]], 4) == (
        4,
        {0: [4, 5, 12, 13], 1: [0, 1, 8, 9], 2: [6, 7, 14, 15], 3: [2, 3, 10, 11]},
    )


@pytest.mark.parametrize("near", [[], [(), ()], [NEAR[0], NEAR[0]], [NEAR[0], ()]])
def test_all_cpus_are_used_where_nearness_is_unknown_or_lopsided(near):
    assert shared(near, 2) == (8, dict(enumerate(map(list, NEAR))))


def test_nothing_is_bound_on_a_shared_or_crowded_host():
    assert shared(NEAR * 2, 2) == shared([], 1) == (None, None)
    assert shared([], 16) == (1, None)


def test_ranks_are_bound_unless_the_user_has_other_plans(local):
    if os.cpu_count() < 2:
        needs.lacking("two CPUs")
    show = (
        "python",
        "-c",
        "import os; print(os.environ['OMP_NUM_THREADS'], *os.sched_getaffinity(0))",
    )
    everything = sorted(map(str, os.sched_getaffinity(0)))
    first, second = (line.split() for line in local.run("train", "-np", "2", *show).lines())
    assert first[0] == str(len(everything) // 2)
    assert sorted({*first[1:], *second[1:]}) == everything
    assert set(first[1:]).isdisjoint(second[1:]) == (len(cores()) > 1)
    own = local.run("train", "-np", "2", "-x", "OMP_NUM_THREADS=7", *show).lines()[0].split()
    assert (own[0], sorted(own[1:])) == ("7", everything)
