"""The calls that reach the CUDA driver, seen by a mock of it."""

import ctypes
import gc
import json
import sys
import zipfile
from ctypes import POINTER, c_char_p, c_int64, c_uint, c_void_p

import numpy as np
import pytest

import tvmops
from tvmops.artifacts import cache_folder
from tvmops.check.emulator import Emulator
from tvmops.cli import main
from tvmops.codegen import nvcc
from tvmops.errors import InvalidArgumentError, UnavailableError
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.backends import DeviceArray, PlainBackend, find_gpu
from tvmops.runtime.cuda.gpu import Code

NAME = "softmax_with_cross_entropy"
STREAM = 0x7F12_3456_7890  # Too wide for an int, as real handles are.
op = tvmops.softmax_with_cross_entropy

_SHAPES = """
#include <cuda.h>
#include <cudaTypedefs.h>
#include <type_traits>
template <class T> constexpr int shape() {  // A pointer is 100 and the size of a plain target.
  using To = std::remove_pointer_t<T>;
  static_assert(!std::is_floating_point_v<T> && !std::is_class_v<T>);
  if constexpr (!std::is_pointer_v<T>) return sizeof(T);
  else if constexpr (std::is_void_v<To> || std::is_class_v<To> || std::is_function_v<To>)
    return 100;
  else return 100 + sizeof(To);
}
template <class T> constexpr bool fits(int ours) {
  return shape<T>() == ours || (ours == 100 && std::is_pointer_v<T>) ||
         (ours == 101 && std::is_same_v<T, const void*>);
}
template <int... Ours, class... T> constexpr bool takes(CUresult (*)(T...)) {
  return (fits<T>(Ours) && ...);
}
"""


def shape_of(kind):
    if kind in (c_void_p, c_char_p):
        return 100 + (kind is c_char_p)
    return 100 + ctypes.sizeof(kind._type_) if hasattr(kind, "contents") else ctypes.sizeof(kind)


def test_prototypes_and_constants_match_cuda_h(needs_nvcc):
    constants = {
        "CUDA_ERROR_OUT_OF_MEMORY": driver._OUT_OF_MEMORY,
        "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": driver._PTX_TOO_NEW,
        "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC": driver._NO_DESTRUCTOR_SYNC,
        "CU_GRAPH_USER_OBJECT_MOVE": driver._MOVE_REFERENCE,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": driver._MAJOR,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": driver._MINOR,
        "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": driver._SHARED_PER_BLOCK,
        "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": driver._DYNAMIC_SHARED,
        "CU_STREAM_CAPTURE_MODE_RELAXED": driver._RELAXED_CAPTURE,
    }
    claims = [f"{name} == {value}" for name, value in constants.items()]
    # These have later versions, which drivers for CUDA 12.0 lack.
    earlier = {
        "cuEventElapsedTime": "cuEventElapsedTime",
        "cuStreamGetCaptureInfo_v2": "PFN_cuStreamGetCaptureInfo_v11030{}",
    }
    for name, types in driver._PROTOTYPES.items():
        shapes = ", ".join(str(shape_of(kind)) for kind in types)
        claims.append(f"takes<{shapes}>({earlier.get(name, name)})")
        # The header maps a plain name to its current version, which is the symbol to load.
        if name not in earlier:
            claims.append(f'sizeof(TEXT({name.removesuffix("_v2")})) == sizeof("{name}")')
    head = _SHAPES + "#define QUOTE(x) #x\n#define TEXT(x) QUOTE(x)\n"
    nvcc.run("cuda.h", head + "".join(f"static_assert(({c}));\n" for c in claims), "-ptx")
    with pytest.raises(UnavailableError, match="static assertion"):
        nvcc.run("cuda.h", head + "static_assert((takes<104, 8>(cuMemAlloc)));", "-ptx")


def test_parameters_are_pointers_to_eight_byte_values():
    block = driver.parameter_pointers([-100, 0.25, 2**40])
    kinds = (c_int64, ctypes.c_double, c_int64)
    assert [kind.from_address(block[i]).value for i, kind in enumerate(kinds)] == [
        -100,
        0.25,
        2**40,
    ]


def uploaded(gpu):
    return [DeviceArray.upload(gpu, a) for a in (np.zeros((2, 4), np.float32), np.array([0, 3]))]


def named(calls, name):
    return [call[1:] for call in calls if call[0] == name]


def module_files(folder):
    with zipfile.ZipFile(next(folder.glob("*.zip"))) as archive:
        return {name.rpartition(".")[2]: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("shape", [(5, 7), (3, 20001)])
def test_the_planned_launches_reach_the_driver(mock, mixed_bundle, torch_on, emulator, shape):
    """The mock hands each launch to the emulator, so a wrong parameter gives a wrong result."""
    files = module_files(mixed_bundle)
    counts = {s["name"]: len(s["parameters"]) for s in json.loads(files["json"])["steps"]}
    kernels = emulator.load(Code(tuple(counts), files["cu"], b""))

    def launch(name, blocks, threads, shared, pointers):
        words = [pointers[i][0] for i in range(counts[name.decode()])]
        Emulator().launch(kernels[name.decode()], blocks, threads, shared, 0, words)

    mock.hook("on_launch", launch, c_char_p, c_uint, c_uint, c_uint, POINTER(POINTER(c_int64)))
    bundled = tvmops.load(mixed_bundle).softmax_with_cross_entropy
    torch = torch_on(driver.gpu(1), STREAM)
    x = torch.randn(shape, generator=torch.manual_seed(0), requires_grad=True)
    y, options = torch.arange(shape[0]), {"label_smoothing": 0.25, "ignore_index": 1}
    value, gradient = bundled.value_and_grad(x, y, **options)
    expected = torch.nn.functional.cross_entropy(x, y, **options)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, x)[0])

    torch_on(emulator, 0)
    bundled.value_and_grad(x, y, **options)
    grids = [launch.grid for launch in emulator.launches]
    assert [(device, *rest) for device, _, *rest in named(mock.take_calls(), "cuLaunchKernel")] == [
        (1, blocks, 1, 1, threads, 1, 1, shared, STREAM) for blocks, threads, shared in grids
    ]


def test_code_loads_once_and_no_call_waits_or_allocates(mock, mixed_bundle, torch_on):
    fatbin, images = module_files(mixed_bundle)["fatbin"], []
    mock.hook("on_load", lambda at: images.append(ctypes.string_at(at, len(fatbin))), c_void_p)
    bundled = tvmops.load(mixed_bundle).softmax_with_cross_entropy
    torch = torch_on(driver.gpu(1), STREAM)
    mock.take_calls()
    bundled.value_and_grad(torch.zeros(2, 4), torch.tensor([0, 3]))
    first = mock.take_calls()
    assert not [name for name, *_ in first if "Mem" in name or "Synchronize" in name]
    assert named(first, "cuDevicePrimaryCtxRetain") == [(-1, 1)]
    assert named(first, "cuModuleLoadData") == [(1, driver._RELAXED_CAPTURE)]
    assert mock.library.current_capture_mode() == 0
    allowed = {kernel: rest for _, kernel, *rest in named(first, "cuFuncSetAttribute")}
    assert all(allowed[call[1]] == [8, 225 << 10] for call in named(first, "cuLaunchKernel"))

    bundled.value_and_grad(torch.zeros(3, 900), torch.tensor([0, 3, 5]))
    push, *launches, pop = [call[:2] for call in mock.take_calls()]
    assert (push, pop) == (("cuCtxPushCurrent_v2", -1), ("cuCtxPopCurrent_v2", 1))
    assert set(launches) == {("cuLaunchKernel", 1)}
    assert images == [fatbin]


def test_each_device_loads_its_own_code_and_devices_do_not_mix(mock, mixed_bundle):
    bundled = tvmops.load(mixed_bundle).softmax_with_cross_entropy
    arrays = [uploaded(driver.gpu(ordinal)) for ordinal in (0, 1)]
    for pair in arrays * 2:
        bundled.value_and_grad(*pair)
    assert [device for device, _ in named(mock.take_calls(), "cuModuleLoadData")] == [0, 1]
    with pytest.raises(InvalidArgumentError, match=f"{NAME}: labels.*GPU 1.*GPU 0. Move"):
        bundled.value_and_grad(arrays[0][0], arrays[1][1])


@pytest.mark.parametrize(
    ("function", "status", "text"),
    [
        ("cuCtxPushCurrent_v2", 201, "mock fault"),
        ("cuModuleLoadData", 200, "mock fault.*CUDA 13.0.*later major version.*cache clear"),
        ("cuFuncSetAttribute", 1, "mock fault"),
        ("cuLaunchKernel", 999, "error 999"),
    ],
)
def test_a_driver_error_is_typed_and_leaves_no_trace(
    mock, mixed_bundle, torch_on, function, status, text
):
    bundled = tvmops.load(mixed_bundle).softmax_with_cross_entropy
    torch = torch_on(driver.gpu(0), STREAM)
    mock.fail(function, status)
    with pytest.raises(UnavailableError, match=f"{NAME}: .*Mock GPU 0.*{text}"):
        bundled.value_and_grad(torch.zeros(2, 4), torch.tensor([0, 3]))
    assert mock.library.context_depth() == mock.library.current_capture_mode() == 0
    mock.fail("", 0)
    mock.take_calls()
    bundled.value_and_grad(torch.zeros(2, 4), torch.tensor([0, 3]))
    assert named(mock.take_calls(), "cuLaunchKernel")


@pytest.mark.parametrize("function", ["cuModuleLoadData", "cuModuleGetFunction"])
def test_ptx_that_is_newer_than_the_driver(mock, mixed_bundle, function):
    """With lazy loading, the driver may read the PTX only when a function is asked for."""
    mock.set(capability=120, version=12080)
    mock.fail(function, driver._PTX_TOO_NEW)
    bundled = tvmops.load(mixed_bundle).softmax_with_cross_entropy
    with pytest.raises(UnavailableError, match=r"only PTX.*CUDA 12\.8\..*--target cuda:sm_120"):
        bundled.value_and_grad(*uploaded(driver.gpu(0)))


def test_info_gives_the_versions_of_the_driver_and_of_nvcc(needs_nvcc, mock, command):
    mock.set(version=12080)
    report = json.loads(command("info", "--json")[1])
    assert report["cuda"] == {"driver": "12.8", "nvcc": nvcc.release()}
    assert "for CUDA 12.8" in command("info")[1]


@pytest.mark.parametrize("host", [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 3))])
def test_plain_arrays_go_there_and_back_and_are_freed(mock, host):
    array = DeviceArray.upload(driver.gpu(1), host)
    np.testing.assert_array_equal(array.download(), host, strict=True)
    assert not named(mock.take_calls(), "cuMemFree_v2")
    del array
    assert named(mock.take_calls(), "cuMemFree_v2") == [(1,)]


def test_a_plain_array_of_huge_labels_does_not_wrap(mock):
    array = DeviceArray.upload(driver.gpu(0), np.array([2**64 - 100], np.uint64))
    assert PlainBackend(array.gpu).readable(array, np.dtype(np.int64)).download() == [2**63 - 1]


@pytest.mark.filterwarnings("error")
def test_a_late_fault_is_typed_and_reported_once(mock):
    arrays = uploaded(driver.gpu(0))
    mock.fail("cuStreamSynchronize", 700)
    with pytest.raises(UnavailableError, match=r"Mock GPU 0: .*mock fault"):
        arrays[0].download()
    del arrays
    gc.collect()
    mock.fail("cuMemAlloc_v2", 2)
    with pytest.raises(MemoryError, match="GPU is out of memory"):
        uploaded(driver.gpu(0))


@pytest.mark.parametrize(
    ("missing", "reason"), [("driver", "is not installed"), ("gpu", "no CUDA-capable device")]
)
def test_without_a_gpu_check_fails_and_never_emulates(
    mock, use_driver, tmp_path, monkeypatch, capsys, missing, reason
):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["tvmops", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    mock.set(device_count=0)
    if missing == "driver":
        use_driver(tmp_path / "absent.so")
    monkeypatch.setattr(Emulator, "__init__", lambda *_: pytest.fail("the check was emulated"))
    status, out, err = command("check", NAME, "--device", "cuda")
    assert status and not out
    assert f"{NAME}: the CUDA kernel needs a GPU" in err
    assert "tvmops info" in err
    report = json.loads(command("info", "--json")[1])
    assert report["gpus"] == []
    assert reason in report["missing"][0]


def test_a_device_that_the_driver_does_not_list(mock):
    assert find_gpu(NAME, 1).name == "Mock GPU 1"
    with pytest.raises(UnavailableError, match=f"{NAME}: .*needs a GPU"):
        find_gpu(NAME, 2)


def test_an_old_chip_is_refused_before_compiling(mock):
    mock.set(capability=75)
    with pytest.raises(UnavailableError, match=f"{NAME}: .*sm_75.*need sm_80 or later"):
        op(*uploaded(driver.gpu(0)))


def test_first_use_compiles_for_the_chip_and_keeps_it_on_disk(
    needs_nvcc, mock, tmp_path, monkeypatch
):
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "cache"))
    targets, compile_ = [], nvcc.machine_code
    monkeypatch.setattr(nvcc, "machine_code", lambda *a: targets.append(a[2]) or compile_(*a))
    mock.set(capability=86)
    for ordinal in (0, 1):  # The second device shares nothing with the first but the disk.
        op(*uploaded(driver.gpu(ordinal)))
    assert targets == ["cuda:sm_86"]
    assert [path.suffix for path in cache_folder.modules()] == [".zip"]
    assert {call[0] for call in named(mock.take_calls(), "cuLaunchKernel")} == {0, 1}


def test_first_use_without_nvcc(mock, tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvcc, "find", lambda: None)
    with pytest.raises(UnavailableError, match=f"{NAME}: .*needs nvcc.*--target cuda"):
        op(*uploaded(driver.gpu(0)))
    assert not cache_folder.modules()
