"""A variant's CUDA kernels, read from a module: a zip archive with three files for each variant."""

import functools
import io
import zipfile
from collections.abc import Mapping
from typing import Any

from tvmops.errors import UnavailableError
from tvmops.runtime.cuda.gpu import Code, Gpu, GpuError
from tvmops.runtime.cuda.launches import SHARED_LIMIT, WORKSPACE, Description
from tvmops.runtime.formulas import evaluate
from tvmops.runtime.library import Run
from tvmops.runtime.variant import Variant

SOURCE, BINARY, DESCRIPTION = ".cu", ".fatbin", ".json"


class TileTooLargeError(UnavailableError):
    """A kernel needs more shared memory than the chip has."""


class CudaKernel:
    """One variant on one GPU. Its code goes to the device at the first call."""

    def __init__(self, module: bytes, symbol: str, variant: Variant, gpu: Gpu) -> None:
        self.variant, self._gpu = variant, gpu
        with zipfile.ZipFile(io.BytesIO(module)) as archive:
            self.description = Description.from_json(archive.read(symbol + DESCRIPTION))
            names = tuple(dict.fromkeys(step.name for step in self.description.steps))
            self.code = Code(names, archive.read(symbol + SOURCE), archive.read(symbol + BINARY))

    @functools.cached_property
    def _loaded(self) -> tuple[dict[str, Any], int]:
        """The kernels, and the bytes of shared memory that a launch of any of them may ask for."""
        gpu = self._gpu
        with gpu.active():
            handles = gpu.load(self.code)
            taken = max(map(gpu.static_shared, handles.values()), default=0)
        return handles, gpu.shared_limit - taken

    def prepare(self, name: str, scalars: Mapping[str, float]) -> Run:
        gpu = self._gpu

        def refusal(reason: object, kind: type[UnavailableError] = UnavailableError) -> Exception:
            return kind(f"{name}: the CUDA kernel cannot run on {gpu.name}: {reason}.")

        try:
            handles, room = self._loaded
        except GpuError as error:
            raise refusal(error) from None
        planned = self.description.for_sizes({**scalars, SHARED_LIMIT: room})
        if (needed := max((step.shared_bytes for step in planned.steps), default=0)) > room:
            lack = f"its tiles need {needed} bytes of shared memory, but a block may have {room}"
            raise refusal(lack, TileTooLargeError)

        def run(backend: Any, words: Mapping[str, int]) -> int:
            # The caller's allocator orders the memory's reuse after this stream's work.
            workspace = backend.workspace(planned.workspace_bytes)
            addresses = {**words, WORKSPACE: backend.address(workspace)}
            stream = backend.stream()
            try:
                with gpu.active():
                    for step in planned.steps:
                        if step.wanted_by and not any(words[name] for name in step.wanted_by):
                            continue
                        given = [evaluate(parameter, addresses) for parameter in step.parameters]
                        size = (step.tasks, step.threads, step.shared_bytes)
                        gpu.launch(handles[step.name], *size, stream, given)
            except GpuError as error:
                raise refusal(error) from None
            return 0

        return run
