"""Give a rank its own GPU, and prove that TensorFlow computes on it."""

from typing import Any

from hvdlaunch.errors import HostError

_FIX = "install a TensorFlow that suits the card and its driver, or use --device cpu"


def no_gpu(tf: Any) -> HostError:
    why = "its warnings above name what did not load"
    if not tf.test.is_built_with_cuda():
        why = "it is built without CUDA"
    return HostError(
        f"this rank was given a GPU, but TensorFlow {tf.__version__} has none and would train on "
        f"the CPU: {why}",
        "see what `hvdlaunch doctor` finds, or use --device cpu",
    )


def pin(tf: Any, local_rank: int, required: bool) -> None:
    config = tf.config.experimental  # Its names are the same from TensorFlow 1.15 on.
    gpus = config.list_physical_devices("GPU")
    if not gpus:
        if required:
            raise no_gpu(tf)
        return
    if 1 < len(gpus) <= local_rank:
        raise HostError(
            f"local rank {local_rank} has no GPU of its own: the host shows {len(gpus)}",
            "start at most one rank for each GPU",
        )
    own = gpus[local_rank if len(gpus) > 1 else 0]
    try:
        if config.get_visible_devices("GPU") != [own]:
            config.set_visible_devices(own, "GPU")
    except RuntimeError:
        raise HostError(
            "TensorFlow has taken all of the host's GPUs before this rank could choose its own",
            "call hl.init() before creating any tensor or model",
        ) from None
    prove(tf)


def prove(tf: Any) -> None:
    try:
        with tf.device("/gpu:0"):
            product = tf.matmul(tf.fill([64, 64], 2.0), tf.fill([64, 64], 0.5))
            total = float(tf.reduce_sum(product))
    except (tf.errors.OpError, RuntimeError) as error:
        raise HostError(f"TensorFlow cannot compute on this rank's GPU: {error}", _FIX) from None
    if "GPU" not in product.device or total != 64**3:
        raise HostError(f"a test computation gave {total} on {product.device}, not {64**3}", _FIX)
