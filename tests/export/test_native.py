"""Exports in C and C++ programs, and what they need of the system."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from exporting import NAMES, ROOT, SMALL, compiled, every_kind, exported

from tvmops.codegen import toolchain
from tvmops.codegen.export import include_folder
from tvmops.runtime.processor import X86_LEVELS, runnable_levels

HERE = Path(__file__).parent
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def printed(*words, **more):
    done = subprocess.run(words, capture_output=True, text=True, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_threads_forks_two_libraries_and_no_leak(tmp_path):
    scale = exported("scale", "scale", *SMALL)
    for suffix in ".so", ".h":
        shutil.copy(scale.with_suffix(suffix), tmp_path / f"other{suffix}")
    libraries = [every_kind(), tmp_path / "other.so"]
    flag = "-Wno-deprecated-declarations"  # Old systems have only mallinfo.
    assert printed(compiled(HERE / "server.c", libraries, tmp_path / "server", flag)) == "served\n"


def test_fuzzing_under_sanitizers(tmp_path, monkeypatch):
    every_kind()  # Its kernels are then at hand.
    with monkeypatch.context() as patch:
        patch.setenv("CC", " ".join([*toolchain.c_compiler(), *SANITIZERS]))
        library = exported("sanitized", *NAMES.values(), *SMALL, "--with", "picks:int8")
    assert "__asan_report" in printed("nm", "-Du", library)
    program, calls = compiled(HERE / "fuzz.c", [library], tmp_path / "fuzz", *SANITIZERS), 20_000
    passed = list(map(int, printed(program, str(calls)).split()))
    assert len(passed) == 11 and all(calls // 10 < count < calls * 9 // 10 for count in passed)


@pytest.mark.parametrize("language", [("-xc", "-std=c99"), ("-xc++", "-std=c++17")])
def test_the_header_needs_only_dlpack(language, tmp_path):
    shutil.copytree(include_folder() / "dlpack", tmp_path / "dlpack")
    flags = "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", f"-I{tmp_path}"
    source = f'#include "{every_kind().with_suffix(".h")}"\n'
    printed(*toolchain.c_compiler(), *language, *flags, "-", input=source)


def test_the_examples_print_what_the_docs_say(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    page = (ROOT / "docs/deploying.md").read_text()
    sessions = re.findall(r"```console\n(.*?)```", page, re.DOTALL)
    steps = [step.split("\n", 1) for step in "".join(sessions).split("$ ")[1:]]
    assert len(steps) == 6
    for command, expected in steps:
        found = printed(command, shell=True, cwd=tmp_path, env=os.environ | {"PATH": path})
        assert re.sub(r"in \d+ s", "", found) == re.sub(r"in \d+ s", "", expected)


def libraries_in(bundle):
    return [every_kind(), *bundle.glob("*.so")]


def test_nothing_needs_a_version_of_glibc_or_another_library(bundle_folder):
    for library in libraries_in(bundle_folder):
        needs = printed("objdump", "-p", library)
        assert "GLIBC_" not in needs and "RELR " not in needs
        glibc = {"libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2"}
        assert set(re.findall(r"NEEDED\s+(\S+)", needs)) == glibc


def test_each_function_that_is_called_was_in_glibc_2_28(bundle_folder):
    """Today's glibc still lists each function under every version that it has had."""
    first = {}
    for path in re.findall(r"(/\S+) \(", printed("ldd", every_kind())):
        for minor, name in re.findall(
            r"GLIBC_2\.(\d+)\S*\s+(\w+)\n", printed("objdump", "-T", path)
        ):
            first[name] = min(int(minor), first.get(name, 99))
    for library in libraries_in(bundle_folder):
        called = re.findall(r" U (\w+)", printed("nm", "-Du", library))
        assert "pthread_create" in called and [n for n in called if first.get(n, 99) > 28] == []


def test_only_the_documented_names_are_visible():
    names = printed("nm", "-D", "--defined-only", "-j", exported("scale", "scale", *SMALL)).split()
    common = {"last_error", "set_stream", "set_num_threads", "thread_1", "thread_count_1"}
    entries = {f"{kind}_scale{end}" for kind in ("tvmops", "__tvm_ffi") for end in ("", "_grad")}
    assert set(names) == {f"tvmops_{name}" for name in common} | entries


@pytest.mark.skipif(runnable_levels()[0] not in X86_LEVELS, reason="needs x86-64")
def test_the_processors_level_is_the_one_that_python_finds(tmp_path):
    (tmp_path / "level.c").write_text(
        '#define _GNU_SOURCE\n#include "ops.h"\n#include "entries.h"\n'
        'static const Target all[] = {{"5", 5}, {"4", 4}, {"3", 3}, {"2", 2}, {"1", 1}};\n'
        "static const Target* targets(int* count) { return *count = 5, all; }\n"
        "int main(void) { puts(all[cpu_target].name); }\n"
    )
    flags = "-w", f"-I{ROOT}/tvmops/codegen", f"-I{ROOT}/tvmops/codegen/export"
    program = tmp_path / "level"
    compiled(
        tmp_path / "level.c", [every_kind()], program, *flags, toolchain.CPU_LAUNCHER, "-lm", "-ldl"
    )
    assert int(printed(program)) == len(runnable_levels())
