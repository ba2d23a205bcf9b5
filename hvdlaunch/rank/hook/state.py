"""Everything that a rank remembers from one call to the next."""

import collections
import socket
import threading
from typing import Any, Counter, Dict, Optional, Set


class RankState:
    def __init__(self) -> None:
        self.job: Any = None
        """The `Job`, once Horovod has been started."""
        self.sockets: Dict[int, Optional[socket.socket]] = {}
        """The connection to the agent, by pid, because a forked child must not share one."""
        self.sending = threading.RLock()
        self.reported: Set[type] = set()
        self.loops = 0
        """How many training loops are running."""
        self.checkpoint_stages: Counter[str] = collections.Counter()
        """How many loops have used each checkpoint directory."""
        self.gradient_groups: Counter[int] = collections.Counter()
        """How many groups of gradients each of Horovod's process sets has named."""
        self.applying = False
        """An optimizer is reducing, so one inside it gets gradients that are reduced already."""
        self.reduced_by_a_tape: Set[int] = set()
        """The ids of the tf.Variables whose gradients a DistributedGradientTape has reduced."""
        self.latest_shard: Any = None
        """The last `Shard` that was iterated for training."""


state = RankState()
