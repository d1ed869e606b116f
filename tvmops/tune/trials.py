"""What a tuning job asks a host to measure, and what the host answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmops.artifacts.records import Status
from tvmops.runtime.backend import Shape
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant


@dataclass(frozen=True)
class Host:
    """Where kernels are measured: its level or chip, and facts about it for a record."""

    target: str
    hardware: Mapping[str, str | int]


@dataclass(frozen=True)
class Compiled:
    """One kernel as it would ship: a linked CPU module, or a CUDA one."""

    symbol: str
    variant: Variant
    module: bytes = field(repr=False)


@dataclass(frozen=True, eq=False)
class Work:
    """A call to time. `sample` holds valid inputs that are shorter along their first axes only.

    Repeating each up to its shape in `shapes` gives the call's own, so little has to travel.
    """

    signature: Signature
    sample: Mapping[str, np.ndarray]
    shapes: Mapping[str, Shape]
    options: Mapping[str, Any]
    default: Compiled


@dataclass(frozen=True)
class Trial:
    """A candidate's seconds for each call, each measured in turn with one of the default's."""

    status: Status
    times: tuple[float, ...] = ()
    default_times: tuple[float, ...] = ()
    problem: str = ""
    hardware: Mapping[str, str | int] = field(default_factory=dict)
