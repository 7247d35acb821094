"""The kernels of `Goals`."""

import math

import numpy as np
from numpy.typing import NDArray

from seqloom.compiled import kernel, prefetch
from seqloom.randomness import below, philox, uniform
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
        prefetch(address + goal_step * frame * size)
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
        share = low + (high - low) * uniform(key, example, _RATE_DRAW)
        count = round(share * len(maskable))
        for place, position in enumerate(maskable):
            positions[place] = position
        for block in range(0, count, 4):
            draws = philox(key, example, _FIRST_MASK_DRAW + block)
            for place in range(block, min(block + 4, count)):
                other = place + below(draws[place - block], len(positions) - place)
                goals[line, positions[other]] = mask
                positions[other] = positions[place]
