"""The cases that a bundle keeps for a user's operator, so that it is checked without its source.

They are one .npz file of plain arrays, with an index in JSON. Nothing in it is pickled.
"""

import copy
import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops.check.case import Case, CaseGroup
from tvmops.check.cases import Cases
from tvmops.check.limits import Exact
from tvmops.errors import UnavailableError
from tvmops.frontend.declaration import Declared
from tvmops.runtime.bundle import BundledOperator
from tvmops.runtime.dtypes import numpy_type
from tvmops.runtime.variant import Variant

SEED = 0
MOST_POINTS = 600  # Enough for six rows that are too wide for one in each lane.
PER_KERNEL = 6


def pack(declared: Declared[...], held: Sequence[Variant], settings: Mapping[str, Any]) -> bytes:
    """Return the file's contents: the first few small cases for each of the variants."""
    source = Cases(declared, SEED, settings, held, MOST_POINTS)
    arrays: dict[str, np.ndarray] = {}

    def put(array: Any) -> tuple[str, str]:
        array, key = np.asarray(array), str(len(arrays))
        # NumPy's format has no bfloat16.
        arrays[key] = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        return key, array.dtype.name

    def results(case: Case) -> dict[str, Any]:
        values = [[put(exact.value), put(exact.limit)] for exact in case.values.values()]
        if not isinstance(case.value, tuple):
            return {"upstream": put(case.upstream), "value": values[0]}
        return {"upstreams": [u if u is None else put(u) for u in case.upstream], "values": values}

    def record(case: Case) -> dict[str, Any]:
        wider = source.on_gpu(case)
        return {
            **({} if wider is case else {"gpu_limits": [put(e.limit) for e in wider.results]}),
            "inputs": {name: put(array) for name, array in case.inputs.items()},
            "options": case.options,
            **results(case),
            "gradients": {name: [put(e.value), put(e.limit)] for name, e in case.gradients.items()},
            "differenced": case.differenced and not case.rounds,
        }

    groups = [
        {"dtype": group.dtype, "with": group.extra, "cases": list(map(record, _few(source, group)))}
        for group in source.groups
    ]
    index = json.dumps({"notes": source.notes, "groups": groups}).encode()
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for key, array in {"index": np.frombuffer(index, np.uint8), **arrays}.items():
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            # A ZipInfo has no date, so a build is repeatable.
            archive.writestr(zipfile.ZipInfo(f"{key}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED)
    return contents.getvalue()


def _few(source: Cases, group: CaseGroup) -> Iterator[Case]:
    options: list[str] = []
    for case in source.of(group):
        options.append(repr(case.options))
        if options.count(options[-1]) <= PER_KERNEL:
            yield case


class StoredCases:
    """A bundled operator's cases, group by group."""

    def __init__(self, operator: BundledOperator) -> None:
        if operator._samples is None:
            raise UnavailableError(
                f"{operator.__name__}: the bundle holds no samples for it. Build the bundle again "
                "with `tvmops build`, which stores them or says why it cannot."
            )
        self._arrays = np.load(io.BytesIO(operator._samples), allow_pickle=False)
        index = json.loads(self._arrays["index"].tobytes())
        self.notes: list[str] = index["notes"]
        self.left_out: list[str] = []
        self.groups = [CaseGroup(group["dtype"], group["with"]) for group in index["groups"]]
        self._records = [group["cases"] for group in index["groups"]]

    def of(self, group: CaseGroup, gpu: bool = False) -> Iterator[Case]:
        for record in copy.deepcopy(self._records[self.groups.index(group)]):
            if gpu and "gpu_limits" in record:
                values = record["values"] if "values" in record else [record["value"]]
                pairs = [*values, *record["gradients"].values()]
                for pair, limit in zip(pairs, record["gpu_limits"], strict=True):
                    pair[1] = limit
            yield Case(
                {name: self._get(place) for name, place in record["inputs"].items()},
                record["options"],
                *self._results(record),
                {name: Exact(*map(self._get, both)) for name, both in record["gradients"].items()},
                record["differenced"],
            )

    def _results(self, record: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the upstream and the value, or a tuple of each."""
        if "value" in record:
            return self._get(record["upstream"]), Exact(*map(self._get, record["value"]))
        upstreams = tuple(place and self._get(place) for place in record["upstreams"])
        return upstreams, tuple(Exact(*map(self._get, both)) for both in record["values"])

    def _get(self, place: Sequence[str]) -> np.ndarray:
        key, dtype = place
        return self._arrays[key].astype(numpy_type(dtype))
