"""Dataset: a store's examples, for a plain `torch.utils.data.DataLoader`."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
import torch

from seqloom.errors import SeqloomError
from seqloom.loading.batch import Batch
from seqloom.loading.maker import BatchMaker
from seqloom.loading.mix import Mix
from seqloom.loading.options import Batching
from seqloom.loading.store_walk import StoreWalk, Ticket
from seqloom.plan.arranging import SplitGroups
from seqloom.plan.schedule import Schedule
from seqloom.randomness import derive_key
from seqloom.store.store import Store
from seqloom.tasks.task import Pack, Setting, Task
from seqloom.tasks.text import TextExamples


class Item(dict[str, torch.Tensor]):
    """One example's tensors. It knows its example, so that its batch can have `rows`."""

    def __init__(self, maker: BatchMaker, example: int) -> None:
        self.maker, self.example = maker, example

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Dataset(torch.utils.data.Dataset[Item]):
    """A map-style dataset of a task's examples. An item is a dict of tensors with no padding.

    Pass `collate_fn=dataset.collate`. Masks are new at each read, in workers too, and follow
    `torch.manual_seed`.
    """

    def __init__(self, store: Store | Mix, task: Task) -> None:
        self.store, self.task = store, task
        self._makers = {Setting(): BatchMaker(store, task, Setting())}
        self._maker = self._makers[Setting()]
        self._reads = 0

    def __len__(self) -> int:
        return len(self._maker.examples)

    def __getitem__(self, index: SupportsIndex) -> Item:
        (item,) = self.__getitems__([operator.index(index)])
        return item

    def __getitems__(self, indices: Sequence[int]) -> "Items":
        """Return these items as a sequence that `collate` turns into a batch in one pass."""
        if isinstance(indices, Planned):
            return Items(self._maker_for(indices.setting), indices.ticket)
        chosen, count = np.array(indices, np.int64), len(self)
        if not len(chosen) or not -count <= chosen.min() <= chosen.max() < count:
            raise IndexError(f"The dataset has {count:,} examples, and was asked for {indices}.")
        self._reads += 1
        key = derive_key(torch.initial_seed(), "reads", self._reads)  # each worker has its own seed
        return Items(self._maker, Ticket(chosen % count, key, None, 1, False))

    def collate(self, items: Sequence[Mapping[str, torch.Tensor]]) -> Batch:
        """Return the batch of these items, padded as the task says."""
        if isinstance(items, Items):
            return items.maker.make(*items.ticket)
        batch = Batch()
        batch.loss_weight = 1.0
        own = [
            item.example for item in items if isinstance(item, Item) and item.maker is self._maker
        ]
        if len(own) == len(items):  # for its attributes; the tensors are the items' own
            batch = self._maker.make(np.array(own), 0)
            batch.clear()
        for name in items[0]:
            batch[name] = self._stacked(name, [item[name] for item in items])
        return batch

    def batch_sampler(
        self,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        pack: Pack = False,
        group: str | None = None,
        split_groups: SplitGroups = False,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        accumulate: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "PlannedSampler":
        """Return a batch sampler with which a DataLoader gives the very batches of a `Loader`."""
        batching = Batching(
            batch_size, max_tokens, pack, group, split_groups, shuffle, seed, drop_last
        )
        return PlannedSampler(
            self._maker_for(batching.setting), batching, accumulate, rank, world_size
        )

    def _stacked(self, name: str, values: list[Any]) -> Any:
        examples = self._maker.examples
        if not isinstance(examples, TextExamples) or name not in examples.padding:
            return torch.utils.data.default_collate(values)
        side, pad = examples.padding[name]
        longest = max(map(len, values))
        stacked = np.full((len(values), max(examples.limits[side].width(longest), longest)), pad)
        for row, value in zip(stacked, values, strict=True):
            row[: len(value)] = np.asarray(value)
        return torch.from_numpy(stacked)

    def _maker_for(self, setting: Setting) -> BatchMaker:
        if setting not in self._makers:
            self._makers[setting] = BatchMaker(self.store, self.task, setting)
        return self._makers[setting]


class Planned(list[int]):
    """A batch's indices, which carry to a worker all else that it needs to make the batch."""

    setting: Setting
    ticket: Ticket


class PlannedSampler(StoreWalk[Planned]):
    """The batch sampler of a `Dataset`. It has the Loader's epochs, state and stats."""

    def _items(self, schedule: Schedule, slots: range, epoch: int) -> Iterator[Planned]:
        for ticket in self._tickets(schedule, slots, epoch):
            indices = Planned(ticket.chosen.tolist())
            indices.setting, indices.ticket = self._maker.setting, ticket
            yield indices


class Items(Sequence[Item]):
    """The items of one batch, each made only if it is asked for."""

    def __init__(self, maker: BatchMaker, ticket: Ticket) -> None:
        self.maker, self.ticket = maker, ticket

    def __len__(self) -> int:
        return len(self.ticket.chosen)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    @cached_property
    def _items(self) -> list[Item]:
        if self.maker.setting.pack:
            raise SeqloomError("Only dataset.collate can pack. Pass collate_fn=dataset.collate.")
        examples, chosen = self.maker.examples, self.ticket.chosen
        items = [Item(self.maker, example) for example in chosen.tolist()]
        for name, rows in examples.fill(chosen, self.ticket.key).inputs.items():
            lengths = [None] * len(items)
            if isinstance(examples, TextExamples):
                lengths = examples.sides[examples.padding[name][0]].lengths[chosen].tolist()
            for item, row, length in zip(items, rows, lengths, strict=True):
                item[name] = torch.from_numpy(row[:length])
        return items
