"""`DataParallel(direct=True)`: the workers share weights and sum gradients among themselves."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..distributed import forming
from ..session.interrupts import uninterrupted
from ..tensors import targets
from ..tensors.targets import Target
from ..transfer import peer_copies
from .replicas import buckets, packed, unpacked

_TIMEOUT = 1800.0


class ReplicaGroup:
    """Each worker's first device is in the group, and serves its others with no port."""

    def __init__(self, members: Sequence[Target]) -> None:
        self.devices = [target.local for target in members]
        leaders: dict[Any, Target] = {}
        self._leader_of = [leaders.setdefault(target.session, target).local for target in members]
        ranks = dict(enumerate(leaders.values()))
        for target in list(ranks.values())[1:]:  # So that an error is raised once for them all.
            members[0].session.introduce(target.session)
        joined = forming.form(ranks, lambda said: said, _TIMEOUT) if len(ranks) > 1 else {}
        self._members = {member.target.local: member for member in joined.values()}

    def copies(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """As `replicas.Copying.copies`."""
        replicas = [
            [x if x.layout is torch.strided else x.to(device) for x in tensors]
            for device in self.devices[1:]
        ]
        for bucket in buckets(tensors):
            chosen = [tensors[index] for index in bucket]
            for replica, flat in zip(replicas, self._broadcast(packed(chosen)), strict=True):
                for index, copy in zip(bucket, unpacked(flat, chosen), strict=True):
                    replica[index] = copy
        return replicas

    def totals(self, gradients: list[Sequence[Any]]) -> list[Tensor | None]:
        """As `replicas.Copying.totals`."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                "DataParallel(direct=True) has no double backward. Leave direct out."
            )
        columns = list(zip(*gradients, strict=True))
        samples = [next((g for g in column if g is not None), None) for column in columns]
        totals = [
            None  # No replica used it, or it is dense and comes below.
            if sample is None or sample.layout is torch.strided
            else functools.reduce(
                torch.add, [g.to(self.devices[0]) for g in column if g is not None]
            )
            for sample, column in zip(samples, columns, strict=True)
        ]
        for bucket in buckets(samples):
            like: Any = [samples[index] for index in bucket]
            flats = []
            for own, device in zip(gradients, self.devices[1:], strict=True):
                pairs = zip((own[index] for index in bucket), like, strict=True)
                flats.append(
                    packed(
                        [torch.zeros_like(x, device=device) if g is None else g for g, x in pairs]
                    )
                )
            for index, total in zip(bucket, unpacked(self._total(flats), like), strict=True):
                totals[index] = total
        return totals

    def _run(self, name: str, ends: dict[torch.device, tuple[Any, Any]], **details: Any) -> None:
        def submit_all() -> None:
            with peer_copies.order:
                commands = [s.command(name, *ends[d], **details) for d, s in self._members.items()]
                for member, command in zip(self._members.values(), commands, strict=True):
                    member.target.session.submit(command)

        uninterrupted(submit_all)
        for member in self._members.values():
            member.target.session.flush()

    def _broadcast(self, flat: Tensor) -> list[Tensor]:
        """A copy for each device but the first."""
        copies = {d: torch.empty_like(flat, device=d) for d in list(self._members)[1:]}
        ends = {flat.device: (flat, None)} | {d: (None, copy) for d, copy in copies.items()}
        self._run("broadcast", ends, root=0, is_fresh=True)
        pairs = list(zip(self.devices, self._leader_of, strict=True))[1:]
        return [copies.get(leader, flat).to(device) for device, leader in pairs]

    def _total(self, flats: list[Tensor]) -> Tensor:
        """Of one tensor from each device but the first, on the first."""
        sums: dict[torch.device, Tensor] = {}
        for flat, leader in zip(flats, self._leader_of[1:], strict=True):
            sums[leader] = sums[leader] + flat.to(leader) if leader in sums else flat.to(leader)
        home = self.devices[0]
        if home not in sums:
            sums[home] = torch.zeros_like(flats[0], device=home)
        ends = {device: (part, part if device == home else None) for device, part in sums.items()}
        self._run("reduce", ends, root=0, op="SUM", is_fresh=True)
        return sums[home]


_group_of = functools.lru_cache(maxsize=8)(ReplicaGroup)


def group_for(devices: Sequence[torch.device]) -> ReplicaGroup:
    """A worker that was started again makes a new one."""
    return _group_of(tuple(map(targets.resolve, devices)))
