"""Batch: a model's keyword arguments, with what else is known of them as attributes."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

if TYPE_CHECKING:
    from seqloom.store.store import Store
    from seqloom.tasks.task import Task

_NONE = np.empty((0, 2), np.int64)
_SHOWN_EXAMPLES, _SHOWN_TOKENS = 8, 200

# DDP, Lightning and Trainer rebuild a mapping as `type(batch)(pairs from batch.items())`, which
# would reset `loss_weight`. The new batch finds the old one's attributes here, by its input_ids.
_LENT = WeakIdKeyDictionary()


class Batch(dict[str, Any]):
    """A dict of exactly the model's keyword arguments, so that `model(**batch)` works.

    rows         each example's store row, in order; empty for a filler
    sources      each example's store in a mix, by its index there
    spans        (examples, 2): where each example starts in `input_ids.flatten()`, and its length
    num_targets  the labels that count in the whole step, over all ranks and accumulated batches
    loss_weight  turns this batch's mean loss into its part of the step's token mean under DDP
    """

    rows: NDArray[np.int64] = _NONE[:, 0]
    spans: NDArray[np.int64] = _NONE
    _read_extra: Callable[[], dict[str, Any]] = dict
    _store: "Store | None" = None  # for its tokenizer
    _task: "Task | None" = None

    def __init__(self, values: Any = (), /, **more: Any) -> None:
        dict.__init__(self, values, **more)
        if isinstance(ids := self.get("input_ids"), torch.Tensor):
            vars(self).update(_LENT.get(ids, ()))

    def items(self) -> Any:
        if isinstance(ids := self.get("input_ids"), torch.Tensor):
            _LENT[ids] = vars(self)
        return dict.items(self)

    # A loader sets these two. No default is safe: a wrong weight would train in silence.
    @cached_property
    def num_targets(self) -> int:
        raise _not_planned("num_targets")

    @cached_property
    def loss_weight(self) -> float:
        raise _not_planned("loss_weight")

    @cached_property
    def sources(self) -> NDArray[np.int64]:
        return np.zeros_like(self.rows)

    @cached_property
    def extra(self) -> dict[str, Any]:
        """Kept columns: NumPy arrays in line with `rows`, or tensors in line with `input_ids`."""
        device = self["input_ids"].device
        return _moved(self._read_extra(), lambda tensor: tensor.to(device))

    @property
    def example_ids(self) -> torch.Tensor:
        """Each token's example, as an index into `rows`, or -1; in line with `input_ids`."""
        like = self["input_ids"]
        ids = np.full(like.numel(), -1)
        for index, (start, length) in enumerate(self.spans.tolist()):
            ids[start : start + length] = index
        return torch.from_numpy(ids).view(like.shape).to(like.device)

    def show(
        self,
        tokenizer: Any = None,
        *,
        examples: int | None = _SHOWN_EXAMPLES,
        tokens: int | None = _SHOWN_TOKENS,
        ids: bool = False,
    ) -> None:
        """Print each example as text, with trained, masked and padding tokens marked.

        In a notebook it is HTML. No markup or escape code in the text takes effect.

        tokenizer  anything that `build` takes; by default the store's. A batch that came from a
                   worker process has no store, and with no tokenizer ids are shown
        examples   how many of the first examples to show; None for all
        tokens     the most to show of each, from its start and its end; None for all
        ids        show ids, not text
        """
        from rich.console import Console

        from seqloom.loading.view import View

        View(self, tokenizer, examples, tokens, ids).print(Console())

    def _repr_html_(self) -> str | None:
        from seqloom.loading.view import View

        if "input_ids" not in self:
            return None
        return View(self, None, _SHOWN_EXAMPLES, _SHOWN_TOKENS, False).html()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Return this batch with its tensors on `device`."""
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Return this batch with its tensors in pinned memory."""
        return self._mapped(torch.Tensor.pin_memory)

    def copy(self) -> Self:
        """Return a batch of the same tensors and attributes."""
        return self._mapped(lambda tensor: tensor)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker sends each tensor through its own file descriptor; arrays go faster, in line.
        def plain(tensor: torch.Tensor) -> Any:
            return _Tensor(tensor.numpy()) if tensor.is_cpu and tensor.dtype in _SENT else tensor

        attributes = {**vars(self), "extra": _moved(self.extra, plain)}
        for name in ("_read_extra", "_store"):
            attributes.pop(name, None)
        return type(self), (_moved(self, plain),), attributes

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        batch = type(self)(_moved(self, change))
        vars(batch).update(vars(self))
        if "extra" in vars(self):
            batch.extra = _moved(self.extra, change)
        return batch


def _not_planned(name: str) -> AttributeError:
    return AttributeError(
        f"This Batch has no {name}: it was put together from other tensors, as DDP does when it "
        "moves a batch to a GPU. Move it first, with batch.to(device) or the Loader's device=."
    )


_SENT = (torch.int64, torch.int32, torch.float32)


class _Tensor:
    """An array that unpickles as a tensor."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor_of, (self.array,)


def _tensor_of(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array)


def _moved(values: dict[str, Any], change: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    return {
        name: change(value) if isinstance(value, torch.Tensor) else value
        for name, value in dict.items(values)
    }
