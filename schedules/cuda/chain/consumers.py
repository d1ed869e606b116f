"""Adds a tile's terms to the consumers that have a width, or scatters them."""

from functools import partial

from tvmops.ir.graph import FALSE, Node, apply, select, walk
from tvmops.ir.operations import MONOIDS
from tvmops.schedules.chain import Consumer
from tvmops.schedules.cuda.chain.pipeline import Pipeline
from tvmops.schedules.cuda.chain.tile_map import TileMap, Weights
from tvmops.schedules.cuda.emitter import LANE, WARP, on_host, small
from tvmops.schedules.cuda.tiles.fragments import QUAD, column_of
from tvmops.schedules.cuda.tiles.spans import Span
from tvmops.schedules.memory import in_bounds


def multiply(
    m: TileMap, consumer: Consumer, weights: Weights, pipeline: Pipeline, following: Span
) -> None:
    emit, product, sums = m.emit, m.p.wide[consumer], m.totals.wide[consumer]
    unit, f = product.unit, product.f
    assert f
    left = partial(unit.from_tile, emit, weights.tile)
    with (
        pipeline.steps(product, m.tile, following, weights.spoilt) as step,
        m.totals.at_hand(consumer, m.pairs, step.chunk) as columns,
    ):
        with pipeline.ready(product, step) as slab:
            right = pipeline.inner(product, step, slab)
            unit.multiply(emit, sums, left, right, (0, product.slab), slab * (product.slab // QUAD))
        if product.may_spoil and step.spoilt is not FALSE:
            with emit.when(step.spoilt):
                taken = unit.holds(f.left) & unit.holds(f.right)
                _each_term(m, consumer, select(taken, 0, f.term), columns)
        sums.settle()


def term_by_term(m: TileMap, consumer: Consumer) -> None:
    """For any other reduction with a width, such as a distance's gradient."""
    with (
        m.emit.rolled(m.totals.chunks(consumer)) as chunk,
        m.totals.at_hand(consumer, m.pairs, chunk) as columns,
    ):
        _each_term(m, consumer, consumer.term, columns)
        m.totals.wide[consumer].settle()


def _each_term(m: TileMap, consumer: Consumer, term: Node, columns: Span) -> None:
    emit, sums, combine = m.emit, m.totals.wide[consumer], MONOIDS[consumer.total.op].combine
    with emit.rolled(m.tile.count) as column:
        emit.forget(*m.p.c.pairs.batch)
        m.pairs.enter_column(m.tile, column)
        with m.pairs.each_row() as row:
            m.bind_tables({leaf: tile.from_quad(row, column) for leaf, tile in m.tables.items()})
            m.bind_peaks(row)
            for node in walk([term], emit):  # What the slots share.
                if consumer.width not in node.axes and "float" in node.dtype:
                    emit.value(node)
            with emit.unrolled(sums.slots) as slot, emit.when(column_of(slot) < columns.count):
                columns.enter(emit, column_of(slot))
                index = sums.index(row, slot)
                sums.values[index] = apply(combine, term, sums.values[index])


def scatter(m: TileMap, consumer: Consumer, weights: Weights) -> None:
    """The lanes of the block's one warp take turns, if their terms may go to one element."""
    emit, c, terms = m.emit, m.p.c, weights.tile
    turns = select(c.shared(c.pairs.outer), WARP, select(c.shared(c.pairs.inner), QUAD, 1))
    with emit.rolled(count := small(on_host(turns))) as turn:
        emit.do("barrier")
        with emit.when((LANE % count).equals(turn)), emit.rolled(terms.values.count) as index:
            row, column = m.pairs.offset(index // terms.slots), column_of(index % terms.slots)
            with emit.when((row < m.pairs.rows.count) & (column < m.tile.count)):
                m.pairs.rows.enter(emit, row)
                m.tile.enter(emit, column)
                update = consumer.written(terms.values.pick(index))
                with emit.when(in_bounds(update.buffer, update.axes)):  # It may be under a mask.
                    emit.store(update)
