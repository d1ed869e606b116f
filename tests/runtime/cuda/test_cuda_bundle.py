"""Bundles that hold CUDA modules."""

import dataclasses
import shutil
import struct
import zipfile

import numpy as np
import pytest
from operators import EXAMPLES
from processes import COMMAND, NO_TVM, run_python

import tvmops
from tvmops.errors import CorruptFileError, UnavailableError
from tvmops.runtime import manifest
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.backends import DeviceArray
from tvmops.runtime.processor import runnable_levels

NAME = "softmax_with_cross_entropy"
ARRAYS = (np.zeros((2, 4), np.float32), np.array([0, 3]))
PTX, MACHINE_CODE = 1, 2


@pytest.fixture
def only(mixed_bundle, tmp_path):
    """Return a function that loads the operator from one module, listed under a given target."""

    def load(suffix, target=None):
        path = shutil.copytree(mixed_bundle, tmp_path / "bundle") / manifest.FILE_NAME
        whole = manifest.read(path)
        (module,) = [m for m in whole.modules if m.file.endswith(suffix)]
        module = dataclasses.replace(module, target=target or module.target)
        path.write_text(dataclasses.replace(whole, modules=(module,)).to_json())
        return tvmops.load(path.parent).softmax_with_cross_entropy

    return load


def call_on_gpu(operator):
    return operator.value_and_grad(*(DeviceArray.upload(driver.gpu(0), a) for a in ARRAYS))


def images(fatbin):
    """Yield the kind and the chip of each image in a fatbin."""
    magic, _, at, size = struct.unpack_from("<IHHQ", fatbin)
    assert (magic, at + size) == (0xBA55ED50, len(fatbin))
    while at < len(fatbin):
        kind, header, size, chip = struct.unpack_from("<H2xIQ12xI", fatbin, at)
        yield kind, chip
        at += header + size


def test_one_bundle_holds_both_kinds_of_code(mixed_bundle):
    modules = manifest.read(mixed_bundle / manifest.FILE_NAME).modules
    assert [module.target for module in modules] == [runnable_levels()[0], "cuda"]
    with zipfile.ZipFile(mixed_bundle / modules[1].file) as archive:
        (fatbin,) = [archive.read(n) for n in archive.namelist() if n.endswith(".fatbin")]
    assert set(images(fatbin)) == {(MACHINE_CODE, 80), (MACHINE_CODE, 90), (PTX, 90)}


def test_it_runs_without_tvm_or_nvcc(mixed_bundle):
    code = f"""
        import numpy as np, tvmops
        from tvmops.check.emulator import Emulator
        from tvmops.check.on_gpu import OnGpu
        from tvmops.codegen import nvcc

        nvcc.find = lambda: None
        op = tvmops.load({str(mixed_bundle)!r}).softmax_with_cross_entropy
        for placed in (op, OnGpu(op, Emulator())):
            value, gradient = placed.value_and_grad(np.zeros((2, 4), np.float32), np.array([0, 3]))
            print(f"{{value:.4f}} {{gradient[1, 3]:.4f}}")
    """
    assert run_python(NO_TVM, code).splitlines() == ["1.3863 -0.3750"] * 2


def test_a_users_operator_is_checked_without_its_source(needs_nvcc, command, tmp_path):
    source = shutil.copy(EXAMPLES["rms_norm"].rpartition(":")[0], tmp_path / "own.py")
    words = ["-o", tmp_path, "--target", "cuda:sm_90", "--dtype", "float32"]
    assert command("build", f"{source}:rms_norm", *words)[0] == 0
    source.unlink()
    words = ["check", "--bundle", str(tmp_path), "--device", "cuda", "--emulate"]
    assert "1 of 1 checks passed on the CUDA emulator" in run_python(NO_TVM, COMMAND.format(words))


def test_a_cuda_bundle_refuses_host_arrays(only):
    with pytest.raises(UnavailableError, match=f"{NAME}: .*code for cuda, .*--target native"):
        only(".zip").value_and_grad(*ARRAYS)


def test_a_cpu_bundle_refuses_gpu_arrays(only, mock):
    with pytest.raises(UnavailableError, match=f"{NAME}: .*Mock GPU 0.*--target cuda:sm_90"):
        call_on_gpu(only(".so"))


@pytest.mark.parametrize(
    ("target", "chip", "remedy"),
    [
        ("cuda", 75, "need sm_80 or later"),
        ("cuda:sm_90", 80, "--target cuda:sm_80"),
        ("cuda:sm_86", 80, "--target cuda:sm_80"),
        ("cuda:sm_90", 100, "--target cuda:sm_100"),
    ],
)
def test_a_chip_that_the_bundle_has_no_code_for(only, mock, target, chip, remedy):
    mock.set(capability=chip)
    with pytest.raises(UnavailableError, match=f"{NAME}: .*code for {target}, .*{remedy}"):
        call_on_gpu(only(".zip", target))
    assert "cuModuleLoadData" not in {call[0] for call in mock.take_calls()}


@pytest.mark.parametrize(("target", "chip"), [("cuda", 80), ("cuda", 120), ("cuda:sm_80", 89)])
def test_a_chip_that_the_bundle_has_code_for(only, mock, target, chip):
    mock.set(capability=chip)
    call_on_gpu(only(".zip", target))
    assert "cuLaunchKernel" in {call[0] for call in mock.take_calls()}


def test_a_damaged_cuda_module_is_refused(mixed_bundle, tmp_path):
    module = next(shutil.copytree(mixed_bundle, tmp_path / "bundle").glob("*.zip"))
    module.write_bytes(module.read_bytes()[:-1])
    with pytest.raises(CorruptFileError, match="checksum"):
        tvmops.load(module.parent)
