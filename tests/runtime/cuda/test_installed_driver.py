"""Compiling on a host with a driver, where TVM loads a CUDA runtime of its own."""

import json
import os
import shutil

import pytest
from processes import COMMAND, NO_TORCH, run_python

NAME = "softmax_with_cross_entropy"
FIRST_CALL = """
    import numpy as np, tvmops
    from tvmops.runtime.cuda import driver
    from tvmops.runtime.cuda.backends import DeviceArray

    x = DeviceArray.upload(driver.gpu(0), np.ones(5, np.float32))

    def launches(call):
        import ctypes
        log = (ctypes.c_char * (1 << 16)).in_dll(ctypes.CDLL(driver.LIBRARY), "calls")
        log.value = b""
        call()
        return log.value.count(b"cuLaunchKernel")
"""


@pytest.fixture(scope="module")
def on_host(needs_nvcc, _mock_library, tmp_path_factory):
    """Return a function that runs code where the mock is found under the driver's real name."""
    folder = tmp_path_factory.mktemp("host")
    shutil.copy(_mock_library, folder / "libcuda.so.1")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))

    def run(*blocks):
        return run_python(
            NO_TORCH,
            *blocks,
            LD_LIBRARY_PATH=path,
            TVMOPS_CACHE_DIR=folder / "cache",
            TVMOPS_TUNING_LOGS=folder / "logs",
        )

    return run


def test_a_first_call_compiles_in_a_helper(on_host):
    on_host(FIRST_CALL, "assert launches(lambda: tvmops.softmax(x)) and 'tvm' not in sys.modules")


def test_a_first_call_compiles_here_and_leaves_tvm_as_it_was_for_others(on_host):
    """The user's own kernel is built on another thread while ours is being printed, and after."""
    on_host(
        FIRST_CALL,
        """
        import os, tvm, tvm_ffi
        from concurrent.futures import ThreadPoolExecutor

        assert tvm.get_global_func("ffi.Module.create.cuda"), "TVM's CUDA runtime was not loaded"
        environment, compiled, during = dict(os.environ), [], []

        @tvm_ffi.register_global_func("tvm_callback_cuda_compile", override=True)
        def compile_own(code):
            compiled.append(code)
            return b"machine code"

        def own_kernel_runs():
            function = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0))
            function = function.with_attr({"global_symbol": "own_kernel", "calling_conv": 2})
            build = tvm.get_global_func("target.build.cuda")
            target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
            return build(tvm.IRModule({"own_kernel": function}), target).is_runnable()

        @tvm_ffi.register_global_func("tvm_callback_cuda_postproc")
        def meanwhile(code, target):
            if "own_kernel" not in code:
                during.append(ThreadPoolExecutor().submit(own_kernel_runs).result())
            return code

        assert launches(lambda: tvmops.transform(lambda a: a + a, x))
        assert during == [True] and own_kernel_runs()
        assert ["own_kernel" in code for code in compiled] == [True, True]
        assert dict(os.environ) == environment
        """,
    )


def test_build(on_host, tmp_path):
    words = ["build", "scale", "-o", str(tmp_path), "--target", "cuda:sm_90", "--dtype", "float32"]
    on_host(COMMAND.format(words))
    bundled = f"scale = tvmops.load({str(tmp_path)!r}).scale"
    on_host(FIRST_CALL, bundled, "assert launches(lambda: scale(x, factor=2))")


def test_show(on_host):
    words = ["show", NAME, "--target", "cuda", "--stage", "source"]
    assert "__global__" in on_host(COMMAND.format(words))


@pytest.mark.thorough
def test_tune(on_host, tmp_path):
    """Each search ends after one candidate, so that no budget has to suit the machine's speed."""
    one_candidate = """
        from tvmops.tune import job, search

        job.FINAL_SECONDS = (0.5, 5)
        propose = search.Search.propose
        search.Search.propose = lambda self: [] if self._speedups else propose(self)[:1]
    """
    words = ["tune", "scale", "--target", "cuda", "--shape", "64x8", "--dtype", "float32"]
    words += ["--set", "factor=2", "--budget", "250", "--log-dir", str(tmp_path), "--json"]
    assert json.loads(on_host(one_candidate, COMMAND.format(words)))["target"] == "cuda:sm_90"
    (log,) = tmp_path.rglob("*.jsonl")
    assert {json.loads(line)["status"] for line in log.read_text().splitlines()} == {"ok"}
