import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import seqloom as sl
from tests.loading.stores import examples_of, ids_store, one_batch, plain, random_rows

BERT = "google-bert/bert-base-uncased"


def originals(batch):
    return torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])


def text_store(texts, tokenizer):
    return sl.build([{"text": text} for text in texts], tokenizer=tokenizer)


def test_only_content_is_a_target(hub_tokenizer):
    tokenizer = hub_tokenizer(BERT)
    batch = one_batch(text_store(["a", "b \u2603 c", "\u2603"], tokenizer), sl.Masked(rate=1))
    a, b, c = tokenizer.convert_tokens_to_ids(list("abc"))
    assert batch["labels"].tolist() == [[-100, a, -100, -100, -100], [-100, b, -100, c, -100]]
    assert batch.num_targets == 3


def test_shares_and_places():
    rows = random_rows([40] * 4000)
    batch = one_batch(ids_store(rows), sl.Masked())
    chosen = batch["labels"] != -100
    assert originals(batch).tolist() == rows
    assert set(chosen.sum(dim=1).tolist()) == {6}
    assert chisquare(chosen.sum(dim=0)).pvalue > 1e-3
    shown, labels = batch["input_ids"][chosen], batch["labels"][chosen]
    counts = [(shown == 2).sum(), (shown == labels).sum(), ((shown != 2) & (shown != labels)).sum()]
    expected = np.array([0.8, 0.1 + 0.1 / 95, 0.1 - 0.1 / 95]) * len(shown)
    assert chisquare(counts, expected).pvalue > 1e-3
    assert set(shown.tolist()) == {2, *range(5, 100)}


def test_at_least_one_and_only_under_a_loss_mask():
    store = ids_store([[5, 6, 7]] * 50, [[0, 0, 1]] * 50)
    assert one_batch(store, sl.Masked())["labels"].tolist() == [[-100, -100, 7]] * 50


@pytest.mark.parametrize("name", [BERT, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_whole_words(hub_tokenizer, name):
    tokenizer = hub_tokenizer(name)
    words = [
        "the",
        "antidisestablishmentarian",
        "hippopotamus",
        "tokenizes",
        "a",
        "quixotic",
        "zeugma",
    ]
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(words, 1 + i % 30)) for i in range(300)]
    batch = one_batch(text_store(texts, tokenizer), sl.Masked(whole_word=True))
    reference = tokenizer(texts)
    for row, labels in enumerate(examples_of(batch, "labels")):
        by_word = {}
        for word, label in zip(reference.word_ids(row), labels, strict=True):
            by_word.setdefault(word, set()).add(label != -100)
        assert by_word.pop(None) == {False}
        assert all(len(states) == 1 for states in by_word.values())
        assert {True} in by_word.values()
    assert batch.num_targets == (batch["labels"] != -100).sum()
    assert 0.13 < batch.num_targets / batch["attention_mask"].sum() < 0.17


def test_long_text_splits_into_framed_pieces_that_pack(hub_tokenizer, prose):
    tokenizer = hub_tokenizer("FacebookAI/roberta-base")
    text = " ".join(prose[:9])
    task = sl.Masked(max_length=32, position_start=2)
    batch = one_batch(text_store([text, "short"], tokenizer), task, pack=True)
    batch["input_ids"] = originals(batch)
    pieces = examples_of(batch)
    assert all((piece[0], piece[-1]) == (0, 2) and len(piece) <= 32 for piece in pieces)
    content = [token for piece in pieces[:-1] for token in piece[1:-1]]
    assert content == tokenizer.encode(text, add_special_tokens=False)
    assert examples_of(batch, "position_ids") == [list(range(2, len(p) + 2)) for p in pieces]
    assert not {"attention_mask", "use_cache"} & set(batch)
    cut = one_batch(text_store([text], tokenizer), sl.Masked(max_length=9, overflow="truncate"))
    assert originals(cut).tolist() == [tokenizer.encode(text, truncation=True, max_length=9)]


def test_masks_depend_on_the_seed_the_epoch_and_the_example_alone():
    store = ids_store(random_rows(range(20, 50)))

    def masks(epoch=0, **options):
        loader = sl.Loader(store, sl.Masked(), **options)
        loader.set_epoch(epoch)
        pairs = (zip(batch.rows.tolist(), examples_of(batch), strict=True) for batch in loader)
        return dict(pair for batch in pairs for pair in batch)

    assert masks(batch_size=4) == masks(max_tokens=512, pack=True)
    assert masks(batch_size=4) != masks(1, batch_size=4) != masks(batch_size=4, seed=1)


def test_a_stray_vast_id_is_refused():
    with pytest.raises(sl.SeqloomError, match="4,000,000,000"):
        one_batch(ids_store([[5, 4_000_000_000]]), sl.Masked())


def test_a_store_with_no_mask_token_is_refused():
    with pytest.raises(sl.SeqloomError, match=r"\[MASK\]"):
        plain(one_batch(ids_store([[5, 6]], special_ids={"pad": 0}), sl.Masked()))
