"""Can this TensorFlow drive these GPUs? Decided from its build information alone."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hvdlaunch.launcher.checks.finding import Finding
from hvdlaunch.launcher.plan.model import HostPlan
from hvdlaunch.launcher.ranges import fold_numbers
from hvdlaunch.shared.protocol.facts import Gpu, Package
from hvdlaunch.shared.versions import version_tuple

Version = tuple[int, ...]

_DRIVERS: dict[Version, str] = {
    (9,): "384.81",
    (10,): "410.48",
    (10, 1): "418.39",
    (10, 2): "440.33",
    (11,): "450.80.02",
    (12,): "525.60.13",
    (13,): "580",
}
# A driver compiles only the PTX of its own CUDA or an older one. From 12.5 on, TensorFlow's
# generated kernels have the PTX of the CUDA that it was built with.
_PTX_DRIVERS: dict[Version, str] = {
    (12, 5): "555",
    (12, 6): "560",
    (12, 8): "570",
    (12, 9): "575",
    (13, 0): "580",
    (13, 1): "590",
}
# The first CUDA that knows each generation of cards, and the oldest card that each CUDA knows.
_FIRST_CUDA = [((10, 0), (12, 8)), ((9, 0), (11, 8)), ((8, 0), (11, 0)), ((7, 5), (10, 0))]
_OLDEST_CARD = {10: (3, 5), 11: (3, 5), 12: (5, 0), 13: (7, 5)}
# For drivers that are too old to tell a card's compute capability.
_BY_NAME = {
    r"\b(A100|A30)\b": "8.0",
    r"\b(A10|A16|A40)\b|RTX (30|A\d)": "8.6",
    r"\bT4\b|RTX 20|GTX 16|TITAN RTX|Quadro RTX": "7.5",
    r"V100|TITAN V": "7.0",
    r"P100": "6.0",
    r"\bP40?\b|GTX 10|TITAN Xp": "6.1",
    r"\bM[46]0\b|GTX 9|GTX TITAN X": "5.2",
    r"\bK80\b": "3.7",
    r"\bK[24]0|GTX 780|GTX TITAN": "3.5",
    r"GTX (6\d0|7[67]0)": "3.0",
}
_TENSORFLOW_1_WRAPPER = """use NVIDIA's TensorFlow 1 image. In hvdlaunch.yaml:
    defaults:
      wrapper: >-
        docker run --rm -i --gpus all --network host --ipc host
        -v "$PWD:$PWD" -w "$PWD" nvcr.io/nvidia/tensorflow:23.03-tf1-py3"""
_SETUP = "run `hvdlaunch setup --gpu --hosts HOSTS`"


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def capability_of(gpu: Gpu) -> Version | None:
    by_name = (
        capability for pattern, capability in _BY_NAME.items() if re.search(pattern, gpu.name)
    )
    return version_tuple(gpu.capability or next(by_name, "")) or None


def check_cuda(host: HostPlan, tensorflow: Package) -> Iterator[Finding]:
    def error(check: str, message: str, fix: str) -> Finding:
        return Finding(host.name, check, "error", message, fix)

    build, name = tensorflow.build, f"TensorFlow {tensorflow.version}"
    if build.get("cuda") is False:
        package = " and ".join(tensorflow.distributions) or "tensorflow"
        message = f"{name} ({package}, in {tensorflow.location}) is built without CUDA"
        message += ", so training would run on the CPU"
        if host.facts.in_container and host.spec.wrapper:
            yield error("cpu-build", "this is a CPU image: " + message, "use an image for GPUs")
        elif host.facts.machine != "x86_64":
            fix = f"PyPI has no CUDA build for {host.facts.machine}: install NVIDIA's, or use its "
            yield error("cpu-build", message, fix + "container, or use --device cpu")
        else:
            yield error("cpu-build", message, _SETUP + ", or use --device cpu")
    cuda = version_tuple(build.get("cuda_version") or "")[:2]
    if not cuda:
        return
    name += f", built for CUDA {_dotted(cuda)}"
    needed, driver = _DRIVERS.get(cuda) or _DRIVERS.get(cuda[:1]), host.gpus[0].driver
    if needed and driver and version_tuple(driver) < version_tuple(needed):
        yield error(
            "driver",
            f"its driver is {driver}, and {name}, needs {needed} or later",
            "upgrade the driver, or install an older TensorFlow; with NVIDIA's "
            "forward-compatibility package, use --skip-check driver",
        )
    kinds: dict[tuple[str, Version | None], set[str]] = {}
    for gpu in host.gpus:
        kinds.setdefault((gpu.name, capability_of(gpu)), set()).add(str(gpu.index))
    for (card, capability), indices in kinds.items():
        if not capability:
            continue
        which = f"GPU {fold_numbers(indices)} ({card}, compute capability {_dotted(capability)})"
        if problem := _card_problem(capability, cuda, tensorflow):
            level, why, fix = problem
            verb = "cannot be used by" if level == "error" else "has no ready-made code in"
            yield Finding(host.name, "card", level, f"{which} {verb} {name}\n  {why}", fix)
        if not (problem and problem[0] == "error"):
            for check, why, fix in _other_problems(host, capability, cuda, tensorflow):
                yield error(check, f"{which} {why}", fix)
    yield from _libraries(host, name, cuda, build.get("cudnn_version"))


def _built(package: Package) -> list[tuple[str, Version]]:
    pairs = (each.split("_") for each in package.build.get("capabilities", ()))
    return [(kind, divmod(int(number), 10)) for kind, number in pairs]


def _code_for(card: Version, package: Package) -> set[str]:
    """Return `sm` if it has machine code for the card, and `compute` if it has PTX for it."""
    return {
        kind
        for kind, target in _built(package)
        if target <= card and (kind == "compute" or target[0] == card[0])
    }


def _other_problems(
    host: HostPlan, card: Version, cuda: Version, tensorflow: Package
) -> Iterator[tuple[str, str, str]]:
    driver, horovod = host.gpus[0].driver, host.facts.packages.get("horovod")
    needed = _PTX_DRIVERS.get(cuda)
    is_from_ptx = _code_for(card, tensorflow) == {"compute"}
    if is_from_ptx and needed and driver and version_tuple(driver) < version_tuple(needed):
        yield (
            "driver",
            f"runs TensorFlow {tensorflow.version}'s kernels from PTX, which driver {driver} "
            f"cannot compile: it needs {needed} or later",
            "upgrade the driver, or install TensorFlow 2.17 or older; with NVIDIA's "
            "forward-compatibility package, use --skip-check driver",
        )
    cudnn = tensorflow.build["installed"].get("cudnn", "")
    if card < (7, 5) and version_tuple(cudnn) >= (9, 11):
        yield "libraries", f"is too old for cuDNN {cudnn}", _SETUP + ", which installs 9.10"
    is_used = "horovod" in host.facts.needs
    if horovod and is_used and _built(horovod) and not _code_for(card, horovod):
        cards = ", ".join(horovod.build["capabilities"])
        why = f"has no code in its Horovod, which is built for {cards}: gradients would be wrong"
        yield "card", why, _SETUP


def _card_problem(card: Version, cuda: Version, tensorflow: Package) -> tuple[str, str, str] | None:
    built = _built(tensorflow)
    oldest = min((target for _, target in built), default=_OLDEST_CARD.get(cuda[0], (3, 0)))
    if card < oldest:
        why = (
            f"The card is too old: that build needs compute capability {_dotted(oldest)} or later."
        )
        return "error", why, "use a newer card, an older TensorFlow, or --device cpu"
    first = next((first for generation, first in _FIRST_CUDA if card >= generation), (0,))
    if any(target[0] == card[0] and target <= card for _, target in built) or (
        not built and cuda >= first
    ):
        return None
    # Machine code can be compiled from PTX at start-up, but cuDNN for CUDA 10 then gives NaN.
    if cuda >= (11,) and (
        not built or any(kind == "compute" and target <= card for kind, target in built)
    ):
        why = "It will be compiled at the first start, which can take half an hour."
        fix = "run `hvdlaunch doctor` first; the driver keeps what it has compiled in ~/.nv"
        return "warning", why, fix
    why = "It would take the GPU's memory and sit at 0% use, or produce NaN losses."
    return (
        "error",
        why,
        _TENSORFLOW_1_WRAPPER
        if (tensorflow.version or "").startswith("1.")
        else _SETUP + " in a new environment",
    )


def _libraries(host: HostPlan, name: str, cuda: Version, cudnn: str | None) -> Iterator[Finding]:
    found = host.facts.cuda_libraries
    if "libcuda.so.1" not in found:
        fix = "install the driver's libraries (libcuda1), or add their folder to LD_LIBRARY_PATH"
        if host.spec.wrapper:
            fix = (
                "start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility, or with --nv"
            )
        message = "nvidia-smi works, but the driver's library libcuda.so.1 is missing"
        yield Finding(host.name, "libcuda", "error", message, fix)
    runtime = _dotted(cuda) if cuda < (11,) else "11.0" if cuda[0] == 11 else str(cuda[0])
    for needed in [f"libcudart.so.{runtime}", *([f"libcudnn.so.{cudnn}"] if cudnn else [])]:
        # TensorFlow 1.15 says only "10", and means 10.0.
        if not any(f"{each}.".startswith(f"{needed}.") for each in found):
            others = [each for each in found if each.startswith(needed.partition(".")[0] + ".")]
            fix = "install that version, or load it with --activate"
            if cuda >= (12,):
                fix = f"{host.facts.python} -m pip install 'tensorflow[and-cuda]'"
            message = f"{name}, needs {needed}; found: {', '.join(others) or 'no version of it'}"
            yield Finding(host.name, "libraries", "error", message, fix)
