"""Each peer's call computes what ours does. These run in one process, without the timing."""

import importlib.util

import numpy as np
import pytest

import tvmops
from tvmops.bench import jax_peer, ours, stock_peer, threaded_copy, torch_peer
from tvmops.bench.agreement import TOLERANCE, difference
from tvmops.bench.task import Task
from tvmops.compiler.declaration import Workload
from tvmops.runtime.threads import usable_cores

EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "ignore_index": 2}
PEERS = {"torch": torch_peer.eager, "stock": stock_peer.prepare}
if importlib.util.find_spec("jax"):
    PEERS["jax"] = jax_peer.prepare

# Each workload, with the peers that decline it.
CASES = [
    (Workload((6, 7)), ()),
    (Workload((7,), gradient=False), ()),
    (Workload((6, 7), dtype="bfloat16"), ("stock",)),
    (Workload((3, 4, 7), extra={"weight": None}, options=EVERY_OPTION), ()),
    (Workload((3, 4, 7), options={"reduction": "none"}), ()),
    (Workload((6, 7), extra={"labels": "float32", "weight": None}, options=EVERY_OPTION), ()),
    (Workload((6, 7), extra={"prior": None}, options={"label_smoothing": 0.3}), ("torch",)),
    (Workload((2, 5, 3, 4), options={"axis": 1, "reduction": "sum"}), ("stock",)),
    (Workload((5, 3, 4), options={"axis": 0, "reduction": "none"}), ("stock",)),
]


def task_for(work):
    return Task(tvmops.softmax_with_cross_entropy, work, usable_cores())


@pytest.mark.parametrize(("work", "declining"), CASES)
@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_agrees_or_declines(peer, work, declining, monkeypatch):
    monkeypatch.setattr(ours, "set_num_threads", lambda n: None)
    if peer in declining:
        with pytest.raises(tvmops.UnsupportedError):
            PEERS[peer](task_for(work)).run()
        return
    call = PEERS[peer](task_for(work))
    found = [call.to_numpy(result) for result in call.run()]
    limit = 1e-4 if work.dtype == "float32" else TOLERANCE[work.dtype]
    assert difference(found, ours.prepare(task_for(work)).run()) < limit


@pytest.mark.parametrize("shape", [(1, 1), (601, 1001)])
def test_the_copy_copies_everything(shape):
    task = task_for(Workload(shape))
    (copied,) = threaded_copy.prepare(task).run()
    assert np.array_equal(copied.view(np.float32), task.inputs()["logits"].ravel())
