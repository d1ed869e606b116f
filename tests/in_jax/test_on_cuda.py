"""JAX's calls on a GPU, and the same under emulation, with a stand-in for XLA."""

import ctypes
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from declaring import normal

import tvmops
from tvmops.check.emulator import Emulator
from tvmops.codegen import toolchain
from tvmops.integrations.jax import ffi, handler, primitives

loss = tvmops.softmax_with_cross_entropy
X, LABELS = normal(2, 70001).astype(np.float32), np.array([5, 70000], np.int32)


class Second(Emulator):
    ordinal, streams = 1, frozenset()

    def launch(self, *given):
        self.streams |= {given[4]}
        super().launch(*given)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU, and JAX for CUDA")
def test_on_a_gpu():
    found = jax.jit(jax.grad(loss))(jnp.asarray(X), jnp.asarray(LABELS))
    np.testing.assert_allclose(found, loss.value_and_grad(X, LABELS)[1], rtol=1e-4)


def test_under_emulation(tmp_path, monkeypatch):
    source, gpu = Path(__file__).with_name("xla_stand_in.c"), Second()
    toolchain.link("test", [source], tmp_path / "xla.so", f"-I{jax.ffi.include_dir()}")
    xla = ctypes.CDLL(str(tmp_path / "xla.so"))
    xla.call.restype = ctypes.c_char_p

    def ffi_call(target, shapes):
        def call(*operands, key):
            arrays = [*map(np.array, operands), *(np.zeros(s.shape, s.dtype) for s in shapes)]
            data = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
            own = handler.library().handler, ctypes.c_int64(key)
            assert xla.call(*own, data, len(operands), len(arrays)) is None
            return arrays[len(operands) :]

        return call

    monkeypatch.setattr(primitives, "local_gpus", lambda operator: [gpu])
    traced = jax.jit(jax.grad(loss)).trace(jnp.asarray(X), jnp.asarray(LABELS))
    assert "custom_call @tvmops" in traced.lower(lowering_platforms=("cuda",)).as_text()

    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    arrays = jnp.asarray(X), jnp.asarray(LABELS), None, None
    (found,) = ffi.native_call(loss, {}, (0,), arrays, [jnp.float32(1)], [gpu])
    np.testing.assert_allclose(found, loss.value_and_grad(X, LABELS)[1], rtol=1e-4)
    assert gpu.streams == {77}
