"""Where a Trainer's run stands in its loader's epochs, and the file that says so."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerCallback

from seqloom.errors import SeqloomError
from seqloom.loading.loader import Loader

STATE_FILE = "loader_state.json"


class Extent(NamedTuple):
    """A run's length, in the order that `Trainer.set_initial_training_values` returns it."""

    epochs: int
    steps_an_epoch: int
    examples_an_epoch: int
    examples: int
    examples_a_step: int
    batches_an_epoch: int
    steps: int


class Run(TrainerCallback):  # type: ignore[misc]
    """Follows one run over `loader`, which is this rank's own."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.resumed = False
        self._steps_an_epoch = len(loader) // loader.accumulate
        self._extra_steps = 0  # taken so far, beyond what steps of the present size would need
        self._epoch = self._steps_left = 0
        self._state = loader.state_dict()

    def resume(self, checkpoint: str, steps_taken: int) -> None:
        """Go on from a checkpoint's position."""
        path, loader = Path(checkpoint, STATE_FILE), self.loader
        try:
            loader.load_state_dict(json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise SeqloomError(
                f"{path} cannot be resumed from: {error}\nTo keep the weights and start an epoch "
                "of these data afresh, set ignore_data_skip=True."
            ) from None
        if not loader.remaining:  # drop_last, with larger steps than before
            loader.set_epoch(loader.epoch + 1)
        steps_left = loader.remaining // loader.accumulate
        steps_due = (loader.epoch + 1) * self._steps_an_epoch - steps_left
        self.resumed, self._extra_steps = True, steps_taken - steps_due
        self._state = loader.state_dict()

    def save(self, checkpoint: Path) -> None:
        """Write the position after the last whole step, even if the next one has begun."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / STATE_FILE).write_text(json.dumps(self._state, indent=2), encoding="utf-8")

    def extent(self, args: Any) -> Extent:
        """Return the length of the run that `args` ask for."""
        steps_an_epoch, examples = self._steps_an_epoch, self.loader.example_count
        steps = args.max_steps
        if steps <= 0:
            steps = math.ceil(args.num_train_epochs * steps_an_epoch) + self._extra_steps
        return Extent(
            math.ceil((steps - self._extra_steps) / steps_an_epoch),
            steps_an_epoch,
            examples,
            examples * steps // steps_an_epoch,
            round(examples / steps_an_epoch),
            len(self.loader),
            steps,
        )

    def begin_epoch(self, epoch: int) -> int:
        """Return the steps that this epoch has left."""
        self.loader.set_epoch(epoch)
        self._epoch, self._steps_left = epoch, self.loader.remaining // self.loader.accumulate
        self._state = self.loader.state_dict()
        return self._steps_left

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._steps_left -= 1
        self._state = self.loader.state_dict()
        state.epoch = self._epoch + 1 - self._steps_left / self._steps_an_epoch
