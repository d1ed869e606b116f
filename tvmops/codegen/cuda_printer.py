"""Has TVM print kernels as CUDA C under our own header, without compiling them.

TVM's CUDA back end calls two functions that it finds by name in its registry. One gives the header,
which includes `cuda.h`: the kernels do not use that, and the emulator must run with no toolkit. The
other, where NVIDIA's driver is installed, compiles the text, which is for `nvcc.py` to do. TVM has
no switch for the first, and for the second only an environment variable, which would also reach the
user's builds on other threads. So both are wrapped, and pass on every call but our own.
"""

import contextvars
from typing import Any

import tvm
import tvm.backend.cuda.codegen.header  # Registers the generator, even if TVM's autoload is off.
import tvm_ffi
from tvm import tirx

_HEADER_GENERATOR = "tirx.intrinsics.cuda.header_generator"
_FACTORY = "ffi.Module.create.cuda"
_header = contextvars.ContextVar[str | None]("header", default=None)  # Set only while printing.


def with_launch_bounds(function: Any, most_threads: int, fewest_blocks: int) -> Any:
    """Return a kernel with the attributes that TVM prints as `__launch_bounds__`."""
    thread = tvm.te.thread_axis("threadIdx.x")
    kernel = function.with_body(tirx.AttrStmt(thread, "thread_extent", most_threads, function.body))
    return kernel.with_attr("tirx.launch_bounds_min_blocks_per_sm", fewest_blocks)


def cuda_c(module: Any, target: Any, header: str) -> str:
    """Return the source of a module of low-level kernels, which starts with `header`."""
    token = _header.set(header)
    try:
        return tvm.get_global_func("target.build.cuda")(module, target).inspect_source("cuda")
    finally:
        _header.reset(token)


def _generate_header(tags: Any) -> str:
    header = _header.get()
    return _stock_generator(tags) if header is None else header


def _create_module(code: bytes, *rest: Any) -> Any:
    if _header.get() is None:
        return _compiling_factory(code, *rest)
    return tvm.get_global_func("runtime.SourceModuleCreate")(code.decode(), "cuda")


_stock_generator = tvm.get_global_func(_HEADER_GENERATOR)
tvm_ffi.register_global_func(_HEADER_GENERATOR, _generate_header, override=True)
if _compiling_factory := tvm.get_global_func(_FACTORY, allow_missing=True):
    tvm_ffi.register_global_func(_FACTORY, _create_module, override=True)
