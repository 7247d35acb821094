"""Goal-conditioned windows of frames, each computed from its index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seqloom.checks import one_of, optional_number, real_number, whole_number
from seqloom.errors import SeqloomError
from seqloom.plan.orders import starts_of
from seqloom.store.columns import VALUES, RaggedColumn
from seqloom.store.store import Store
from seqloom.tasks.task import Chosen, Costs, Examples, Filled, Setting, Task
from seqloom.tasks.windows import (
    EPISODE,
    FRAMES,
    GOAL_STEP,
    STEP,
    draw_goals,
    fill_windows,
    find_windows,
    mask_goals,
)

_MOST = 2**31 - 1


@dataclass(frozen=True)
class Goals(Task):
    """Takes every frame as a goal that was reached, with each window of frames that led there.

    For frames of F tokens it gives `goal` (examples, F), `input_ids` and `attention_mask`
    (examples, window * F), all int64, and `discounts` (examples, window), float32: `discount` to
    the power of each frame's distance from the goal, and 0 on padding. `batch.rows` is the episode,
    and `batch.extra` has `step`, the window's last, and `goal_step`. Real tokens are its targets.

    window, horizon  frames in an example, and the most from a window's first frame to its goal
    goal_token  replaces the last token of the goal's frame, in `goal` and in the window
    mask_rate   the share of `goal`, but for the positions in `spare`, that becomes `mask_token`; a
                pair (low, high) draws each example's share
    goals       "all", or one example for each step but an episode's last, as the window's end, with
                the "final" frame as its goal, or a "geometric" one: k steps later with probability
                (1 - discount) * discount^(k - 1), and the last if that is past it. The horizon
                limits neither
    """

    window: int = 20
    horizon: int = 100
    discount: float = 0.998
    goal_token: int | None = None
    pad_token: int = 0
    mask_token: int = 0
    mask_rate: float | tuple[float, float] = 0.0
    spare: Sequence[int] = (0, -1)
    goals: Literal["all", "final", "geometric"] = "all"

    def __post_init__(self) -> None:
        whole_number("window", self.window, most=_MOST)
        whole_number("horizon", self.horizon)
        real_number("discount", self.discount, 0, 1)
        optional_number("goal_token", self.goal_token, 0)
        whole_number("pad_token", self.pad_token, -_MOST)
        whole_number("mask_token", self.mask_token, 0)
        one_of("goals", self.goals, ("all", "final", "geometric"))
        if not isinstance(self.spare, Sequence | np.ndarray):
            raise SeqloomError(f"spare must list positions, such as (0, -1), got {self.spare!r}.")
        for position in self.spare:
            whole_number("A position in spare", position, -_MOST)
        self.mask_rates()

    def mask_rates(self) -> tuple[float, float]:
        """Return the lowest and highest share of a goal to mask."""
        rate = self.mask_rate
        pair = rate if isinstance(rate, tuple | list) and len(rate) == 2 else (rate, rate)
        low = real_number("mask_rate", pair[0], 0, 1)
        return low, real_number("The high end of mask_rate", pair[1], low, 1)

    def examples(self, stores: Sequence[Store], setting: Setting) -> Examples:
        if setting.pack or setting.grouped or len(stores) > 1:
            raise SeqloomError(
                "Goals cannot be packed, grouped or mixed: its examples are all one size and are "
                "never listed. Use batch_size on one store."
            )
        columns = [stores[0][name] for name in stores[0].token_columns]
        if not columns or columns[0].kind != "episodes":
            raise SeqloomError("Goals needs a store of episodes. Make one with build_episodes.")
        slots = self.window * columns[0].frame_size
        if slots > min(setting.max_tokens or _MOST, _MOST):
            raise SeqloomError(
                f"A window of {slots:,} tokens fits no batch of max_tokens="
                f"{min(setting.max_tokens or _MOST, _MOST):,}. Raise it, or lower window."
            )
        return _Windows(self, columns[0])


class _Windows(Examples):
    """Examples are numbered by goal step t, then offset, then episode among those longer than t."""

    def __init__(self, task: Goals, column: RaggedColumn) -> None:
        self._task, self._column, self._frame_size = task, column, int(column.frame_size or 1)
        self._steps = column.lengths.astype(np.int64) // self._frame_size  # an episode
        longest = int(self._steps.max(initial=0))
        if longest < 2:
            raise SeqloomError(
                f"None of the {len(column):,} episodes has a second frame to be a goal. Check that "
                "the array is (episodes, steps, frame), or the flags in ends=."
            )
        short = self._steps[self._steps < 2]
        self.costs = Costs(no_target=len(short), lost_tokens=int(short.sum()) * self._frame_size)
        self._sources = _episode_sources(column)
        self._alive, alive_starts, alive_counts = _episodes_by_step(self._steps)

        every_goal = task.goals == "all"
        steps = np.arange(1, longest)
        reach = np.minimum(steps + 1, min(task.horizon, longest)) if every_goal else steps
        frames = np.minimum(reach, task.window)
        counts = alive_counts * (reach - frames + 1 if every_goal else 1)
        self._firsts = starts_of(counts)
        self._by_step = np.stack([alive_starts, alive_counts, frames], axis=1)
        self._powers = (float(task.discount) ** np.arange(reach[-1] + 1)).astype(np.float32)

        count = int(self._firsts[-1])
        self.source_starts = np.array([0, count])
        self.token_count = int((counts * frames).sum()) * self._frame_size
        self.widths = np.broadcast_to(np.int32(task.window * self._frame_size), (count, 1))
        self._rates = task.mask_rates()
        self._maskable = self._maskable_positions() if self._rates[1] else None

    def fill(self, chosen: Chosen, key: int) -> Filled:
        task, size, count = self._task, self._frame_size, len(chosen)
        windows = self._find(chosen)
        if task.goals != "all":
            discount = float(task.discount) if task.goals == "geometric" else 1.0
            draw_goals(windows, chosen, self._steps, discount, key)
        planes = np.empty((2, count, task.window * size), np.int64)
        goal, discounts = (
            np.empty((count, size), np.int64),
            np.empty((count, task.window), np.float32),
        )
        goal_token = -1 if task.goal_token is None else int(task.goal_token)
        fill_windows(
            windows,
            self._sources,
            self._powers,
            goal_token,
            int(task.pad_token),
            goal,
            planes,
            discounts,
        )
        if self._maskable is not None:
            mask_goals(goal, chosen, self._maskable, *self._rates, int(task.mask_token), key)

        inputs = {
            "goal": goal,
            "input_ids": planes[0],
            "attention_mask": planes[1],
            "discounts": discounts,
        }
        spans = np.empty((count, 2), np.int64)
        spans[:, 0], spans[:, 1] = np.arange(count) * planes.shape[2], windows[FRAMES] * size
        extra = {"step": windows[STEP], "goal_step": windows[GOAL_STEP]}
        return Filled(inputs, windows[EPISODE], spans, int(spans[:, 1].sum()), extra)

    def count_tokens(self, chosen: Chosen) -> int:
        return int(self._find(chosen)[FRAMES].sum()) * self._frame_size

    def count_targets(self, chosen: Chosen) -> int:
        return self.count_tokens(chosen)

    def _find(self, chosen: Chosen) -> NDArray[np.int64]:
        windows = np.empty((4, len(chosen)), np.int64)
        steps = self._firsts.searchsorted(chosen, "right")
        find_windows(chosen, steps, self._firsts, self._by_step, self._alive, windows)
        return windows

    def _maskable_positions(self) -> NDArray[np.int64]:
        size = self._frame_size
        if outside := [position for position in self._task.spare if not -size <= position < size]:
            raise SeqloomError(f"spare names position {outside[0]}, and a frame has {size} tokens.")
        return np.delete(np.arange(size), np.array(self._task.spare, np.int64))


def _episode_sources(column: RaggedColumn) -> NDArray[np.int64]:
    """Return (episodes, 2): the address of each episode's first token, and the bytes of a token."""
    parts = []
    for index, line in enumerate(column.table):
        offsets, values, _ = column.shard(index)
        addresses = line[VALUES] + offsets[:-1] * values.itemsize
        parts.append(np.stack([addresses, np.full_like(addresses, values.itemsize)], axis=1))
    sources = np.concatenate(parts)
    return sources if column.rows is None else sources[column.rows]


def _episodes_by_step(
    steps: NDArray[np.int64],
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
    """List the episodes that reach each step from 1 on, in store order.

    Steps between two episode lengths share a list. Returns the lists end to end, and each step's
    start and count in them.
    """
    lengths = np.unique(steps[steps > 1])
    lists, alive = [], np.arange(len(steps), dtype=np.int32)
    for length in lengths:
        alive = alive[steps[alive] >= length]
        lists.append(alive)
    counts, spans = np.array([len(alive) for alive in lists]), np.diff(lengths, prepend=1)
    return np.concatenate(lists), np.repeat(starts_of(counts)[:-1], spans), np.repeat(counts, spans)
