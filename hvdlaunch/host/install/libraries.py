"""The versions of NVIDIA's libraries to install, where TensorFlow would take the newest."""

from typing import Any, List, Mapping

from hvdlaunch.shared.versions import version_tuple

LAST_CUDNN_BEFORE_TURING = "9.10.2.21"
"""It serves cards from Maxwell to Blackwell. Later ones begin with Turing."""


def nccl_pin(build: Mapping[str, Any], major: int) -> str:
    """NCCL aborts if ranks differ in its version, as hosts that were set up a week apart would."""
    least = build["requires"].get("nccl")
    return f"nvidia-nccl-cu{major}" + (f"=={least}" if least else "")


def cudnn_pins(build: Mapping[str, Any], major: int) -> List[str]:
    least = build["requires"].get("cudnn")
    if not least or build["requires"].get("is_cudnn_exact") or version_tuple(least) < (9,):
        return []
    return [f"nvidia-cudnn-cu{major}=={max(least, LAST_CUDNN_BEFORE_TURING, key=version_tuple)}"]
