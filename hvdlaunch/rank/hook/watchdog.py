"""Keep any script from training on the wrong device."""

import functools
import os
import sys
from typing import Any

from hvdlaunch.errors import LaunchError
from hvdlaunch.rank.hook import channel, devices
from hvdlaunch.rank.hook.imports import after_import
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.shared.protocol import reports

_COLLECTIVES = (
    "allreduce",
    "grouped_allreduce",
    "allgather",
    "grouped_allgather",
    "broadcast",
    "alltoall",
    "reducescatter",
    "grouped_reducescatter",
)


def install() -> None:
    if setting("device") == "gpu" and "gpu-use" not in setting("skip_check", ""):
        after_import("tensorflow.python.eager.context", _watch_eager_context)
        after_import("tensorflow.python.client.session", _watch_sessions)
    if setting("reduce_on") == "cpu":
        after_import("horovod.tensorflow.mpi_ops", _reduce_on_cpu)


def stop(error: LaunchError) -> None:
    """Report the error and exit. A script could catch an exception and continue."""
    channel.report_error(error, str(error))
    sys.stderr.write(f"error: {error}\n")
    sys.stderr.flush()
    os._exit(error.status)


def _is_helper() -> bool:
    """Return whether this is a child, such as a data loader, that hides the GPUs on purpose.

    A process that has joined Horovod never counts as one.
    """
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return hidden and os.getpid() != os.getsid(0) and not channel.has_reported(reports.Joining)


def _watch_eager_context(module: Any) -> None:
    """Look only once the script has started the devices, so that it can configure them."""

    def look(context: Any) -> None:
        if not context.num_gpus() and not _is_helper():
            stop(devices.no_gpu(sys.modules["tensorflow"]))

    devices.at_start(module, look)


def _watch_sessions(module: Any) -> None:
    original = module.BaseSession.__init__

    @functools.wraps(original)
    def init(session: Any, *arguments: Any, **keywords: Any) -> None:
        original(session, *arguments, **keywords)
        # A session that was asked to have no GPU, as for preparing data, says nothing of the rank.
        config = keywords.get("config", arguments[2] if len(arguments) > 2 else None)
        if config is None or config.device_count.get("GPU", 1):
            module.BaseSession.__init__ = original
            if (
                not any(each.device_type == "GPU" for each in session.list_devices())
                and not _is_helper()
            ):
                stop(devices.no_gpu(sys.modules["tensorflow"]))

    module.BaseSession.__init__ = init


def _reduce_on_cpu(mpi_ops: Any) -> None:
    """Place the collectives on the CPU.

    NCCL does not support MIG. Horovod reduces wherever TensorFlow has placed the operation.
    """

    def on_cpu(operation: Any) -> Any:
        def placed(*arguments: Any, **keywords: Any) -> Any:
            with sys.modules["tensorflow"].device("/cpu:0"):
                return operation(*arguments, **keywords)

        return placed

    for name in ("horovod_" + name for name in _COLLECTIVES):
        if hasattr(mpi_ops.MPI_LIB, name):
            setattr(mpi_ops.MPI_LIB, name, on_cpu(getattr(mpi_ops.MPI_LIB, name)))
