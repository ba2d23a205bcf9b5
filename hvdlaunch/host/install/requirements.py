"""Install the user's packages, and keep the TensorFlow that Horovod was built for."""

import os
import re
import tempfile
from typing import Dict, List

from hvdlaunch.errors import LaunchError, UsageError
from hvdlaunch.host.install.steps import Steps
from hvdlaunch.host.install.target import Target

# Each of these installs the same folder, so one would overwrite another.
_RELEASES = ("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tensorflow-cpu-aws")
_OTHERS = ("tf-nightly", "tf-nightly-cpu", "tf-nightly-gpu", "intel-tensorflow", "tensorflow-rocm")
_CONFLICT = re.compile(r"The conflict is caused by:\n((?: +\S.*\n)+)")


def install_requirements(path: str, target: Target, steps: Steps) -> None:
    version, before = target.version_of("tensorflow") or "", _fingerprint(target)
    installed = [
        name.lower().replace("_", "-") for name in target.packages["tensorflow"]["distributions"]
    ]
    pins = [f"{name}=={version}" for name in installed]
    kept = [f"{name}=={version}" for name in (*_RELEASES, *_OTHERS)]
    kept.append(f"horovod=={target.version_of('horovod')}")
    path, logged = os.path.abspath(os.path.expanduser(path)), _size(steps.log)
    with tempfile.TemporaryDirectory() as folder:
        constraints = os.path.join(folder, "constraints.txt")
        with open(constraints, "w") as file:
            file.write("\n".join(kept))
        for name in set(_RELEASES + _OTHERS).difference(installed):
            _stand_in(folder, name, version)
        try:
            # TensorFlow is named too, so that NumPy and protobuf stay within its bounds.
            arguments = ["install", "--constraint", constraints, "--requirement", path, *pins]
            title = f"installing {os.path.basename(path)}"
            target.pip(title, arguments, {"PYTHONPATH": folder}, cwd=os.path.dirname(path))
        except LaunchError:
            with open(steps.log, "rb") as log:
                log.seek(logged)
                conflict = _CONFLICT.search(log.read().decode("utf-8", "replace"))
            if conflict and re.search("tensorflow|horovod|tf.nightly", conflict[1], re.IGNORECASE):
                raise _refusal(path, version, conflict[1].splitlines()) from None
            raise
    if _fingerprint(target) != before:
        raise LaunchError(
            f"{os.path.basename(path)} has replaced TensorFlow or Horovod with a file or a URL",
            "take that line out, and run `hvdlaunch setup` again to build Horovod for it",
        )


def _stand_in(folder: str, name: str, version: str) -> None:
    """While pip runs, it takes the TensorFlow that is there for this one too."""
    info = os.path.join(folder, f"{name.replace('-', '_')}-{version}.dist-info")
    os.mkdir(info)
    with open(os.path.join(info, "METADATA"), "w") as file:
        file.write(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def _fingerprint(target: Target) -> List[Dict[str, object]]:
    return [target.packages.get(name, {}) for name in ("tensorflow", "horovod")]


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _refusal(path: str, version: str, reasons: List[str]) -> LaunchError:
    quoted = "".join("\n  | " + line.strip()[:200] for line in reasons[:8])
    return UsageError(
        f"{os.path.basename(path)} does not go with TensorFlow {version}, which Horovod was built "
        f"for, so nothing of it was installed{quoted}",
        "loosen that requirement, or set up a new environment with --python and --tensorflow",
    )
