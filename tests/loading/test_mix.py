from collections import Counter
from itertools import islice

import numpy as np
import pytest

import seqloom as sl
from tests.loading.stores import examples_of, ids_store, random_rows, whole

TASK = sl.Causal(max_length=64)
WAYS = [
    {"batch_size": 8},
    {"max_tokens": 256},
    {"max_tokens": 256, "pack": True},
    {"max_tokens": 256, "pack": "flat"},
    {"max_tokens": 256, "group": "id"},
    {"max_tokens": 256, "group": "id", "pack": True},
    {"batch_size": 8, "group": "id"},
    {"batch_size": 8, "shuffle": False},
]


@pytest.fixture(scope="module")
def stores():
    generator = np.random.default_rng(0)
    lengths = generator.integers(2, 20, 1500), generator.integers(30, 60, 60)
    return [ids_store(random_rows(own), id=np.arange(len(own)) // 2) for own in lengths]


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_shares_hold_throughout_and_passes_go_on(stores, options):
    loader = sl.Loader(sl.mix([(stores[0], 3), (stores[1], 2)], tokens=20_000), TASK, **options)
    seen = [Counter(), Counter()]
    for _ in range(4):
        stats, batches = loader.stats, list(loader)
        assert len(batches) == len(loader)
        tokens = np.array([np.bincount(b.sources, b.spans[:, 1], 2) for b in batches])
        assert tokens.sum() == stats.tokens == pytest.approx(20_000, rel=0.04)
        assert stats.shares == pytest.approx((0.6, 0.4), abs=0.01)
        assert stats.passes[1] == pytest.approx(8000 / stores[1]["ids"].lengths.sum(), rel=0.05)
        for quarter in np.array_split(tokens, 4):
            assert quarter[:, 1].sum() / quarter.sum() == pytest.approx(0.4, abs=0.08)
        for batch in batches:
            places = list(zip(batch.sources, batch.rows, strict=True))
            assert examples_of(batch) == [stores[at]["ids"][row].tolist() for at, row in places]
            assert batch.extra["id"].tolist() == (batch.rows // 2).tolist()
            for source, row in places:
                seen[source][row] += 1
                assert "group" not in options or (source, row ^ 1) in places
        for store, counter in zip(stores, seen, strict=True):
            assert np.ptp([counter[row] for row in range(len(store))]) <= 1


def test_a_small_store_is_reshuffled_for_each_pass(stores):
    loader = sl.Loader(sl.mix([(stores[0], 0.5), (stores[1], 0.5)]), TASK, batch_size=8)
    rows = [row for batch in loader for row in batch.rows[batch.sources == 1]]
    assert sorted(rows[:60]) == sorted(rows[60:120]) == list(range(60))
    assert rows[:60] != rows[60:120]


@pytest.mark.parametrize("options", [*WAYS[:3], {"batch_size": 4, "pack": True, "drop_last": True}])
def test_any_epoch_can_be_set_or_resumed(stores, options):
    def fresh():
        return sl.Loader(sl.mix([(stores[0], 1), (stores[1], 1)], tokens=3000), TASK, **options)

    loader, jumped, resumed = fresh(), fresh(), fresh()
    third = [[whole(batch) for batch in loader] for _ in range(3)][2]
    jumped.set_epoch(2)
    start = list(islice(jumped, 4))
    resumed.load_state_dict(jumped.state_dict())
    assert list(map(whole, [*start, *resumed])) == third


@pytest.mark.parametrize("options", WAYS[1:7], ids=str)
def test_a_short_epoch_takes_more_of_the_stream_rather_than_fillers(options):
    lengths = np.random.default_rng(0).choice([2, 3, 64], 300, p=[0.45, 0.45, 0.1])
    store = ids_store(random_rows(lengths), id=range(300))
    options = {**options, **({"max_tokens": 64} if "max_tokens" in options else {})}
    loader, seen = sl.Loader(sl.mix([(store, 1)], tokens=150), TASK, **options), Counter()
    for _ in range(30):
        batches = [batch.rows for batch in loader]
        assert len(batches) == len(loader)
        assert all(map(len, batches))
        seen.update(np.concatenate(batches))
    assert np.ptp([seen[row] for row in range(300)]) <= 1


def test_text_mixes_with_masked_rows_of_another_column(hub_tokenizer):
    tokenizer = hub_tokenizer("openai-community/gpt2")
    text = sl.build([{"text": "a b"}], tokenizer=tokenizer)
    replies = sl.build([{"x": [5, 6, 7], "m": [0, 0, 1]}], None, tokenizer, ids="x", loss_mask="m")
    (batch,) = sl.Loader(sl.mix([(text, 1), (replies, 1)]), sl.Causal(), batch_size=9)
    assert batch["labels"].tolist() == [[*tokenizer.encode("a b"), 50256], [-100, -100, 7]]


def test_refusals(stores):
    other = ids_store([[5, 6]], special_ids={"pad": 9})
    with pytest.raises(sl.SeqloomError, match="different tokenizers"):
        sl.mix([(stores[0], 1), (other, 1)])
    with pytest.raises(sl.SeqloomError, match="episodes"):
        sl.mix([(sl.build_episodes(np.ones((1, 3, 2), int)), 1)])
    uneven = sl.mix([(ids_store([[5, 6]] * 9, id=[0, *[1] * 8]), 1)], tokens=2)
    with pytest.raises(sl.SeqloomError, match="one group takes 4"):
        sl.Loader(uneven, TASK, batch_size=2, group="id", split_groups=True, shuffle=False)
    for pairs in ([], stores, [(stores[0], 0)], [(stores[0], -1)]):
        with pytest.raises(sl.SeqloomError, match="share"):
            sl.mix(pairs)
