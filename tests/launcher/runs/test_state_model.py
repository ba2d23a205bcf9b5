"""`train`, `stop`, `status`, signals and deletions at random moments, against a model."""

import json
import random
import shutil
import signal
import time

import pytest

from tests.support.launching import job_processes, wait_until
from tests.support.models import seeds

# It takes a moment to start, and a moment to drain.
SLOW_PYTHON = '#!/bin/sh\nsleep 0.4; exec python3 "$@"'
RANK = 'trap "sleep 0.3; exit" TERM; while :; do sleep 0.1; done'


class Model:
    def __init__(self, site, chance):
        self.site, self.chance = site, chance
        self.launchers, self.ended, self.suspended, self.stored_stops = {}, {}, set(), set()
        self.latest = None

    def status(self, name):
        return json.loads(self.site.run("status", "--json", name).out)

    def has_ranks(self, name):
        return any(line.startswith("sh -c") and name in line for line in job_processes().values())

    def train(self, name):
        options = ["--name", name, "--python", self.site.folder / "slow"]
        launch = self.site.start("train", *options, "sh", "-c", RANK, name)
        if name in self.launchers:
            assert "already running" in launch.finish(2).err
            return

        def has_claimed():
            done = self.site.start("status", "--json", name).finish()
            return not done.status and json.loads(done.out)["launcher"]["pid"] == launch.process.pid

        wait_until(has_claimed)
        self.launchers[name], self.latest = launch, name

    def look(self, name):
        if name in self.launchers:
            status = self.status(name)
            assert status["launcher"]["pid"] == self.launchers[name].process.pid
            live = ["suspended"] if name in self.suspended else ["starting", "running"]
            assert status["state"] in live
        elif name in self.ended:
            assert self.status(name)["state"] == self.ended[name]

    def stop(self, name, is_named=True):
        done = self.site.start("stop", *[name] * is_named).finish()
        if name in self.suspended:
            assert done.status == 69, str(done)
            assert "suspended" in done.err
            self.stored_stops.add(name)
        elif name in self.launchers:
            assert done.status == 0, str(done)
            assert not self.has_ranks(name)
            self.end(name, "stopped", 75)
        else:
            is_clear = name in self.ended and (is_named or not self.launchers)
            assert done.status == (0 if is_clear else 2), str(done)
            assert not self.has_ranks(name)
        assert all(each.process.poll() is None for each in self.launchers.values())

    def stop_the_latest(self, _):
        if self.latest:
            self.stop(self.latest, is_named=False)

    def end(self, name, state, status):
        self.launchers.pop(name).finish(status, 30)
        self.suspended.discard(name)
        self.stored_stops.discard(name)
        self.ended[name] = state

    def kill(self, name):
        if name in self.launchers:
            self.launchers[name].process.kill()
            self.end(name, "lost", -signal.SIGKILL)
            wait_until(lambda: not self.has_ranks(name), 15)

    def suspend_or_wake(self, name):
        if name in self.suspended:
            self.launchers[name].process.send_signal(signal.SIGCONT)
            self.suspended.remove(name)
            if name in self.stored_stops:
                self.end(name, "stopped", 75)
        elif name in self.launchers:
            self.launchers[name].process.send_signal(signal.SIGSTOP)
            self.suspended.add(name)

    def delete(self, name):
        if name in self.launchers:
            shutil.rmtree(self.site.folder / ".hvdlaunch/runs" / name, ignore_errors=True)


@pytest.mark.parametrize("seed", seeds(3))
def test_status_is_true_and_stop_ends_the_run_that_was_meant(local, seed):
    local.write("slow", SLOW_PYTHON).chmod(0o755)
    chance, names = random.Random(seed), [f"first-{seed}", f"second-{seed}"]
    model = Model(local, chance)
    actions = [model.train, model.stop, model.suspend_or_wake] * 2
    actions += [model.train, model.stop_the_latest, model.kill, model.delete]
    model.train(names[0])
    for _ in range(14):
        name = chance.choice(names)
        time.sleep(chance.choice([0, 0, 0.2, 0.6]))
        chance.choice(actions)(name)
        model.look(name)
    for name in names:
        model.look(name)
        model.kill(name)
