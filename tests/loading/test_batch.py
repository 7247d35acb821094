import gc
import weakref

import pytest
import torch
from torch.distributed.utils import _recursive_to

import seqloom as sl
from tests.loading.stores import ids_store, whole


@pytest.fixture
def loader():
    store = ids_store([[5, 6, 7, 8], [5, 6]], reward=[0.5, 2.0])
    return sl.Loader(store, sl.Causal(), batch_size=1, accumulate=2, shuffle=False)


def test_a_batch_that_ddp_rebuilds_keeps_its_attributes(loader):
    batch = next(iter(loader))
    (rebuilt,) = _recursive_to(batch, torch.device("cpu"), False)
    assert rebuilt is not batch
    assert whole(rebuilt) == whole(batch)
    assert (rebuilt.loss_weight, rebuilt.extra["reward"].tolist()) == (0.75, [0.5])


def test_reading_a_batchs_items_does_not_keep_it_alive(loader):
    batch = next(iter(loader))
    assert batch.items()
    assert batch.extra
    ids = weakref.ref(batch["input_ids"])
    del batch
    gc.collect()
    assert ids() is None
