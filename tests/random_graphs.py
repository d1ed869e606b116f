"""Seeded random expression graphs. The same steps build each one in TE and in PyTorch."""

import inspect
import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from tvm import te, tirx

import tvmops

# Each function takes the library first. Arguments are squashed into the function's domain.
UNARY = {
    **{
        name: lambda m, x, name=name: getattr(m, name)(x)
        for name in ("abs", "sigmoid", "erf", "sin", "cos", "atan", "tanh", "asinh")
    },
    **{
        name: lambda m, x, name=name: getattr(m, name)(m.tanh(x) * 0.9)
        for name in (
            *("exp", "exp2", "exp10", "log1p", "tan"),
            *("asin", "acos", "sinh", "cosh", "atanh"),
        )
    },
    **{
        name: lambda m, x, name=name: getattr(m, name)(x * x + 1.25)
        for name in ("sqrt", "rsqrt", "log", "log2", "log10", "acosh")
    },
    **{
        name: lambda m, x, name=name: getattr(m, name)(x * 1.37 + 0.1234) * 0.5 + x
        for name in ("floor", "ceil", "trunc", "round")
    },
    "expm1": lambda m, x: m.exp(m.sin(x)) - 1,
    "negative": lambda m, x: -x,
    "square": lambda m, x: m.power(x, 2.0),
    "relu": lambda m, x: m.where(x > 0.01, x, 0.0),
    "clip": lambda m, x: m.min(m.max(x, m.number(-0.7)), m.number(0.9)),
    "through an integer": lambda m, x: m.real(m.integer(m.sin(x) * 3.3)) * x,
}
BINARY = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: a - b * 0.75,
    "mul": lambda m, a, b: a * b,
    "div": lambda m, a, b: a / (b * b + 0.5),
    "max": lambda m, a, b: m.max(a, b + 0.013),
    "min": lambda m, a, b: m.min(a, b + 0.013),
    "pow": lambda m, a, b: m.power(a * a + 0.5, m.sin(b)),
    "hypot": lambda m, a, b: m.hypot(a, b + 0.013),
    "atan2": lambda m, a, b: m.atan2(a, b * b + 0.5),
    "fmod": lambda m, a, b: m.fmod(a, b * b + 0.513),
    "copysign": lambda m, a, b: m.copysign(a + 0.017, b + 0.013),
    "mask": lambda m, a, b: m.real(a > 0.11) * b,
    "choice": lambda m, a, b: m.where(a < b + 0.013, a * b, b),
    "band": lambda m, a, b: m.where(m.all(a > -0.51, b < 0.61), a, b * 2),
    "either": lambda m, a, b: m.where(m.any(a > 0.51, b < -0.31), a + b, 0.25),
}
# The steps of a graph are drawn from these, so a name that is repeated is likelier.
STEPS = (
    *("unary", "unary", "binary", "binary", "binary", "where", "position"),
    *("reduce", "reduce", "normalise", "normalise", "softmax"),
    *("transpose", "shift", "shift", "slice", "pick", "gather", "stencil", "groups"),
)
# For each axis of the first input, the name of its size.
LAYOUTS = (
    *[{"r": "rows", "c": "cols"}] * 4,
    {"r": "rows", "c": "rows"},
    {"d": "depth", "r": "rows", "c": "cols"},
    {"d": "rows", "r": "rows", "c": "cols"},
)


@dataclass(frozen=True)
class Term:
    """A tensor of either library, with a label for each axis."""

    tensor: object
    axes: tuple[str, ...]


class InTe:
    def __init__(self):
        self.sizes = {}
        self.math = SimpleNamespace(
            **{name: getattr(tirx, name) for name in dir(tirx) if not name.startswith("_")}
            | {"where": te.if_then_else, "max": tirx.Max, "min": tirx.Min},
            number=lambda value: tirx.const(value, "float64"),
            real=lambda x: x.astype("float64"),
            integer=lambda x: x.astype("int64"),
        )

    def natural(self, size):
        return tirx.Max(size, tirx.const(0, "int64"))

    def stage(self, axes, function):
        """Compute `function` of a dict from each label to its index."""
        shape = [self.sizes[axis] for axis in axes]
        return Term(te.compute(shape, lambda *i: function(dict(zip(axes, i, strict=True)))), axes)

    def read(self, term, at):
        return term.tensor(*(at[axis] for axis in term.axes))

    def reduce(self, op, term, along):
        loops = {axis: te.reduce_axis((0, self.sizes[axis])) for axis in along}
        reducer = {"sum": te.sum, "amax": te.max, "amin": te.min}[op]
        kept = tuple(axis for axis in term.axes if axis not in along)
        return self.stage(
            kept, lambda at: reducer(self.read(term, at | loops), axis=list(loops.values()))
        )


class InTorch:
    def __init__(self):
        self.sizes = {}
        self.math = SimpleNamespace(
            **vars(torch)
            | {"max": torch.maximum, "min": torch.minimum, "power": torch.pow}
            | {"all": torch.logical_and, "any": torch.logical_or},
            exp10=lambda x: 10**x,
            number=lambda value: torch.tensor(value, dtype=torch.float64),
            integer=lambda x: x.long(),
        )
        self.math.real = lambda x: torch.as_tensor(x).double()
        self.math.where = lambda test, a, b: torch.where(torch.as_tensor(test), a, b)

    def natural(self, size):
        return max(size, 0)

    def stage(self, axes, function):
        shape = [self.sizes[axis] for axis in axes]
        grids = torch.meshgrid(*map(torch.arange, shape), indexing="ij") if axes else ()
        return Term(function(dict(zip(axes, grids, strict=True))).expand(shape), axes)

    def read(self, term, at):
        """An index outside the tensor is under a guard, so any finite value will do."""
        indices = [torch.as_tensor(at[axis]) for axis in term.axes]
        if not term.tensor.numel():
            return term.tensor.sum().expand(torch.broadcast_shapes(*(i.shape for i in indices)))
        sized = zip(indices, term.tensor.shape, strict=True)
        return term.tensor[tuple(index.clamp(0, size - 1) for index, size in sized)]

    def reduce(self, op, term, along):
        op = op if term.tensor.numel() else "sum"
        reduced = getattr(torch, op)(term.tensor, [term.axes.index(axis) for axis in along])
        return Term(reduced, tuple(axis for axis in term.axes if axis not in along))


class Builder:
    """Takes the random steps of one graph in one library. Each step builds on the latest term."""

    def __init__(self, library, seed, inputs, layout):
        self.library, self.m, self.read = library, library.math, library.read
        self.random, self.sizes = random.Random(seed), library.sizes
        self.sizes |= dict(zip(inputs["x"].axes, inputs["x"].tensor.shape, strict=True))
        self.names = dict(layout)
        self.indices = [term for name, term in inputs.items() if name.startswith("index")]
        self.terms = [term for name, term in inputs.items() if not name.startswith("index")][::-1]
        self.log = []

    def results(self):
        """Return the last term, an earlier one, and whole numbers made of a third."""
        term, made = self.terms[-1], []
        for _ in range(self.random.randint(2, 9)):
            step = self.choose(STEPS if term.axes else ("binary",))
            made.append(term := getattr(self, step)(term))
            self.terms.append(term)
            self.log.append(f"-> {term.axes}\n")
        earlier, counted = (made[self.choose(range(len(made)))] for _ in range(2))
        whole = self.apply(lambda m, x: m.integer(m.floor(m.sin(x + 0.1234) * 7.7)), counted)
        return (term.tensor, earlier.tensor, whole.tensor)[: self.choose((1, 2, 3, 3))]

    def choose(self, options):
        self.log.append(choice := self.random.choice(list(options)))
        return choice

    def other(self, term):
        """Return an earlier term whose broadcast with this one is no larger than the input."""
        fitting = [t for t in self.terms if self.fit({*t.axes, *term.axes})]
        return fitting[self.choose(range(len(fitting)))]

    def fit(self, axes):
        return len({axis[0] for axis in axes}) == len(axes)

    def some_axes(self, term):
        along = self.choose([*term.axes, *term.axes, "all", "two"])
        return {"all": term.axes, "two": term.axes[::-1][:2]}.get(along, (along,))

    def apply(self, function, *terms):
        widest = sorted(terms, key=lambda term: -len(term.axes))
        axes = tuple(dict.fromkeys(axis for term in widest for axis in term.axes))
        return self.library.stage(
            axes, lambda at: function(self.m, *(self.read(term, at) + 0.0 for term in terms))
        )

    def unary(self, term):
        return self.apply(UNARY[self.choose(UNARY)], term)

    def binary(self, term):
        operands = (term, self.other(term))[:: self.choose((1, -1))]
        return self.apply(BINARY[self.choose(BINARY)], *operands)

    def where(self, term):
        test = self.other(term)
        return self.apply(lambda m, t, a, b: m.where(t > 0.11, a, b), test, term, self.unary(term))

    def position(self, term):
        first, last = term.axes[0], term.axes[-1]

        def element(at):
            value = self.read(term, at)
            return self.m.where(at[last] <= at[first], value, value * self.m.real(at[last] % 3))

        return self.library.stage(term.axes, element)

    def reduce(self, term):
        op, along = self.choose(("sum", "sum", "amax", "amin")), self.some_axes(term)
        count = math.prod(self.sizes[axis] for axis in along)
        reduced = self.library.reduce(op, term, along)
        if op == "sum":
            return self.apply(lambda m, total: total / m.real(count + 1), reduced)
        return self.apply(lambda m, extreme: m.where(count > 0, extreme, 0.0), reduced)

    def normalise(self, term):
        function = BINARY[self.choose(("sub", "mul", "div", "choice"))]
        return self.apply(function, term, self.reduce(self.unary(term)))

    def softmax(self, term):
        along = self.some_axes(term)
        gaps = self.apply(lambda m, a, b: a - b, term, self.library.reduce("amax", term, along))
        total = self.library.reduce("sum", self.apply(lambda m, a: m.exp(a), gaps), along)
        if self.choose(("plain", "log")) == "log":
            return self.apply(lambda m, a, b: a - m.log(b), gaps, total)
        return self.apply(lambda m, a, b: m.exp(a) / b, gaps, total)

    def transpose(self, term):
        """Turn the axes round. Where the sizes are the same, the labels may stay in place."""
        turned = (*term.axes[1:], term.axes[0])
        if [self.names[a] for a in turned] == [self.names[a] for a in term.axes]:
            return Term(term.tensor, turned)
        return self.library.stage(turned, lambda at: self.read(term, at))

    def guarded(self, term, axes, along, index):
        """Read `term` at `index` along one axis, or give a constant where that is outside it."""

        def element(at):
            i = index(at)
            inside = self.m.where(i < self.sizes[along], self.read(term, at | {along: i}), 0.5)
            return self.m.where(i >= 0, inside, -0.25)

        return self.library.stage(axes, element)

    def shift(self, term):
        along = self.choose(term.axes)
        size, first = self.sizes[along], term.axes[0]
        indices = {
            "next": lambda at: at[along] + 1,
            "earlier": lambda at: at[along] - 2,
            "reversed": lambda at: size - 1 - at[along],
            "doubled": lambda at: at[along] * 2 - 1,
            "halved": lambda at: at[along] // 2,
            "rolled": lambda at: (at[along] + 1) % size,
            "skewed": lambda at: at[along] + at[first],
            "other half": lambda at: (at[along] + size // 2) % size,
            "repeated": lambda at: at[along] % (size // 3 + 1),
            "clamped": lambda at: self.m.where(at[along] + 3 < size, at[along] + 3, size - 1),
            "stepped": lambda at: at[along] * (size // 7),
            "squared": lambda at: at[along] * at[along] % size,
        }
        return self.guarded(term, term.axes, along, indices[self.choose(indices)])

    def stencil(self, term):
        """Read a costly stage at several places, so that it is stored."""
        along, dear = self.choose(term.axes), self.unary(self.unary(term))
        taps = [
            self.guarded(dear, term.axes, along, lambda at, k=k: at[along] + k) for k in (-1, 1, 2)
        ]
        return self.apply(lambda m, a, b, c, d: 0.3 * (a + b - c) + 0.1 * d, *taps, dear)

    def groups(self, term):
        """Take from each element its group's sum, where groups are runs along an axis."""
        along = self.choose(term.axes)
        size, group, member = self.sizes[along], f"{along} group", f"{along} member"
        width = self.sizes[member] = size // 4 + 1 if self.choose(("quarter", 3)) != 3 else 3
        self.sizes[group] = (size + width - 1) // width
        axes = tuple(
            part for axis in term.axes for part in ((group, member) if axis == along else (axis,))
        )
        parts = self.guarded(term, axes, along, lambda at: at[group] * width + at[member])
        sums = self.library.reduce("sum", parts, (member,))
        return self.library.stage(
            term.axes,
            lambda at: (
                self.read(term, at)
                - self.read(sums, at | {group: at[along] // width}) / self.m.real(width + size * 0)
            ),
        )

    def slice(self, term):
        along, (start, step) = self.choose(term.axes), self.choose(((1, 1), (0, 2), (2, 3)))
        part = f"{along}[{start}::{step}]"
        self.names[part] = self.names[along] + part[len(along) :]
        self.sizes[part] = self.library.natural((self.sizes[along] - start + step - 1) // step)
        return self.library.stage(
            tuple(part if axis == along else axis for axis in term.axes),
            lambda at: self.read(term, at | {along: at[part] * step + start}),
        )

    def pick(self, term):
        along = self.choose(term.axes)
        axes = tuple(axis for axis in term.axes if axis != along)
        index = self.sizes[along] - 1 if self.choose(("first", "last")) == "last" else 0
        same = [axis for axis in axes if self.names[axis] == self.names[along]]
        if same:  # The diagonal.
            return self.guarded(term, axes, along, lambda at: at[same[0]])
        return self.guarded(term, axes, along, lambda at: self.sizes[along] * 0 + index)

    def gather(self, term):
        along = self.choose(term.axes)
        kept = tuple(axis for axis in term.axes if axis != along)
        index = self.indices[self.choose(range(len(self.indices)))]
        axes = tuple(dict.fromkeys(index.axes + kept))
        if not self.fit(axes):
            return term
        return self.guarded(term, axes, along, lambda at: self.read(index, at))


class Graph:
    """One seed's operator, with inputs for it and PyTorch's results."""

    def __init__(self, seed):
        self.seed, self.layout = seed, random.Random(-seed).choice(LAYOUTS)
        whole = tuple(self.layout)
        self.axes = {"x": whole, "y": whole, "row": ("r",), "column": ("c",), "scalar": ()}
        self.floats = tuple(self.axes)
        self.axes |= {"index_of_row": ("r",), "index_of_column": ("c",)}
        self.axes["index_of_element"] = ("r", "c")

        def graph(*tensors):
            return self.builder(InTe(), tensors).results()

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        graph.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in self.axes])
        shapes = {
            name: " ".join(["int"] * (name not in self.floats) + [self.layout[a] for a in axes])
            for name, axes in self.axes.items()
        }
        self.operator = tvmops.operator(**shapes)(graph)

    def builder(self, library, tensors):
        named = zip(self.axes.items(), tensors, strict=True)
        inputs = {name: Term(tensor, axes) for (name, axes), tensor in named}
        return Builder(library, self.seed, inputs, self.layout)

    def inputs(self, rng, **sizes):
        shapes = {name: [sizes[self.layout[a]] for a in axes] for name, axes in self.axes.items()}
        most = min(shapes["x"]) + 1
        return [
            rng.normal(size=shape) if name in self.floats else rng.integers(-1, most, shape)
            for name, shape in shapes.items()
        ]

    def steps(self):
        arrays = self.inputs(np.random.default_rng(0), depth=1, rows=1, cols=1)
        builder = self.builder(InTorch(), map(torch.tensor, arrays))
        builder.results()
        return " ".join(map(str, builder.log))

    def in_torch(self, arrays):
        """Return the values, and a function from their upstreams to the gradients."""
        tensors = [torch.tensor(a, requires_grad=a.dtype == np.float64) for a in arrays]
        floats = tensors[: len(self.floats)]
        values = self.builder(InTorch(), tensors).results()

        def pullback(upstreams):
            pairs = (pair for pair in zip(values, upstreams, strict=True) if pair[1] is not None)
            total = sum((value * torch.tensor(upstream)).sum() for value, upstream in pairs)
            gradients = torch.autograd.grad(
                total + 0 * floats[-1], floats, retain_graph=True, materialize_grads=True
            )
            return [gradient.numpy() for gradient in gradients]

        return [value.detach().numpy() for value in values], pullback


def scattered_in_memory(rng, array):
    """Return a view of equal values, whose last axis is dense and whose others are not."""
    if array.ndim < 2:
        return array
    order = [*rng.permutation(array.ndim - 1), array.ndim - 1]
    room = np.full([array.shape[axis] + 2 for axis in order], -7, array.dtype)
    view = room[(slice(1, -1),) * array.ndim].transpose(np.argsort(order))
    view = view[:: rng.choice([1, -1])]
    view[...] = array
    return view
