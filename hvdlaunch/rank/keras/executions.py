"""Run a train step on one batch, or on many in one call of a graph, as steps_per_execution asks."""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.keras import compat, step_sync, steps
from hvdlaunch.rank.keras.training import Training
from hvdlaunch.rank.tensorflow import batches, collectives, runs
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.runs import Run
from hvdlaunch.rank.training.step_status import Requests, StepStatus

_MOST_BYTES = 256 << 20  # of an execution's batches, which are all loaded before it begins


def steps_in_one(model: Any, group: int, sample: Callable[[], Any]) -> int:
    """Return the steps of an execution: 1, or whole updates of `group` steps."""
    wanted = compat.steps_per_execution(model)
    if wanted > 1:
        wanted = min(wanted, _MOST_BYTES // max(1, *collectives.gather(batches.bytes_in(sample()))))
    return 1 if wanted < 2 * group else wanted // group * group


class Executor:
    """Steps that run singly hold the ranks' sync. Otherwise it follows each execution."""

    def __init__(
        self,
        training: Training,
        train: Callable[[Any, Any], Tuple[Dict[str, Any], Any]],
        spec: Any,
        sizes: Tuple[int, int],
        is_single: bool,
        salt: object,
    ) -> None:
        """`train` takes a batch and its controls, and returns its logs and their weight.

        `sizes` count the controls, and the further numbers that come with the requests.
        """
        model = training.model
        self.names: Sequence[str] = ()
        self._spec, (self._controls, self._further) = spec, sizes
        self._loop: Optional[Tuple[Any, Any]] = None
        if not is_single:
            sync = tf.function(step_sync.sync, input_signature=[tf.TensorSpec([None])])
            self._sync = compat.direct_call(sync)

        def step(batch: Any, controls: Any, next_batch: Any, *requests: Any) -> Any:
            logs, weight = train(batch, controls)
            self.names = list(step_sync.scalars(logs))
            training.reseed(next_batch)
            if is_single:
                return step_sync.sync_step(requests[0], logs, weight), logs
            return step_sync.stacked(logs), logs

        more = [tf.TensorSpec([self._controls]), tf.TensorSpec([], tf.int64)]
        more += [tf.TensorSpec([step_sync.length_of_requests(self._further)])] * is_single
        with_xla = compat.wants_xla(model, model.train_step)
        self.step = steps.Step(model, step, spec, more, salt, with_xla)

    def single(
        self, batch: Any, controls: Any, number: int, requests: Requests, further: Any = ()
    ) -> Tuple[StepStatus, Dict[str, Any]]:
        """Run batch `number` of the run. Also return this rank's own logs."""
        encoded = step_sync.encode(requests, further)
        result, own = self.step(batch, controls, np.int64(number + 1), encoded)
        return step_sync.read(result, self.names, self._further), own

    def several(self, run: Run, controls: Any, number: int) -> Tuple[Any, Dict[str, Any]]:
        """Return the scalar logs of each step, and all logs of the last."""
        if run.lists is not None and self.step.traced is not None:
            if not self._loop or self._loop[0] is not self.step.function:
                specs = [tf.TensorSpec([], tf.variant)] * len(run.lists)
                signature = (
                    specs,
                    tf.TensorSpec([None, self._controls]),
                    tf.TensorSpec([], tf.int64),
                )
                traced = tf.function(self._through, input_signature=signature, autograph=False)
                self._loop = self.step.function, compat.direct_call(traced)
            more = controls[: len(run.rows)], np.int64(number)
            values, own = self._loop[1]([*run.lists, *map(tf.constant, more)])
            return values.numpy(), own
        found = run.batches or [
            runs.batch_at(run.lists or (), index, self._spec) for index in range(len(run.rows))
        ]
        results = [
            self.step(batch, controls[index], np.int64(number + index + 1))
            for index, batch in enumerate(found)
        ]
        return np.stack([values.numpy() for values, _ in results]), results[-1][1]

    def _through(self, lists: List[Any], controls: Any, number: Any) -> Any:
        def one(index: Any, values: Any, _: Any) -> Any:
            batch = runs.batch_at(lists, index, self._spec)
            next_batch = number + tf.cast(index + 1, tf.int64)
            found, own = self.step.function(batch, controls[index], next_batch)
            return index + 1, values.write(index, found), own

        count, logs = tf.shape(controls)[0], self.step.traced.structured_outputs[1]
        values = tf.TensorArray(tf.float32, count, element_shape=[len(self.names)])
        _, values, own = tf.while_loop(
            lambda index, *_: index < count,
            one,
            (0, values, {name: tf.zeros([], each.dtype) for name, each in logs.items()}),
            (tf.TensorShape([]), tf.TensorShape(None), dict.fromkeys(logs, tf.TensorShape(None))),
            parallel_iterations=1,  # Horovod knows a collective by its name, which every step has.
        )
        return values.stack(), own

    def sync(self, values: Any, weight: float, requests: Requests, further: Any = ()) -> StepStatus:
        """End an execution. `weight` is that of this rank's logs in its last step."""
        is_bad = ~np.isfinite(values[:, step_sync.losses_among(self.names)]).all(axis=1)
        job = init()
        blame = np.zeros(job.size)
        blame[job.rank] = is_bad.argmax() + 1 if is_bad.any() else 0
        last = values[-1] * weight if weight else np.zeros(len(self.names))
        payload = np.concatenate([step_sync.encode(requests, further), blame, last])
        result = self._sync([tf.constant(payload, tf.float32)])
        return step_sync.read(result, self.names, self._further)
