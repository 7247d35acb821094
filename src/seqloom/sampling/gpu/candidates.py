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
    LIMIT,
    LOWEST_KEY,
    NAN_KEY,
    Value,
    key_of,
    logit_of,
    mass_of,
    power_of,
    read_groups,
)
from seqloom.sampling.gpu.scratch import SHORT_TILE

GATHERED = tl.constexpr(32)  # groups that are read at once
WAYS = tl.constexpr(8)  # thresholds that are tried at once


@triton.jit
def read_tile(keys: Value, places: Value, count: Value) -> Value:
    return tl.load(keys + places, places < count, -NAN_KEY)


@triton.jit
def top_of(work: Value, groups: Value) -> Value:
    tops = tl.full(work.lanes.shape, -INFINITE_KEY, tl.int32)
    for start in range(0, groups, work.lanes.shape[0]):
        tops = tl.maximum(tops, read_tile(work.peaks, start + work.lanes, groups))
    return tl.max(tops)


@triton.jit
def group_masses(work: Value, start: Value, groups: Value, top: Value, scale: Value) -> Value:
    """Return a tile of the groups' masses, moved from their own peaks to the row's top."""
    places = start + work.lanes
    masses = tl.load(work.masses + places, places < groups, 0).to(tl.float64)
    peaks = tl.maximum(read_tile(work.peaks, places, groups), -INFINITE_KEY)
    return (masses * tl.exp2(power_of(peaks, top, scale)).to(tl.float64)).to(tl.int64)


@triton.jit
def weigh_row(work: Value, groups: Value, top: Value, scale: Value) -> Value:
    masses = tl.zeros(work.lanes.shape, tl.int64)
    for start in range(0, groups, work.lanes.shape[0]):
        masses += group_masses(work, start, groups, top, scale)
    return tl.sum(masses)


@triton.jit
def weigh(work: Value, count: Value, last: Value, top: Value, scale: Value) -> Value:
    """Return the mass of the candidates above the key `last`."""
    masses = tl.zeros(work.lanes.shape, tl.int64)
    for start in range(0, count, work.lanes.shape[0]):
        keys = read_tile(work.keys, start + work.lanes, count)
        masses += tl.where(keys > last, mass_of(keys, top, scale), 0)
    return tl.sum(masses)


@triton.jit
def gather(
    source: Value, work: Value, row: Value, floor: Value, first: Value, stop: Value
) -> Value:
    """List the keys of at least `floor` in groups `first` to `stop`, and return how many."""
    tl.debug_barrier()
    lives = 0
    for start in range(first, stop, work.lanes.shape[0]):
        live = (read_tile(work.peaks, start + work.lanes, stop) >= floor).to(tl.int32)
        tl.store(work.live + lives + tl.cumsum(live, 0) - 1, start + work.lanes, live != 0)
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
def _thresholds(low: Value, high: Value) -> Value:
    """Return WAYS keys above `low` and up to `high`, of which the first is low + 1.

    They are spaced as logits: most of the keys between two logits of unlike sign are next to 0.
    """
    shares = tl.arange(0, WAYS).to(tl.float32) * (1.0 / WAYS)
    logits = logit_of(low) * (1 - shares) + tl.minimum(logit_of(high), LIMIT) * shares
    return tl.minimum(tl.maximum(key_of(logits), low + 1), high)


@triton.jit
def _weigh_from(
    work: Value, keys: Value, count: Value, bounds: Value, top: Value, scale: Value
) -> Value:
    """Return for each bound the mass of the keys that reach it."""
    # Lanes are added only at the end, as each sum across a program takes several barriers.
    masses = tl.zeros((WAYS, work.lanes.shape[0]), tl.int32 if scale is None else tl.int64)
    for start in range(0, count, work.lanes.shape[0]):
        tile = read_tile(keys, start + work.lanes[None, :], count)
        if scale is None:
            masses += (tile >= bounds[:, None]).to(tl.int32)
        else:
            masses += tl.where(tile >= bounds[:, None], mass_of(tile, top, scale), 0)
    return tl.sum(masses, 1)


@triton.jit
def _close_in(work: Value, keys: Value, count: Value, low: Value, high: Value) -> Value:
    """Return a list that holds the keys from `low` to `high`, its length, and their extremes.

    With a long tile that list is `work.band`, which `keys` may be too, and holds no others.
    """
    least = tl.full(work.lanes.shape, NAN_KEY, tl.int32)
    most, kept = -least, 0
    for start in range(0, count, work.lanes.shape[0]):
        tile = read_tile(keys, start + work.lanes, count)
        inside = (tile >= low) & (tile <= high)
        least = tl.where(inside, tl.minimum(least, tile), least)
        most = tl.where(inside, tl.maximum(most, tile), most)
        if work.lanes.shape[0] > SHORT_TILE:
            tl.debug_barrier()
            tl.store(work.band + kept + tl.cumsum(inside.to(tl.int32), 0) - 1, tile, inside)
            kept += tl.sum(inside.to(tl.int32))
    if work.lanes.shape[0] > SHORT_TILE:
        tl.debug_barrier()
        keys, count = work.band, kept
    return keys, count, tl.min(least), tl.max(most)


@triton.jit
def cutoff(
    work: Value,
    keys: Value,
    count: Value,
    goal: Value,
    low: Value,
    top: Value,
    scale: Value,
    slack: Value,
) -> Value:
    """Return the cut of the fewest best keys, none under `low`, whose mass reaches `goal`.

    With no `scale` each key weighs 1. A `slack` lets `last` lie that far under the exact one.
    Each turn tries WAYS thresholds, and draws the bounds in to keys that occur. With a
    long tile the list shrinks too, so that all the turns cost little more than the first.
    """
    high, higher = top, goal * 0  # `higher` is the mass above `high`
    left, dropped = top * 0 + count, higher  # `dropped` is the mass above the `left` keys
    while low.to(tl.int64) + slack < high:
        bounds = _thresholds(low, high)
        masses = dropped + _weigh_from(work, keys, left, bounds, top, scale)
        reached = masses >= goal
        low = tl.max(tl.where(reached, bounds, low))
        high = tl.min(tl.where(reached, high, bounds - 1))
        higher = tl.max(tl.where(reached, higher, masses))
        if low < high:
            keys, left, low, high = _close_in(work, keys, left, low, high)
            if work.lanes.shape[0] > SHORT_TILE:
                dropped = higher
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
        floor, _ = cutoff(work, work.peaks, source.groups, rank, lowest, top, None, 2**14)
    count, searching = 0, True
    while searching:
        count = gather(source, work, row, floor, 0, source.groups)
        searching = (count < k) & (floor > lowest)
        floor = tl.where(searching, lowest, floor)
    last, ties = cutoff(work, work.keys, count, tl.minimum(k, count), floor, top, None, 0)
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
    """Return where a tile's running mass passes `target`, or its end, and the excess before."""
    before = tl.cumsum(masses, 0) <= target
    return tl.sum(before.to(tl.int32)), target - tl.sum(tl.where(before, masses, 0))


@triton.jit
def share_of(mass: Value, u: Value) -> Value:
    """Return floor(u * mass), under `mass` whatever u is."""
    return tl.minimum(tl.maximum((u * mass.to(tl.float64)).to(tl.int64), 0), mass - 1)
