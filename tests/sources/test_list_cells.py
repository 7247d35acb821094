import ast
import json
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqloom.sources.cells import convert
from tests.sources.reading import IDS, SENTENCES, read


def parse(cells, kind=SENTENCES):
    lists, faults = convert(pa.array(cells, pa.large_string()), kind)
    return [None if row in faults else cell for row, cell in enumerate(lists.to_pylist())]


def as_numpy_prints(show):
    def printed(items):
        with np.printoptions(threshold=sys.maxsize):
            return show(np.array(items))

    return printed


WRITERS = [
    repr,
    ascii,
    json.dumps,
    lambda items: json.dumps(items, ensure_ascii=False, indent=1),
    lambda items: repr(tuple(items)),
]
NUMPY_WRITERS = [*map(as_numpy_prints, (str, repr)), lambda items: repr(list(np.array(items)))]
sentence = st.text() | st.text("'\"\\[](), \n.ux0가😀")


@given(st.lists(st.lists(sentence)), st.sampled_from(WRITERS))
def test_sentences_come_back_as_python_and_json_wrote_them(rows, write):
    assert parse(list(map(write, rows))) == rows


@given(st.lists(sentence.map("{}.".format), min_size=1), st.sampled_from(NUMPY_WRITERS))
def test_sentences_come_back_as_numpy_printed_them(sentences, write):
    assert parse([write(sentences)]) == [sentences]


@given(st.lists(st.integers(0, 2**63 - 1), min_size=1), st.sampled_from(WRITERS + NUMPY_WRITERS))
def test_ids_come_back(ids, write):
    assert parse([write(ids)], IDS) == [ids]


@given(st.lists(st.text("'\"\\, anx41", max_size=12).map("['{}']".format), max_size=100))
def test_no_cell_is_read_otherwise_than_python_reads_it(cells):
    for cell, parsed in zip(cells, parse(cells), strict=True):
        if parsed is not None:  # NumPy's spaces between items are, to Python, a joining
            assert "".join(parsed) == "".join(ast.literal_eval(cell))


@pytest.mark.parametrize("cell", ["""['a', "it's"]""", '["a", "b"]', "['a' 'b']", "[u'a', u'b',]"])
def test_two_sentences(cell):
    assert len(parse([cell])[0]) == 2


@pytest.mark.parametrize(
    "cell",
    [
        "'the'",
        "['a' ... 'z']",
        "['one', 'two",
        "['a', 'b' 'c']",
        "['a''b']",
        "['a',, 'b']",
        "['a'] + ['b']",
        "['a')",
        "[['a']]",
        "['a', None]",
        "['\\ud800']",
        "['\\U00110000']",
        "['a\\",
        "array([][",
        "[print('a')]",
        "sorted(['b', 'a'])",
        "[" * 100_000,
    ],
    ids=lambda cell: cell[:20],
)
def test_anything_else_is_refused_and_spoils_no_neighbour(cell):
    assert parse(["['x']", cell, "['y']"]) == [["x"], None, ["y"]]


def test_a_refusal_names_the_row_and_the_cell(save):
    path = save("pairs.csv", "target\n['a']\n\"['one', 'two\"\n['a' ... 'z']\n")
    cut, elided = read(path, {"target": SENTENCES}).bad
    assert str(cut) == (
        f'{path}, line 3, column "target": expected a list of sentences, found "[\'one\', \'two".'
    )
    assert "NumPy" in elided.cause
