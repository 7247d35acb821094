"""seqloom inspect"""

from typing import TYPE_CHECKING, Any

from seqloom.cli import options

if TYPE_CHECKING:
    from seqloom.store.store import Store

LISTED_ROWS = 10
COUNT_LABELS = {
    "bad_rows": "bad rows skipped",
    "blank_rows": "blank rows left out",
    "empty_cells": "empty cells",
    "spelled_rows": "rows that spell a special token",
}


def inspect(path: options.StorePath, json: options.Json = False) -> None:
    """Show a store's rows, columns and tokenizer, and what its build left out."""
    from seqloom.store.store import Store

    show(Store(path), json)


def show(store: "Store", json: bool) -> None:
    """Print the summary of a store."""
    report = summary(store)
    if json:
        options.print_json(report)
        return
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    shards = f"{report['shards']:,} shard" + "s" * (report["shards"] > 1)
    size = f"{report['rows']:,} rows, {report['bytes'] / 1e6:,.1f} MB in {shards}"
    console.print(f"{options.printable(report['path'])}: {size}")
    table = Table("column", "kind", "type", box=None)
    for heading in ("tokens", "shortest", "median", "mean", "longest"):
        table.add_column(heading, justify="right")
    for column in report["columns"]:
        numbers = [column["tokens"], *column["lengths"].values()] if "lengths" in column else []
        kind = column["kind"] + ", masked" * column["has_mask"]
        words = map(options.printable, (column["name"], kind, column["dtype"]))
        table.add_row(*words, *(f"{number:,.0f}" for number in numbers))
    console.print(table)
    for line in _notes(report):
        console.print(options.printable(line))


def summary(store: "Store") -> dict[str, Any]:
    """Return what `inspect` shows, as JSON values."""
    import numpy as np

    columns = []
    for column in store.manifest.columns:
        entry = {key: value for key, value in vars(column).items() if value is not None}
        if column.kind != "kept":
            lengths = store[column.name].lengths
            figures = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
            entry["lengths"] = {name: figure(lengths).item() for name, figure in figures.items()}
        columns.append(entry)
    return {
        "path": str(store.path),
        "fingerprint": store.fingerprint,
        "rows": len(store),
        "shards": len(store.manifest.shards),
        "bytes": sum(shard.size for shard in store.manifest.shards),
        "columns": columns,
        "tokenizer": store.facts.to_json(),
        "counts": store.counts,
        "skipped": store.skipped,
    }


def _notes(report: dict[str, Any]) -> list[str]:
    from seqloom.sources.blocks import BadRow

    facts, skipped = report["tokenizer"], report["skipped"]
    roles = ("pad", "begin", "end", "mask", "unknown")
    known = [f"{role} {facts[role]}" for role in roles if facts[role] is not None]
    if facts["vocab_size"] is not None:
        known.insert(0, f"{facts['vocab_size']:,} ids")
    notes = [f"vocabulary: {', '.join(known)}"] if known else []
    counts = report["counts"]
    notes += [f"{label}: {counts[n]:,}" for n, label in COUNT_LABELS.items() if counts.get(n)]
    notes += [f"  {BadRow(**row)}" for row in skipped[:LISTED_ROWS]]
    if len(skipped) > LISTED_ROWS:
        notes.append(f"  and {len(skipped) - LISTED_ROWS:,} more, which --json lists")
    return notes
