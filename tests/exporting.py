"""Exports that the tests share, and the calls that compare them with Python's."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import tvm_ffi

from tvmops.cli import app
from tvmops.cli.selection import declared
from tvmops.codegen import toolchain
from tvmops.codegen.export import include_folder
from tvmops.runtime import dlpack
from tvmops.runtime.arrays import HOST
from tvmops.runtime.differentiable import as_tuple

ROOT = Path(__file__).parents[1]
LOSS = "softmax_with_cross_entropy"
_FILES = {
    "examples/rms_norm.py": ["rms_norm"],
    "examples/linear_gelu.py": ["linear_gelu"],
    "tests/typed_operators.py": ["add_and_sum", "momentum", "picked", "pooled"],
    "tests/exported_operators.py": ["awkward", "next_to"],
}
NAMES = {
    n: n for n in (LOSS, "cross_entropy_from_probs", "softmax", "label_smooth", "prelu", "clip")
}
NAMES |= {name: f"{ROOT / file}:{name}" for file, names in _FILES.items() for name in names}
SMALL = ("--target", "native", "--dtype", "float32")


def exported(name, *words):
    """Return a library that the command writes once for the whole run."""
    library = Path(os.environ["TVMOPS_CACHE_DIR"]) / f"export-{name}" / "ops.so"
    with filelock.FileLock(library.parent.with_suffix(".building")):
        if not library.with_suffix(".h").exists():
            assert not app(["export", "-o", str(library), *words], standalone_mode=False)
    return library


def every_kind():
    return exported("every", *NAMES.values(), *SMALL, "--with", "picks:int8")


def halves():
    names = (NAMES[name] for name in ("rms_norm", "add_and_sum"))
    return exported("halves", *names, "--target", "native", "--dtype", "bfloat16")


def compiled(source, libraries, program, *flags):
    folders = [f"-I{folder}" for folder in (include_folder(), *(p.parent for p in libraries))]
    command = [*toolchain.c_compiler(), "-Wall", "-Werror", "-pthread", *flags, *folders, source]
    subprocess.run([*command, *libraries, "-o", program], check=True)
    return program


def lent(array):
    """NumPy itself lends no bfloat16."""
    if not isinstance(array, np.ndarray):
        return array
    where = replace(HOST.geometry(array), writeable=True)
    return tvm_ffi.from_dlpack(dlpack.lend(where, array, (dlpack.CPU, 0)))


class Twin:
    """An operator, and calls of its export through tvm-ffi that take Python's arguments."""

    def __init__(self, library, name):
        self.python, self.name = declared(NAMES.get(name, name)), name
        self._module = tvm_ffi.load_module(str(library))

    def call(self, inputs, options, outputs, suffix=""):
        signature = self.python._signature
        inputs = [*inputs, *[None] * (len(signature.inputs) - len(inputs))]
        values = [options.get(o.name, o.default) for o in signature.options if not o.is_choice]
        self._module[self.name + suffix](*map(lent, [*inputs, *values, *outputs]))

    def named(self, inputs):
        return dict(zip(self.python._names, inputs, strict=False))

    def assert_alike(self, *inputs, upstream="random", **options):
        """The results and every gradient have the same bits."""
        expected = as_tuple(returned := self.python(**self.named(inputs), **options))
        found = [np.full_like(value, 7, order="C") for value in expected]
        self.call(inputs, options, found)
        assert [a.tobytes() for a in found] == [a.tobytes() for a in expected]

        rng, given = np.random.default_rng(1), self.named(inputs)
        if isinstance(upstream, str):
            upstream = [np.array(rng.normal(size=y.shape)).astype(y.dtype) for y in expected]
        specs = [spec.name for spec in self.python._signature.inputs if spec.differentiable]
        wrt = tuple(n for n in specs if given.get(n) is not None and "float" in given[n].dtype.name)
        own = tuple(upstream) if isinstance(returned, tuple) else upstream[0]
        _, gradients = self.python.value_and_grad(**given, wrt=wrt, upstream=own, **options)
        ours = {name: np.full(given[name].shape, 7, given[name].dtype) for name in wrt}
        self.call(inputs, options, [*upstream, *map(ours.get, specs)], "_grad")
        assert [a.tobytes() for a in ours.values()] == [a.tobytes() for a in gradients]
