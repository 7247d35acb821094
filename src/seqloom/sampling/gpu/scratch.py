# mypy: disable-error-code="untyped-decorator"
"""A call's scratch space. It is one allocation, as each costs the host a share of a launch."""

from typing import NamedTuple

import triton
import triton.language as tl

from seqloom.sampling.gpu.row import GROUP, Value

SHORT_TILE = tl.constexpr(512)  # a longer tile is for long lists, and comes with a `band`


class Work(NamedTuple):
    """One row's part of the scratch space."""

    masses: Value  # int64 a group: its mass, with its own peak as the top
    peaks: Value  # int32 a group: its largest key
    live: Value  # int32 a group: the groups that hold candidates
    keys: Value  # int32 a token: the candidates, in order of id
    ids: Value  # likewise
    band: Value  # likewise: the keys among which a cut is still sought
    lanes: Value  # 0 to tile - 1: a list is read a tile at a time


def words_a_group(tile: int) -> int:
    """Return how many int32 words of scratch space each group of each row needs."""
    return int(4 + GROUP.value * (3 if tile > SHORT_TILE.value else 2))


@triton.jit
def work_of(scratch: Value, row: Value, groups: Value, tile: tl.constexpr) -> Value:
    """Divide the scratch space, in a launch whose first axis is the rows."""
    start, size = row * groups, tl.num_programs(0).to(tl.int64) * groups
    keys = scratch + 4 * size + start * GROUP
    return Work(
        scratch.to(tl.pointer_type(tl.int64)) + start,
        scratch + 2 * size + start,
        scratch + 3 * size + start,
        keys,
        keys + size * GROUP,
        keys + 2 * size * GROUP,
        tl.arange(0, tile),
    )
