"""Times an operator through autograd beside its PyTorch twins, in one process, on either device."""

import functools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from gallery_sizes import without_tvm

import tvmops
from tvmops.bench import events
from tvmops.bench.agreement import TOLERANCE, difference
from tvmops.bench.serve import failure
from tvmops.bench.torch_peer import to_numpy, to_tensor
from tvmops.timing import in_turns, median_seconds, medians

ROUNDS, TURN = 5, 0.1
OURS = "tvmops"


@dataclass
class Run:
    """With `as_json`, the lines go to the error stream as they come, and all follows at the end."""

    device: str = "cpu"
    bundle: Path | None = None
    as_json: bool = False
    rows: list = field(default_factory=list)

    @staticmethod
    def parsed(parser, names):
        parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
        parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
        parser.add_argument("--bundle", type=Path, help="take the kernels from this bundle")
        parser.add_argument("--json", action="store_true")
        given = parser.parse_args()
        for name in set(given.names) - set(names):
            parser.error(f"there is nothing named {name!r} to time")
        if given.device == "cuda" and not torch.cuda.is_available():
            parser.error(f"--device cuda needs a GPU, but PyTorch {torch.__version__} finds none")
        if given.bundle:
            without_tvm()
        return given, Run(given.device, given.bundle, given.json)

    def compare(
        self,
        name,
        operator,
        arrays,
        peers,
        *,
        options=None,
        gradient=True,
        agrees=True,
        targets=None,
        others=None,
    ):
        """Return each one's seconds. `others` are steps that are only timed.

        A peer that cannot run is left out. If ours cannot, or they disagree, the run will fail.
        """
        dtype = next(array.dtype.name for array in arrays.values() if "float" in array.dtype.name)
        row = {
            "name": name,
            "seconds": {},
            "differences": {},
            "absent": {},
            "targets": targets or {},
        }
        ours = getattr(tvmops.load(self.bundle), operator.__name__) if self.bundle else operator
        steps, results = {}, {}
        for who, function in {OURS: functools.partial(ours, **options or {}), **peers}.items():
            try:
                step = self._step(function, arrays, gradient)
                results[who], steps[who] = [to_numpy(x.cpu()) for x in step()], step
            except Exception as error:  # The rest can still be timed.
                row["absent"][who] = failure(error).reason
        if OURS in steps:
            for who in list(steps)[1:] if agrees else ():
                row["differences"][who] = min(
                    difference(results[who], results[OURS], False, dtype), 1e9
                )
            steps |= others or {}
            row["seconds"] = medians(in_turns(steps, self._seconds, ROUNDS))
        row["sound"] = (
            OURS in steps and max(row["differences"].values(), default=0) <= TOLERANCE[dtype]
        )
        self.rows.append(row)
        self.say(_line(row))
        return row["seconds"]

    def say(self, line):
        print(line, file=sys.stderr if self.as_json else sys.stdout, flush=True)

    def end(self):
        if self.as_json:
            print(json.dumps({"device": self.device, "results": self.rows}))
        sys.exit(not all(row["sound"] for row in self.rows))

    def _step(self, function, arrays, gradient):
        tensors = {
            name: to_tensor(array).to(self.device, copy=True) for name, array in arrays.items()
        }
        varied = [
            t.requires_grad_() for t in tensors.values() if gradient and t.is_floating_point()
        ]

        @functools.cache
        def upstream(shape, dtype):
            return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(
                self.device, dtype
            )

        def step():
            returned = function(**tensors)
            values = returned if isinstance(returned, tuple) else (returned,)
            if not (floats := [value for value in values if value.requires_grad]):
                return values
            for tensor in varied:
                tensor.grad = None
            # `autograd.grad` might return a view of an upstream, and leave the work to its caller.
            torch.autograd.backward(floats, [upstream(x.shape, x.dtype) for x in floats])
            return *values, *(tensor.grad for tensor in varied)

        return step

    def _seconds(self, step):
        if self.device == "cuda":  # An empty first input has the cache flushed before each call.
            return events.median_seconds(
                step, lambda: None, torch.empty(0, device="cuda"), TURN / 4
            )
        return median_seconds(step, TURN)


def _line(row):
    words, seconds = [f"{row['name']:20}"], row["seconds"]
    for who, taken in seconds.items():
        ratio, target = taken / seconds[OURS], row["targets"].get(who)
        words.append(f"{taken * 1e3:7.2f} ms" if who == OURS else f"{ratio:5.2f}x {who}")
        words += [f"({'meets' if ratio >= target else 'MISSES'} {target}x)"] if target else []
    words += [f"[{who} {reason}]" for who, reason in row["absent"].items()]
    if seconds and not row["sound"]:
        words.append(f"DISAGREES by {max(row['differences'].values()):.1e}")
    return " ".join(words)
