"""Packs the GPU kit: bundles, wheels, tests, benchmarks, and the script that runs them."""

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from tvmops.errors import Error
from tvmops.runtime import manifest
from tvmops.runtime.bundle import load

ROOT = Path(__file__).resolve().parent.parent
RUNTIME = ROOT / "deploy/pyproject.toml"
NAME = "tvmops-gpu-kit"
LIMIT_MIB = 56  # With a checkout beside it, that fits an upload of 64 MiB.
GLIBC_MINORS = range(17, 29)  # Up to glibc 2.28, which PyTorch's own wheels need.
_NO_CACHES = shutil.ignore_patterns("__pycache__")


def requirements() -> list[str]:
    """Return what a bundle and the tests need, which is neither TVM nor its FFI."""
    return [*tomllib.loads(RUNTIME.read_text())["project"]["dependencies"], "pytest"]


def copy_bundle(bundle: Path, to: Path) -> None:
    load(bundle)  # This verifies each module's checksum.
    contents = manifest.read(bundle / manifest.FILE_NAME)
    modules = contents.modules
    if {module.target.startswith("cuda") for module in modules} != {True, False}:
        sys.exit(
            f"gpu-kit: {bundle} has code for {', '.join(m.target for m in modules)}, but needs "
            "both CPU and CUDA modules. Build it with `--target cpu --target cuda`."
        )
    to.mkdir(parents=True)
    samples = [entry.samples.file for entry in contents.operators if entry.samples]
    for name in (manifest.FILE_NAME, *(module.file for module in modules), *samples):
        shutil.copy(bundle / name, to)


def copy_benchmark(to: Path) -> None:
    """The examples have the PyTorch twins."""
    shutil.copytree(ROOT / "benchmarks", to, ignore=_NO_CACHES)
    shutil.copytree(ROOT / "examples", to.with_name("examples"), ignore=_NO_CACHES)


def copy_scripts(to: Path) -> None:
    for name in ("run.py", "guard.py"):
        shutil.copy(ROOT / "gpu_kit" / name, to)


def collect_wheels(python: str, to: Path) -> None:
    # Built from a copy, since setuptools would pack the stale files of an earlier build.
    with tempfile.TemporaryDirectory() as source:
        shutil.copytree(ROOT / "tvmops", Path(source, "tvmops"), ignore=_NO_CACHES)
        shutil.copy(RUNTIME, source)
        _pip("wheel", "--no-deps", f"--wheel-dir={to}", source)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    wanted = [f"--python-version={python}", *(f"--platform={t}_{platform.machine()}" for t in tags)]
    _pip("download", "--only-binary=:all:", f"--dest={to}", *wanted, *requirements())


def _pip(command: str, *arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    if subprocess.run([*pip, command, *arguments]).returncode:
        sys.exit(f"gpu-kit: `pip {command}` failed, for the reason above.")


def archive(kit: Path, output: Path) -> float:
    """Write the archive and return its size in MiB. One that is too large is not kept."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(output, "w:gz") as tar:
        tar.add(kit, NAME)
    size = output.stat().st_size / 2**20
    if size >= LIMIT_MIB:
        output.unlink()
        sys.exit(
            f"gpu-kit: the archive has {size:.1f} MiB, but must be under {LIMIT_MIB} MiB. Build "
            "the bundle for fewer types or targets."
        )
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a bundle with CPU and CUDA modules")
    parser.add_argument("--prebuilt", type=Path, help="a folder from benchmarks/prebuilt.py")
    parser.add_argument("--export", type=Path, help="an export of the loss, for CUDA")
    parser.add_argument(
        "--python", default=".".join(platform.python_version_tuple()[:2]), help="the host's version"
    )
    parser.add_argument("--output", type=Path, default=Path("dist", f"{NAME}.tar.gz"))
    args = parser.parse_args()
    if not re.fullmatch(r"3\.(1[1-9]|[2-9][0-9])", args.python):
        parser.error(f"--python is {args.python!r}, but must look like 3.12, and be 3.11 or later")
    with tempfile.TemporaryDirectory() as folder:
        kit = Path(folder, NAME)
        try:
            copy_bundle(args.bundle, kit / "bundle")
        except Error as error:
            sys.exit(str(error))
        if args.prebuilt:
            shutil.copytree(args.prebuilt, kit / "prebuilt")
        if args.export:
            shutil.copy(args.export, kit / "loss.so")
        collect_wheels(args.python, kit / "wheels")
        shutil.copytree(ROOT / "tests/gpu", kit / "tests", ignore=_NO_CACHES)
        copy_benchmark(kit / "benchmarks")
        copy_scripts(kit)
        (kit / "pytest.ini").write_text("[pytest]\n")  # Else one in a folder above would apply.
        host = {"python": args.python, "machine": platform.machine()}
        (kit / "kit.json").write_text(json.dumps(host))
        size = archive(kit, args.output)
    print(f"Packed {args.output}: {size:.1f} MiB, for Python {args.python}.")


if __name__ == "__main__":
    main()
