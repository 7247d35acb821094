import itertools
import json
import pickle

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from seqloom import SeqloomError, build
from seqloom.sources.source import open_source
from tests.sources.reading import IDS, OBJECT, PLAIN, SENTENCES, TEXT, read, read_parts

COLUMNS = {
    "text": ["a", None, "c"],
    "lines": [["x", "y"], None, []],
    "ids": [[1, 70_000], [2], None],
    "id": [2**53 + 1, 0, 5],
}
WANTED = {"text": TEXT, "lines": SENTENCES, "ids": IDS, "id": PLAIN}
MAKERS = {
    "dict": dict,
    "arrow": pa.table,
    "pandas": pd.DataFrame,
    "pandas from arrow": lambda columns: pa.table(columns).to_pandas(),
    "polars": pl.DataFrame,
    "datasets": datasets.Dataset.from_dict,
    "rows": lambda columns: iter(pa.table(columns).to_pylist()),
}


@pytest.mark.parametrize("part_bytes", [1, 1 << 20])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_every_kind_of_table_gives_the_same_cells(make, part_bytes):
    result = read(make(COLUMNS), WANTED, part_bytes=part_bytes)
    assert result.columns == {
        "text": ["a", "", "c"],
        "lines": [["x", "y"], [], []],
        "ids": [[1, 70_000], [2], []],
        "id": COLUMNS["id"],
    }
    assert (result.lines, result.empty_cells) == ([0, 1, 2], 4)


@pytest.mark.parametrize("make", list(MAKERS.values())[:-1], ids=list(MAKERS)[:-1])
def test_a_fingerprint_follows_the_cells(make):
    same, again, other = (
        open_source(make(COLUMNS | {"ids": [[1], [2], [last]]})).fingerprint() for last in (3, 3, 4)
    )
    assert same == again != other


def test_a_dataset_is_read_in_its_own_order():
    shards = [
        datasets.Dataset.from_dict({"text": [f"{at}{row}" for row in range(10)]}) for at in range(5)
    ]
    dataset = datasets.concatenate_datasets(shards)
    view = dataset.shuffle(seed=0).select(range(0, 50, 2)).with_format("numpy")
    assert read(view, part_bytes=30)["text"] == list(view["text"])
    assert open_source(dataset.shuffle(seed=0)).fingerprint() != open_source(dataset).fingerprint()
    marked = dataset.with_transform(lambda rows: {"text": [text + "!" for text in rows["text"]]})
    assert read(marked)["text"][7] == "07!"
    assert read(dataset.to_iterable_dataset())["text"] == list(dataset["text"])


def test_a_saved_dataset_is_a_folder_of_arrow_files(tmp_path):
    datasets.Dataset.from_dict(COLUMNS).save_to_disk(tmp_path, num_shards=2)
    assert read(tmp_path)["text"] == ["a", "c"]


def test_a_part_pickles_without_the_rest_of_its_table():
    table = pa.table({"text": [f"{at:100}" for at in range(10_000)]})
    pickles = [pickle.dumps(part) for part in open_source(table).parts({"text": TEXT}, 100_000)]
    assert max(map(len, pickles)) < 150_000
    assert read_parts(map(pickle.loads, pickles), ["text"])["text"] == table["text"].to_pylist()


def test_chats_lose_the_nulls_that_arrow_invents(tmp_path):
    chats = [[{"arguments": {"city": "X"}}], [{"arguments": {"n": 2}}]]
    table = pa.table({"messages": chats})
    pq.write_table(table, tmp_path / "a.parquet")
    pd.DataFrame({"messages": chats}).to_csv(tmp_path / "a.csv")
    for source in (
        table,
        tmp_path / "a.parquet",
        tmp_path / "a.csv",
        pd.DataFrame({"messages": chats}),
    ):
        assert read(source, {"messages": OBJECT})["messages"] == chats


def test_a_chat_may_be_written_as_numpy_prints_it(tmp_path):
    chat = [{"role": role, "content": "a}\n {b " * 9} for role in ("user", "assistant")]
    pd.DataFrame({"messages": [np.array(chat)]}).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", {"messages": OBJECT})["messages"] == [chat]


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["7", None]).dictionary_encode(),
        pa.array(["7", None], pa.string_view()),
        pa.array([b"7", None]),
        pa.array([7, None]),
        pa.array([7.0, np.nan]),
    ],
    ids=lambda cells: str(cells.type),
)
def test_text_comes_from_any_arrow_type_that_holds_it(cells):
    assert read(pa.table({"text": cells}))["text"] == ["7"]


def test_odd_python_values_spoil_only_their_rows():
    endless = []
    endless.append(endless)
    cells = [[1], "[2]", np.array([3]), (4.0,), [1.5], ["x"], [[1]], [2**70], endless, object(), 7]
    result = read([*({"ids": cell} for cell in cells), {"other": 1}, 5], {"ids": IDS})
    assert result["ids"] == [[1], [2], [3], [4]]
    assert result.bad_lines == list(range(4, 13))
    assert "surrogate" in read([{"text": "a"}, {"text": "\ud800"}]).bad[0].cause


def test_a_generator_may_refill_one_row():
    def rows():
        row = {"ids": [0], "chat": [{}]}
        for row["ids"][0], row["chat"][0]["content"] in enumerate("abc"):
            yield row

    assert read(rows(), {"ids": IDS, "chat": OBJECT}).columns == {
        "ids": [[0], [1], [2]],
        "chat": [[{"content": text}] for text in "abc"],
    }


@pytest.mark.parametrize("missing", [np.nan, pd.NA, "in a file"])
def test_what_pandas_puts_for_a_missing_cell_is_empty(save, missing):
    full = {"text": "a", "lines": ["x"], "ids": [1], "id": "k", "big": 2**53 + 1, "chat": [{}]}
    empty = dict.fromkeys(full, np.nan if isinstance(missing, str) else missing)
    rows = [empty | {"text": "b"}, full, empty]
    source = save("a.jsonl", "\n".join(map(json.dumps, rows))) if isinstance(missing, str) else rows
    result = read(source, WANTED | {"big": PLAIN, "chat": OBJECT})
    assert [cells[0] for cells in result.columns.values()] == ["b", [], [], None, None, None]
    assert [cells[1] for cells in result.columns.values()] == list(full.values())
    assert (result.bad, result.blank_rows, result.empty_cells) == ([], 1, 5)


def test_names_and_lines_of_files_are_not_taken_for_texts(save):
    path = save("a.jsonl", '{"text": "a"}\n')
    for paths in iter([path]), {str(path)}:
        with pytest.raises(SeqloomError, match="yields paths"):
            open_source(paths)
    with path.open() as file, pytest.raises(SeqloomError, match="Pass its path"):
        open_source(file)
    assert read(iter(["absent.txt"]))["text"] == ["absent.txt"]


def test_kept_lists_of_polars_strings_can_be_read_back():
    store = build(pl.DataFrame({"ids": [[1]], "tags": [["x"]]}), ids="ids", keep="tags")
    assert list(store["tags"][0]) == ["x"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no rows"),
        (["two words"], "pass texts as"),
        (pd.DataFrame({"text": []}), "empty"),
        (7, "must be a path"),
        ([[1, 2]], "expected a dict"),
        ({"text": "one row"}, "put it in a list"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict(COLUMNS)), r"dataset\['train'\]"),
    ],
)
def test_what_is_no_source_is_refused(source, message):
    with pytest.raises(SeqloomError, match=message):
        open_source(source)


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor])
def test_rollouts_keep_their_numbers_exactly(wrap):
    rows = [{"ids": [1, 70_000], "mask": [False, True], "logps": [-0.5, -1.25]}] * 2
    wanted = {"ids": IDS, "mask": IDS, "logps": PLAIN}
    result = read(({key: wrap(cell) for key, cell in row.items()} for row in rows), wanted)
    assert [cells[1] for cells in result.columns.values()] == [[1, 70_000], [0, 1], [-0.5, -1.25]]
    assert read([{"ids": wrap([1])}, {"ids": wrap([2, 2.5])}], {"ids": IDS}).bad_lines == [1]


def test_an_iterable_is_read_only_as_far_as_its_blocks_are():
    [part] = open_source({"text": "x" * 1000} for _ in itertools.count()).parts(
        {"text": TEXT}, 2**40
    )
    assert 0 < len(next(part.blocks())) < 10_000
