"""Compiling on first use, and the modules kept on disk."""

import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from losses import FULL_HARD
from processes import NO_TORCH, NO_TVM, PACKAGE, SMALL_CALL, run_python

import tvmops
from tvmops import softmax_with_cross_entropy as loss
from tvmops.artifacts import cache, cache_folder
from tvmops.codegen.toolchain import c_compiler
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.variant import Variant

PLAIN = Variant((("logits", "float32"), ("labels", "int64")))
find_kernel = cache.kernel.__wrapped__  # As a new process would, with nothing held in memory.


SCALE_CALL = "import numpy as np, tvmops; print(*tvmops.scale(np.arange(3.0), factor=2))"


def modules():
    return list(cache_folder.modules())


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that a process of its own filled with the kernel of SMALL_CALL."""
    folder = tmp_path_factory.mktemp("cache")
    run_python(SMALL_CALL, TVMOPS_CACHE_DIR=folder)
    return folder


@pytest.fixture
def folder(filled, tmp_path, monkeypatch):
    """A copy of that cache, in use by this process and those that it starts."""
    folder = shutil.copytree(filled, tmp_path / "cache")
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(folder))
    assert len(modules()) == 1
    return folder


@pytest.fixture
def package(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PACKAGE, tmp_path / "copy" / "tvmops", ignore=ignore)


def test_tvm_loads_after_a_cached_kernel_whose_descriptor_an_empty_file_has_taken(folder):
    empty_files = "import tempfile; files = [tempfile.TemporaryFile() for _ in range(9)]"
    run_python(NO_TORCH, SMALL_CALL, empty_files, "import tvm")


def test_new_sizes_and_scalars_compile_nothing(monkeypatch):
    loss.value_and_grad(**FULL_HARD.inputs((3, 5)), softcap=1.0)
    monkeypatch.setattr(cache, "compile_all", lambda *_: pytest.fail("a kernel was compiled"))
    before = cache.kernel.cache_info().misses
    for n, reduction in enumerate(["none", "sum", "mean"], 1):
        inputs = FULL_HARD.inputs((11 * n, 30 * n, 2), n - 1)
        inputs["labels"] = inputs["labels"].astype(f"int{8 << n}")
        scalars = {"label_smoothing": n / 7, "z_loss": n / 9, "softcap": n + 0.5, "ignore_index": n}
        loss.value_and_grad(**inputs, **scalars, reduction=reduction, axis=n - 1)
    assert cache.kernel.cache_info().misses == before


def test_a_later_process_needs_neither_tvm_nor_a_compiler(folder):
    (module,) = modules()
    written = module.stat().st_ino
    run_python(SMALL_CALL, "import sys; assert 'tvm' not in sys.modules", CC=folder / "no-cc")
    assert modules() == [module] and module.stat().st_ino == written


def test_an_unchanged_copy_of_the_package_shares_the_cache(folder, package):
    where = run_python(NO_TVM, SMALL_CALL, "print(tvmops.__file__)", package=package)
    assert where == str(package / "__init__.py")


def test_a_changed_declaration_gets_a_new_kernel(folder, package):
    path = package / "ops" / "softmax_with_cross_entropy.py"
    old = 'return te.compute(logits.shape[:1], loss, "loss")'
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, old.replace(" loss,", " lambda r: 2 * loss(r),")))
    run_python(SMALL_CALL.replace("np.log(4)", "2 * np.log(4)"), package=package)
    assert len(modules()) == 2


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("version.py", "VERSION = '99.0.0'"),
        ("schedules/cpu/narrow_rows.py", "MOST_COLUMNS = 3"),
        ("ops/_losses.py", "LOSS = dict(LOSS)"),
        ("codegen/launcher.c", "int added;"),
    ],
)
def test_changed_source_never_gets_the_old_kernel(folder, package, file, line):
    """Without TVM, the attempt to compile shows as an error."""
    (package / file).write_text(f"{(package / file).read_text()}{line}\n")
    with pytest.raises(AssertionError, match=r"UnavailableError: .*needs TVM.*pip install"):
        run_python(NO_TVM, SMALL_CALL, package=package)


def test_another_processor_gets_a_new_kernel(folder, monkeypatch):
    find_kernel(loss, PLAIN)
    assert len(modules()) == 1
    other = "x86-64-v3" if runnable_levels()[0] == "x86-64-v2" else "x86-64-v2"
    monkeypatch.setattr(cache, "runnable_levels", lambda: (other,))
    find_kernel(loss, PLAIN)
    assert len({module.read_bytes() for module in modules()}) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"\0" + data[1:]],
    ids=["truncated", "empty", "altered"],
)
def test_a_damaged_module_is_rebuilt(folder, damage):
    (module,) = modules()
    module.write_bytes(damage(module.read_bytes()))
    find_kernel(loss, PLAIN)
    assert modules() == [module]
    run_python(NO_TVM, SMALL_CALL)


@pytest.mark.thorough
def test_eight_processes_compile_once_after_one_was_killed_while_compiling(tmp_path):
    folder, count = tmp_path / "cache", tmp_path / "count"
    killing = "sh -c 'kill -KILL $PPID'"
    with pytest.raises(AssertionError, match="status -9"):
        run_python(SCALE_CALL, TVMOPS_CACHE_DIR=folder, TMPDIR=tmp_path, CC=killing)
    assert [path.suffix for path in folder.iterdir()] == [".lock"]

    counting = f"""sh -c 'echo >> {count}; exec {shlex.join(c_compiler())} "$@"' cc"""
    variables = {"TVMOPS_CACHE_DIR": folder, "CC": counting, "PYTHONWARNINGS": "error"}
    patient = "from tvmops.artifacts import cache; cache.LOCK_SECONDS = 250"
    with ThreadPoolExecutor(8) as pool:
        printed = list(pool.map(lambda _: run_python(patient, SCALE_CALL, **variables), range(8)))
    assert printed == ["0.0 2.0 4.0"] * 8
    assert count.read_text() == "\n"
    assert [path.suffix for path in folder.iterdir()] == [".so"]


def test_an_unwritable_cache_warns_and_the_call_works(tmp_path):
    (tmp_path / "file").touch()  # Unlike a folder's permissions, this stops root too.
    warned = run_python(
        "import warnings; warnings.showwarning = lambda message, *_: print(message)",
        SMALL_CALL,
        TVMOPS_CACHE_DIR=tmp_path / "file" / "cache",
    )
    assert "cannot be cached" in warned and "Set TVMOPS_CACHE_DIR" in warned


@pytest.mark.parametrize(
    "variables", [{"PATH": "empty", "CC": ""}, {"CC": "no-cc"}, {"CC": "false"}]
)
def test_a_missing_or_broken_c_compiler_says_what_to_install(variables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (variables | {"TVMOPS_CACHE_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    words = r"^softmax_with_cross_entropy: .*C compiler.*Install gcc or clang.*\.$"
    with pytest.raises(tvmops.UnavailableError, match=words):
        find_kernel(loss, PLAIN)
    assert modules() == []


def test_a_first_call_after_main_has_ended_in_a_python_that_prints_at_its_start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('hello', flush=True)")
    code = f"""
        import threading, tvmops
        def later():
            threading.main_thread().join()
            {SCALE_CALL}
        threading.Thread(target=later).start()
    """
    variables = {
        "PYTHONPATH": f"{tmp_path}:{PACKAGE.parent}",
        "TVMOPS_CACHE_DIR": tmp_path / "cache",
    }
    assert run_python(code, **variables) == "hello\n0.0 2.0 4.0"


def test_odd_variables(monkeypatch):
    monkeypatch.setenv("TVMOPS_CACHE_DIR", "~no such user/cache")
    assert cache_folder.location().name == "cache"
    monkeypatch.setenv("CC", '"gcc')
    assert c_compiler() is None
