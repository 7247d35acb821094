import json
from pathlib import Path

import numpy as np
import pytest
import torch

import seqloom as sl
from tests.loading.stores import one_batch, plain, random_rows

CASES = json.loads((Path(__file__).parents[1] / "cases/seq2seq.json").read_text())["cases"]


def pair_store(sources, targets):
    rows = [{"a": a, "b": b} for a, b in zip(sources, targets, strict=True)]
    return sl.build(rows, ids=["a", "b"], special_ids={"begin": 0, "end": 1, "pad": 3})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_cases(case):
    limits = case["max_source"], case["max_target"]
    task = sl.Seq2Seq("a", "b", *limits, overflow="truncate", decoder_start="first", pad_to="max")
    store = pair_store(case["source"], case["target"])
    batch = one_batch(store, task)
    assert plain(batch) == case["batch"]
    assert batch.num_targets == (batch["labels"] != -100).sum()
    dataset = sl.Dataset(store, task)
    assert plain(dataset.collate([dict(item) for item in dataset])) == case["batch"]


@pytest.mark.parametrize("limit", [None, 8])
@pytest.mark.parametrize(
    ("name", "kind"), [("google-t5/t5-small", "t5"), ("facebook/bart-large-cnn", "bart")]
)
def test_batches_and_loss_equal_those_of_transformers(hub_tokenizer, prose, name, kind, limit):
    from transformers import AutoConfig, AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq

    tokenizer = hub_tokenizer(name)
    sizes = {"d_model": 16, "num_layers": 1, "encoder_layers": 1, "decoder_layers": 1}
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), decoder_start_token_id=2, **sizes
    )
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    rows = [{"a": prose[i][:90], "b": prose[i + 5][:40]} for i in range(5)]
    cut = {"truncation": bool(limit), "max_length": limit}
    features = [tokenizer(row["a"], text_target=row["b"], **cut) for row in rows]
    expected = DataCollatorForSeq2Seq(tokenizer)(features)

    store = sl.build(rows, tokenizer=tokenizer, text=["a", "b"])
    batch = one_batch(store, sl.Seq2Seq("a", "b", limit, limit, "truncate"))
    assert plain(batch) == plain(expected)
    started = one_batch(store, sl.Seq2Seq("a", "b", limit, limit, "truncate", decoder_start=2))
    with torch.no_grad():
        torch.testing.assert_close(model(**started).loss, model(**expected).loss)


def test_a_cut_reads_nothing_of_the_next_row_under_a_long_tail():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({"</s>": 0, "<unk>": 1, "a": 2, "b": 3}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s> </s> </s>", special_tokens=[("</s>", 0)]
    )
    store = sl.build([{"x": "a a"}, {"x": "b b b b"}], tokenizer=tokenizer)
    batch = one_batch(store, sl.Seq2Seq("x", "x", 4, 4, "truncate"))
    assert batch["labels"].tolist() == [[2, 2, 0, -100], [3, 3, 3, 0]]


def test_a_budget_covers_both_sides_and_pads_little():
    generator = np.random.default_rng(0)
    sources, targets = (generator.lognormal(mu, 0.6, 6000).astype(int) + 1 for mu in (3.5, 2.5))
    store = pair_store(random_rows(sources), random_rows(targets))
    loader = sl.Loader(store, sl.Seq2Seq("a", "b"), max_tokens=1024)
    stats = loader.stats
    slots = [batch["input_ids"].numel() + batch["labels"].numel() for batch in loader]
    assert max(slots) <= 1024
    assert (stats.slots, stats.tokens) == (sum(slots), sources.sum() + targets.sum())
    assert stats.padding < 0.12


def test_long_pairs_are_refused_unless_a_choice_is_made():
    store = pair_store(random_rows([3, 9, 3]), random_rows([3, 3, 9]))
    with pytest.raises(sl.SeqloomError, match=r'1 of 3 rows of "b" .* max_target=5'):
        one_batch(store, sl.Seq2Seq("a", "b", max_target=5))
    assert one_batch(store, sl.Seq2Seq("a", "b", 5, 5, "drop")).rows.tolist() == [0]
    with pytest.raises(sl.SeqloomError, match="cannot pack"):
        one_batch(store, sl.Seq2Seq("a", "b"), pack=True)
    with pytest.raises(sl.SeqloomError, match="overflow"):
        sl.Seq2Seq("a", "b", overflow="split")
