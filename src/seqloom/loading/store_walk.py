"""What `Loader` and `Dataset.batch_sampler` share: the plan of a store's examples."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from seqloom.checks import whole_number
from seqloom.groups import group_codes, id_at
from seqloom.loading.maker import BatchMaker
from seqloom.loading.mix import Mix
from seqloom.loading.options import Batching, spelled
from seqloom.loading.ranks import find_ranks
from seqloom.loading.stats import Stats, count_batches
from seqloom.loading.walk import Walk
from seqloom.plan.arranging import Groups
from seqloom.plan.mixing import MixPlan
from seqloom.plan.planner import Plan, make_arranger, make_plan
from seqloom.plan.schedule import Schedule
from seqloom.randomness import derive_key
from seqloom.tasks.task import Chosen
from seqloom.tasks.text import TextExamples

Item = TypeVar("Item")


class Ticket(NamedTuple):
    """The arguments of `BatchMaker.make` for one batch."""

    chosen: Chosen
    key: int
    step_targets: int | None
    world_size: int
    filler: bool


class StoreWalk(Walk[Item]):
    """A walk over the examples of `maker`."""

    def __init__(
        self,
        maker: BatchMaker,
        batching: Batching,
        accumulate: int,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        self._maker = maker
        self.accumulate = whole_number("accumulate", accumulate)
        self._given_ranks = rank, world_size
        if self._given_ranks != (None, None):
            find_ranks(rank, world_size)
        self._groups = _groups_of(maker, batching)
        super().__init__(_plan_of(maker, self._groups, batching), batching)

    @cached_property
    def ranks(self) -> tuple[int, int]:
        return find_ranks(*self._given_ranks)

    @property
    def stats(self) -> Stats:
        """The current epoch over all ranks: examples, padding, groups, and all that was lost."""
        schedule, examples = self._whole_schedule(), self._maker.examples
        caps = self._batching.caps(examples.row_length)
        fields = count_batches(schedule, examples.widths, self._groups, caps, examples.multiple)
        epoch, stop = schedule.epoch, fields["examples"]
        if isinstance(self._plan, MixPlan) and isinstance(examples, TextExamples):
            chosen = epoch.examples(0, stop)
            tokens = np.bincount(
                self._maker.sources_of(chosen), examples.lengths[chosen], len(self._maker.stores)
            )
            totals = np.add.reduceat(examples.lengths, examples.source_starts[:-1], dtype=np.int64)
            fields["tokens"] = int(tokens.sum())
            fields["shares"] = tuple((tokens / tokens.sum()).tolist())
            fields["passes"] = tuple((tokens / totals).tolist())
        else:
            dropped = epoch.examples(stop, epoch.example_count)
            fields["tokens"] = examples.token_count - examples.count_tokens(dropped)
        return Stats(**fields, **asdict(examples.costs))

    def _identity(self) -> dict[str, str]:
        return {
            "data": self._maker.store.fingerprint,
            "options": f"{spelled(self._maker.task)}, {self._batching!r}",
        }

    def _tickets(self, schedule: Schedule, slots: range, epoch: int) -> Iterator[Ticket]:
        key = derive_key(self._batching.seed, "draws", epoch)
        step_size, world_size = schedule.step_size, self.ranks[1]
        step, step_targets = -1, None
        for slot in slots:
            if step_size > 1 and slot // step_size != step:
                step = slot // step_size
                whole_step = schedule.examples(step * step_size, (step + 1) * step_size)
                step_targets = self._maker.examples.count_targets(whole_step)
            chosen = schedule.examples(slot, slot + 1)
            filler = not len(chosen)
            yield Ticket(
                schedule.epoch.examples(0, 1) if filler else chosen,
                key,
                step_targets,
                world_size,
                filler,
            )


def _plan_of(maker: BatchMaker, groups: Groups | None, batching: Batching) -> Plan:
    examples, store = maker.examples, maker.store
    caps = batching.caps(examples.row_length)
    if isinstance(store, Mix) and isinstance(examples, TextExamples):
        arranger = make_arranger(examples.widths, caps, groups, batching.shuffle)
        tokens = store.tokens or examples.token_count
        return MixPlan(
            arranger,
            examples.lengths,
            examples.source_starts,
            store.shares,
            tokens,
            batching.seed,
            batching.drop_short,
        )
    return make_plan(
        examples.widths,
        caps,
        groups,
        shuffle=batching.shuffle,
        seed=batching.seed,
        drop_short=batching.drop_short,
    )


def _groups_of(maker: BatchMaker, batching: Batching) -> Groups | None:
    """Return each example's group. Those of different stores never share one."""
    examples = maker.examples
    if batching.group is None or not isinstance(examples, TextExamples):
        return None
    ids = [store.group_ids(batching.group) for store in maker.stores]
    codes, group_count = np.empty(len(examples), np.int32), 0
    for store_ids, (first, stop) in zip(ids, pairwise(examples.source_starts), strict=True):
        row_codes, count = group_codes(store_ids)
        codes[first:stop] = row_codes[examples.rows[first:stop]] + group_count
        group_count += count

    def name_of(example: int) -> str:
        source, row = maker.sources_of(np.array([example]))[0], int(examples.rows[example])
        if batching.group in maker.stores[source].token_columns:
            return f"the {batching.group} of row {row}"
        return f"{batching.group}={id_at(ids[source], row)}"

    return Groups(codes, name_of, batching.split_groups)
