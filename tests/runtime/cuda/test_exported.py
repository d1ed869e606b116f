"""An export's use of the CUDA driver. The mock's machine code is source, which it emulates."""

import ctypes
import itertools
import re
import runpy
import subprocess
from ctypes import c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tvm_ffi
from exporting import LOSS, ROOT

import tvmops
from tvmops.artifacts import exports
from tvmops.check import emulator
from tvmops.codegen import compilers, export, nvcc, toolchain
from tvmops.frontend import bundling
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.backends import DeviceArray

ON_A_GPU = SimpleNamespace(**runpy.run_path(str(ROOT / "tests/gpu/test_export.py")))
DRIVER, STREAM = b"libcuda.so.1", 0x7F12_3456_7890
_numbers = itertools.count()


def planned(*targets):
    jobs = bundling.plan([tvmops.softmax_with_cross_entropy], targets, ["float32"], fixed=True)
    return [
        j
        for j in jobs
        if j.variant.types[1][1] == "int64" and j.variant.types[2:] and not j.variant.given
    ]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvcc, "machine_code", lambda subject, source, level: source.encode() + b"\0")
        patch.setattr(
            exports, "compile_all", lambda jobs, to, _: [compilers._compile(j, to) for j in jobs]
        )
        exports.build(planned("cuda:sm_90"), folder / "ops.so")
    source, soname = Path(__file__).with_name("mock_driver.c"), f"-Wl,-soname,{DRIVER.decode()}"
    command = [
        *toolchain.c_compiler(),
        "-shared",
        "-fPIC",
        soname,
        source,
        "-o",
        folder / "mock.so",
    ]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture
def pair(built, mock_at, tmp_path):
    """Return a function that loads an export and a mock, which know the driver by a new name."""

    def load(library=built / "ops.so", with_driver=True):
        name = b"mock%08d" % next(_numbers)
        for source, copy in (library, "ops.so"), (built / "mock.so", "mock.so"):
            (tmp_path / copy).write_bytes(source.read_bytes().replace(DRIVER, name))
        loaded = ctypes.CDLL(str(tmp_path / "ops.so"))
        loaded.tvmops_last_error.restype = ctypes.c_char_p
        return loaded, with_driver and mock_at(tmp_path / "mock.so")

    return load


def gradient(library, device=0):
    gpu, shape = driver.gpu(device), (2, 70001)
    x, weight, out = (DeviceArray(gpu, own, np.dtype("f")) for own in (shape, shape[1:], shape))
    y = DeviceArray(gpu, shape[:1], np.dtype(np.int64))
    return lambda: ON_A_GPU.call(library, "_grad", (x, y, weight), (None, out, None))


@pytest.mark.parametrize("shape", ON_A_GPU.SHAPES)
def test_the_gpus_test_under_emulation(pair, shape):
    library, mock = pair()
    faults = []

    def launch(name, blocks, threads, shared_bytes, words):
        source = ctypes.string_at(c_void_p.from_address(name - 8).value)
        names = re.findall(rb'"C" __global__ void (?:__launch_bounds__\S* \S* )?(\w+)\(', source)
        own = emulator.compiled(source, tuple(dict.fromkeys(map(bytes.decode, names))))
        entry = own[f"{ctypes.string_at(name).decode()}_entry"]
        faults.append(own.emulator_launch(entry, blocks, threads, shared_bytes, c_void_p(words), 0))

    mock.hook("on_launch", launch, c_void_p, c_uint, c_uint, c_uint, c_void_p)
    op = tvmops.softmax_with_cross_entropy
    ON_A_GPU.test_results_match_the_cpu_s(library, driver.gpu(1), op, shape)
    assert faults and not any(faults)


def test_a_call_stays_on_its_stream_and_never_waits(pair):
    library, mock = pair()
    assert mock.take_calls() == []
    call = gradient(library, 1)
    library.tvmops_set_stream(c_void_p(STREAM))
    mock.take_calls()
    assert not call()
    setup = {
        call for call in mock.take_calls() if call[0] in ("cuModuleLoadData", "cuMemPoolCreate")
    }
    relaxed = driver._RELAXED_CAPTURE
    assert setup == {("cuModuleLoadData", 1, relaxed), ("cuMemPoolCreate", 1, 1, relaxed)}
    assert not call() and mock.library.current_capture_mode() == 0
    library.tvmops_set_stream(None)
    push, taken, *launches, returned, pop = mock.take_calls()
    assert (push[0], pop[0]) == ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
    assert (taken[0], returned[0]) == ("cuMemAllocFromPoolAsync", "cuMemFreeAsync")
    assert {call[0] for call in launches} == {"cuLaunchKernel"}
    assert {(call[1], call[-1]) for call in (taken, *launches, returned)} == {(1, STREAM)}


def test_tvms_stream_is_used(pair, tmp_path):
    _, mock = pair()
    x, y, weight, loss = (
        tvm_ffi.from_dlpack(DeviceArray(driver.gpu(0), shape, np.dtype(kind)))
        for shape, kind in (((2, 4), "f"), ((2,), "q"), ((4,), "f"), ((), "f"))
    )
    function = tvm_ffi.load_module(str(tmp_path / "ops.so"))[LOSS]
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), STREAM):
        function(x, y, weight, None, 0, -100, "mean", -1, 0, None, loss)
    assert {call[-1] for call in mock.take_calls() if call[0] == "cuLaunchKernel"} == {STREAM}


@pytest.mark.parametrize(
    ("function", "status", "text"),
    [
        ("cuInit", 100, "no CUDA-capable device"),
        ("cuDevicePrimaryCtxRetain", 46, "mock fault"),
        ("cuMemPoolCreate", 801, "mock fault"),
        ("cuModuleLoadData", 222, r"CUDA 13\.0.*--target cuda:sm_90"),
        ("cuModuleGetFunction", 500, "mock fault"),
        ("cuMemAllocFromPoolAsync", 2, "not enough memory on GPU 0"),
        ("cuLaunchKernel", 999, "error 999"),
    ],
)
def test_a_driver_error_is_reported_and_leaves_no_trace(pair, function, status, text):
    library, mock = pair()
    call = gradient(library)
    mock.fail(function, status)
    assert re.search(text, call())
    assert mock.library.context_depth() == mock.library.current_capture_mode() == 0
    names = [name for name, *_ in mock.take_calls()]
    assert names.count("cuMemFreeAsync") == (function == "cuLaunchKernel")
    mock.fail("", 0)
    assert not call()


def test_devices_that_cannot_be_used(pair):
    library, mock = pair()
    x, y, weight = np.zeros((2, 4), "f"), np.zeros(2, "q"), np.ones(4, "f")

    def problem(*places):
        arrays = [
            SimpleNamespace(__dlpack__=lambda stream, a=array: a.__dlpack__())
            if place is None
            else DeviceArray.upload(driver.gpu(place), array)
            for array, place in zip((x, y, weight, np.zeros((), "f")), places, strict=True)
        ]
        return ON_A_GPU.call(library, "", arrays[:3], arrays[3:])

    assert "no code for this processor: it has cuda:sm_90" in problem(None, None, None, None)
    assert "labels is on the CPU, but logits is on GPU 0" in problem(0, None, 0, 0)
    assert "result is on GPU 1, but logits is on GPU 0" in problem(0, 0, 0, 1)
    mock.set(capability=100)
    assert "has code for cuda:sm_90, but GPU 0 is sm_100" in problem(0, 0, 0, 0)
    assert "cuLaunchKernel" not in str(mock.take_calls())


def test_without_the_driver(pair, mock):
    library, _ = pair(with_driver=False)
    assert re.search("NVIDIA's driver .* is not installed", gradient(library)())


@pytest.mark.thorough
def test_nvccs_code_reaches_the_driver_whole(needs_nvcc, pair, tmp_path):
    jobs = [job for job in planned("cuda:sm_80", "cuda:sm_90") if job.variant.gradients]
    exports.build(jobs, tmp_path / "real.so")
    (library, mock), images = pair(tmp_path / "real.so"), []
    mock.set(capability=86)
    mock.hook("on_load", images.append, c_void_p)
    assert not gradient(library)()
    for image in images:  # A fatbin's header has its size, and each member's its chip.
        assert image % 8 == 0 and c_uint.from_address(image).value == 0xBA55ED50
        assert c_uint.from_address(image + 16 + 28).value == 80
    assert len(images) == 2


def test_prototypes_and_constants_match_cuda_h(needs_nvcc):
    header = export.FILL.with_name("driver.h")
    constants = re.findall(r"^  (\w+) = \d+,", header.read_text(), re.MULTILINE)
    claims = [f"(int){n} == {'CUDA' if n.startswith('ERROR') else 'CU'}_{n}" for n in constants]
    claims += ["sizeof(PoolProperties) == sizeof(CUmemPoolProps)"]
    fields = {
        "allocation_type": "allocType",
        "location_type": "location.type",
        "location": "location.id",
    }
    claims += [
        f"offsetof(PoolProperties, {a}) == offsetof(CUmemPoolProps, {b})" for a, b in fields.items()
    ]
    source = f"""
        #include <cuda.h>
        #include <type_traits>
        #include "{header}"
        template <class... A, class... B> constexpr bool alike(int (*)(A...), CUresult (*)(B...)) {{
          return ((sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>) && ...);
        }}
        #define TEXT(name) #name
        #define CHECK(name, ...) static_assert(alike((int (*)(__VA_ARGS__))0, name)); \\
          static_assert(sizeof(#name) == sizeof(TEXT(name)));
        DRIVER_FUNCTIONS(CHECK)
    """
    assert len(constants) > 10
    nvcc.run("cuda.h", source + "".join(f"static_assert({c});\n" for c in claims), "-ptx")
