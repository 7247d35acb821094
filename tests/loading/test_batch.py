import pytest

import seqloom as sl
from tests.loading.stores import ids_store, random_rows, whole


def test_a_rebuilt_batch_keeps_its_weight_or_says_that_it_has_none():
    loader = sl.Loader(ids_store(random_rows([3, 9])), sl.Causal(), batch_size=1, accumulate=2)
    batch = next(iter(loader))
    assert batch.loss_weight in (0.2, 0.8)
    assert whole(sl.Batch(dict(batch.items()))) == whole(batch)
    moved = sl.Batch({name: tensor.clone() for name, tensor in batch.items()})
    with pytest.raises(AttributeError, match=r"no loss_weight.*batch\.to"):
        moved.loss_weight  # noqa: B018


def test_take_goes_on_from_epoch_to_epoch():
    store = ids_store(random_rows(range(2, 12)))
    taken, looped = (sl.Loader(store, sl.Causal(), batch_size=4) for _ in range(2))
    assert list(map(whole, taken.take(7))) == [whole(b) for _ in range(3) for b in looped][:7]
    assert (taken.epoch, taken.state_dict()["batches"]) == (2, 1)
