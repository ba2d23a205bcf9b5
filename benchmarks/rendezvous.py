"""What Horovod's rendezvous costs the agents and the launcher. It needs root.

python -m benchmarks.rendezvous
"""

import time

from benchmarks.rig import JOBS, agents, command, cpu_seconds, megabytes, rig

# Ranks, hosts, and how many ranks of each host read as well as write.
SIZES = ((64, 8, 8), (256, 32, 8), (1024, 32, 1))


def main():
    print("| Ranks | Hosts | Readers on each | Each agent's CPU | Launcher's CPU | All memory |")
    print("|---" * 6 + "|")
    with rig() as site:
        for ranks, hosts, readers in SIZES:
            job = (JOBS / "rendezvous.py", str(ranks), str(readers))
            launch = site.spawn(*command("hvdlaunch", hosts, 1), *job).wait_for("waiting", hosts)
            groups = agents(), [launch.process.pid]
            before = list(map(cpu_seconds, groups))
            go = site.write("go", "")
            while launch.out.count("holding") < hosts and launch.process.poll() is None:
                time.sleep(0.5)
            each, launcher = (
                cpu_seconds(pids) - was for pids, was in zip(groups, before, strict=True)
            )
            memory, release = megabytes(), site.write("release", "")
            launch.finish(0)
            go.unlink()
            release.unlink()
            print(
                f"| {ranks:,} | {hosts} | {readers} | {each / hosts:.2f} s | {launcher:.2f} s "
                f"| {memory / hosts:,.0f} MB for each host |",
                flush=True,
            )


if __name__ == "__main__":
    main()
