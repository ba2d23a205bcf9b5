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
        "have the stall check name the missing ranks under Gloo, where it saw no ranks at all",
        "horovod/common/gloo/gloo_controller.cc",
        "global_ranks_.reserve(size_);",
        "global_ranks_.resize(size_);",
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


_OPS = "horovod/tensorflow/mpi_ops.cc"
_WITH_NCCL = [
    Patch(
        "ask the chosen nvcc which cards it knows, and not the first on the PATH",
        "cmake/build_utils.py",
        "['nvcc', cuda_nvcc]",
        "[cuda_nvcc]",
    ),
    Patch(
        "accept NVIDIA's wheel of NCCL, which has no libnccl.so",
        "cmake/Modules/FindNCCL.cmake",
        'set(NCCL_LIBNAME "nccl")',
        'set(NCCL_LIBNAME "libnccl.so.2" "nccl")',
    ),
    Patch(
        "find that NCCL without LD_LIBRARY_PATH",
        _TARGET,
        "$ORIGIN/../../tensorflow/python",
        "$ORIGIN/../../tensorflow/python;$ENV{NCCL_RUN_PATH}",
    ),
    Patch(
        "let nvcc have a C++ compiler of its own, where it rejects the system's",
        "CMakeLists.txt",
        'set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")',
        'set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")\nif(NOT CMAKE_CUDA_HOST_COMPILER)\n'
        '    set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")\nendif()',
    ),
    Patch(
        "link with none of that compiler's libraries",
        "CMakeLists.txt",
        "    enable_language(CUDA)\n",
        '    enable_language(CUDA)\n    if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")\n'
        '        list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES INCLUDE REGEX "/targets/")\n'
        "    endif()\n",
    ),
]
_WITH_NEW_STREAMS = [
    Patch(
        "get the raw CUDA stream, now that AsGpuStreamValue is not exported",
        _OPS,
        "// Forward declaration of AsGpuStreamValue\n"
        "namespace stream_executor {\nnamespace gpu {\n"
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);\n",
        '#include "xla/stream_executor/stream.h"\n'
        "namespace stream_executor {\nnamespace gpu {\n"
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n}\n",
    ),
    Patch(
        "drop the stream header's old place",
        _OPS,
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"\n',
        "",
    ),
    Patch(
        "define Horovod's LOG after TensorFlow's is undefined",
        _OPS,
        "#undef LOG\n",
        '#undef LOG\n#include "../common/logging.h"\n',
    ),
]


def patches_for(tensorflow: Tuple[int, ...], gpu: bool) -> List[Patch]:
    """Return the patches for a build against that version of TensorFlow."""
    patches = _ALWAYS + (_WITH_NCCL if gpu else [])
    if tensorflow >= (2, 16):
        patches += [_WITHOUT_XLA, *(_WITH_NEW_STREAMS if gpu else [])]
    return patches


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
