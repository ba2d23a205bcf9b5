"""Everything that a rank remembers from one call to the next."""

import collections
import itertools
import socket
import threading
import weakref
from typing import Any, Callable, Counter, Dict, List, Optional, Set, Tuple


class AutoState:
    """What `--auto` remembers. It refers to the script's objects only weakly, or during a step."""

    def __init__(self) -> None:
        self.pid = 0
        """The process in which it was installed, as opposed to those forked from that."""
        self.fits = self.passes = 0
        self.loads = 0
        """How often the script has loaded weights."""
        self.has_trained = False
        self.batch_is_global = False
        """The script has made a MirroredStrategy."""
        self.training: Any = None
        """The `AutoTraining` whose step is being traced or run eagerly."""
        self.gain: Optional[float] = None
        """The factor that turns the rate of the script's first optimizer into --lr."""
        self.controls: Any = None
        self.updates: Any = None
        """The variable that counts the updates of the optimizer that was last used."""
        self.worker_data: Any = None

        self.entropy: Any = None
        self.bit_generators: List[Any] = []
        self.world: Any = None
        """The shared state of the random generators, while the rank draws from its own."""
        self.serials = itertools.count()
        self.generators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.metrics: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

        self.meets = self.in_batches = self.in_callbacks = self.in_operation = False
        self.phase = 0
        self.mounts: List[str] = []
        self.disks: Dict[str, int] = {}
        """For each mount point, the lowest rank that shares it with this one."""
        self.private: Tuple[str, ...] = ()
        """Beginnings of paths that are not those of rank 0, such as a folder from mkdtemp."""
        self.written: Set[str] = set()
        self.paths_asked: Dict[str, Set[str]] = {}


class WatchState:
    """What is known of a script that uses Horovod's own API."""

    def __init__(self) -> None:
        self.on_update: Optional[Callable[[Any, List[Any]], None]] = None
        self.tracks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """One for each optimizer."""
        self.graphs: weakref.WeakKeyDictionary[Any, List[Any]] = weakref.WeakKeyDictionary()
        """For each traced function, the tracks of the optimizers that it calls."""
        self.models: Counter[int] = collections.Counter()
        """How many optimizers have had weights of the same shapes."""
        self.fit: Any = None
        self.allreduces = self.allreduces_at_update = 0
        self.has_broadcast = self.has_local = False
        self.has_parts = False
        """The ranks may hold different parts of a model, as with process sets or alltoall."""


class RankState:
    def __init__(self) -> None:
        self.auto = AutoState()
        self.watch = WatchState()
        self.keras: Any = None
        """The Keras package of the script's model, if that is known. It may not be tf.keras."""
        self.job: Any = None
        """The `Job`, once Horovod has been started."""
        self.sockets: Dict[Tuple[int, str], Optional[socket.socket]] = {}
        """Connections to the agent, by pid and purpose. A forked child must not share one."""
        self.sending = threading.RLock()
        self.reported: Set[type] = set()
        self.joined_in = 0
        """The process that has started Horovod."""
        self.is_exchange_unproven = False
        """The ranks have GPUs, and have not yet tried an allreduce on them."""
        self.is_ending = False
        self.loops = 0
        """How many training loops are running."""
        self.is_loop_unfinished = False
        """The last loop has not come to its end. An exception has left it, if it is not running."""
        self.checkpoint_stages: Counter[str] = collections.Counter()
        """How many loops have used each checkpoint directory."""
        self.checkpoint_folders: Dict[str, Any] = {}
        self.trainings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Each `Training` that `distribute` has made, by its number."""
        self.distributed = self.distributed_at_last_loop = 0
        self.unbuilt: Dict[type, Any] = {}
        """For each class of model, the `Training`s that wait for their model's first call."""
        self.gradient_groups: Counter[int] = collections.Counter()
        """How many groups of gradients each of Horovod's process sets has named."""
        self.stopwatch: Any = None
        """The variable in which a step's exchanges add up their time."""
        self.applying = False
        """An optimizer is reducing, so one inside it gets gradients that are reduced already."""
        self.reduced_by_a_tape: Set[int] = set()
        """The ids of the tf.Variables whose gradients a DistributedGradientTape has reduced."""
        self.latest_shard: Any = lambda: None
        """A weak reference to the last `Shard` that was iterated for training."""
        self.latest_shard_steps = 0
        self.said: Set[str] = set()


state = RankState()
