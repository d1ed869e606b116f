"""Fills a warp's tile of a table. It stays in registers."""

from functools import partial

from tvmops.ir.graph import Node, apply, cast, ceil_div, const, identity, minimum
from tvmops.ir.operations import MONOIDS
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.cuda.chain.blocking import Blocking
from tvmops.schedules.cuda.chain.pairs import BlockPairs
from tvmops.schedules.cuda.chain.passes import Product
from tvmops.schedules.cuda.chain.pipeline import Pipeline
from tvmops.schedules.cuda.emitter import OWN_WARP, CudaEmitter, Registers
from tvmops.schedules.cuda.tiles.fragments import SIDE, Fragments, column_of, mend
from tvmops.schedules.cuda.tiles.panels import Panel
from tvmops.schedules.cuda.tiles.spans import Run, Span

_BLOCK_TERMS = 128  # That are added one after another.


def multiplied(
    emit: CudaEmitter,
    table: Node,
    product: Product,
    b: Blocking,
    pipeline: Pipeline,
    tiles: tuple[Span, Span],
) -> Fragments:
    unit = product.unit

    def strip(panel: Panel, number: Node, step: Node) -> Registers:
        return unit.read(emit, panel, (OWN_WARP * b.strip, number * SIDE), step, left=True)

    sums = Fragments(emit, table.dtype, (b.strip, b.columns), compensated=unit.compensates)
    with pipeline.steps(product, *tiles) as step:
        with pipeline.ready(product, step, b.one_chunk) as slab:
            left = partial(strip, pipeline.outer(product, step, slab))
            unit.multiply(emit, sums, left, pipeline.inner(product, step, slab), (0, b.columns))
        sums.settle()
    sums.close()
    return sums


def mended(
    emit: CudaEmitter, product: Product, sums: Fragments, pairs: BlockPairs, tile: Span
) -> None:
    def enter(index: Node) -> None:
        emit.forget(*pairs.batch)
        pairs.rows.enter_nearest(emit, pairs.offset(index // sums.slots))
        tile.enter_nearest(emit, column_of(index % sums.slots))

    assert product.f
    terms = Run.of([product.along]), const(0), product.along.extent
    mend(emit, sums.values, enter, product.f.term, terms)


def term_by_term(
    emit: CudaEmitter, table: Node, b: Blocking, pairs: BlockPairs, tile: Span
) -> Fragments:
    """For a table with no two sides, such as distances."""
    (term, along), combine = table.args, MONOIDS[table.op].combine
    sums = Fragments(emit, table.dtype, (b.strip, b.columns), identity(table), table.op == "sum")
    with emit.rolled(ceil_div(along.extent, _BLOCK_TERMS)) as block:
        with emit.rolled(minimum(along.extent - block * _BLOCK_TERMS, _BLOCK_TERMS)) as step:
            emit.bind(along, block * _BLOCK_TERMS + cast(step, INDEX))
            with sums.elements() as (row, slot):
                pairs.rows.enter_nearest(emit, pairs.offset(row))
                tile.enter_nearest(emit, column_of(slot))
                index = sums.index(row, slot)
                sums.values[index] = apply(combine, term, sums.values[index])
        sums.settle()
    sums.close()
    return sums
