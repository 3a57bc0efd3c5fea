"""Every message between a client and its worker.

The client sends batches, which the worker runs in order. A batch is a pickled list of
(thread, commands), with a new pair wherever the client's thread changes. A command is one of:

    handle                   free whatever has this handle
    (template, *values)      an op. It ends with its outputs' handles, or with a ticket
    (name, ticket, pickle)   a `Command` or a `Request`, whose fields are pickled apart

Everything else is JSON: an `Event` or a `Reply` from the worker, and a `Notice` to it. The
client picks every handle. The worker's copy of this package has another name, so records cross
as their names and fields.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypedDict, TypeVar, get_origin

from .frames import BadFrame, Buffer, from_json, to_json

T = TypeVar("T")
M = TypeVar("M", bound="Message")

# The client waits once this much is unconfirmed. The worker confirms every eighth of it.
WINDOW_COMMANDS = 8192
WINDOW_BYTES = 32 << 20

LISTED_DIGITS = 16  # How much of each hash is in a listing of the cache.

Op = tuple[Any, ...]
RandomPart = Literal["seed", "offset", "state"]

RECORDS: dict[str, type["Message"]] = {}


class Message:
    is_op: ClassVar[bool] = False  # Whether `dev.stats()` counts it as one.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        RECORDS[cls.__name__] = cls

    def as_json(self) -> bytes:
        return to_json((type(self).__name__, vars(self)))


def unpack(name: str, fields: dict[str, Any]) -> Any:
    return RECORDS[name](**fields)


def parse(family: type[M], meta: Buffer) -> M:
    """A message from JSON that is not trusted. The outer type of each field is checked."""
    try:
        message = unpack(*from_json(meta))
    except (TypeError, LookupError) as error:
        raise BadFrame(f"a message is unknown or malformed ({error!r:.100})") from None
    if not isinstance(message, family):
        raise BadFrame(f"{message!r:.100} is not one of the {family.__name__} messages")
    for name, value in vars(message).items():
        declared = type(message).__annotations__[name]
        kind: Any = get_origin(declared) or declared
        if not isinstance(value, kind):
            raise BadFrame(f"the {name} of {message!r:.100} has the wrong type")
    return message


# Commands


class Command(Message):
    """It makes no reply, so its error is a late one."""


@dataclass
class Define(Command):
    handle: int
    template: bytes  # The fields of a `protocol.templates.Template`, pickled.
    outputs: int | None  # How many, for its uses to fail by if it cannot be read. None: they wait.


@dataclass
class DefineGraph(Command):
    handle: int
    nodes: list[tuple[Any, ...]]  # As `protocol.graphs.build` reads them.
    inductor: dict[str, Any] | None  # Inductor's options. None runs the graph as it is.
    static_dims: list[list[int]] | None  # For each input. None: all shapes are fixed.
    static_inputs: list[int]  # Those, such as weights, that a CUDA graph may read in place.


@dataclass
class DefineKernel(Command):
    """One of Triton's. `data` is as `protocol.triton.Source` says."""

    handle: int
    name: str
    data: bytes
    device: str


@dataclass
class StoreObject(Command):
    handle: int
    data: bytes


@dataclass
class Bind(Command):
    """Gives handles to what a reply described. Each pair is (position in it, handle)."""

    ticket: int
    storages: list[tuple[int, int]]
    objects: list[tuple[int, int]]


@dataclass
class Unbind(Command):
    """The client has moved this module's tensors elsewhere."""

    handle: int


@dataclass
class AddSources(Command):
    sources: dict[str, tuple[str, str, bool]]  # As `wire.importer` reads them.


@dataclass
class FollowSettings(Command):
    changed: dict[str, Any]  # Those of torch's switches that the program has changed.


@dataclass
class SetVariables(Command):
    variables: dict[str, str]


@dataclass
class OpenDevice(Command):
    device: str


@dataclass
class SeedAll(Command):
    """As `torch.manual_seed`."""

    seed: int


@dataclass
class SplitRandom(Command):
    """Gives a replica's device a stream of its own, unless it has one since it was last seeded."""

    device: str
    replica: int


@dataclass
class SetRandom(Command):
    device: str
    generator: int | None  # None is the device's own.
    part: RandomPart
    value: int | bytes


@dataclass
class KeepRandom(Command):
    """Saves a device's random state under a handle, or goes back to that."""

    device: str
    handle: int
    restores: bool


@dataclass
class ShareRandom(Command):
    """From now on one generator draws from another's state. None is the device's own."""

    device: str
    source: int | None
    destination: int | None


@dataclass
class TuneDevice(Command):
    """As `QueryDevice`, for a function that returns nothing. A device that lacks it ignores it."""

    device: str
    function: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass
class Invalidate(Command):
    """The call that last wrote this storage also made it, so it has no value to go back to."""

    handle: int


@dataclass
class ProfilerMark(Command):
    """For the profiler."""

    devices: list[str]


@dataclass
class Acknowledge(Command):
    """This thread has raised these late errors."""

    ids: list[str]
    journalling: list[int]  # The threads that have changes of their own to undo.


@dataclass
class Restore(Command):
    """Gives a new handle to a storage that was freed after this thread's failure."""

    handle: int
    earlier: int


@dataclass
class EndThread(Command):
    pass


@dataclass
class Send(Command):
    """One half of a copy between workers. `peer` is the other's route."""

    is_op = True
    copy: int
    peer: int
    address: int
    meta: Any
    spreads_errors: bool = False  # Whether any late error of this thread fails the copy.


@dataclass
class Receive(Command):
    is_op = True
    copy: int
    peer: int
    address: int
    meta: Any
    dtype: Any  # The source's.
    fresh: bool  # Whether the destination was made for this copy, and holds nothing yet.


@dataclass
class Replay(Command):
    is_op = True
    capture: int


@dataclass
class Collective(Command):
    """Each place is (address, meta). The same place twice means that it works in place."""

    is_op = True
    group: int
    name: str
    source: tuple[int, Any] | None
    result: tuple[int, Any] | None
    is_fresh: bool  # As for `Receive`.
    details: dict[str, Any]
    parts: list[tuple[int, Any]] = field(default_factory=list)  # The result is then split into.
    number: int = 0  # If it is not 0, later commands may run beside this one.
    posted_at: int | None = None  # The position of its `irecv`. Later failures do not stop it.


@dataclass
class AwaitCollectives(Command):
    numbers: list[int]


@dataclass
class ResizeStorage(Command):
    handle: int
    old: int  # In bytes, as the client had it.
    new: int


# Replies


class Reply(NamedTuple):
    ticket: int
    error: "ErrorReport | None"
    value: Any  # As `protocol.values` encodes it, or `Results`.


class ErrorReport(TypedDict, total=False):
    classes: list[list[str]]  # (module, name) of its type and of each base.
    message: str
    traceback: str
    args: Any
    attributes: Any
    op: str
    on: str  # The worker's name.
    id: str
    stale: bool  # It was raised before, and a tensor that it left without a value was used.
    late: list[str]  # The ids that raising it acknowledges.
    later: list[Any]  # The reports of the other pending errors.


class Results(TypedDict):
    """What an op or call returned. `value` refers to tensors by position, and they to storages."""

    value: Any
    tensors: list[Any]
    storages: list[Any]
    moved: list[Any]  # The arguments whose storage or shape it changed.


class ErrorEffects(TypedDict):
    """What a thread's late errors have cost, by storage handle. A position counts commands."""

    position: int  # Of the first failure.
    independent_writes: int  # How many were skipped although they used nothing that failed.
    older: list[tuple[int, int]]  # Those that are older than it and have a value, with their sizes.
    unwritten: list[tuple[int, int]]  # Older ones, with the position of the first skipped write.
    made: list[int]  # Those that the thread has made since.
    failed: list[int]  # Those that have no value.


# Requests


@dataclass
class Request(Message, Generic[T]):
    """Its reply holds a `T`, or else the pending errors."""

    ignores_errors: ClassVar[bool] = False
    is_allowed_in_capture: ClassVar[bool] = False  # Whether it needs nothing of the captured work.
    ticket: int = field(default=0, kw_only=True)


@dataclass
class Synchronize(Request[None]):
    pass


@dataclass
class Echo(Request[None]):
    """Its reply only says that the worker has got this far."""

    ignores_errors = is_allowed_in_capture = True
    padding: bytes


@dataclass
class ListCache(Request[bytes]):
    ignores_errors = True
    folder: str  # Empty for the usual one.


@dataclass
class FindHubFile(Request[bool]):
    """Whether the worker can read this file of the Hugging Face Hub. `number` then names it."""

    ignores_errors = True
    number: int
    endpoint: str  # The client's, for a worker that has none of its own.
    repo: str
    commit: str
    name: str


@dataclass
class QueryErrorEffects(Request[ErrorEffects | None]):
    """The answer is None unless raising these errors leaves this thread with none."""

    ignores_errors = is_allowed_in_capture = True
    ids: list[str] | None  # None stands for all.
    in_full: bool  # Whether to list the storages.


@dataclass
class RecordEvent(Request[tuple[float, bool]]):
    """Its ticket names the event. The reply has the time, and whether an error is pending."""

    ignores_errors = is_allowed_in_capture = True
    device: str


@dataclass
class QueryEvent(Request[Any]):
    event: int
    question: Literal["query", "synchronize", "elapsed_time"]
    other: int | None


@dataclass
class ReadMarks(Request[list[float]]):
    """The seconds of work up to each mark since the last of these."""

    ignores_errors = True


@dataclass
class ListDevices(Request[list[str]]):
    ignores_errors = True


@dataclass
class BuildCore(Request[str]):
    """The answer says what runs the worker's ops from now on."""

    ignores_errors = True


@dataclass
class QueryDevice(Request[Any]):
    ignores_errors = is_allowed_in_capture = True
    device: str
    question: str  # A function of the device's module, or a full name such as "torch._C.name".
    arguments: tuple[Any, ...]


@dataclass
class GetRandom(Request[Any]):
    ignores_errors = True
    device: str
    generator: int | None
    part: RandomPart


@dataclass
class ChooseAttention(Request[int]):
    ignores_errors = is_allowed_in_capture = True
    device: str
    tensors: list[Any]
    options: tuple[Any, ...]
    named: dict[str, Any]


@dataclass
class CompileWhole(Request[Any]):
    """A graph as Dynamo traced it. The reply is `protocol.graphs.Effects`, or why it cannot be."""

    ignores_errors = is_allowed_in_capture = True
    handle: int
    nodes: list[tuple[Any, ...]]
    inputs: list[tuple[Any, ...]]  # Each a `protocol.graphs.Input`.
    device: str
    grad_enabled: bool
    autocast: Any  # A dtype, if it is on.
    options: dict[str, Any]  # Inductor's.
    settings: dict[str, dict[str, Any]]  # What the program changed, by the module that holds it.
    modules: list[str]  # Those that may define its custom ops.


@dataclass
class CompileKernel(Request[Any]):
    """For arguments of these dtypes. The reply is an attribute of the compiled kernel."""

    ignores_errors = is_allowed_in_capture = True
    kernel: int
    form: Any
    dtypes: list[Any]
    numbers: list[Any]
    attribute: str | None


@dataclass
class ListTriton(Request[dict[str, Any]]):
    ignores_errors = is_allowed_in_capture = True
    name: str  # "module:" or "module:object".


@dataclass
class ReadKernelTimes(Request[list[float]]):
    """The milliseconds of each timed launch since the last of these."""

    kernel: int


@dataclass
class DescribeTriton(Request[dict[str, Any]]):
    ignores_errors = is_allowed_in_capture = True
    device: str


@dataclass
class HasOperator(Request[bool]):
    ignores_errors = is_allowed_in_capture = True
    name: str
    modules: list[str]  # To import, one by one, until it has.


@dataclass
class RunTrial(Request[tuple[bytearray, float]]):
    """Runs one of `protocol.trials` natively."""

    device: str
    name: str


@dataclass
class BeginCapture(Request[None]):
    """Its ticket names the capture. Until its end, ops are recorded and not run."""

    ignores_errors = True
    device: str
    pool: int


@dataclass
class EndCapture(Request[None]):
    ignores_errors = True


@dataclass
class QueryCollective(Request[bool]):
    """Whether it has ended, well or not."""

    ignores_errors = True
    number: int


@dataclass
class DescribeHost(Request[dict[str, Any]]):
    """The first of four steps that form a group. No earlier error may keep a rank from one."""

    ignores_errors = True
    device: str


@dataclass
class OpenGroup(Request[dict[str, Any]]):
    """Its ticket names the group. The reply says where its peers can connect."""

    ignores_errors = True
    is_local: bool
    heartbeat: float


@dataclass
class ProbePeers(Request[list[list[Any]]]):
    ignores_errors = True
    group: int
    peers: dict[int, dict[str, Any]]


@dataclass
class JoinGroup(Request[None]):
    ignores_errors = True
    group: int
    rank: int
    names: list[str]
    device: str
    address: str
    uses_nccl: bool
    timeout: float


# Events


class Event(Message):
    """From the worker or its supervisor, unasked."""


@dataclass
class Hello(Event):
    pid: int
    host: str
    python: str
    torch: str
    cuda: str  # The version that its torch was built with, if any.
    byteorder: str
    devices: list[str]
    triton: str  # The version that it can run, if any.


@dataclass
class CannotStart(Event):
    python: str
    torch: str  # Empty if it cannot be imported.
    problem: str


@dataclass
class Beat(Event):
    pass


@dataclass
class Progress(Event):
    """How much more has run since the last of these."""

    commands: int
    nbytes: int


@dataclass
class Unraised(Event):
    """The late errors that the client has yet to raise. It comes whenever they change."""

    threads: list[int]
    errors: list[Any]
    behind: list[int]  # Those of the threads whose error another thread has raised.
    cost_writes: bool  # Whether a write to an older tensor was lost.


@dataclass
class Printed(Event):
    stream: str
    text: str


@dataclass
class Warned(Event):
    classes: list[list[str]]
    message: str
    filename: str
    line: int


@dataclass
class Missing(Event):
    """The cache lacks an entry that it listed, or that the hub was to give."""

    key: str


@dataclass
class Fatal(Event):
    reason: str


@dataclass
class Exited(Event):
    code: int


# Notices


class Notice(Message):
    """To a worker, outside the order of commands."""


@dataclass
class Interrupt(Notice):
    ticket: int


@dataclass
class Supply(Notice):
    """Its blob is the entry that was missing."""


@dataclass
class FetchChunk(Notice):
    """An upload will need this entry, which is a range of a hub's file cast to `dtype`."""

    key: str
    file: int
    offset: int
    nbytes: int
    stored: str
    dtype: str


@dataclass
class PeerLost(Notice):
    route: int
    error: dict[str, Any]


@dataclass
class Piece(Notice):
    """From another worker: its blob is part of a tensor."""

    copy: int
    number: int


@dataclass
class Refusal(Notice):
    """From another worker: the source of a copy has no value."""

    copy: int
    error: dict[str, Any]


@dataclass
class Credit(Notice):
    """From another worker: it has consumed a piece."""

    route: int
    nbytes: int
