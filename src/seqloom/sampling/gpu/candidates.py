# mypy: disable-error-code="untyped-decorator"
"""Exact cuts of one row, by one program, with no sort.

A cut is a pair (last, ties): it keeps the keys above `last`, and the first `ties` equal to it.
`work` points at this row's part of the scratch space. A barrier stands wherever one thread reads
what another wrote.
"""

import triton
import triton.language as tl

from seqloom.sampling.gpu.row import (
    GROUP,
    INFINITE_KEY,
    LOWEST_KEY,
    NAN_KEY,
    Value,
    key_of,
    logit_of,
    mass_of,
    power_of,
    read_groups,
)

TILE = tl.constexpr(512)  # entries of a list that are read at once
GATHERED = tl.constexpr(16)  # groups that are read at once
WAYS = tl.constexpr(8)  # thresholds that are tried at once


@triton.jit
def read_tile(keys: Value, start: Value, count: Value) -> Value:
    places = start + tl.arange(0, TILE)
    return tl.load(keys + places, places < count, -NAN_KEY)


@triton.jit
def top_of(work: Value, groups: Value) -> Value:
    tops = tl.full((TILE,), -INFINITE_KEY, tl.int32)
    for start in range(0, groups, TILE):
        tops = tl.maximum(tops, read_tile(work.peaks, start, groups))
    return tl.max(tops)


@triton.jit
def group_masses(work: Value, start: Value, groups: Value, top: Value, scale: Value) -> Value:
    """Return a tile of the groups' masses, moved from their own peaks to the row's top."""
    places = start + tl.arange(0, TILE)
    masses = tl.load(work.masses + places, places < groups, 0).to(tl.float64)
    peaks = tl.maximum(read_tile(work.peaks, start, groups), -INFINITE_KEY)
    return (masses * tl.exp2(power_of(peaks, top, scale)).to(tl.float64)).to(tl.int64)


@triton.jit
def weigh_row(work: Value, groups: Value, top: Value, scale: Value) -> Value:
    masses = tl.zeros((TILE,), tl.int64)
    for start in range(0, groups, TILE):
        masses += group_masses(work, start, groups, top, scale)
    return tl.sum(masses)


@triton.jit
def weigh(work: Value, count: Value, last: Value, top: Value, scale: Value) -> Value:
    """Return the mass of the candidates above the key `last`."""
    masses = tl.zeros((TILE,), tl.int64)
    for start in range(0, count, TILE):
        keys = read_tile(work.keys, start, count)
        masses += tl.where(keys > last, mass_of(keys, top, scale), 0)
    return tl.sum(masses)


@triton.jit
def gather(
    source: Value, work: Value, row: Value, floor: Value, first: Value, stop: Value
) -> Value:
    """List the keys of at least `floor` in groups `first` to `stop`, and return how many."""
    tl.debug_barrier()
    lives = 0
    for start in range(first, stop, TILE):
        live = (read_tile(work.peaks, start, stop) >= floor).to(tl.int32)
        tl.store(work.live + lives + tl.cumsum(live, 0) - 1, start + tl.arange(0, TILE), live != 0)
        lives += tl.sum(live)
    tl.debug_barrier()
    count = 0
    for start in range(0, lives, GATHERED):
        places = start + tl.arange(0, GATHERED)[:, None]
        groups = tl.load(work.live + places, places < lives, 0)
        keys = read_groups(source, row, groups, places < lives)
        taken = (keys >= floor).to(tl.int32)
        sizes = tl.sum(taken, 1)
        slots = count + (tl.cumsum(sizes, 0) - sizes)[:, None] + tl.cumsum(taken, 1) - 1
        tl.store(work.keys + slots, keys, taken != 0)
        tl.store(work.ids + slots, groups * GROUP + tl.arange(0, GROUP)[None, :], taken != 0)
        count += tl.sum(sizes)
    tl.debug_barrier()
    return count


@triton.jit
def cutoff(
    keys: Value, count: Value, goal: Value, low: Value, top: Value, scale: Value, slack: Value
) -> Value:
    """Return the cut of the fewest best keys, none under `low`, whose mass reaches `goal`.

    With no `scale` each key weighs 1. A `slack` lets `last` lie that far under the exact one.
    Each pass tries WAYS thresholds, and draws the bounds in to keys that occur.
    """
    high, higher = top, goal * 0  # `higher` is the mass above `high`
    while low.to(tl.int64) + slack < high:
        steps = (high.to(tl.int64) - low) * tl.arange(0, WAYS) // WAYS
        bounds = (low + 1 + steps).to(tl.int32)
        masses = tl.full((WAYS,), 0, goal.dtype)
        least, most = tl.full((WAYS,), NAN_KEY, tl.int32), tl.full((WAYS,), -NAN_KEY, tl.int32)
        for start in range(0, count, TILE):
            tile = read_tile(keys, start, count)[None, :]
            over = tile >= bounds[:, None]
            if scale is None:
                masses += tl.sum(over.to(tl.int32), 1)
            else:
                masses += tl.sum(tl.where(over, mass_of(tile, top, scale), 0), 1)
            least = tl.minimum(least, tl.min(tl.where(over, tile, NAN_KEY), 1))
            most = tl.maximum(most, tl.max(tl.where(over, -NAN_KEY, tile), 1))
        reached = masses >= goal
        low = tl.max(tl.where(reached, least, low))
        high = tl.min(tl.where(reached, high, most))
        higher = tl.max(tl.where(reached, higher, masses))
    missing = goal - higher
    if scale is not None:
        each = tl.maximum(mass_of(low, top, scale), 1)
        missing = tl.minimum((missing + each - 1) // each, count)
    return low, missing.to(tl.int32)


@triton.jit
def top_k(source: Value, work: Value, row: Value, k: Value, top: Value, lowest: Value) -> Value:
    """List the k best keys of at least `lowest`, among others. Return the count and their cut."""
    floor = top
    if (k > 1) & (lowest < top):
        # k peaks stand for k tokens. With fewer groups than that, the floor is only a guess.
        rank = tl.minimum(k, source.groups - source.groups // 16)
        floor, _ = cutoff(work.peaks, source.groups, rank, lowest, top, None, 2**14)
    count, searching = 0, True
    while searching:
        count = gather(source, work, row, floor, 0, source.groups)
        searching = (count < k) & (floor > lowest)
        floor = tl.where(searching, lowest, floor)
    last, ties = cutoff(work.keys, count, tl.minimum(k, count), floor, top, None, 0)
    return count, last, ties


@triton.jit
def cover(
    source: Value, work: Value, row: Value, goal: Value, spare: Value, top: Value, scale: Value
) -> Value:
    """List some best keys whose mass reaches `goal`. Return their count and their floor.

    A token that weighs under `spare` cannot be needed. Most rows stop well above that.
    """
    safe, slack = tl.log2(spare.to(tl.float32)), 12
    count, floor, searching = 0, top, True
    while searching:
        guess = key_of(logit_of(top) + tl.minimum(safe + slack, 0.0) / scale)
        floor = tl.where(slack < 0, LOWEST_KEY, tl.minimum(tl.maximum(guess, LOWEST_KEY), top))
        count = gather(source, work, row, floor, 0, source.groups)
        searching = (slack >= 0) & (weigh(work, count, floor - 1, top, scale) < goal)
        slack -= 4
    return count, floor


@triton.jit
def apply_cut(keys: Value, last: Value, ties: Value) -> Value:
    """Return which keys of a tile a cut keeps, and the `ties` that are left for later tiles."""
    tied = (keys == last).to(tl.int32)
    return (keys > last) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties)), ties - tl.sum(tied)


@triton.jit
def locate(masses: Value, target: Value) -> Value:
    """Return where a tile's running mass passes `target`, or TILE, and the excess before there."""
    before = tl.cumsum(masses, 0) <= target
    return tl.sum(before.to(tl.int32)), target - tl.sum(tl.where(before, masses, 0))


@triton.jit
def share_of(mass: Value, u: Value) -> Value:
    """Return floor(u * mass), under `mass` whatever u is."""
    return tl.minimum(tl.maximum((u * mass.to(tl.float64)).to(tl.int64), 0), mass - 1)
