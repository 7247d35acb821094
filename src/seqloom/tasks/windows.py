"""The kernels of `Goals`."""

import math

import numpy as np
from numpy.typing import NDArray

from seqloom.compiled import helper, kernel, prefetch
from seqloom.randomness import Word, below, philox, uniform
from seqloom.tasks.fill import Ids, Table, copy_ids, set_all

# The rows of `windows`, which has a column for each example of a batch.
EPISODE, STEP, GOAL_STEP, FRAMES = range(4)  # STEP: the window's last

# The counts of an example's stream of draws.
_GOAL_DRAW, _RATE_DRAW, _FIRST_MASK_DRAW = range(3)


@kernel
def find_windows(
    chosen: Ids, in_run: Ids, firsts: Ids, runs: Table, alive: NDArray[np.int32], windows: Table
) -> None:
    """Find the episode and the steps of each example, given the run of goal steps that it is in.

    firsts[r]  run r's first example
    runs[r]    first goal step | examples a step | start and count of its episodes in `alive` |
               frames in a window
    """
    for line, run in enumerate(in_run):
        later, within = divmod(chosen[line] - firsts[run], runs[run, 1])
        offset, rank = divmod(within, runs[run, 3])
        step = runs[run, 0] + later
        windows[EPISODE, line] = alive[runs[run, 2] + rank]
        windows[STEP, line], windows[GOAL_STEP, line] = step - offset, step
        windows[FRAMES, line] = runs[run, 4]


@kernel
def draw_goals(windows: Table, chosen: Ids, episode_steps: Ids, discount: float, key: int) -> None:
    """End each window one step sooner, and put its goal a geometric number of steps after that."""
    for line, example in enumerate(chosen):
        later = float(episode_steps[windows[EPISODE, line]] - 1 - windows[STEP, line])
        if discount < 1:
            later = min(later, math.log1p(-uniform(key, example, _GOAL_DRAW)) / math.log(discount))
        windows[GOAL_STEP, line] += int(later)
        windows[STEP, line] -= 1


@kernel
def fill_windows(
    windows: Table,
    sources: Table,
    powers: NDArray[np.float32],
    goal_token: int,
    pad: int,
    goals: Table,
    planes: NDArray[np.int64],
    discounts: NDArray[np.float32],
) -> None:
    """Write goals, ids and their mask (the two `planes`), and discounts. No goal token is -1."""
    frame = goals.shape[1]
    for line in range(len(goals)):
        address, size = sources[windows[EPISODE, line]]
        step, goal_step, frames = (
            windows[STEP, line],
            windows[GOAL_STEP, line],
            windows[FRAMES, line],
        )
        if line + 1 < len(goals):
            _prefetch_window(windows, sources, frame, line + 1)
        real = frames * frame
        ids, mask = planes[0, line], planes[1, line]
        copy_ids(address + (step + 1 - frames) * frame * size, size, ids[:real])
        set_all(ids[real:], pad)
        set_all(mask[:real], 1)
        set_all(mask[real:], 0)
        copy_ids(address + goal_step * frame * size, size, goals[line])
        if goal_token >= 0:
            goals[line, frame - 1] = goal_token
            if step == goal_step:
                ids[real - 1] = goal_token
        for place in range(discounts.shape[1]):
            discounts[line, place] = (
                powers[goal_step - step + frames - 1 - place] if place < frames else 0
            )


@helper
def _prefetch_window(windows: Table, sources: Table, frame: int, line: int) -> None:
    address, size = sources[windows[EPISODE, line]]
    frame_bytes, stop = frame * size, windows[STEP, line] + 1
    first = address + (stop - windows[FRAMES, line]) * frame_bytes
    for offset in range(0, min(windows[FRAMES, line] * frame_bytes + 63, 4096), 64):
        prefetch(first + offset)
    goal = address + windows[GOAL_STEP, line] * frame_bytes
    prefetch(goal)
    prefetch(goal + 64)


@kernel
def mask_goals(
    goals: Table,
    chosen: Ids,
    maskable: Ids,
    positions: Ids,
    low: float,
    high: float,
    mask: int,
    key: int,
) -> None:
    """Mask a share of the `maskable` positions of each goal, between `low` and `high`.

    `positions` is scratch space of the same size.
    """
    for line, example in enumerate(chosen):
        share = low if low == high else low + (high - low) * uniform(key, example, _RATE_DRAW)
        count = round(share * len(maskable))
        for place in range(len(maskable)):
            positions[place] = maskable[place]
        for block in range(0, count, 4):
            draws = philox(key, example, _FIRST_MASK_DRAW + block)
            for lane in range(4):
                place = block + lane
                if place < count:
                    other = Word(place + below(draws[lane], len(positions) - place))
                    goals[line, Word(positions[other])] = mask
                    positions[other] = positions[Word(place)]
