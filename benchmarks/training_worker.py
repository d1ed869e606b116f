"""Runs inside a contender's process: makes its training step ready, and measures it on request."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from training_rows import Contender, Job

import tvmops
from tvmops.bench.memory import extra_share
from tvmops.bench.serve import Absent, failure
from tvmops.bench.task import TimedCall
from tvmops.bench.torch_peer import compile_afresh, to_numpy
from tvmops.check.samples import INPUT_SEED
from tvmops.child import answer_requests
from tvmops.errors import UnsupportedError
from tvmops.timing import median_seconds

IGNORE = -100
# With an upstream of 1, gradients from the forward pass could be handed on as they are, which
# would hide a copy made to scale them.
UPSTREAM = 0.75
# PyTorch's own choice at 2048 tokens is 16 rows, which starves the matrix product. This is the
# largest power of two whose logits fit in the fused loss's limit, and more rows are no faster.
TORCH_CHUNK_ROWS = 512

Loss = Callable[..., torch.Tensor]  # Of logits and labels, or of hidden, matrix and labels.
Tensors = tuple[torch.Tensor, ...]


def ours(job: Job) -> Loss:
    kernels = tvmops.load(job.bundle) if job.bundle else tvmops
    if job.row.features:
        fused = kernels.linear_cross_entropy
        return functools.partial(fused, reduction="mean", chunk_bytes=job.chunk_bytes)
    if job.bundle:
        return functools.partial(kernels.softmax_with_cross_entropy, reduction="mean")
    from tvmops.torch import cross_entropy  # Its import takes seconds that no peer needs.

    return cross_entropy


def eager(job: Job) -> Loss:
    if job.row.features:
        return lambda hidden, matrix, labels: F.cross_entropy(F.linear(hidden, matrix), labels)
    return F.cross_entropy


def compiled(job: Job) -> Loss:
    return compile_afresh(eager(job))


def chunked(job: Job) -> Loss:
    """Without `options`, PyTorch's function runs the unfused code."""
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise UnsupportedError(f"PyTorch {torch.__version__} has no chunked linear_cross_entropy")
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=TORCH_CHUNK_ROWS)
    return functools.partial(F.linear_cross_entropy, options=options)


LOSSES = {make.__name__: make for make in (ours, eager, compiled, chunked)}


class TrainingStep:
    """A loss and its backward pass, on inputs that are the same in every process."""

    def __init__(self, loss: Loss, job: Job) -> None:
        row, generator = job.row, torch.Generator().manual_seed(INPUT_SEED)
        floats = [torch.randn(row.tokens, row.features or row.classes, generator=generator)]
        if row.features:
            matrix = torch.randn(row.classes, row.features, generator=generator)
            floats.append(matrix.mul_(row.features**-0.5))  # So that the logits' variance is 1.
        labels = torch.randint(row.classes, (row.tokens,), generator=generator)
        if row.half_ignored:
            labels[torch.randperm(row.tokens, generator=generator)[::2]] = IGNORE
        self.loss, self.labels, self.on_gpu = loss, labels.to(job.device), job.device == "cuda"
        self.leaves = [x.to(job.device, getattr(torch, job.dtype)).requires_grad_() for x in floats]

    def __call__(self, upstream: float | None = None) -> Tensors:
        """Return the loss and the gradients, once the device has finished them."""
        value = self.loss(*self.leaves, self.labels)
        (value if upstream is None else value * upstream).backward()
        results = (value, *(leaf.grad for leaf in self.leaves))
        for leaf in self.leaves:
            leaf.grad = None
        if self.on_gpu:
            torch.cuda.synchronize()
        return results

    def extra_bytes(self, run: Callable[[], Tensors]) -> int | None:
        """Return the peak of `run` beyond inputs and results, or None without running it."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            held = sum(result.nbytes for result in run())
            return torch.cuda.max_memory_allocated() - before - held
        size = sum(leaf.nbytes for leaf in self.leaves)
        share = extra_share(TimedCall(run, input_bytes=size))
        return None if share is None else round(share * size)


class Runner:
    """Its methods are the coordinator's requests, in their order."""

    step: TrainingStep

    def prepare(self, contender: Contender, job: Job) -> None:
        """Load or compile the code, with a step that nobody measures.

        The matrix library keeps its buffers from one product to the next. So a linear layer is
        warmed on tiny inputs, and its buffers count in the step whose memory is measured.
        """
        torch.set_num_threads(job.threads)
        loss = LOSSES[contender.loss](job)
        TrainingStep(loss, replace(job, row=job.row.tiny()) if job.row.features else job)(UPSTREAM)
        self.step = TrainingStep(loss, job)

    def first(self) -> tuple[list[np.ndarray], float, int | None]:
        """Return one step's results, its seconds, and its extra bytes if they can be measured."""
        steps = []

        def run() -> Tensors:
            start = time.perf_counter()
            results = self.step(UPSTREAM)
            steps.append((results, time.perf_counter() - start))
            return results

        if (extra := self.step.extra_bytes(run)) is None:
            run()
        results, seconds = steps[0]
        return [to_numpy(result.cpu()) for result in results], seconds, extra

    def turn(self, duration: float) -> float:
        return median_seconds(self.step, duration)

    def answer(self, request: tuple) -> object:
        method, *arguments = request
        try:
            return getattr(self, method)(*arguments)
        except UnsupportedError as error:
            return Absent(f"skipped: {error}")
        except Exception as error:  # A peer may raise anything, and the others can still be timed.
            return failure(error)


def serve() -> None:
    answer_requests(Runner().answer)
