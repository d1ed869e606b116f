"""A head that is sharded by class, on real gloo processes. Functions named `on_...` run there."""

import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from processes import run_python
from ranks import Ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tvmops
from tvmops import InvalidArgumentError, UnsupportedError, linear_cross_entropy, linear_log_probs
from tvmops.codegen.toolchain import import_tvm
from tvmops.ops import _shards
from tvmops.torch import LinearCrossEntropyLoss

HEADS = {"loss": linear_cross_entropy, "log_probs": linear_log_probs}
BY_CLASS, WHOLE = (Shard(0),), (Replicate(),)
each_head = pytest.mark.parametrize("name", HEADS)


def on_start():
    import_tvm()  # A compile then needs no helper process.


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3) as group:
        group.run(on_start)
        yield group


@functools.cache
def mesh_of(*shape):
    """Every process must make it, also one that it leaves out."""
    return DeviceMesh("cpu", torch.arange(math.prod(shape)).reshape(shape))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def layer(rows=(12,), classes=50, features=5, dtype=torch.float32):
    """Return hidden, matrix, labels and bias."""
    hidden, matrix, bias = (
        randn(*shape, seed=seed).to(dtype)
        for seed, shape in enumerate([(*rows, features), (classes, features), (classes,)])
    )
    return hidden, matrix, randn(*rows, classes, seed=3).argmax(-1), bias


def placed(tensor, placements, mesh=None):
    if placements is None:
        return tensor.clone()
    return distribute_tensor(tensor.clone(), mesh or mesh_of(3), placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def exact_loss(logits, labels, weight=None, prior=None, chunk_bytes=None, **options):
    smoothing, cap = options.get("label_smoothing", 0), options.get("softcap")
    kept, classes = labels != options.get("ignore_index", -100), logits.shape[-1]
    weight = torch.ones(classes) if weight is None else weight
    z = logits if cap is None else cap * torch.tanh(logits / cap)
    target = (1 - smoothing) * F.one_hot(labels * kept, classes).double()
    target = target + smoothing * (1 / classes if prior is None else prior.double())
    entropy = -(weight * target * z.log_softmax(-1)).sum(-1) * kept
    penalty = options.get("z_loss", 0) * z.logsumexp(-1) ** 2 * kept
    if options.get("reduction", "mean") == "mean":
        return entropy.sum() / weight[labels[kept]].double().sum() + penalty.sum() / kept.sum()
    return entropy + penalty if options["reduction"] == "none" else (entropy + penalty).sum()


def exact_log_probs(logits, labels, temperature=1.0, softcap=None, ignore_index=-100):
    kept = labels != ignore_index
    z = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    log_p = (z / temperature).log_softmax(-1)
    picked = log_p.gather(-1, (labels * kept)[..., None])[..., 0]
    return picked * kept, -(log_p.exp() * log_p).sum(-1) * kept


def exact(name):
    reference = {"loss": exact_loss, "log_probs": exact_log_probs}[name]

    def head(hidden, matrix, labels, bias, **options):
        labels = labels.long()
        return reference(
            F.linear(hidden.double(), matrix.double(), bias.double()), labels, **options
        )

    return head


def step(head, hidden, matrix, labels, bias, **options):
    """Return the results, and the gradients of a random sum of them."""
    inputs = [tensor.detach().requires_grad_() for tensor in (hidden, matrix, bias)]
    found = head(*inputs[:2], labels, bias=inputs[2], **options)
    results = found if isinstance(found, tuple) else (found,)
    total = sum((whole(r) * randn(*r.shape, seed=9 + n)).sum() for n, r in enumerate(results))
    return *(result.detach() for result in results), *torch.autograd.grad(total, inputs)


def sharded_step(name, hidden, matrix, labels, bias, **options):
    found = step(
        HEADS[name], hidden, placed(matrix, BY_CLASS), labels, placed(bias, BY_CLASS), **options
    )
    return [*map(whole, found)]


def on_every_option(name, size):
    mesh, values = mesh_of(size), []
    for seed in range(24 if mesh.get_coordinate() else 0):
        pick = random.Random(seed).choice
        classes = (50, 49, 4, 1)[seed % 4]  # The last two leave a shard empty.
        hidden, matrix, labels, bias = layer(pick([(), (11,), (3, 6)]), classes)
        options = {"softcap": pick([None, 4.0]), "ignore_index": pick([-100, 7])}
        labels = labels.where(labels != 7, 0)
        labels.view(-1)[1::3] = options["ignore_index"]
        if labels.ndim == 2:  # A language model's shifted views.
            hidden, labels = hidden[:, :-1], labels[:, :-1]
        if name == "loss":
            options |= {"label_smoothing": pick([0, 0.1]), "z_loss": pick([0, 0.01])}
            options |= {"reduction": pick(["none", "sum", "mean"])}
            options |= {"chunk_bytes": pick([None, 1, 4000])}
            options |= pick([{}, {"weight": randn(classes, seed=4).exp()}])
            options |= pick([{}, {"prior": randn(classes, seed=5).softmax(0)}])
        else:
            options["temperature"] = pick([1.0, 0.7])
        labels = labels.to(pick([torch.int64, torch.int8]))
        placements = [pick([None, WHOLE]), BY_CLASS, pick([None, WHOLE])]
        placements.append(pick([None, WHOLE, BY_CLASS]))
        arrays = hidden, matrix, labels, bias
        given = [placed(a, p, mesh) if p else a for a, p in zip(arrays, placements, strict=True)]
        found = step(HEADS[name], *given, **options)
        expected = [placements[0]] * (len(found) - 2) + [BY_CLASS, placements[3]]
        assert [getattr(tensor, "placements", None) for tensor in found] == expected
        found = [*map(whole, found)]
        assert_close(found, [t.float() for t in step(exact(name), *arrays, **options)])
        values.append([tensor.tolist() for tensor in found])
    return values


@each_head
@pytest.mark.parametrize("size", [2, 3])
def test_every_option_and_placement_gives_each_rank_the_exact_numbers(ranks, name, size):
    first, *others = ranks.run(on_every_option, name, size)[:size]
    assert first
    assert others == [first] * (size - 1)


def on_edge_cases(name):
    def compare(*arrays, **options):
        expected = step(HEADS[name], *arrays, **options)
        assert_close(sharded_step(name, *arrays, **options), [*expected], equal_nan=True)
        return expected[0]

    each = {"reduction": "none"} if name == "loss" else {}
    hidden, matrix, labels, bias = layer(classes=9)
    labels = labels % 3 * 3
    masked = bias.index_fill(0, torch.tensor([1, 3, 4, 5]), -math.inf)  # All of one shard.
    for cap in None, 4.0:
        assert compare(hidden, matrix, labels * 0, masked, softcap=cap, **each).isfinite().all()
    assert compare(hidden, matrix, labels, masked, **each).isinf().any()
    poisoned = hidden.index_fill(0, torch.tensor([2]), math.nan)
    assert compare(poisoned, matrix, labels, bias, **each).isnan().sum() == 1
    ignoring = labels.index_fill(0, torch.tensor([2]), -100)
    assert compare(poisoned, matrix, ignoring, bias, **each).isfinite().all()
    *spoilt, d_matrix, d_bias = sharded_step(name, hidden, matrix, labels, bias - math.inf, **each)
    assert all(tensor.isnan().all() for tensor in (*spoilt, d_matrix[labels], d_bias[labels]))
    assert not compare(hidden, matrix, labels * 0 - 100, bias).any()
    assert not compare(hidden[:0], matrix, labels[:0], bias).any()
    assert not compare(hidden, matrix[:0], labels * 0 - 100, bias[:0]).any()
    compare(hidden.round(), matrix.round(), labels, bias.round() + 1e6, **each)
    if name == "loss":
        assert compare(hidden, matrix, labels * 0, masked, label_smoothing=0.1).isinf()
        prior = (masked > -math.inf) / 5
        assert compare(hidden, matrix, labels * 0, masked, label_smoothing=0.1, prior=prior) < 99
        assert compare(hidden, matrix, labels, bias, weight=torch.zeros(9)) == 0
        sure = hidden, matrix, labels * 0, bias + 60 * (torch.arange(9) == 0)
        tiny = compare(*sure, **each)
        assert 0 < tiny.min() < tiny.max() < 1e-15
        assert_close(sharded_step(name, *sure, **each)[0], tiny, atol=0, rtol=1e-5)


@each_head
def test_masks_nans_and_empty_batches_are_as_on_one_rank(ranks, name):
    ranks.run(on_edge_cases, name)


def on_types(name, dtype):
    hidden, matrix, labels, bias = layer((40,), 4, 16, dtype)
    for arrays in (hidden, matrix, labels, bias), layer((40,), 200, 16, dtype):
        found, expected = sharded_step(name, *arrays), step(exact(name), *arrays)
        real = torch.promote_types(dtype, torch.float32)
        assert_close(found, [*(value.to(real) for value in expected[:-3]), *expected[-3:]])
        if dtype.itemsize == 2:  # Ranks that rounded their parts would move every other element.
            assert (found[-3] != expected[-3]).float().mean() < 0.02


@each_head
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        pytest.param(torch.float16, marks=pytest.mark.thorough),
        pytest.param(torch.float64, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_other_types_are_rounded_once(ranks, name, dtype):
    ranks.run(on_types, name, dtype)


class Collectives(TorchDispatchMode):
    """Notes each collective, with the elements that this rank puts in."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace:
            kind = op.__name__.partition("_")[0]
            self.sent.append((kind, args[kind == "allgather"][0].numel()))
        return op(*args, **kwargs or {})


def on_traffic(name, classes):
    hidden, matrix, labels, bias = layer(classes=classes)
    matrix, bias = placed(matrix, BY_CLASS), placed(bias, BY_CLASS)
    with Collectives() as training:
        step(HEADS[name], hidden, matrix, labels, bias)
    with Collectives() as evaluation, torch.no_grad():
        HEADS[name](hidden.requires_grad_(), matrix, labels, bias=bias)
    return training.sent, evaluation.sent


@each_head
@pytest.mark.parametrize("classes", [4, 3001])
def test_ranks_send_four_numbers_for_each_row_and_the_hidden_gradient(ranks, name, classes):
    digest, chunk = [("allgather", 8)], [("allgather", 1)] * (name == "loss")
    forward = [*digest, *chunk, ("allgather", 4 * 12)]
    assert (
        ranks.run(on_traffic, name, classes) == [([*forward, ("allreduce", 12 * 5)], forward)] * 3
    )


def on_chunks(rows, classes):
    hidden, matrix, _, _ = layer(classes=classes, features=1)
    labels = torch.zeros(rows, dtype=torch.int64)
    with Collectives() as collectives:
        linear_cross_entropy(hidden[:1].expand(rows, 1), placed(matrix, BY_CLASS), labels)
    return [size // 4 for _, size in collectives.sent[2:]]


def test_the_ranks_share_the_default_budget(ranks):
    # A rank has 1 MiB of logits for each row, and a third of the 96 MiB.
    assert ranks.run(on_chunks, 60, 3 << 18) == [[30, 30]] * 3


def on_autograd(name):
    hidden, matrix, labels, bias = layer()
    hidden, bias = hidden.requires_grad_(), placed(bias, BY_CLASS).requires_grad_()
    sharded = placed(matrix, BY_CLASS).requires_grad_()

    def value(hidden, matrix, head=HEADS[name], bias=bias):
        found = head(hidden, matrix, labels, bias=bias)
        return found[1].sum() if name == "log_probs" else found  # One result is not used.

    def gradients(total, **options):
        return [*map(whole, torch.autograd.grad(total, (hidden, sharded), **options))]

    expected = value(hidden, matrix.requires_grad_(), exact(name), whole(bias.detach()))
    slopes = [*torch.autograd.grad(expected, (hidden, matrix))]
    total = value(hidden, sharded)
    for _ in range(2):
        assert_close(gradients(total, retain_graph=True), slopes)
    with pytest.raises(UnsupportedError, match="only first derivatives"):
        gradients(total, create_graph=True)
    assert_close(gradients(checkpoint(value, hidden, sharded, use_reentrant=False)), slopes)
    with torch.inference_mode():
        assert_close(value(hidden, sharded), expected.float())
    with Collectives() as collectives:
        (frozen,) = torch.autograd.grad(value(hidden.detach(), sharded), sharded)
    assert {kind for kind, _ in collectives.sent} == {"allgather"}
    assert_close(whole(frozen), slopes[1])
    with torch.no_grad():
        sharded.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(total)


@each_head
def test_autograd_freezes_repeats_checkpoints_and_notices_changes(ranks, name):
    ranks.run(on_autograd, name)


def on_a_whole_matrix():
    hidden, matrix, labels, bias = layer()
    expected = [tensor.float() for tensor in step(exact("loss"), hidden, matrix, labels, bias)]
    for given in (hidden, placed(matrix, WHOLE)), (placed(hidden, WHOLE), matrix):
        assert_close([*map(whole, step(linear_cross_entropy, *given, labels, bias))], expected)


def test_a_replicated_matrix_works(ranks):
    ranks.run(on_a_whole_matrix)


def on_training(parallel, compiled=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*s) for s in [(5, 9), (9, 6), (6, 50)]))
    if parallel:
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel()}
        parallelize_module(model, mesh_of(3), plan)
    (x, _, labels, _), losses = layer(), []
    criterion = LinearCrossEntropyLoss(label_smoothing=0.1)

    def loss_of(hidden):
        return 2 * criterion(hidden, model[2].weight, labels, model[2].bias)

    if compiled:
        loss_of = torch.compile(loss_of, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(4):
        # PyTorch may not yet have waited for the collective that gives this tensor its values.
        losses.append(loss := loss_of(model[:2](x)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).tolist()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_tensor_parallel_model_trains_as_a_whole_one(ranks, compiled):
    expected = on_training(False)
    assert expected[-1] < expected[0] - 0.5
    for losses in ranks.run(on_training, True, compiled):
        assert losses == pytest.approx(expected, rel=1e-5)


def loosely(part, placements, shape):
    stride = torch.empty(shape).stride()
    return DTensor.from_local(part, mesh_of(3), placements, shape=shape, stride=stride)


def mistakes():
    hidden, matrix, labels, bias = layer()
    invalid, unsupported = InvalidArgumentError, UnsupportedError
    alone = {
        "matrix has placements (Shard(dim=1),)": (
            unsupported,
            "matrix",
            placed(matrix, [Shard(1)]),
        ),
        "matrix has placements (Partial": (
            unsupported,
            "matrix",
            loosely(matrix, [Partial()], matrix.shape),
        ),
        "hidden has placements": (unsupported, "hidden", placed(hidden, BY_CLASS)),
        "bias has placements": (unsupported, "bias", loosely(bias, [Partial()], bias.shape)),
        "takes no out": (unsupported, "out", torch.zeros(())),
        "but has (20, 5)": (invalid, "matrix", loosely(matrix[:20], BY_CLASS, matrix.shape)),
        "bias is on another mesh": (invalid, "bias", placed(bias, WHOLE, mesh_of(2))),
        "bias has shape (49,)": (invalid, "bias", placed(bias[1:], BY_CLASS)),
        "hidden is int64": (invalid, "hidden", hidden.long()),
        "features = 4": (invalid, "hidden", hidden[:, 1:]),
        "labels[0] is 50": (invalid, "labels", labels * 0 + 50),
        "labels is missing": (tvmops.errors.CallError, "labels", None),
        "softcap is -1": (invalid, "softcap", -1),
    }
    together = {
        "on matrix: a DTensor (Shard(dim=0),)": {"matrix": placed(matrix, WHOLE)},
        "with shape (51, 5) on rank 1": {"matrix": placed(randn(51, 5), BY_CLASS), "bias": None},
        "with shape (11, 5) on rank 1": {"hidden": hidden[1:], "labels": labels[1:]},
        "of float64": {"hidden": hidden.double()},
        "on rank 0, but None on rank 1": {"bias": None},
        "on the values of labels": {"labels": labels.flip(0)},
        "to compute: none on rank 0, but hidden": {"hidden": hidden.clone().requires_grad_()},
        "on softcap: None on rank 0, but 3.0 on rank 1": {"softcap": 3},
    }
    return (
        {text: (kind, {key: value}) for text, (kind, key, value) in alone.items()},
        {text: (invalid, change) for text, change in together.items()},
    )


def on_mistakes(name):
    hidden, matrix, labels, bias = layer()
    good = {"hidden": hidden, "matrix": placed(matrix, BY_CLASS), "labels": labels, "bias": bias}
    (alone, together), messages = mistakes(), []
    if name == "loss":
        alone["labels are soft"] = UnsupportedError, {"labels": randn(12, 50).softmax(-1)}
    before = HEADS[name](**good)
    for cases, culprits in (alone, (0, 1, 2)), (alone, (1,)), (together, (1,)):
        for text, (kind, change) in cases.items():
            with pytest.raises(kind) as caught:
                HEADS[name](**good | (change if dist.get_rank() in culprits else {}))
            messages.append(message := str(caught.value))
            assert text in message, message
            assert len(culprits) > 1 or "on rank 1" in message, message
    with pytest.raises(InvalidArgumentError, match="disagree on the values of weight"):
        linear_cross_entropy(**good, weight=torch.full((50,), float(dist.get_rank())))
    other = linear_log_probs if dist.get_rank() else linear_cross_entropy
    with pytest.raises(InvalidArgumentError, match="disagree on the operator"):
        other(hidden, good["matrix"], labels)
    assert_close(HEADS[name](**good), before)
    return messages


@each_head
def test_a_mistake_on_any_rank_raises_the_same_on_all_and_the_group_goes_on(ranks, name):
    first, *others = ranks.run(on_mistakes, name)
    assert others == [first] * 2


def on_refusals():
    hidden, matrix, labels, _ = layer()
    pair, matrix = placed(matrix, BY_CLASS, mesh_of(2)), placed(matrix, BY_CLASS)

    def loss(hidden):
        return linear_cross_entropy(hidden, matrix, labels)

    for refused in (
        lambda: tvmops.softmax(matrix),
        lambda: tvmops.transform(lambda a: a + 1, matrix),
        lambda: linear_cross_entropy.value_and_grad(hidden, matrix, labels),
        lambda: linear_log_probs.vjp(hidden, matrix, labels),
        lambda: linear_log_probs.jvp(hidden, matrix, labels, tangent=hidden),
        lambda: torch.func.grad(loss)(hidden),
        lambda: torch.fx.experimental.proxy_tensor.make_fx(loss)(hidden),
    ):
        with pytest.raises(UnsupportedError, match=r"DTensor|sharded"):
            refused()
    if dist.get_rank() == 2:
        with pytest.raises(InvalidArgumentError, match="not in the mesh"):
            linear_cross_entropy(hidden, pair, labels)


def test_other_calls_refuse_a_dtensor(ranks):
    ranks.run(on_refusals)


def on_two_dimensions():
    mesh, (hidden, matrix, labels, bias) = mesh_of(2, 2), layer(classes=49)
    for name, head in HEADS.items():
        expected = [tensor.float() for tensor in step(exact(name), hidden, matrix, labels, bias)]
        for placements in BY_CLASS + WHOLE, WHOLE + BY_CLASS:
            sharded = placed(matrix, placements, mesh)
            found = step(head, placed(hidden, WHOLE * 2, mesh), sharded, labels, bias)
            assert found[-2].placements == placements
            assert_close([*map(whole, found)], expected)
        with pytest.raises(InvalidArgumentError, match=r"values of labels.* on rank 3"):
            head(hidden, sharded, labels.flip(0) if dist.get_rank() == 3 else labels)
        with pytest.raises(UnsupportedError, match="on one dimension"):
            head(hidden, placed(matrix, BY_CLASS * 2, mesh), labels)


@pytest.mark.thorough
def test_a_mesh_of_two_dimensions():
    with Ranks(4) as four:
        four.run(on_two_dimensions)


@pytest.mark.thorough
def test_the_drop_ins_do_not_import_dtensor():
    modules = run_python("import sys, tvmops.torch; print(*sys.modules)").split()
    assert "torch" in modules
    assert "torch.distributed.tensor" not in modules


@pytest.mark.thorough
@pytest.mark.parametrize("on_target", ["emulated cuda"], indirect=True)
def test_the_cuda_kernels_of_a_shard_agree_with_the_cpus(on_target):
    hidden, matrix, labels, bias = (tensor.numpy() for tensor in layer())
    labels, counts, row = labels * 2 - 25, labels % 4 > 0, randn(12).numpy()
    logits = hidden @ matrix.T
    logits[0] = -math.inf
    target = logits, labels, row * (labels >= 0) * (labels < 50), bias

    def results(placed):
        head, upstream = placed(_shards.shard_log_probs), (None, row, row, row)
        return (
            head.value_and_grad(
                hidden, matrix, labels, bias=bias, counts=counts, wrt=(0, 1, 3), upstream=upstream
            ),
            placed(_shards.shard_statistics)(*target),
            placed(_shards.shard_gradient)(*target, counts, row * 0 + logits.max(), row, row),
        )

    assert_close(results(on_target), results(lambda op: op), atol=1e-4, rtol=1e-5)
