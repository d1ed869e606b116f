"""What is asked of TVM. Another than the pinned one is an error before any of it is imported."""

import re
from pathlib import Path

import pytest
import tvm
from processes import run_python

from tvmops import softmax
from tvmops.codegen import cuda_codegen
from tvmops.codegen.toolchain import TVM_VERSIONS
from tvmops.runtime.variant import Variant

ATTEMPTS = """
    import contextlib, io, sys, numpy as np, tvmops
    from tvmops.cli import main

    x = np.ones(3)
    for call in lambda: tvmops.scale(x, factor=2), lambda: tvmops.transform(lambda a: a, x):
        try:
            call()
        except tvmops.UnavailableError as error:
            print(error)
    sys.stderr = sys.stdout
    for words in {commands!r}:
        sys.argv[1:] = words.split()
        with contextlib.suppress(SystemExit):
            main()
    assert not {{"tvm", "tvm_ffi"}} & set(sys.modules)
"""


def attempts(folder):
    (folder / "own.py").write_text("from tvm import te")
    commands = [f"build scale -o {folder}/kernels", f"check {folder}/own.py:own", "check scale"]
    commands += ["show scale", f"tune softmax --shape 8x8 --log-dir {folder}"]
    found = f"import sys; sys.path.insert(0, {str(folder)!r})"
    printed = run_python(found, ATTEMPTS.format(commands=commands), TVMOPS_CACHE_DIR=folder)
    errors = [line for line in printed.splitlines() if not line.startswith("Tuning on")]
    assert len(errors) == 2 + len(commands), printed
    return errors


@pytest.mark.parametrize("package", TVM_VERSIONS)
def test_a_wrong_version(package, tmp_path):
    (record := tmp_path / f"{package.replace('-', '_')}-9.9.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: 9.9\n")
    words = rf"\S+: compiling needs TVM, but {package} is 9\.9\. Run `pip install .*==.*\."
    assert all(re.fullmatch(words, line) for line in attempts(tmp_path))


def test_a_copy_that_hides_the_installed_one(tmp_path):
    (tmp_path / "tvm").mkdir()
    (tmp_path / "tvm/__init__.py").write_text("import os; os.abort()")
    assert all("hides the one that is installed" in line for line in attempts(tmp_path))


def test_cuda_kernels_have_launch_bounds_and_only_our_header():
    variant = Variant(((softmax._names[0], "float32"),), (), ())
    source, description = cuda_codegen.source(softmax._program(variant, waits=False))
    header = Path(cuda_codegen.__file__).with_name("device.h").read_text()
    assert source.startswith(header) and "#include" not in source.removeprefix(header)
    bounded = re.findall(r"__global__ void __launch_bounds__\(512, 1\) (\w+)\(.*\{", source)
    assert sorted(bounded) == sorted(step.name for step in description.steps)

    # Others still get TVM's header, which the emulator could not compile without the toolkit.
    assert "#include <cuda.h>" in tvm.get_global_func("tirx.intrinsics.cuda.header_generator")([])
