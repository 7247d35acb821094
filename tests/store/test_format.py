"""Every release must open format_1.loom. Never build it again; add a store for a new format."""

from pathlib import Path

import seqloom as sl

FORMAT_1 = Path(__file__).with_name("format_1.loom")


def test_a_store_of_format_1_opens():
    store = sl.Store(FORMAT_1)
    store.verify()
    assert store.fingerprint == "fc95c42e2850b123023e53a071fc8443"
    assert store.to_arrow().to_pydict() == {
        "text": [[3, 4], [4, 0, 3]],
        "ids": [[3, 4, 2], [70_000]],
        "ids.mask": [[False, True, True], [True]],
        "group": ["a", "b"],
        "logprobs": [[0.0, -0.5, -1.0], [-2.0]],
    }
    assert store["ids"].table[:, 3].tolist() == [2, 4]
    assert store["text"].special_counts.tolist() == [0, 1]
    assert store["logprobs"][1].tolist() == [-2.0]
    assert (store.facts.begin, store.facts.end, store.facts.unknown) == (1, 2, 0)
    assert store.tokenizer.decode(store["text"][0]) == "warp weft"
    assert [row["place"] for row in store.skipped] == ["rows.jsonl, line 2"]
