"""The job's interpreter must have what the job imports, in builds that suit the hosts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from hvdlaunch.launcher.checks.cuda import check_cuda
from hvdlaunch.launcher.checks.finding import Finding
from hvdlaunch.launcher.plan.commands import names_an_interpreter, script_of
from hvdlaunch.launcher.plan.model import HostPlan, LaunchPlan
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.shared.protocol.facts import Package


def check_software(plan: LaunchPlan) -> Iterator[Finding]:
    is_named = names_an_interpreter(plan.spec.command)
    otherwise = ", or start the command with `python`" if is_named else ", or set --python"
    for host in plan.hosts:
        facts = host.facts
        setup = "run `hvdlaunch setup" + " --gpu" * bool(host.gpus)
        setup += " --hosts HOSTS" * (not host.spec.is_local)
        setup += f" --python {facts.python}`" if host.spec.is_local or is_named else "`"
        if missing := [
            name
            for name in ("TensorFlow", "Horovod")
            if name.lower() in {*facts.needs} - {*facts.packages}
        ]:
            message = f"{facts.python} has no {' and no '.join(missing)}"
            yield Finding(host.name, "software", "error", message, setup + otherwise)
        tensorflow, horovod = (
            facts.packages.get(name) if name in facts.needs else None
            for name in ("tensorflow", "horovod")
        )
        if tensorflow:
            yield from _shadowing(host, tensorflow)
        if tensorflow and host.wants_tf_keras and not _has_its_tf_keras(host, tensorflow):
            message = f"it lacks the tf_keras that Keras 2 needs on TensorFlow {tensorflow.version}"
            fix = setup.replace("setup", "setup --keras 2", 1)
            yield Finding(host.name, "software", "error", message, fix)
        if tensorflow and host.gpus:
            yield from check_cuda(host, tensorflow)
        if tensorflow and horovod:
            for level, message in _horovod_problems(plan, host, horovod, tensorflow):
                yield Finding(host.name, "horovod", level, message, setup)
        if horovod and facts.own_address is not None and plan.spec.controller == "gloo":
            yield from _binding(plan, host)
    yield from _differences(plan)


def _has_its_tf_keras(host: HostPlan, tensorflow: Package) -> bool:
    return (host.keras or "").split(".")[:2] == (tensorflow.version or "").split(".")[:2]


def _shadowing(host: HostPlan, tensorflow: Package) -> Iterator[Finding]:
    version = tensorflow.version or "no installed package"
    imported = f"`import tensorflow` gives {version} from {tensorflow.location}"
    if len(tensorflow.distributions) > 1:
        kind = "CUDA" if tensorflow.build.get("cuda") else "CPU"
        names = list(tensorflow.distributions)
        message = f"{' and '.join(names)} have overwritten one another; {imported}, a {kind} build"
        fix = f"`pip uninstall {' '.join(names)}`, and install one of them"
        yield Finding(host.name, "shadowing", "warning", message, fix)
    if tensorflow.shadows:
        message = f"{imported}, which hides the one in {tensorflow.shadows}"
        yield Finding(
            host.name, "shadowing", "warning", message, "remove the one that you do not want"
        )


def _horovod_problems(
    plan: LaunchPlan, host: HostPlan, horovod: Package, tensorflow: Package
) -> Iterator[tuple[str, str]]:
    build = horovod.build
    if not build["extension"]:
        yield "error", "its Horovod was built without TensorFlow"
        return
    installed = (tensorflow.version or "").partition("+")[0].partition(".post")[0]
    if installed and build["tensorflow"] and build["tensorflow"].replace("-", "") != installed:
        yield (
            "error",
            f"its Horovod was built for TensorFlow {build['tensorflow']}, not {installed}",
        )
    if plan.spec.controller == "gloo" and not build["gloo"]:
        yield "error", "its Horovod was built without Gloo"
    if host.gpus and plan.size > 1 and not build["nccl"] and not plan.uses_mig:
        yield "warning", "its Horovod was built without NCCL, so gradients will go through the CPU"


def _binding(plan: LaunchPlan, host: HostPlan) -> Iterator[Finding]:
    address = host.facts.own_address or ""
    if not address or (host.interface != "lo" and (address.startswith("127.") or address == "::1")):
        right = next(
            (i.address for i in host.facts.interfaces if i.name == host.interface), "its address"
        )
        what = f"resolves to {address}, so Gloo will bind there, where the others cannot reach it"
        yield Finding(
            host.name,
            "loopback",
            "error",
            "its Horovod is not hvdlaunch's build, so it ignores `interface`, and its name "
            + (what if address else "does not resolve"),
            f"map the name to {right} in its /etc/hosts, or run `hvdlaunch setup --hosts HOSTS`",
        )


def _differences(plan: LaunchPlan) -> Iterator[Finding]:
    def package(name: str) -> Callable[[HostPlan], str | None]:
        def version(host: HostPlan) -> str | None:
            found = host.facts.packages.get(name) if name in host.facts.needs else None
            return found.version and found.version.partition("+")[0] if found else None

        return version

    def python(host: HostPlan) -> str | None:
        return host.facts.python_version.rpartition(".")[0] if host.facts.needs else None

    def keras(host: HostPlan) -> str | None:
        return host.keras and host.keras[0] if host.facts.needs or plan.spec.auto else None

    def nccl(host: HostPlan) -> str | None:
        horovod = (
            host.facts.packages.get("horovod") if host.gpus and package("horovod")(host) else None
        )
        if not horovod:
            return None
        return "with NCCL" if horovod.build["nccl"] else "without NCCL"

    def nccl_version(host: HostPlan) -> str | None:
        tensorflow = host.facts.packages.get("tensorflow") if nccl(host) == "with NCCL" else None
        return tensorflow.build.get("installed", {}).get("nccl") if tensorflow else None

    script, same_setup = script_of(plan.spec.command), "set the hosts up alike, or choose --python"
    aspects: list[tuple[str, Callable[[HostPlan], str | None], str, str]] = [
        ("Python", python, "warning", same_setup),
        ("TensorFlow", package("tensorflow"), "error", same_setup),
        ("Keras", keras, "error", "give all hosts the same `hvdlaunch setup --keras`"),
        ("Horovod", package("horovod"), "error", same_setup),
        ("Horovod", nccl, "error", same_setup),
        ("NCCL", nccl_version, "error", "install one version of nvidia-nccl-cu12 on all hosts"),
        (
            f"{script} of checksum",
            lambda host: host.facts.script_checksum,
            "error",
            "copy it over, or use --sync",
        ),
    ]
    for what, value_of, level, fix in aspects:
        values = {host.name: value for host in plan.hosts if (value := value_of(host))}
        for usual, _ in Counter(values.values()).most_common(1):
            most = fold(name for name, value in values.items() if value == usual)
            for name, value in values.items():
                if value != usual:
                    message = f"it has {what} {value}, unlike {most} ({usual})"
                    yield Finding(name, "differences", level, message, fix)
