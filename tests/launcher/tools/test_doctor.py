"""`hvdlaunch doctor`, with real TensorFlow and Horovod."""

import json
import re

from tests.released import assert_extends, released
from tests.support import needs, nvidia_smi


def findings(launch):
    assert_extends(json.loads(launch.out), released("doctor.json"), values=False)
    found = json.loads(launch.out)["findings"]
    assert all(each.keys() == {"host", "check", "level", "message", "fix"} for each in found)
    return {(each["host"], each["check"], each["level"]): each["message"] for each in found}


def test_it_examines_the_hosts_that_it_can_reach(head, horovod):
    needs.program("mpirun")
    found = findings(
        head.run("doctor", "--json", "-H", "a,nowhere,b", "--controller", "mpi", status=69)
    )
    assert "does not resolve" in found["nowhere", "login", "error"]
    assert [key for key in found if key[2] != "ok"] == [("nowhere", "login", "error")]
    assert ("b", "compute", "ok") in found
    assert re.search(
        r"mpi4py on 2 ranks.* latency [\d.]+ ms, bandwidth", found["a,b", "allreduce", "ok"]
    )


def test_a_healthy_machine_as_a_table(local, horovod):
    table = local.run("doctor", "-np", "2").out
    assert re.search(r"^ok +localhost +allreduce +through horovod on 2 ranks", table, re.MULTILINE)
    assert not list(local.folder.iterdir())


def test_every_gpu_is_tried(local, horovod):
    options = ["--skip-check", "cpu-build"]
    table = local.run("doctor", *options, env=nvidia_smi.on_path(local, 2), status=69).out
    assert "2 x NVIDIA A100-SXM4-40GB, driver 550.54.15" in table
    for index in range(2):
        assert re.search(f"error +localhost +compute +GPU {index}: .* built without CUDA", table)
