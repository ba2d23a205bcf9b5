"""How ranks find one another: the store, the choice of interfaces, and real Horovod on both."""

import http.client
import json
import re
import subprocess

import pytest

from hvdlaunch.launcher.attempt.store import Store
from hvdlaunch.launcher.plan import network
from hvdlaunch.launcher.spec.model import HostSpec
from hvdlaunch.shared.protocol.facts import HostFacts, Interface
from hvdlaunch.shared.protocol.notices import StoreDelete, StoreGet, StorePut
from tests.support.launching import SCRIPTS, job_processes


@pytest.fixture
def request_to(local):
    """Requests to the endpoints of two agents, which are both on this machine."""
    show = "echo $HOROVOD_GLOO_RENDEZVOUS_ADDR; sleep 100"
    launch = local.start("train", "-H", "localhost:1,127.0.0.1:1", "sh", "-c", show)
    launch.wait_for("] 127.0.0.1:", 2)

    def request(agent, method, path, body=None, token=None):
        address, _, right = launch.lines(agent)[0].partition("/")
        connection = http.client.HTTPConnection(address, timeout=10)
        connection.request(method, f"/{right if token is None else token}:1/{path}", body)
        response = connection.getresponse()
        return response.status, response.read()

    return request


def test_the_store_is_shared_and_forgets_a_finished_scope(request_to):
    value = bytes(range(256)) * 4000
    assert request_to(1, "GET", "s/rank_0") == request_to(1, "GET", "s/0") == (404, b"")
    request_to(0, "PUT", "s/rank_0", b"")
    request_to(0, "PUT", "s/0", value)
    while (reply := request_to(1, "GET", "s/0"))[0] == 404:
        pass
    assert reply == (200, value)
    assert request_to(1, "GET", "s/rank_0") == (200, b"")
    assert request_to(0, "DELETE", "s/0") == request_to(1, "DELETE", "s/1") == (200, b"")
    assert request_to(1, "GET", "s/0") == request_to(0, "GET", "s/rank_0") == (404, b"")


def test_a_read_brings_the_rest_of_its_scope_once_and_nothing_that_was_deleted():
    store = Store()

    def ask(host, kind, key, scope="s"):
        kinds = {"put": (StorePut, b""), "get": (StoreGet, True), "delete": (StoreDelete,)}
        request, *more = kinds[kind]
        return [reply.key for _, reply in store.handle(host, request(scope, key, *more))]

    for key in "012":
        ask("a", "put", key)
    ask("a", "put", "9", "another")
    assert ask("b", "get", "1") == ["0", "2", "1"]
    ask("a", "put", "3")
    assert ask("b", "get", "1") == ["3", "1"]
    ask("a", "delete", "0")
    assert ask("c", "get", "3") == ["1", "2", "3"]


def test_the_store_needs_its_token(request_to):
    request_to(0, "PUT", "s/key", b"right")
    for token in ("", "0" * 32):
        assert request_to(0, "GET", "s/key", token=token) == (403, b"")
        assert request_to(0, "PUT", "s/key", b"wrong", token=token) == (403, b"")
    assert request_to(0, "GET", "s/key") == (200, b"right")


def interfaces(head, *options):
    plan = json.loads(head.run("plan", "--json", *options, "true").out)
    return [host["interface"] for host in plan["hosts"]]


def test_interfaces_are_found_despite_their_names_and_docker0(head):
    assert interfaces(head, "-H", "a,b,c,localhost") == ["eth0", "ens5", "enp3s0", "br0"]
    assert interfaces(head, "-H", "a:2") == ["lo"]


def test_a_better_looking_network_that_leads_nowhere_is_passed_over(head, cluster):
    for number, name in enumerate("ab", 1):
        cluster[name].shell(
            "ip link add ib0 type veth peer ib-peer; ip link set ib0 up; ip link set ib-peer up\n"
            f"ip address add 10.1.0.{number}/24 dev ib0"
        )
    try:
        assert interfaces(head, "-H", "a,b") == ["eth0", "ens5"]
    finally:
        for name in "ab":
            cluster[name].shell("ip link delete ib0")


def test_an_interface_that_was_named_is_verified_too(head):
    done = head.run("train", "-H", "a,b", "--interface", "docker0", "true", status=69)
    assert "b cannot connect to a at 172.17.0.1 (docker0)" in done.err
    done = head.run("train", "-H", "a,b", "--interface", "eth0", "true", status=69)
    assert re.search(r"b: no interface eth0 .* it has .*ens5 \(10", done.err)


def test_a_firewall_is_named_with_its_direction(head, cluster):
    cluster["b"].shell(
        "nft 'add table ip wall; add chain ip wall in { type filter hook input priority 0; }; "
        f"add rule ip wall in ip saddr {cluster['a'].address} tcp flags syn / syn,ack drop'"
    )
    try:
        done = head.run("train", "-H", "a,b,c", "true", status=69)
    finally:
        cluster["b"].shell("nft delete table ip wall")
    assert done.err.startswith(
        f"error: b: a cannot connect to b at {cluster['b'].address} (ens5): no answer"
    )
    assert done.err.count("error:") == 1
    assert done.seconds < 15


def test_the_fastest_shared_network_wins():
    def host(number):
        slow = Interface("eth0", f"10.0.0.{number}", "10.0.0.0/24", 1000)
        fast = Interface("ib0", f"10.9.0.{number}", "10.9.0.0/24", 100_000)
        return HostFacts(network_id=str(number), interfaces=(slow, fast))

    offered = network.candidates([HostSpec("a"), HostSpec("b")], {"a": host(1), "b": host(2)})
    dials = {
        "a": {"b": {"10.0.0.2": "ok", "10.9.0.2": "ok"}},
        "b": {"a": {"10.0.0.1": "ok", "10.9.0.1": "ok"}},
    }
    assert network.choose(offered, dials) == ({"a": "ib0", "b": "ib0"}, [])
    dials["b"]["a"] = dict.fromkeys(dials["b"]["a"], "another machine answered")
    (problem,) = network.choose(offered, dials)[1]
    assert "b cannot connect to a at 10.9.0.1 (ib0): another machine answered" in problem.message


def test_two_horovod_jobs_share_uneven_hosts(head, horovod):
    first = head.start("train", "-H", "a:2,b:1", SCRIPTS / "allreduce.py", "go").wait_for("sum", 3)
    as_on_mig = ("-x", "HVDLAUNCH_REDUCE_ON=cpu")
    second = head.run("train", "-H", "b:1,a:1", *as_on_mig, SCRIPTS / "allreduce.py")
    head.write("go", "")
    assert second.lines(1) == ["sum 3 cross 1 2"] * 2
    first.finish(0)
    for rank, cross in enumerate(["0 2", "0 1", "1 2"]):
        assert first.lines(rank) == [f"sum 6 cross {cross}"] * 2


def test_a_local_job_stays_on_loopback_and_the_launcher_listens_nowhere(head, cluster, horovod):
    launch = head.start("train", "-np", "2", SCRIPTS / "allreduce.py", "go").wait_for("sum", 2)
    table = subprocess.check_output([*cluster.head.enter, "ss", "-Htanp"], text=True).splitlines()
    ours = [row for row in table if any(f"pid={pid}," in row for pid in job_processes())]
    assert len(ours) > 4
    assert all(row.split()[3].startswith("127.0.0.1:") for row in ours)
    assert not any(f"pid={launch.process.pid}," in row for row in table)
    head.write("go", "")
    launch.finish(0)
