"""A rank's way through the epochs of a plan: its length, its position, and saved state."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any, Generic, NamedTuple, Self, TypeVar

from seqloom.checks import real_number, whole_number
from seqloom.errors import SeqloomError
from seqloom.loading.frameworks import is_throwaway_loop, refuse_rewinding, refuse_second_sharding
from seqloom.loading.options import Batching
from seqloom.plan.epoch import Epoch
from seqloom.plan.planner import Plan
from seqloom.plan.schedule import Schedule, count_slots

Item = TypeVar("Item")

STATE_FORMAT = 1


def check_ranks(rank: int, world_size: int) -> tuple[int, int]:
    """Return the pair as ints, or refuse a rank that is not in the world."""
    world_size = whole_number("world_size", world_size)
    return whole_number(f"With world_size={world_size}, rank", rank, 0, world_size - 1), world_size


class Position(NamedTuple):
    """A place in training. Batches have been dealt in steps of `step_size` since `origin`."""

    epoch: int
    batches: int = 0  # handed over since `origin`, on all ranks together
    step_size: int = 1
    origin: int = 0  # examples of the epoch that went before, in steps of another size


class Walk(ABC, Generic[Item]):
    """Yields one item for each of a rank's batches of the current epoch."""

    accumulate = 1
    _no_empty = False  # whether a slot must never be left empty

    def __init__(self, plan: Plan, batching: Batching) -> None:
        self._plan, self._batching = plan, batching
        self._position = Position(0)
        self._resumed = False
        self._loop: object = None  # the loop that may move the position
        self._planned: tuple[int, Epoch] | None = None

    @property
    @abstractmethod
    def ranks(self) -> tuple[int, int]:
        """This process's rank, and the world size."""

    @abstractmethod
    def _identity(self) -> dict[str, str]:
        """Return the "data" and the "options" that a state must have been saved with."""

    @abstractmethod
    def _items(self, schedule: Schedule, slots: range, epoch: int) -> Iterator[Item]:
        """Yield an item for each of these slots."""

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._position.epoch

    @property
    def sampler(self) -> Self:
        """This object, for frameworks that call `loader.sampler.set_epoch`."""
        return self

    @property
    def remaining(self) -> int:
        """This rank's batches in the next loop: `len`, or what a loaded state leaves of them."""
        len(self)
        start = self._start()
        return (self._schedule(start).slot_count - start.batches) // self.ranks[1]

    @property
    def example_count(self) -> int:
        """The current epoch's examples, over all ranks."""
        schedule = self._whole_schedule()
        return schedule.start(schedule.slot_count)

    def __len__(self) -> int:
        """Return a rank's batches in a whole epoch: the same on every rank and in every epoch."""
        slots = count_slots(self._plan.batch_count, self._step_size, self._batching.drop_last)
        if not slots:
            raise SeqloomError(
                f"drop_last=True leaves nothing: the data fill {self._plan.batch_count} batch(es), "
                f"and a step takes {self._step_size}. Use smaller batches, or drop_last=False."
            )
        return slots // self.ranks[1]

    def __iter__(self) -> Iterator[Item]:
        """Yield an epoch's batches, from its start unless a state has just been loaded."""
        len(self)
        rank, world_size = self.ranks
        refuse_second_sharding(world_size)
        if self._resumed and is_throwaway_loop():
            return
        self._position = start = self._start()
        self._resumed, self._loop = False, (loop := object())
        schedule = self._schedule(start)
        slots = range(start.batches + rank, schedule.slot_count, world_size)
        if not slots:
            self._position = Position(start.epoch + 1)
        epoch, batches, step_size, origin = start
        for item in self._items(schedule, slots, epoch):
            batches += world_size
            if self._loop is loop:
                done = batches == schedule.slot_count
                self._position = (
                    Position(epoch + 1) if done else Position(epoch, batches, step_size, origin)
                )
            yield item

    def take(self, count: int) -> Iterator[Item]:
        """Yield `count` batches, starting as a loop does and going on from epoch to epoch."""
        return islice(chain.from_iterable(repeat(self)), whole_number("count", count, 0))

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch. A loaded position in that same epoch is kept."""
        if (epoch := whole_number("epoch", epoch, 0)) != self.epoch:
            if self._resumed:
                refuse_rewinding(epoch, self.epoch)
            self._position, self._resumed, self._loop = Position(epoch), False, None

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed over so far, as a few plain values."""
        state = {"format": STATE_FORMAT, **self._identity(), **self._position._asdict()}
        if (bookmark := self._plan.bookmarks.get(self.epoch)) is not None:
            state["bookmark"] = bookmark
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from `state`, which any rank of any world size may have saved.

        A state from other data or other options is a SeqloomError.
        """
        needed = {"format", "data", "options", *Position._fields}
        if not isinstance(state, Mapping) or not needed <= set(state):
            raise SeqloomError(f"Expected what state_dict() returns, got {state!r}.")
        if state["format"] != STATE_FORMAT:
            raise SeqloomError(
                f"The state has format {state['format']!r}, and this seqloom reads "
                f"{STATE_FORMAT}. Upgrade seqloom."
            )
        for name, value in self._identity().items():
            if state[name] != value:
                raise SeqloomError(
                    f"The state was saved with other {name}: {state[name]}. These are {value}. "
                    "Resume with the same, or start a new epoch with set_epoch and no state."
                )
        position = Position(
            *(
                whole_number(f"The state's {name}", state[name], int(name == "step_size"))
                for name in Position._fields
            )
        )
        slots = count_slots(self._plan.batch_count, position.step_size, False)
        if position.batches >= max(slots, 1):
            raise SeqloomError(
                f"The state is damaged: it has {position.batches} of {slots} batches."
            )
        if "bookmark" in state:
            self._plan.bookmarks[position.epoch] = real_number(
                "The state's bookmark", state["bookmark"], 0
            )
        self._position, self._resumed, self._loop = position, True, None

    def _fresh_copy(self) -> Self:
        """Return a walk over the same plan, at the start of epoch 0."""
        other = copy.copy(self)
        other._position, other._resumed, other._loop = Position(0), False, None
        return other

    @property
    def _step_size(self) -> int:
        return self.ranks[1] * self.accumulate

    def _start(self) -> Position:
        """Return where the next loop starts, in steps of the present size."""
        saved = self._position
        if not self._resumed:
            return Position(saved.epoch, 0, self._step_size)
        if saved.step_size == self._step_size and not saved.batches % self.ranks[1]:
            return saved
        origin = self._schedule(saved).start(saved.batches) if saved.batches else saved.origin
        return Position(saved.epoch, 0, self._step_size, origin)

    def _schedule(self, position: Position) -> Schedule:
        if self._planned is None or self._planned[0] != position.epoch:
            self._planned = None  # its memory goes before the next is planned
            self._planned = position.epoch, self._plan.epoch(position.epoch)
        return Schedule(
            self._planned[1],
            position.origin,
            position.step_size,
            self._batching.drop_last,
            self._no_empty,
        )

    def _whole_schedule(self) -> Schedule:
        len(self)
        return self._schedule(Position(self.epoch, 0, self._step_size))
