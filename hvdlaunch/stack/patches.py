"""The changes that Horovod 0.28.1's source needs, each anchored to the text that it replaces."""

import os
from typing import List, NamedTuple, Sequence, Tuple

from hvdlaunch.errors import LaunchError


class Patch(NamedTuple):
    """Replace `old`, which must occur exactly `times` times in `path`, with `new`."""

    reason: str
    path: str
    old: str
    new: str
    times: int = 1


_TARGET = "horovod/tensorflow/CMakeLists.txt"
_NAME_LIBRARY = 'set_target_properties(${TF_TARGET_LIB} PROPERTIES PREFIX "")'

_ALWAYS = [
    Patch(
        "compile only the copy of Gloo that is linked",
        "CMakeLists.txt",
        "add_subdirectory(third_party/gloo)",
        "add_subdirectory(third_party/gloo EXCLUDE_FROM_ALL)",
    ),
    Patch("leave out debugging information", "setup.py", "'RelWithDebInfo'", "'Release'"),
    Patch(
        "make HOROVOD_GLOO_IFACE apply to the meshes that carry the traffic",
        "horovod/common/gloo/gloo_context.cc",
        "  assert(global_context.IsEnabled());\n",
        "  assert(global_context.IsEnabled());\n  gloo_iface_ = global_context.gloo_iface_;\n",
    ),
    Patch(
        "find libraries beside the installed package, so that one wheel serves many environments",
        _TARGET,
        _NAME_LIBRARY,
        _NAME_LIBRARY + "\nset_target_properties(${TF_TARGET_LIB} PROPERTIES BUILD_RPATH "
        '"$ORIGIN/../../tensorflow;$ORIGIN/../../tensorflow/python")',
    ),
]

_WITHOUT_XLA = Patch(
    "leave out the XLA kernels, whose headers have moved",
    _TARGET,
    'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")\n',
    "",
)


def patches_for(tensorflow: Tuple[int, ...]) -> List[Patch]:
    """The patches for a build against that version of TensorFlow."""
    return _ALWAYS + ([_WITHOUT_XLA] if tensorflow >= (2, 16) else [])


def apply(patches: Sequence[Patch], source: str) -> None:
    for patch in patches:
        path = os.path.join(source, patch.path)
        with open(path, encoding="utf-8") as file:
            text = file.read()
        found = text.count(patch.old)
        if found != patch.times:
            raise LaunchError(
                f"cannot patch Horovod's {patch.path} to {patch.reason}: "
                f"expected {patch.old.strip()!r} {patch.times} time(s), found it {found} time(s)",
                "this is a fault in hvdlaunch; please report it with this message",
            )
        with open(path, "w", encoding="utf-8") as file:
            file.write(text.replace(patch.old, patch.new))
