"""Start Horovod on behalf of the script, as late as possible."""

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.tensorflow.job import Job, init
from hvdlaunch.rank.training.errors import JobError
from hvdlaunch.shared.protocol import reports


def join() -> Job:
    if channel.has_reported(reports.Joining) and not state.job:
        raise JobError("the script uses Horovod itself", "leave out --auto")
    return init()
