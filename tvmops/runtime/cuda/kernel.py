"""A variant's CUDA kernels, read from a module: a zip archive with three files for each variant."""

import contextlib
import functools
import hashlib
import io
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

from tvmops.errors import UnavailableError
from tvmops.runtime.cuda.gpu import Code, Gpu, GpuError
from tvmops.runtime.cuda.launchers import Launches, LoadedVariant, interpreted, native
from tvmops.runtime.cuda.launches import Description
from tvmops.runtime.library import Run, from_memory
from tvmops.runtime.variant import Variant

SOURCE, BINARY, DESCRIPTION = ".cu", ".fatbin", ".json"
LAUNCHER = "launcher.so"  # It has a function for each variant.


class TileTooLargeError(UnavailableError):
    """A kernel needs more shared memory than the chip has."""


class CudaKernel:
    """One variant on one GPU. Its code goes to the device at the first call."""

    def __init__(self, module: bytes, symbol: str, variant: Variant, gpu: Gpu) -> None:
        self.variant, self._gpu = variant, gpu
        self._plan: Callable[[LoadedVariant, Mapping[str, float]], Launches] = interpreted
        with zipfile.ZipFile(io.BytesIO(module)) as archive:
            self.description = Description.from_json(archive.read(symbol + DESCRIPTION))
            files = (archive.read(symbol + suffix) for suffix in (SOURCE, BINARY))
            self.code = Code(self.description.kernels, *files)
            with contextlib.suppress(KeyError, OSError):
                self._plan = functools.partial(native, from_memory(archive.read(LAUNCHER))[symbol])

    @functools.cached_property
    def _loaded(self) -> LoadedVariant:
        gpu = self._gpu
        with gpu.active():
            kernels = gpu.load(self.code)
            taken = max(map(gpu.static_shared, kernels.values()), default=0)
        return LoadedVariant(gpu, self.variant, self.description, kernels, gpu.shared_limit - taken)

    @functools.cached_property
    def identity(self) -> str:
        return hashlib.sha256(self.code.source + self.description.to_json().encode()).hexdigest()

    def _refusal(
        self, name: str, reason: object, kind: type[Exception] = UnavailableError
    ) -> Exception:
        return kind(f"{name}: the CUDA kernel cannot run on {self._gpu.name}: {reason}.")

    def launches(self, name: str, scalars: Mapping[str, float]) -> Launches:
        try:
            planned, room = self._plan(self._loaded, scalars), self._loaded.room
        except GpuError as error:
            raise self._refusal(name, error) from None
        if (needed := planned.shared_bytes) > room:
            lack = f"its tiles need {needed} bytes of shared memory, but a block may have {room}"
            raise self._refusal(name, f"{lack}. Use another GPU, or the CPU", TileTooLargeError)
        return planned

    def prepare(self, name: str, scalars: Mapping[str, float]) -> Run:
        gpu, planned = self._gpu, self.launches(name, scalars)

        def run(backend: Any, words: Mapping[str, int]) -> int:
            # The caller's allocator orders the memory's reuse after this stream's work.
            workspace = backend.workspace(planned.workspace_bytes)
            stream = backend.stream()
            try:
                with gpu.active():
                    planned.queue(words, stream, backend.address(workspace))
            except GpuError as error:
                raise self._refusal(name, error) from None
            return 0

        return run
