"""Shorthand for declarations in tests, and for comparing them with PyTorch."""

import numpy as np
import torch
from tvm import te

import tvmops


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def assert_like_torch(op, reference, *arrays, **options):
    tensors = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    wrt = tuple(i for i, tensor in enumerate(tensors) if tensor.requires_grad)
    several = isinstance(returned := reference(*tensors, **options), tuple)
    expected = returned if several else (returned,)
    upstreams = tuple(normal(*y.shape, seed=9) if y.requires_grad else None for y in expected)
    if varied := [(y, u) for y, u in zip(expected, upstreams, strict=True) if u is not None]:
        total = sum((y * torch.tensor(upstream)).sum() for y, upstream in varied)
        wanted = torch.autograd.grad(total, [tensors[i] for i in wrt], materialize_grads=True)
        upstream = upstreams if several else upstreams[0]
        value, gradients = op.value_and_grad(*arrays, wrt=wrt, upstream=upstream, **options)
    else:
        value, gradients, wanted = op(*arrays, **options), (), ()
    values = value if several else (value,)
    for found, exact in zip((*values, *gradients), (*expected, *wanted), strict=True):
        assert found.shape == exact.shape
        assert_close(found, exact.detach().numpy())


def declared(body, **shapes):
    """Return the operator of a lambda."""
    body.__name__ = "body"
    return tvmops.operator(**shapes)(body)


def over(reducer, size, term, **keywords):
    k = te.reduce_axis(size if isinstance(size, tuple) else (0, size))
    return reducer(term(k), axis=k, **{name: make(k) for name, make in keywords.items()})


def of_rows(reducer, x, term=lambda r, k, value: value):
    return te.compute(
        x.shape[:1], lambda r: over(reducer, x.shape[1], lambda k: term(r, k, x[r, k]))
    )


def of_columns(reducer, x, term=lambda k, c, value: value):
    return te.compute(
        x.shape[1:], lambda c: over(reducer, x.shape[0], lambda k: term(k, c, x[k, c]))
    )
