"""Forward mode, higher derivatives and vmap, against finite differences and PyTorch's formulas."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from declaring import normal, over
from torch import func
from torch.autograd import forward_ad, gradcheck
from torch.autograd.gradcheck import gradgradcheck
from typed_operators import add_and_sum

import tvmops
import tvmops.torch
from tvmops import te

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from gallery_sizes import SIZES, STEPS, operator_of, small_inputs

loss = tvmops.softmax_with_cross_entropy
close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-10)


def tensor(*shape, seed=0):
    return torch.tensor(normal(*shape, seed=seed))


def assert_every_mode(function, *tensors):
    tensors = [t.requires_grad_(t.is_floating_point()) for t in tensors]
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(
        function, tensors, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, **batched)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize("entry", [thorough(entry) for entry in SIZES if entry not in STEPS])
def test_the_gallery(entry):
    assert_every_mode(operator_of(entry), *map(torch.tensor, small_inputs(entry).values()))


LABELS, KEEP = torch.tensor([1, -100, 3]), torch.tensor([True, False, True])
CASES = {
    "loss": (lambda x: loss(x, LABELS, label_smoothing=0.1, z_loss=0.1), [(3, 5)]),
    "soft": (lambda x, p: loss(x, p.exp(), axis=1, softcap=2.0, reduction="none"), [(2, 3, 4)] * 2),
    "drop-in": (
        lambda x: tvmops.torch.cross_entropy(x, LABELS[None], tensor(4).exp()),
        [(1, 4, 3)],
    ),
    "softmax": (partial(tvmops.softmax, axis=0), [(3, 2, 4)]),
    "probs": (lambda p: tvmops.cross_entropy_from_probs(p.sigmoid(), LABELS), [(3, 5)]),
    "smooth": (tvmops.label_smooth, [(3, 5), (1, 5)]),
    "transform": (partial(tvmops.transform, lambda a, b: te.tanh(a * b)), [(3,), (2, 1)]),
    "tuple": (lambda x, y: add_and_sum(x, y, KEEP)[:2], [(3, 4)] * 2),
    "attention": (
        partial(tvmops.attention, causal=True),
        [(1, 2, 5, 3), (1, 1, 6, 3), (1, 1, 6, 2)],
    ),
    "bias": (tvmops.attention, [(1, 2, 5, 3), (1, 1, 6, 3), (1, 1, 6, 2), (5, 6)]),
    "head": (
        lambda h, w, b: tvmops.linear_cross_entropy(h, w, LABELS, bias=b),
        [(3, 2), (5, 2), (5,)],
    ),
    "log_probs": (lambda h, w: tvmops.linear_log_probs(h, w, LABELS), [(3, 2), (5, 2)]),
}
QUICK = ("loss", "transform", "tuple")


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in CASES])
def test_each_kind_of_operator(name):
    function, shapes = CASES[name]
    assert_every_mode(function, *(tensor(*shape, seed=n) for n, shape in enumerate(shapes)))


@tvmops.operator(x="*rows cols", gain="cols")
def norm(x, gain):
    squares = te.compute(
        x.shape[:1], lambda r: over(te.sum, x.shape[1], lambda c: x[r, c] * x[r, c])
    )
    return te.compute(
        x.shape, lambda r, c: te.sigmoid(x[r, c] * te.rsqrt(squares[r] + 1) * gain[c])
    )


def plain_norm(x, gain):
    return torch.sigmoid(x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1) * gain)


def total(f):
    return lambda *arrays: f(*arrays).square().sum()


TRANSFORMS = {
    "vmap": lambda f: func.vmap(f, (1, None), 1),
    "nested vmap": lambda f: lambda x, g: func.vmap(func.vmap(f, (0, None)), (None, 0))(x, x * g),
    "per-sample": lambda f: func.vmap(func.grad(total(f), 1), (0, None)),
    "grad of vmap": lambda f: func.grad(total(func.vmap(f, (0, None))), (0, 1)),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1)),
    "hessian": lambda f: func.hessian(total(f)),
    "mapped jacrev": lambda f: func.vmap(func.jacrev(f), (1, None)),
    "forward twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "third": lambda f: func.jacrev(func.jacfwd(func.grad(total(f)))),
    "vectorised": lambda f: (
        lambda *a: torch.autograd.functional.hessian(total(f), a, vectorize=True)
    ),
}


@pytest.mark.parametrize("name", [thorough(n) if n == "third" else n for n in TRANSFORMS])
def test_torch_func(name):
    x, gain = tensor(3, 3), tensor(3)
    x[0, 1] = 0  # The sigmoid's slope has no kink there.
    close(TRANSFORMS[name](norm)(x, gain), TRANSFORMS[name](plain_norm)(x, gain))


def test_a_mapped_loss_has_a_mean_for_each_sample_and_one_kernel(monkeypatch):
    x, labels = tensor(4, 3, 5), torch.tensor([[1, -100, 3], [0, 0, 0], [4, 2, -100], [1, 1, 2]])
    launches, launch = [], type(loss)._launch
    monkeypatch.setattr(type(loss), "_launch", lambda *given: launches.append(launch(*given)))
    found = func.vmap(func.grad_and_value(loss))(x, labels)
    close(found, func.vmap(func.grad_and_value(F.cross_entropy))(x, labels))
    assert len(launches) == 2
    with pytest.raises(tvmops.InvalidArgumentError, match=r"labels\[0, 2\] is 3"):
        func.vmap(loss)(x[..., :3], labels)


@tvmops.operator(x="n")
def product(x):
    whole = te.compute((), lambda: over(te.prod, x.shape[0], lambda i: x[i]))
    return te.compute((), lambda: te.exp(whole()))


@pytest.mark.parametrize("x", [[0.0, 2.0, 3.0], [0.0, 0.0, 3.0]])
def test_a_second_derivative_where_the_first_is_zero(x):
    x = torch.tensor(x, dtype=torch.float64)
    expected = func.hessian(lambda x: (x[0] * x[1] * x[2]).exp())(x)
    close(torch.autograd.functional.hessian(product, x), expected)


def test_a_second_derivative_where_the_upstream_is_zero():
    x, gain = tensor(2, 3), tensor(3)

    def curvature(f):
        return torch.autograd.functional.hessian(
            lambda z: (f(z, gain) - f(x, gain)).square().sum(), x
        )

    assert curvature(norm).any()
    close(curvature(norm), curvature(plain_norm))


def test_an_untaken_branch_adds_nothing_at_any_order():
    f = partial(tvmops.transform, lambda a: te.if_then_else(a > 0, te.log(a), a * a * a))
    x = torch.tensor([0.0, -1.0, 2.0], dtype=torch.float64)
    for expected in [0, 3, 0.5], [0, -6, -0.25], [6, 6, 0.25]:
        f = func.grad(lambda z, f=f: f(z).sum())
        assert f(x).tolist() == expected


def with_gradient(function):
    @tvmops.operator(x="n")
    def rounded(x):
        return te.compute(x.shape, lambda i: te.round(x[i]))

    rounded.gradient(lambda u, x: {"x": te.compute(x.shape, lambda i: function(u[i], x[i]))})
    return rounded


def test_a_hand_written_gradient_is_differentiated_as_written():
    rounded, x = with_gradient(lambda u, x: u * x * x), tensor(4)
    close(func.jvp(rounded, (x,), (x,))[1], x**3)
    close(func.hessian(lambda z: rounded(z).sum())(x), torch.diag(2 * x))


def test_what_cannot_be_given_is_an_error(bundle_folder):
    x = tensor(3, 5)
    with pytest.raises(tvmops.Error, match="not linear in upstream"):
        func.jvp(with_gradient(lambda u, x: te.min(u, 1.0)), (x[0],), (x[0],))
    with pytest.raises(tvmops.UnsupportedError, match="weight has no gradient"):
        func.jvp(lambda w: loss(x, LABELS, weight=w), (x[0],), (x[0],))
    with forward_ad.dual_level(), pytest.raises(tvmops.UnsupportedError, match="an option has"):
        loss(x, LABELS, z_loss=forward_ad.make_dual(x[0, 0].abs(), x[0, 1]))
    bundled = tvmops.load(bundle_folder).softmax_with_cross_entropy
    with pytest.raises(tvmops.UnavailableError, match=r"run `tvmops build .* --derivatives"):
        func.hessian(bundled)(x.float(), LABELS)


@pytest.mark.parametrize("calls", [1, 2], ids=["first", "kept"])
def test_a_constant_that_changes_is_never_taken_for_the_old_one(calls):
    x, k = tensor(3).requires_grad_(), 2.0 + calls

    def scaled(a):
        return a * a * k

    values = [tvmops.transform(scaled, x) for _ in range(calls)]
    _, pullback = func.vjp(partial(tvmops.transform, scaled), x)
    k = 7.0
    (first,) = torch.autograd.grad(values[-1].sum(), x, create_graph=True)
    close(first, 2 * (2 + calls) * x)
    for later in first.sum().backward, partial(pullback, x):
        with pytest.raises(tvmops.UnsupportedError, match="has changed since it was called"):
            later()


def test_a_bundle_with_derivatives(command, tmp_path):
    words = (
        f"{__file__}:norm",
        "-o",
        tmp_path,
        "--target=native",
        "--dtype=float64",
        "--derivatives",
    )
    assert not command("build", *words)[0]
    bundled, x, gain = tvmops.load(tmp_path).norm, tensor(3, 3), tensor(3)
    for name in "vmap", "per-sample", "grad of vmap", "jacfwd", "hessian", "vectorised":
        close(TRANSFORMS[name](bundled)(x, gain), TRANSFORMS[name](plain_norm)(x, gain))
    close(bundled.jvp(x, gain, tangent=gain, wrt="gain"), norm.jvp(x, gain, tangent=gain, wrt=1))
    with pytest.raises(tvmops.UnavailableError, match="no kernel for this derivative"):
        TRANSFORMS["third"](bundled)(x, gain)


def test_torch_compile_leaves_a_transformed_call_out_of_its_graph():
    x, gain = tensor(2, 3), tensor(3)

    def moved(f):
        return func.jvp(f, (x, gain), (x, gain))

    close(torch.compile(moved, backend="aot_eager")(norm), moved(plain_norm))
