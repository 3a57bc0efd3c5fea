"""Introduces workers to each other, and finds the addresses at which they can meet."""

from collections.abc import Callable
from typing import Any

from ..errors import ConnectError
from ..interfaces import LOOPBACK
from ..session.connection import Ticket
from ..tensors.targets import Target
from ..wire.messages import DescribeHost, JoinGroup, OpenGroup, ProbePeers, Request
from .rank import Rank

# Takes what the ranks of this process say, and gives what every rank of the group has said.
Exchange = Callable[[dict[int, Any]], dict[int, Any]]

_LONGEST = 20 * 24 * 3600  # The engines count milliseconds in 32 bits.


def form(own: dict[int, Target], exchange: Exchange, timeout: float) -> dict[int, Rank]:
    """`own` holds the ranks that this process drives. A failure is raised in every process."""
    tickets: dict[int, Ticket] = {}

    def ask_all(request_for: Callable[[int], Request[Any]]) -> dict[int, Any]:
        requests = {rank: request_for(rank) for rank in own}
        try:
            tickets.update({r: own[r].session.request(q) for r, q in requests.items()})
            for target in own.values():  # Some wait for each other.
                target.session.flush()
            said = {r: [own[r].session.answer(tickets[r]), None] for r in own}
        except Exception as error:
            exchange({rank: [None, f"{type(error).__name__}: {error}"] for rank in own})
            raise
        heard = exchange(said)
        for rank, (_, problem) in heard.items():
            if problem:
                raise ConnectError(f"rank {rank} could not join its process group: {problem}")
        return {rank: answer for rank, (answer, _) in sorted(heard.items())}

    hosts = ask_all(lambda rank: DescribeHost(str(own[rank].device)))
    is_local = len({host["machine"] for host in hosts.values()}) == 1
    endpoints = ask_all(lambda rank: OpenGroup(is_local, own[rank].session.heartbeat))
    members = {rank: Rank(target, tickets[rank]) for rank, target in own.items()}
    for rank, host in hosts.items():
        endpoints[rank]["addresses"] = [LOOPBACK] if is_local else host["addresses"]
    probes = ask_all(
        lambda rank: ProbePeers(
            members[rank].handle, {r: d for r, d in endpoints.items() if r != rank}
        )
    )
    names = [host["name"] for host in hosts.values()]
    addresses = [
        _reachable(rank, endpoint["addresses"], probes, names)
        for rank, endpoint in endpoints.items()
    ]
    gpus = {host["gpu"] for host in hosts.values()} - {None}
    ask_all(
        lambda rank: JoinGroup(
            group=members[rank].handle,
            rank=rank,
            names=names,
            device=str(own[rank].device),
            address=addresses[rank],
            uses_nccl=len(gpus) == len(hosts),  # It refuses two ranks on one GPU.
            timeout=min(timeout + own[rank].session.link.daemon.get("seconds", 0), _LONGEST),
        )
    )
    return members


def _reachable(rank: int, addresses: list[str], probes: dict[int, Any], names: list[str]) -> str:
    failures = [
        (address, f"{address} from {names[prober]!r} ({problem})")
        for prober, results in probes.items()
        for peer, address, problem in results
        if peer == rank and problem
    ]
    for address in addresses:
        if address not in dict(failures):
            return address
    tried = "; ".join(text for _, text in failures) or "none, as it has only a loopback address"
    raise ConnectError(
        f"the other workers cannot reach worker {names[rank]!r} (rank {rank}). Addresses tried: "
        f"{tried}. Put the workers on one network, and let TCP between them through any firewall. "
        "GLOO_SOCKET_IFNAME, in a worker's env, names the interface to use."
    )
