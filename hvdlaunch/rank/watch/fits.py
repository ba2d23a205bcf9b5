"""Follow a script into and out of `fit`."""

import functools
from typing import Any, Optional

import tensorflow as tf

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.watch import batches, updates
from hvdlaunch.shared.protocol import reports


def install() -> None:
    original = tf.keras.Model.fit
    in_fit: Optional[batches.InFit] = None
    joint = 0

    @functools.wraps(original)
    def fit(model: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal in_fit, joint
        optimizer = getattr(model, "optimizer", None)
        if state.watch.fit or not (optimizer and updates.is_watched() and tf.executing_eagerly()):
            return original(model, *arguments, **keywords)
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        is_joint = any(hasattr(each, "register_local_var") for each in (optimizer, inner))
        joint += is_joint
        in_fit = in_fit or batches.InFit()
        own = vars(model).get("train_step")
        state.watch.fit = updates.Fit(in_fit, updates.rate_of(inner))
        vars(model)["train_step"] = in_fit.around(model)
        if is_joint:
            channel.report(reports.InFit(joint, has_left=False))
        try:
            history = original(model, *arguments, **keywords)
        finally:
            state.watch.fit = None
            del vars(model)["train_step"]
            vars(model).update({"train_step": own} if own else {})
        if is_joint:
            channel.report(reports.InFit(joint, has_left=True))
        return history

    tf.keras.Model.fit = fit
