"""Makes all the ranks of a mesh go on with a call, or all raise the same error.

A rank that raised alone, or whose collectives had other sizes, would leave the rest waiting.
"""

import hashlib
from typing import Any

import torch
import torch.distributed as dist

from tvmops.errors import Error, InvalidArgumentError
from tvmops.integrations.torch.sharded.shard import all_gather

Facts = dict[str, str]  # Such as "hidden": "float32 with shape (8, 64)".


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def agree(operator: str, mesh: Any, outcome: Facts | Error) -> None:
    """Take what this rank's checks found, and return only if every rank found the same facts."""
    failed = isinstance(outcome, Error)
    groups = mesh.get_all_groups()
    digests = torch.tensor(list(digest(repr(outcome).encode())), dtype=torch.uint8)
    digests = digests.to(mesh.device_type)
    for group in groups:
        digests = all_gather(digests, group).flatten(0, -2)
    if not (digests == digests[0]).all():
        own = (type(outcome), str(outcome)) if failed else outcome
        raise _explain(operator, _everyones(groups, own))
    if isinstance(outcome, Error):
        raise outcome


def _everyones(groups: list[Any], own: Any) -> dict[int, Any]:
    known = {dist.get_rank(): own}
    for group in groups:
        parts: list[Any] = [None] * group.size()
        dist.all_gather_object(parts, known, group)
        known = {rank: outcome for part in parts for rank, outcome in part.items()}
    return dict(sorted(known.items()))


def _explain(operator: str, outcomes: dict[int, Any]) -> Error:
    for rank, outcome in outcomes.items():
        if isinstance(outcome, tuple):
            kind, message = outcome
            return kind(f"{message} This was found on rank {rank}.")
    first, ours = next(iter(outcomes.items()))
    rank, theirs = next(item for item in outcomes.items() if item[1] != ours)
    name = next(name for name in ours if ours[name] != theirs[name])
    return InvalidArgumentError(
        f"{operator}: the ranks disagree on {name}: {ours[name]} on rank {first}, but "
        f"{theirs[name]} on rank {rank}. All ranks of the matrix's mesh must make the same call."
    )
