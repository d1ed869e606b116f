"""A sum of products. The sizes pick a method, and split a long sum that has few results."""

from collections.abc import Mapping
from dataclasses import replace

from tvmops.ir.axes import either
from tvmops.ir.graph import FALSE, TRUE, Node, argument, ceil_div, const, maximum, minimum, select
from tvmops.ir.nest import Nest
from tvmops.runtime.cuda.launches import SHARED_LIMIT
from tvmops.schedules.choice import Schedule
from tvmops.schedules.contraction import contraction
from tvmops.schedules.cuda.product.packing import packed
from tvmops.schedules.cuda.product.problem import Parts, Problem
from tvmops.schedules.cuda.product.streamed import Streamed
from tvmops.schedules.cuda.product.tiled import Tile, Tiled
from tvmops.schedules.cuda.schedule import ENOUGH_BLOCKS, Launch
from tvmops.schedules.cuda.tiles.spans import LONGEST_RUN, streams
from tvmops.schedules.cuda.tiles.units import Unit, unit_for

_SMALL = {"rows": 64, "columns": 64}
_FEW = 8  # With so few rows or columns, memory bounds a product.
_SHORT = 64  # A sum of fewer terms cannot keep a warp busy.
_FEWEST_RESULTS = 256  # With fewer and a short sum, most of a tile would be padding.
_ENOUGH_THREADS = 1 << 16  # With so many results, a thread for each fills the chip.
_PART_TERMS = 512  # The fewest that repay one more part.
_TRUNCATED_TERMS = 16384  # The most in a part on tensor cores, whose error grows with each.

Methods = dict[str, tuple[Node, Tiled | Streamed, Node]]  # Each with its test, and its parts.


def schedule(half: str | None, nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    p = Problem.of(contraction(nest))
    (batches, rows, columns), terms = p.shape, p.terms.most
    many = Streamed(p, p.left, p.right)
    methods: Methods = {}
    copies: list[Launch] = []
    if p.c.left is None:
        methods["long sums"] = (
            (terms >= _SHORT) & (batches * columns < _ENOUGH_THREADS),
            many,
            many.parts,
        )
    else:
        other, few = Streamed(p, p.right, p.left), minimum(rows, columns) <= _FEW
        methods["few rows"] = few & (terms >= _SHORT) & (rows <= columns), many, many.parts
        methods["few columns"] = few & (terms >= _SHORT) & (rows > columns), other, other.parts
        tiled = ~few & ((rows * columns >= _FEWEST_RESULTS) | (terms >= _SHORT))
        tiles, copies = _tiles(p, unit_for(half, p.f.left, p.f.right), knobs, tiled)
        methods |= tiles
    count, streamed = const(1), FALSE
    for test, method, own in methods.values():
        count = select(test, own, count)
        streamed |= test if isinstance(method, Streamed) else FALSE
    parts = Parts.of(p, count, streamed | (count > 1))
    launches = [(methods["tiles"][0], copy) for copy in copies]
    launches += [(test, method.launch(parts)) for test, method, _ in methods.values()]
    steps = [replace(launch, tasks=select(test, launch.tasks, 0)) for test, launch in launches]
    tests = {name: test for name, (test, _, _) in methods.items()}
    condition = p.c.condition & either(tests.values())
    for run in p.left.points, p.right.points, p.terms:
        condition &= run.most < LONGEST_RUN
    return Schedule(condition, [*steps, parts.launch()], methods=tests)


def _tiles(
    p: Problem, unit: Unit, knobs: Mapping[str, int], tiled: Node
) -> tuple[Methods, list[Launch]]:
    """Large tiles run where they fill the chip, or where tuning has chosen them."""
    dtype, room = p.c.total.dtype, argument(SHARED_LIMIT)
    # A gather's indices need registers, and more threads to hide its loads behind.
    gathers = not all(streams(source.value, source.along) for source in (p.left, p.right))
    tile = Tile.fitted(unit, dtype, {**knobs, "warps": 8} if gathers else knobs)
    large, small = Tiled(p, unit, tile), Tiled(p, unit, Tile.fitted(unit, dtype, _SMALL))
    parts = _parts(large.blocks, p.terms.most, unit)
    fills = (large.blocks * parts >= ENOUGH_BLOCKS // 2) & (minimum(*p.shape[1:]) > _SMALL["rows"])
    takes_large = tiled & (TRUE if knobs else fills) & (large.shared_bytes <= room)
    takes_small = tiled & ~takes_large & (small.shared_bytes <= room)
    plain, copies = packed(p, unit, takes_large)
    return {
        "tiles": (takes_large, Tiled(p, unit, tile, plain), parts),
        "small tiles": (takes_small, small, _parts(small.blocks, p.terms.most, unit)),
    }, copies


def _parts(blocks: Node, terms: Node, unit: Unit) -> Node:
    wanted = maximum(minimum(ENOUGH_BLOCKS // maximum(blocks, 1), terms // _PART_TERMS), 1)
    return wanted if unit.compensates else maximum(wanted, ceil_div(terms, _TRUNCATED_TERMS))
