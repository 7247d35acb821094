import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seqloom as sl
from tests.loading.stores import examples_of, ids_store, one_batch, plain, random_rows

TEXTS = ["Hello there.", "One two three four five six seven eight nine ten eleven.", "Bye"]


def test_padding_is_known_by_position_when_it_is_the_end_token(hub_tokenizer):
    tokenizer = hub_tokenizer("openai-community/gpt2")
    store = sl.build([{"text": text} for text in ("Hello there.", "Bye")], tokenizer=tokenizer)
    hello, bye = ([*tokenizer.encode(text), 50256] for text in ("Hello there.", "Bye"))
    assert plain(one_batch(store, sl.Causal())) == {
        "input_ids": [hello, [*bye, 50256]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 1, 0]],
        "labels": [hello, [*bye, -100]],
    }


def test_prerendered_text_gets_one_begin_and_one_end(hub_tokenizer):
    tokenizer = hub_tokenizer("FacebookAI/roberta-base")
    rows = [{"text": text} for text in ("<s>a b</s>", "a b</s>", "<s>a b", "a b", "</s>")]
    store = sl.build(rows, tokenizer=tokenizer, special_text="tokens")
    assert examples_of(one_batch(store, sl.Causal())) == [tokenizer.encode("a b")] * 4 + [[0, 2]]


@pytest.mark.parametrize("limit", range(3, 15))
def test_a_split_cuts_the_framed_row_and_leaves_no_single_token(hub_tokenizer, limit):
    tokenizer = hub_tokenizer("FacebookAI/roberta-base")
    store = sl.build([{"text": text} for text in TEXTS], tokenizer=tokenizer)
    batch = one_batch(store, sl.Causal(max_length=limit))
    pieces = examples_of(batch)
    assert all(2 <= len(piece) <= limit for piece in pieces)
    for row, ids in enumerate(tokenizer(TEXTS)["input_ids"]):
        own = [piece for piece, at in zip(pieces, batch.rows, strict=True) if at == row]
        assert [token for piece in own for token in piece] == ids
        assert len(own) == -(-len(ids) // limit)
    cut = one_batch(store, sl.Causal(max_length=limit, overflow="truncate"))
    assert examples_of(cut) == [ids[:limit] for ids in tokenizer(TEXTS)["input_ids"]]


def test_packed_layout():
    store = ids_store([[5, 6, 7], [8, 9]])
    assert plain(one_batch(store, sl.Causal(max_length=7), pack=True)) == {
        "input_ids": [[5, 6, 7, 8, 9, 3, 3]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
        "labels": [[-100, 6, 7, -100, 9, -100, -100]],
        "cu_seq_lens_q": [0, 3, 5, 7],
        "cu_seq_lens_k": [0, 3, 5, 7],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    flat = one_batch(store, sl.Causal(), pack="flat", max_tokens=100)
    assert flat["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert flat["cu_seq_lens_q"].dtype == torch.int32
    assert flat.example_ids.tolist() == [[0, 0, 0, 1, 1]]


def test_flat_padding_has_no_position_past_max_length():
    task = sl.Causal(max_length=4, pad_to="max")
    batch = one_batch(ids_store([[5, 6, 7]]), task, pack="flat", max_tokens=12)
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 0]]
    assert (batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]) == ([0, 3, 7, 11, 12], 4)


@pytest.mark.parametrize("pack", [True, "flat"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_packed_batch_gives_the_logits_and_loss_of_its_examples_alone(kind, pack):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=100, initializer_range=0.2, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    store = ids_store(random_rows([9, 2, 14, 5, 7, 3]))
    loader = sl.Loader(store, sl.Causal(max_length=16), max_tokens=64, pack=pack)
    (batch,) = loader
    packed, total = model(**batch), 0
    for row, (start, length) in zip(batch.rows, batch.spans, strict=True):
        ids = torch.tensor([store["ids"][row].tolist()])
        alone = model(input_ids=ids, labels=ids)
        logits = packed.logits.flatten(0, 1)[start : start + length]
        torch.testing.assert_close(logits, alone.logits[0], atol=1e-4, rtol=0)
        total += alone.loss * int(length - 1)
    torch.testing.assert_close(packed.loss, total / batch.num_targets)


@given(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=40), min_size=1, max_size=6),
    st.integers(3, 30),
    st.booleans(),
)
def test_labels_follow_the_loss_mask_through_splits(masks, limit, pack):
    masks = [[True, True], *masks]
    starts = np.cumsum([5] + [len(mask) for mask in masks])
    rows = [
        list(range(start, start + len(mask))) for start, mask in zip(starts, masks, strict=False)
    ]
    trained = {i for row, mask in zip(rows, masks, strict=True) for i in np.compress(mask, row)}
    store = ids_store(rows, masks, halves=[[token / 2 for token in row] for row in rows])
    batch = one_batch(store, sl.Causal(max_length=limit, overflow="split"), pack=pack)
    columns = (examples_of(batch, name) for name in ("input_ids", "labels", "halves"))
    for ids, labels, halves in zip(*columns, strict=True):
        assert labels[1:] == [token if token in trained else -100 for token in ids[1:]]
        assert set(labels[1:]) != {-100}
        assert halves == [token / 2 for token in ids]
    assert batch.num_targets == (batch["labels"][:, 1:] != -100).sum()


def test_a_row_with_no_target_is_left_out_and_counted():
    rows, masks = [list(range(5, 17)), [5, 6]], [[0] * 10 + [1, 1], [0, 1]]
    task = sl.Causal(max_length=8, overflow="truncate")
    loader = sl.Loader(ids_store(rows, masks), task, batch_size=4)
    stats = loader.stats
    assert (stats.examples, stats.truncated_rows, stats.no_target, stats.lost_tokens) == (
        1,
        1,
        1,
        12,
    )
    with pytest.raises(sl.SeqloomError, match="gives an example with a target"):
        sl.Loader(ids_store(rows[:1], masks[:1]), task, batch_size=4)


def test_no_default_cuts_a_masked_or_grouped_row():
    rows = random_rows([4, 9, 12])
    refusal = r"2 of 3 rows .* max_length=8.* row 2, has 12 tokens.*truncate"
    with pytest.raises(sl.SeqloomError, match=refusal):
        one_batch(ids_store(rows, [[1] * len(row) for row in rows]), sl.Causal(max_length=8))
    with pytest.raises(sl.SeqloomError, match=refusal):
        one_batch(ids_store(rows, id=[1, 1, 2]), sl.Causal(max_length=8), group="id")
    loader = sl.Loader(ids_store(rows), sl.Causal(max_length=8, overflow="drop"), batch_size=4)
    assert (loader.stats.dropped_rows, loader.stats.lost_tokens) == (2, 21)
    assert examples_of(*loader) == rows[:1]


@pytest.mark.parametrize(("pad_to", "width"), [("longest", 9), (8, 16), (64, 20), ("max", 20)])
def test_pad_to(pad_to, width):
    batch = one_batch(ids_store(random_rows([4, 9])), sl.Causal(max_length=20, pad_to=pad_to))
    assert batch["input_ids"].shape == (2, width)


def test_wide_ids_and_views():
    rows = [[70_000, 2**32 - 1], [5, 6, 7], [8, 9, 10, 11, 12]]
    batch = one_batch(ids_store(rows).select([2, 0, 2]), sl.Causal(max_length=3))
    assert examples_of(batch) == [[8, 9, 10], [11, 12], rows[0], [8, 9, 10], [11, 12]]
    assert batch.rows.tolist() == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ({"max_length": 1}, {}, "max_length"),
        ({"overflow": "cut"}, {}, "overflow"),
        ({"pad_to": 0}, {}, "pad_to"),
        ({"column": "text"}, {}, r"\['ids'\]"),
        ({"pad_to": "max"}, {}, "needs a row length"),
        ({}, {"pack": True}, "needs a row length"),
        ({"max_length": 20}, {"max_tokens": 8}, "row 1 needs 9 slots"),
        ({"max_length": 20}, {"max_tokens": 8, "pack": True, "batch_size": None}, "no packed row"),
        ({}, {"max_tokens": 8, "pack": True}, "only one"),
        ({}, {"pack": "flat"}, "max_tokens"),
        ({}, {"group": "prompt"}, "no kept column 'prompt'"),
        ({}, {"group": np.array([1, 1])}, "must name a column"),
        ({"max_length": 4, "pad_to": 8}, {"max_tokens": 4, "pack": "flat"}, "no room"),
        ({}, {"device": "nowhere"}, "device"),
    ],
)
def test_refusals(task, options, message):
    with pytest.raises(sl.SeqloomError, match=message):
        one_batch(ids_store(random_rows([4, 9])), sl.Causal(**task), **options)
