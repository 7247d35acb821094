"""BatchSampler: the planner, for any dataset."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seqloom.errors import SeqloomError
from seqloom.groups import as_arrow, group_codes, id_at
from seqloom.loading.options import Batching
from seqloom.loading.stats import Stats, count_batches
from seqloom.loading.walk import Walk, check_ranks
from seqloom.plan.arranging import Groups, SplitGroups
from seqloom.plan.planner import make_plan
from seqloom.plan.schedule import Schedule
from seqloom.store.manifest import checksum

_LONGEST = 2**31 - 1


class BatchSampler(Walk[list[int]]):
    """Yields lists of indices, for the `batch_sampler=` of a DataLoader over any dataset.

    `lengths` and `groups` have a value a row, as a list or a column of NumPy, torch, Arrow, pandas
    or `datasets`. Give either or both. The other options, the epochs and the state are the
    Loader's, but it shards only when given `rank` and `world_size`. It never yields an empty list:
    where a rank would get none it splits earlier batches, or raises SeqloomError.
    """

    _no_empty = True

    def __init__(
        self,
        *,
        lengths: Any = None,
        groups: Any = None,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        split_groups: SplitGroups = False,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        batching = Batching(
            batch_size, max_tokens, False, None, split_groups, shuffle, seed, drop_last
        )
        self._ranks = check_ranks(rank, world_size)
        if lengths is None and (groups is None or max_tokens):
            raise SeqloomError(
                "BatchSampler needs lengths=, or with batch_size alone groups=, to know the rows."
            )
        self._groups = None
        if groups is not None:
            self._groups = Groups(group_codes(groups)[0], partial(id_at, groups), split_groups)
        widths = np.zeros(len(groups), np.int32) if lengths is None else _checked(lengths, batching)
        self._widths, count = widths[:, None], len(widths)
        if groups is not None and len(groups) != count:
            raise SeqloomError(
                f"Got {count:,} lengths and {len(groups):,} groups. Give one of each a row."
            )
        if not count:
            raise SeqloomError("BatchSampler got no rows.")
        plan = make_plan(
            self._widths,
            batching.caps(),
            self._groups,
            shuffle=shuffle,
            seed=batching.seed,
            drop_short=batching.drop_short,
        )
        super().__init__(plan, batching)

    @property
    def ranks(self) -> tuple[int, int]:
        return self._ranks

    @property
    def stats(self) -> Stats:
        """The current epoch's examples, batches, padding and groups, over all ranks."""
        schedule = self._whole_schedule()
        fields = count_batches(schedule, self._widths, self._groups, self._batching.caps())
        tokens = self._widths[schedule.epoch.examples(0, fields["examples"])].sum(dtype=np.int64)
        return Stats(**fields, tokens=int(tokens))

    def _items(self, schedule: Schedule, slots: range, epoch: int) -> Iterator[list[int]]:
        return (schedule.examples(slot, slot + 1).tolist() for slot in slots)

    def _identity(self) -> dict[str, str]:
        return {"data": self._fingerprint, "options": repr(self._batching)}

    @cached_property
    def _fingerprint(self) -> str:
        return checksum([self._widths, b"" if self._groups is None else self._groups.codes])


def _checked(lengths: Any, batching: Batching) -> NDArray[np.int32]:
    try:
        values = as_arrow(lengths).to_numpy(zero_copy_only=False)
    except (pa.ArrowException, OverflowError) as error:
        raise SeqloomError(f"lengths must be one whole number a row: {error}") from None
    if len(values) and values.dtype.kind not in "iuf":
        raise SeqloomError(f"lengths must be one whole number a row, and row 0 has {values[0]!r}.")
    if not len(values):
        return np.empty(0, np.int32)
    most = min(batching.max_tokens or _LONGEST, _LONGEST)
    whole = values.dtype.kind != "f" or (values == values.round()).all()
    if not (whole and values.min() >= 0 and values.max() <= most):
        bad = np.flatnonzero(~((values >= 0) & (values <= most) & (values == values.round())))
        raise SeqloomError(
            f"{len(bad):,} lengths are not whole numbers from 0 to {most:,}, the most that a batch "
            f"holds; row {bad[0]} has {values[bad[0]]}. Mend those rows, or raise max_tokens."
        )
    return values.astype(np.int32)
