"""PyTorch's CUDA tensors: streams, graphs, views, sizes and devices."""

import pytest

import tvmops

BUSY_CYCLES = 10**9  # About half a second, which is far longer than a call takes the host.
SHAPES = [(300, 10), (64, 1003), (16, 50257), (2, 262147)]


@pytest.fixture
def batch(torch):
    def make(rows, classes, dtype="float32", device="cuda"):
        logits = 3 * torch.randn(rows, classes, device=device)
        return logits.to(getattr(torch, dtype)), torch.randint(classes, (rows,), device=device)

    torch.manual_seed(0)
    return make


@pytest.fixture
def assert_right(torch):
    def check(results, logits, labels, reduction="mean"):
        x = logits.double().requires_grad_()
        exact = torch.nn.functional.cross_entropy(x, labels, reduction=reduction)
        (slope,) = torch.autograd.grad(exact.sum(), x)
        loss, gradient = results
        assert loss.device == gradient.device == logits.device
        assert gradient.dtype == logits.dtype
        torch.testing.assert_close(loss.double(), exact.detach(), rtol=1e-5, atol=1e-5)
        rtol = 1e-2 if logits.dtype == torch.bfloat16 else 1e-4
        # The label's own entry is a difference, so its error goes with the largest entry.
        atol = torch.where(slope < 0, 1e-4 * slope.abs().max(), 1e-30)
        assert ((gradient.double() - slope).abs() <= rtol * slope.abs() + atol).all()

    return check


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_are_right_and_repeat_exactly(op, torch, batch, assert_right, dtype, shape):
    inputs = batch(*shape, dtype)
    results = op.value_and_grad(*inputs)
    assert_right(results, *inputs)
    assert all(map(torch.equal, results, op.value_and_grad(*inputs)))


def test_a_call_runs_on_the_current_stream(op, torch, batch, assert_right):
    logits, labels = batch(64, 1003)
    late, stream = torch.zeros_like(logits), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        op.value_and_grad(late, labels)  # Loading kernels and allocating may wait for the device.
        torch.cuda._sleep(BUSY_CYCLES)
        late.copy_(logits)  # A kernel on any other stream would read zeros.
        results = op.value_and_grad(late, labels)
    torch.cuda.synchronize()
    assert_right(results, logits, labels)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_call_does_not_wait_for_the_device(op, torch, batch, reduction):
    inputs = batch(64, 1003)

    def calls():
        op(*inputs, reduction=reduction)
        op.value_and_grad(*inputs, reduction=reduction)

    calls()
    torch.cuda._sleep(BUSY_CYCLES)
    torch.cuda.set_sync_debug_mode("error")
    try:
        calls()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # The debug mode sees only PyTorch's own waits, and not one made through the driver.
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_captured_graph_replays_on_new_values(op, torch, batch, assert_right, shape):
    logits, labels = batch(*shape)
    op.value_and_grad(logits, labels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = op.value_and_grad(logits, labels)
    for ignored in (0, 1):  # The mean's divisor must be found anew at each replay.
        for held, new in zip((logits, labels), batch(*shape), strict=True):
            held.copy_(new)
        labels[:ignored] = -100
        graph.replay()
        assert_right(results, logits, labels)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("offset", "out_offset"), [(1, 1), (3, 0), (0, 5)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_misaligned_views(op, batch, assert_right, dtype, offset, out_offset, shape):
    logits, labels = batch(*shape, dtype)
    size = logits.numel()
    view = logits.new_empty(size + offset)[offset:].view(shape).copy_(logits)
    around = logits.new_full((size + 16,), 7)
    out = around[out_offset : out_offset + size].view(shape)
    assert_right(op.value_and_grad(view, labels, out=out), logits, labels)
    assert (around[:out_offset] == 7).all() and (around[out_offset + size :] == 7).all()


def test_a_strided_view(op, batch, assert_right):
    logits, labels = batch(64, 1003)
    view, labels = logits[::2, 1:], labels[::2] % 1002
    assert_right(op.value_and_grad(view, labels), view, labels)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_inputs(op, batch, reduction):
    loss, gradient = op.value_and_grad(*batch(0, 7), reduction=reduction)
    assert loss.tolist() == ([] if reduction == "none" else 0)
    assert gradient.shape == (0, 7)


def test_only_the_gradient_has_the_size_of_the_logits(op, torch, batch):
    logits, labels = batch(256, 50257)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    op.value_and_grad(logits, labels)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes


@pytest.mark.parametrize("classes", [1003, 50257])
def test_more_than_2_to_the_31_elements(op, torch, assert_right, classes):
    rows = 2**31 // classes + 8
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    logits = torch.randn(rows, classes, dtype=torch.bfloat16, device="cuda")
    labels = torch.randint(classes, (rows,), device="cuda")
    loss, gradient = op.value_and_grad(logits, labels, reduction="none")
    for part in (slice(16), slice(-16, None)):
        assert_right((loss[part], gradient[part]), logits[part], labels[part], "none")


def test_inputs_on_the_host_and_the_device_are_refused(op, batch):
    logits, labels = batch(4, 7)
    with pytest.raises(tvmops.InvalidArgumentError, match=op.__name__):
        op(logits, labels.cpu())


def test_a_second_device(op, torch, batch, assert_right):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    logits, labels = batch(64, 1003, device="cuda:1")
    assert_right(op.value_and_grad(logits, labels), logits, labels)
    assert torch.cuda.current_device() == 0
    with pytest.raises(tvmops.InvalidArgumentError, match=op.__name__):
        op(logits, labels.to("cuda:0"))


@pytest.mark.parametrize("compiled", [False, True])
def test_autograd(op, torch, batch, assert_right, compiled):
    logits, labels = batch(64, 1003)
    function = torch.compile(lambda *x: op(*x), fullgraph=True, disable=not compiled)
    loss = function(logits.requires_grad_(), labels)
    assert_right((loss.detach(), *torch.autograd.grad(loss, logits)), logits.detach(), labels)


@pytest.mark.parametrize("autocast", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_fused_loss_is_right_and_does_not_wait(kernels, torch, batch, reduction, autocast):
    (hidden, _), (matrix, _), (_, labels) = batch(300, 64), batch(1003, 64), batch(300, 1003)
    inputs, labels[::3] = [(x / 8).requires_grad_() for x in (hidden, matrix)], -100
    exact = torch.nn.functional.cross_entropy(
        inputs[0].double() @ inputs[1].double().T, labels, reduction=reduction
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", getattr(torch, autocast or "float16"), bool(autocast)):
            options = {"reduction": reduction, "chunk_bytes": 1 << 19}
            loss = kernels.linear_cross_entropy(*inputs, labels, **options)
        found = loss, *torch.autograd.grad(loss.sum() * 64, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = exact, *torch.autograd.grad(exact.sum() * 64, inputs)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() < (2e-2 if autocast else 2e-5) * theirs.abs().max()
