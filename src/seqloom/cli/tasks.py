"""The options with which `peek` and `inspect` name a task and a way of batching."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seqloom.checks import one_of
from seqloom.errors import SeqloomError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from seqloom.store.store import Store

LIMITS = ("max_length", "max_source", "max_target")

TaskName = Annotated[
    str | None,
    typer.Option(
        help="causal, masked, seq2seq or goals. By default goals for episodes, seq2seq for two "
        "token columns, and else causal."
    ),
]
Column = Annotated[str | None, typer.Option(help="The token column, if there are several.")]
Source = Annotated[str | None, typer.Option(help="seq2seq: the encoder's column.")]
Target = Annotated[str | None, typer.Option(help="seq2seq: the decoder's column.")]
MaxLength = Annotated[
    int | None, typer.Option(help="The most tokens in an example, or in each side of a pair.")
]
MaxSource = Annotated[int | None, typer.Option(help="seq2seq: the most tokens in a source.")]
MaxTarget = Annotated[int | None, typer.Option(help="seq2seq: the most tokens in a target.")]
Overflow = Annotated[
    str | None, typer.Option(help="What becomes of longer rows: split, truncate, drop or error.")
]
Window = Annotated[int | None, typer.Option(help="goals: the frames in an example.")]
Horizon = Annotated[int | None, typer.Option(help="goals: the most frames up to a goal.")]
BatchSize = Annotated[int | None, typer.Option(help="The most examples in a batch.")]
MaxTokens = Annotated[int | None, typer.Option(help="The most token slots in a batch.")]
Group = Annotated[str | None, typer.Option(help="A column whose equal ids share a batch.")]
SplitGroups = Annotated[
    str | None,
    typer.Option(metavar="oversized|true", help="Split the groups that fit no batch, or any."),
]


def split_groups_of(choice: str | None) -> Any:
    """Return the library's `split_groups` for the option's value."""
    choices = {"oversized": "oversized", "true": True}
    return False if choice is None else choices[one_of("--split-groups", choice, list(choices))]


def group_sizes(store: "Store", group: str) -> "NDArray[Any]":
    """Return the number of rows in each group."""
    import numpy as np

    from seqloom.groups import group_codes

    return np.bincount(group_codes(store.group_ids(group))[0])


def task_of(store: "Store", name: str | None, **options: Any) -> Any:
    """Return the task that these options describe. None stands for an option not given."""
    from seqloom.tasks.causal import Causal
    from seqloom.tasks.goals import Goals
    from seqloom.tasks.masked import Masked
    from seqloom.tasks.seq2seq import Seq2Seq

    given = {option: value for option, value in options.items() if value is not None}
    kinds: dict[str, Any] = {"causal": Causal, "masked": Masked, "seq2seq": Seq2Seq, "goals": Goals}
    name = one_of("--task", name or _likely_task(store, given), list(kinds))
    if name == "seq2seq":
        given = _pair_options(store.token_columns, given)
    accepted = [field.name for field in fields(kinds[name])]
    if unknown := [option for option in given if option not in accepted]:
        raise SeqloomError(
            f"--{unknown[0].replace('_', '-')} does not apply to the task {name}. Leave it out, "
            "or name another with --task."
        )
    return kinds[name](**given)


def _likely_task(store: "Store", given: dict[str, Any]) -> str:
    if any(column.kind == "episodes" for column in store.manifest.columns):
        return "goals"
    paired = len(store.token_columns) == 2 and "column" not in given
    return "seq2seq" if paired or "source" in given or "target" in given else "causal"


def _pair_options(columns: list[str], given: dict[str, Any]) -> dict[str, Any]:
    """Fill in the sides that are not named from two columns' order, and their limits."""
    options = dict(given)
    unnamed = [side for side in ("source", "target") if side not in given]
    if unnamed and len(columns) != 2:
        raise SeqloomError(
            f"seq2seq takes two of the store's token columns, {columns}. Name them with --source "
            "and --target."
        )
    free = [name for name in columns if name not in (given.get("source"), given.get("target"))]
    options.update(zip(unnamed, free, strict=False))
    if (length := options.pop("max_length", None)) is not None:
        options = {"max_source": length, "max_target": length, **options}
    return options
