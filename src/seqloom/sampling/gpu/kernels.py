# mypy: disable-error-code="untyped-decorator"
"""The chain from logits to tokens on a GPU, by the method of the CPU's kernels.

`scan` is the one pass over all the logits, with many programs a row. `finish`, with one a row,
reads again only the groups that can hold a kept token.
"""

import triton
import triton.language as tl

from seqloom.sampling.gpu.candidates import (
    apply_cut,
    cover,
    cutoff,
    gather,
    group_masses,
    locate,
    read_tile,
    share_of,
    top_k,
    top_of,
    weigh,
    weigh_row,
)
from seqloom.sampling.gpu.row import (
    COUNTERS_WIDTH,
    DRAWS,
    INFINITE_KEY,
    KEY,
    LIMIT,
    LN_2,
    LOWEST_KEY,
    MIN_P,
    NAN_KEY,
    OPTIONS_WIDTH,
    RECORDED,
    STREAM,
    TOP_K,
    TOP_MASS,
    TOP_P,
    WINDOW,
    Value,
    key_of,
    logit_of,
    mass_of,
    power_of,
    read_groups,
    scale_of,
)
from seqloom.sampling.gpu.scratch import work_of


@triton.jit
def scan(source: Value, scratch: Value, settings: Value, span: tl.constexpr) -> None:
    """Fill the peaks of `span` groups, and their masses unless top-k makes those needless.

    With no `settings`, the masses are those of temperature 1.
    """
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * span + tl.arange(0, span)
    inside, work = groups < source.groups, work_of(scratch, row, source.groups, span)
    keys = read_groups(source, row, groups[:, None], inside[:, None])
    peaks = tl.max(keys, 1)
    tl.store(work.peaks + groups, peaks, inside)
    if settings is None:
        tl.store(work.masses + groups, tl.sum(mass_of(keys, peaks[:, None], 1 / LN_2), 1), inside)
    elif tl.load(settings + row * OPTIONS_WIDTH + TOP_K) >= source.vocab:
        masses = mass_of(keys, peaks[:, None], scale_of(settings + row * OPTIONS_WIDTH))
        tl.store(work.masses + groups, tl.sum(masses, 1), inside)


@triton.jit
def _uniform(counters: Value) -> Value:
    """Return the u of `seqloom.randomness.uniform`."""
    draws, stream = tl.load(counters + DRAWS), tl.load(counters + STREAM)
    a, b, _, _ = tl.philox(
        tl.load(counters + KEY),
        draws.to(tl.uint32),
        (draws >> 32).to(tl.uint32),
        stream.to(tl.uint32),
        (stream >> 32).to(tl.uint32),
    )
    return ((a.to(tl.uint64) << 21) | (b.to(tl.uint64) >> 11)).to(tl.float64) * 2.0**-53


@triton.jit
def _min_p_floor(min_p: Value, top: Value, scale: Value) -> Value:
    """Return the lowest key that min-p keeps; with a min-p of 0, that has any mass."""
    least = logit_of(top).to(tl.float64) + tl.log2(min_p) / scale.to(tl.float64)
    least = tl.maximum(least, -LIMIT)
    near = least.to(tl.float32)
    floor = key_of(near) + (near.to(tl.float64) < least).to(tl.int32)
    return tl.where(top == INFINITE_KEY, top, floor)


@triton.jit
def _narrow(
    source: Value, work: Value, row: Value, settings: Value, top: Value, scale: Value
) -> Value:
    """Apply top-k and top-p, of which a row has at least one. Return the count and the cut."""
    k = tl.minimum(tl.load(settings + TOP_K), source.vocab).to(tl.int32)
    p = tl.load(settings + TOP_P)
    if k < source.vocab:
        lowest = tl.where(top == INFINITE_KEY, top, LOWEST_KEY)
        count, last, ties = top_k(source, work, row, k, top, lowest)
        mass = weigh(work, count, last, top, scale) + ties * mass_of(last, top, scale)
        goal = tl.ceil(p * mass.to(tl.float64)).to(tl.int64)
        goal = tl.minimum(goal, mass)
    else:
        mass = weigh_row(work, source.groups, top, scale)
        goal = tl.ceil(p * mass.to(tl.float64)).to(tl.int64)
        spare = (1 - p) * mass.to(tl.float64) / TOP_MASS / source.vocab
        count, last = cover(source, work, row, goal, spare, top, scale)
        ties = count
    if p < 1:
        last, ties = cutoff(work, work.keys, count, goal, last, top, scale, 0)
    return count, last, ties


@triton.jit
def _pick_group(
    work: Value, groups: Value, mass: Value, u: Value, top: Value, scale: Value
) -> Value:
    """Return the group in which the running mass passes u, and how far into its mass that is."""
    target, group, start = share_of(mass, u), 0, 0
    while (group == start) & (start < groups):
        masses = group_masses(work, start, groups, top, scale)
        place, target = locate(masses, target)
        own = tl.sum(tl.where(work.lanes == place, masses, 0))
        u = target.to(tl.float64) / own.to(tl.float64)
        group, start = group + place, start + work.lanes.shape[0]
    return group, u


@triton.jit
def _pick(
    work: Value, count: Value, last: Value, ties: Value, target: Value, top: Value, scale: Value
) -> Value:
    """Return the place of the kept candidate at which the running mass passes `target`."""
    found, start = 0, 0
    while (found == start) & (start < count):
        keys = read_tile(work.keys, start + work.lanes, count)
        kept, ties = apply_cut(keys, last, ties)
        place, target = locate(tl.where(kept, mass_of(keys, top, scale), 0), target)
        found, start = found + place, start + work.lanes.shape[0]
    return found


@triton.jit
def _draw(
    source: Value, work: Value, row: Value, settings: Value, top: Value, u: Value, filtered: Value
) -> Value:
    """Return a row's token and its log-probability, or only fill its row of `filtered`."""
    scale, min_p = scale_of(settings), tl.load(settings + MIN_P)
    floor = _min_p_floor(min_p, top, scale)
    has_cut = (tl.load(settings + TOP_K) < source.vocab) | (tl.load(settings + TOP_P) < 1)
    local_top, row_mass = top, row * 0
    if has_cut:
        count, last, ties = _narrow(source, work, row, settings, top, scale)
        last, ties = tl.where(floor > last, floor - 1, last), tl.where(floor > last, 0, ties)
    else:
        first, stop = 0, top * 0 + source.groups
        if filtered is None:  # noqa: SIM102  (one test is at compile time, and one at run time)
            if min_p == 0:  # nothing is cut, so only the group that u falls in is listed
                row_mass = weigh_row(work, source.groups, top, scale)
                first, u = _pick_group(work, source.groups, row_mass, u, top, scale)
                stop, local_top = first + 1, tl.load(work.peaks + first)
        count, last, ties = gather(source, work, row, floor, first, stop), floor - 1, 0

    token, logprob = 0, 0.0
    if filtered is None:
        mass = weigh(work, count, last, local_top, scale) + ties * mass_of(last, local_top, scale)
        place = _pick(work, count, last, ties, share_of(mass, u), local_top, scale)
        token = tl.load(work.ids + place)
        logprob = _logprob(
            tl.load(work.keys + place), top, scale, tl.where(row_mass > 0, row_mass, mass)
        )
    else:
        for start in range(0, count, work.lanes.shape[0]):
            keys = read_tile(work.keys, start + work.lanes, count)
            kept, ties = apply_cut(keys, last, ties)
            places = filtered + row * source.vocab + read_tile(work.ids, start + work.lanes, count)
            tl.store(places, power_of(keys, top, scale * LN_2), kept)
    return token, logprob


@triton.jit
def _logprob(keys: Value, top: Value, scale: Value, mass: Value) -> Value:
    return power_of(keys, top, scale * LN_2) - tl.log(mass.to(tl.float64) / TOP_MASS).to(tl.float32)


@triton.jit
def finish(
    source: Value,
    scratch: Value,
    settings: Value,
    counters: Value,
    ring: Value,
    uniform: Value,
    tokens: Value,
    logprobs: Value,
    filtered: Value,
    tile: tl.constexpr,
) -> None:
    """Draw a row's token, or -1 if it has none, and advance its state. With `filtered`, filter it.

    The token is recorded if the history's `ring` is given.
    """
    row = tl.program_id(0).to(tl.int64)
    work = work_of(scratch, row, source.groups, tile)
    settings, counters = settings + row * OPTIONS_WIDTH, counters + row * COUNTERS_WIDTH
    u = _uniform(counters) if uniform is None else tl.load(uniform + row)
    draws, recorded = tl.load(counters + DRAWS), tl.load(counters + RECORDED)
    top = top_of(work, source.groups)
    token, logprob = -1, logit_of(top * 0 + NAN_KEY)
    if (top >= LOWEST_KEY) & (top != NAN_KEY):
        token, logprob = _draw(source, work, row, settings, top, u, filtered)
    if filtered is None:
        tl.store(tokens + row, token)
        if logprobs is not None:
            tl.store(logprobs + row, logprob)
        tl.debug_barrier()  # every thread has read the counters
        if uniform is None:
            tl.store(counters + DRAWS, draws + 1, token >= 0)
        if ring is not None:
            records = (token >= 0) & (tl.load(settings + WINDOW) > 0)
            place = ring.data + row * ring.stride + recorded % ring.width
            tl.store(place, token, records)
            tl.store(counters + RECORDED, recorded + 1, records)


@triton.jit
def score(
    source: Value,
    scratch: Value,
    tokens: Value,
    best: Value,
    ids: Value,
    logits: Value,
    logprobs: Value,
    tile: tl.constexpr,
) -> None:
    """Score tokens under the unchanged logits, after a `scan` of those.

    The outputs are (rows, 1 + best): the drawn token, then the best in order of id.
    """
    row = tl.program_id(0).to(tl.int64)
    work = work_of(scratch, row, source.groups, tile)
    out, token = row * (best + 1), tl.load(tokens + row)
    if token >= 0:
        top = top_of(work, source.groups)
        mass = weigh_row(work, source.groups, top, 1 / LN_2)
        drawn = key_of(tl.load(source.logits + row * source.stride + token).to(tl.float32))
        tl.store(logprobs + out, _logprob(drawn, top, 1 / LN_2, mass))
        if best > 0:
            count, last, ties = top_k(source, work, row, top * 0 + best, top, top * 0 + LOWEST_KEY)
            for start in range(0, count, tile):
                keys = read_tile(work.keys, start + work.lanes, count)
                kept, ties = apply_cut(keys, last, ties)
                places = out + tl.cumsum(kept.to(tl.int32), 0)
                tl.store(ids + places, read_tile(work.ids, start + work.lanes, count), kept)
                tl.store(logits + places, logit_of(keys), kept)
                tl.store(logprobs + places, _logprob(keys, top, 1 / LN_2, mass), kept)
                out += tl.sum(kept.to(tl.int32))
