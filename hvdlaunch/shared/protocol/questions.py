"""What the launcher asks an agent. Each question names the type of its answer."""

from typing import Any, Generic, Mapping, Optional, Sequence, TypeVar

from hvdlaunch.shared.protocol.facts import HostFacts, TrainerFacts
from hvdlaunch.shared.protocol.orders import HostLaunch
from hvdlaunch.shared.protocol.record import Message, Record

Answer = TypeVar("Answer")


class Question(Message, Generic[Answer]):
    """The agent sends back a `Reply` or a `Failure`."""


class Reply(Message):
    answer: Any


class Failure(Message):
    message: str
    fix: Optional[str]
    status: int
    traceback: Optional[str] = None
    """It is set if the cause is a bug in hvdlaunch."""


class GatherFacts(Question[HostFacts]):
    workdir: str
    env: Mapping[str, str]
    run_dir: str
    script: Optional[str]
    program: Optional[str]
    files: Sequence[str]
    needs: Sequence[str]
    gpus: bool
    mpi: bool
    gpu_seconds: Optional[float] = None
    """How long nvidia-smi may take, if not the usual time."""


class InspectTrainer(Question[TrainerFacts]):
    texts: Sequence[str]
    rows: Sequence[str] = ()


class Greet(Question[int]):
    """Listen on a port, and send the greeting to every caller. The answer is the port."""

    greeting: str


class Peer(Record):
    name: str
    addresses: Sequence[str]
    port: int
    greeting: str


class Dial(Question[Mapping[str, Mapping[str, str]]]):
    """Call the peers. The answer has "ok" or a reason, by peer and then by address."""

    peers: Sequence[Peer]
    timeout: float
    linger: float


class OpenMeetings(Question[int]):
    """Listen at this address for ranks that know the token. The answer is the port."""

    address: str
    token: str
    size: int


class MakeFolder(Question[Optional[str]]):
    """The answer is why it could not be made, if so."""

    path: str


class HasBundle(Question[bool]):
    """Whether the bundle still has this many files. Something may have cleaned the cache."""

    files: int


class ShardFile(Record):
    rank: int
    folder: str
    """The rank's own, which holds the path."""
    path: str


class ManifestToShard(Record):
    name: str
    path: str
    training: bool
    shards: Sequence[ShardFile]
    header: Optional[bool] = None
    rewrite_paths: bool = True


class ShardSummary(Record):
    sha256: Optional[str]
    kind: str
    """table, json, lines or tfrecord."""
    rows: int
    least: int
    most: int
    """The rows in the longest shard."""
    repeated: int = 0
    header: Sequence[str] = ()
    root: Optional[str] = None
    balanced_by: Optional[str] = None
    paths: Sequence[str] = ()
    """The columns whose paths are made absolute."""
    notes: Sequence[str] = ()
    warning: Optional[str] = None


class WriteShards(Question[Mapping[str, ShardSummary]]):
    size: int
    manifests: Sequence[ManifestToShard]
    is_resumed: bool = False


class CompareFiles(Question[Mapping[str, Optional[str]]]):
    """The answer has the files that are missing or differ, with their checksums on the host."""

    folder: str
    checksums: Mapping[str, Optional[str]]


class SyncChanges(Record):
    send: Sequence[str]
    kept: Sequence[str]
    set_aside: Sequence[str]


class ReconcileFiles(Question[SyncChanges]):
    folder: str
    checksums: Mapping[str, Optional[str]]
    record: str
    """The file that lists what was last sent."""
    aside: str
    """The folder that gets a copy of each changed file before it is replaced."""


class ListFiles(Question[Mapping[str, Optional[str]]]):
    """The answer has the checksum of every file at or under these paths."""

    folder: str
    paths: Sequence[str]


class ListSizes(Question[Mapping[str, int]]):
    """The answer has the size of each file one folder deep, by its relative path."""

    folder: str


class ReadFile(Question[str]):
    """The answer is base64."""

    path: str
    start: int
    size: int


class FilePiece(Record):
    path: str
    mode: int
    size: int
    first: bool
    last: bool


class WriteFiles(Question[None]):
    folder: str
    pieces: Sequence[FilePiece]
    blob: bytes
    """The pieces' bytes, one after the other."""


class LauncherResult(Record):
    status: Optional[int]
    output: str


class StartDetachedLauncher(Question[LauncherResult]):
    arguments: Sequence[str]
    stdin: str


class OpenMpiWorld(Question[str]):
    """The answer is the path of the script that MPI must run in place of each rank."""

    launch: HostLaunch
