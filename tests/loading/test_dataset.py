import pickle

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import seqloom as sl
from tests.loading.stores import ids_store, one_batch, plain, random_rows, whole

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def store():
    return ids_store(random_rows(range(20, 60)), reward=list(range(40)))


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("options", [{"batch_size": 6}, {"max_tokens": 48, "pack": True}])
def test_the_batch_sampler_gives_the_loaders_very_batches(store, workers, options):
    task, options = sl.Masked(max_length=None), {**options, "rank": 1, "world_size": 3}
    dataset, loader = sl.Dataset(store, task), sl.Loader(store, task, **options)
    sampler = dataset.batch_sampler(**options)
    theirs = DataLoader(
        dataset, batch_sampler=sampler, collate_fn=dataset.collate, num_workers=workers
    )
    for _ in range(2):
        batches = list(theirs)
        assert list(map(whole, batches)) == list(map(whole, loader))
        assert all(b.extra["reward"].tolist() == b.rows.tolist() for b in batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_masks_are_new_at_each_read(store, workers):
    dataset = sl.Dataset(store, sl.Masked())
    loader = DataLoader(Subset(dataset, [39] * 4), collate_fn=dataset.collate, num_workers=workers)
    assert len({str(plain(batch)) for _ in range(2) for batch in loader}) == 8


def test_items_collate_to_the_loaders_batch(store):
    task = sl.Causal(pad_to=8)
    dataset = pickle.loads(pickle.dumps(sl.Dataset(store, task)))
    assert dataset[-1]["input_ids"].tolist() == store["ids"][39].tolist()
    assert whole(dataset.collate(list(dataset))) == whole(one_batch(store, task))
    changed = [{**item, "labels": item["labels"] * 0, "weight": 2} for item in dataset]
    batch = dataset.collate(changed)
    assert batch["labels"].unique().tolist() == [-100, 0]
    assert batch["weight"].tolist() == [2] * 40


def test_other_collators_get_plain_items(store):
    dataset = sl.Dataset(store.select([3, 3]), sl.Causal())
    (batch,) = DataLoader(dataset, batch_size=2)
    assert batch["input_ids"].equal(torch.tensor([store["ids"][3].tolist()] * 2))
    with pytest.raises(sl.SeqloomError, match=r"dataset\.collate"):
        list(DataLoader(dataset, batch_sampler=dataset.batch_sampler(max_tokens=64, pack=True)))


class Wrapper(torch.utils.data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrapper_gets_the_planned_examples_masks_and_weights(workers):
    store, task = ids_store(random_rows([20, 4, 4, 4])), sl.Masked(max_length=None)
    options = {"max_tokens": 10, "accumulate": 8}
    dataset = sl.Dataset(store, task)
    sampler = dataset.batch_sampler(**options)
    wrapped = DataLoader(
        Wrapper(dataset), batch_sampler=sampler, collate_fn=dataset.collate, num_workers=workers
    )
    assert list(map(whole, wrapped)) == list(map(whole, sl.Loader(store, task, **options)))
    indices = next(iter(dataset.batch_sampler(batch_size=4)))
    with pytest.raises(sl.SeqloomError, match="cut up"):
        dataset.collate(dataset.__getitems__(indices[:2]))


def test_a_mix_is_read_only_through_its_plan(store):
    mixed = sl.mix([(store, 1), (store.select([0, 1]), 1)])
    dataset = sl.Dataset(mixed, sl.Causal())
    with pytest.raises(sl.SeqloomError, match="shares"):
        next(iter(DataLoader(dataset, batch_size=4, collate_fn=dataset.collate)))
    planned = DataLoader(
        dataset, batch_sampler=dataset.batch_sampler(batch_size=4), collate_fn=dataset.collate
    )
    assert list(map(whole, planned)) == list(
        map(whole, sl.Loader(mixed, sl.Causal(), batch_size=4))
    )


def test_arguments_in_the_wrong_place_are_named(store):
    dataset = sl.Dataset(store, sl.Causal())
    with pytest.raises(sl.SeqloomError, match="not as sampler="):
        list(DataLoader(dataset, sampler=dataset.batch_sampler(batch_size=2)))
    with pytest.raises(sl.SeqloomError, match=r"store\[column\]\.lengths"):
        sl.BatchSampler(lengths=store["ids"], batch_size=2)
    with pytest.raises(sl.SeqloomError, match="length by keyword"):
        sl.Dataset(store, sl.Causal(512))
