"""Our instructions, and the emulator's models of them, against CuTe, whose headers TVM ships."""

import json
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm

from tvmops.check.emulator import Emulator
from tvmops.codegen import nvcc
from tvmops.runtime.arrays import address
from tvmops.runtime.cuda.gpu import Code

pytestmark = pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")

CUTE = f"-I{Path(tvm.__file__).parent}/3rdparty/cutlass/include"
PRIMITIVES = Path(nvcc.__file__).with_name("device.h").read_text()
TYPES = {
    "float16": "16x8x16_F32F16F16F32",
    "bfloat16": "16x8x16_F32BF16BF16F32",
    "tf32": "16x8x8_F32TF32TF32F32",
}

PRINTER = """
#include <cstdio>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/swizzle.hpp>
using namespace cute;
template <class L> void show(const char* name, int step) {
  printf("\\"%s\\": [", name);
  for (int lane = 0; lane < 32; ++lane)
    for (int value = 0; value < size<1>(L{}); value += step)
      printf("%s%d", lane || value ? "," : "", int(L{}(lane, value)) / step);
  printf("],");
}
int main() {
  printf("{");
  SHOWN
  for (int bits = 2; bits <= 3; ++bits) {
    printf("\\"swizzle %d\\": [0", 16 << bits);
    for (int at = 1; at < 4096; ++at)
      printf(",%d", bits == 3 ? Swizzle<3, 4, 3>{}(at) : Swizzle<2, 4, 3>{}(at));
    printf("],");
  }
  printf("\\"\\": 0}");
}
"""
MMA = """
extern "C" __global__ void mma_TYPE(float* c, uint32_t* a, uint32_t* b) {
  int i = threadIdx.x; tvmops::mma_TYPE(c + 4 * i, c + 4 * i + 2, a + 4 * i, b + 2 * i);
}"""
KERNELS = "".join(MMA.replace("TYPE", dtype) for dtype in TYPES)
KERNELS += """
extern "C" __global__ void ldmatrix(uint32_t* to, uint16_t* rows, int64_t transposed) {
  int i = threadIdx.x, place = 16 * (i * 5 % 32);
  tvmops::keep<8>(rows + 8 * i, place);
  tvmops::barrier();
  if (transposed) tvmops::load_matrices<true>(to + 4 * i, place);
  else tvmops::load_matrices<false>(to + 4 * i, place);
}
extern "C" __global__ void swizzle(int64_t* to, int64_t line) {
  for (int fixed = 0, own = threadIdx.x * 8; fixed < 4096; fixed += fixed % 8 < 7 ? 1 : 249)
    to[own + fixed] = (line == 64 ? tvmops::swizzled<64> : tvmops::swizzled<128>)(own, fixed);
}
"""


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """For each lane and each of its values, the element's number in a column-major matrix."""
    shown = [
        f'show<MMA_Traits<SM80_{kinds}_TN>::{side}Layout>("{dtype} {side}", 1);'
        for dtype, kinds in TYPES.items()
        for side in "ABC"
    ]
    shown += [
        f'show<Copy_Traits<SM75_{name}>::{end}Layout>("{name[-1]} {end}", 16);'
        for name in ("U32x4_LDSM_N", "U16x8_LDSM_T")
        for end in ("Src", "Dst")
    ]
    program = tmp_path_factory.mktemp("cute") / "layouts"
    program.write_bytes(nvcc.run("test", PRINTER.replace("SHOWN", "\n".join(shown)), CUTE)[0])
    program.chmod(0o755)
    printed = json.loads(subprocess.run([program], capture_output=True, check=True).stdout)
    return {name: np.array(numbers) for name, numbers in printed.items()}


def emulate(name, *arguments):
    gpu, names = Emulator(), tuple(re.findall(r"void (\w+)\(", KERNELS))
    kernel = gpu.load(Code(names, (PRIMITIVES + KERNELS).encode(), b""))[name]
    gpu.launch(kernel, 1, 32, 512, 0, [a if isinstance(a, int) else address(a) for a in arguments])


@pytest.mark.parametrize("dtype", TYPES)
def test_the_model_of_mma(layouts, dtype):
    rng = np.random.default_rng(0)
    terms = 8 if dtype == "tf32" else 16
    a, b, c = (rng.integers(-99, 99, shape) for shape in ((16, terms), (8, terms), (16, 8)))

    def fragment(matrix, side, kind):
        return matrix.ravel("F")[layouts[f"{dtype} {side}"]].astype(kind)

    half = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "tf32": np.float32}[dtype]
    sums = fragment(c, "C", np.float32)
    emulate(f"mma_{dtype}", sums, fragment(a, "A", half), fragment(b, "B", half))
    assert (sums == fragment(a @ b.T + c, "C", np.float32)).all()


@pytest.mark.parametrize("how", "NT")
def test_the_model_of_ldmatrix(layouts, how):
    found = np.zeros(256, np.uint16)
    emulate("ldmatrix", found, layouts[f"{how} Src"].astype(np.uint16), int(how == "T"))
    assert (found == layouts[f"{how} Dst"]).all()


@pytest.mark.parametrize("line", [64, 128])
def test_the_swizzle(layouts, line):
    found = np.zeros(4096, np.int64)
    emulate("swizzle", found, line)
    assert (found == layouts[f"swizzle {line}"]).all()


def test_each_instruction_takes_its_operands_as_cute_gives_them():
    """The emulator stands in for these few lines of assembly, so nothing else tests them."""
    pairs = [
        (
            f"tvmops::mma_{dtype}(c, c + 2, r, r + 4)",
            f"cute::SM80_{kinds}_TN::fma(c[0], c[1], c[2], c[3], "
            "r[0], r[1], r[2], r[3], r[4], r[5], c[0], c[1], c[2], c[3])",
        )
        for dtype, kinds in TYPES.items()
    ]
    pairs += [
        (
            f"tvmops::load_matrices<{turned}>(r, 0)",
            f"cute::SM75_{name}::copy(*word, r[0], r[1], r[2], r[3])",
        )
        for turned, name in (("false", "U32x4_LDSM_N"), ("true", "U16x8_LDSM_T"))
    ]
    pairs += [
        (
            f"r[0] = tvmops::pair_{dtype}(c[0], c[1])",
            f"auto both = __floats2{name}2_rn(c[0], c[1]); r[0] = *(uint32_t*)&both",
        )
        for dtype, name in (("float16", "half"), ("bfloat16", "bfloat16"))
    ]
    pairs += [
        (
            "tvmops::copy_async(0, r, r[9] ? 16 : 0); tvmops::commit_copies();"
            "tvmops::wait_for_copies<2>()",
            "cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(*(cute::uint128_t*)r, "
            "*word, r[9]); cute::cp_async_fence(); cute::cp_async_wait<2>()",
        )
    ]
    headers = (
        "cuda_bf16.h",
        "cuda_fp16.h",
        *(f"cute/arch/{n}.hpp" for n in ("mma_sm80", "copy_sm75", "copy_sm80")),
    )
    source = "".join(f"#include <{header}>\n" for header in headers) + PRIMITIVES
    for number, body in enumerate(body for pair in pairs for body in pair):
        source += f"""extern "C" __global__ void k{number}(
            float* __restrict__ c, uint32_t* __restrict__ r) {{
            auto word = (cute::uint128_t*)tvmops::shared_at(0, 16, true); {body}; }}\n"""
    ptx = nvcc.run("test", source, "-ptx", "-arch=sm_80", CUTE)[0].decode()
    effects = list(map(what_it_does, ptx.split(".entry ")[1:]))
    assert all(effects) and len(set(effects)) == len(pairs)
    assert effects[::2] == effects[1::2]


def what_it_does(kernel):
    """Return a kernel's stores and copies, with each register replaced by what it holds."""
    held, effects = {}, []

    def value(text):
        return re.sub(r"%\w+", lambda register: held[register[0]], text)

    for name, rest in re.findall(
        r"\b([a-z]+\.[\w.:]+)([^;]*);", re.sub(r"//.*|k\d+_", "", kernel.partition("{")[2])
    ):
        first, _, others = re.sub(r"\s", "", rest).partition(
            "}," if rest.strip().startswith("{") else ","
        )
        if name.startswith(("st.", "cp.")):
            effects.append(f"{name}({value(first)},{value(others)})")
        else:
            result = f"{re.sub(r'[.][bfu]32$', '', name)}({value(others)})"
            held |= {own: f"{result}#{n}" for n, own in enumerate(re.findall(r"%\w+", first))}
    return tuple(sorted(effects))
