"""A trainer that takes only an index sampler and a fixed batch size."""

from collections import Counter
from functools import cache
from itertools import chain, combinations, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import seqloom as sl


def runs_of(flat, size):
    return [run.tolist() for run in DataLoader(range(10**9), size, sampler=flat)]


def groups_of(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


def assert_whole(runs, groups):
    sizes = Counter(groups.tolist())
    for run in runs:
        assert all(sizes[group] == count for group, count in Counter(groups[run].tolist()).items())


@cache
def can_fill(sizes, size):
    """Try every way to fill runs of `size` until less than one is left."""
    return sum(sizes) < size or any(
        can_fill(tuple((Counter(sizes) - Counter(run)).elements()), size)
        for count in range(1, size + 1)
        for run in set(combinations(sizes, count))
        if sum(run) == size
    )


@settings(max_examples=150)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=11), st.integers(7, 13))
def test_runs_hold_whole_groups_unless_the_sizes_forbid_it(sizes, size):
    groups = groups_of(sizes)
    sampler = sl.BatchSampler(groups=groups, batch_size=size)
    if not can_fill(tuple(sorted(sizes)), size):
        with pytest.raises(sl.SeqloomError, match="left over"):
            sampler.flat()
        return
    flat = sampler.flat()
    for _ in range(2):
        runs = runs_of(flat, size)
        assert sorted(chain(*runs)) == list(range(len(flat)))
        assert_whole(runs, groups)


def test_many_groups_are_tiled_where_the_largest_first_would_fail():
    groups = groups_of([5, 3, 2] * 300 + [4, 3, 3] * 300 + [4, 4, 2] * 100)
    runs = runs_of(sl.BatchSampler(groups=groups, batch_size=10).flat(), 10)
    assert sorted(chain(*runs)) == list(range(7000))
    assert_whole(runs, groups)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sizes", [[4] * 101, np.random.default_rng(0).integers(2, 9, 300)])
def test_ranks_get_each_row_once_in_a_new_order_each_epoch(sizes, drop_last, world_size):
    groups = groups_of(sizes)
    options = {"groups": groups, "batch_size": 16, "drop_last": drop_last, "world_size": world_size}
    ranks = [sl.BatchSampler(**options, rank=rank).flat() for rank in range(world_size)]
    epochs = []
    for _ in range(2):
        lengths = list(map(len, ranks))
        dealt = [runs_of(flat, 16) for flat in ranks]
        assert [sum(map(len, runs)) for runs in dealt] == lengths
        assert len(set(map(len, dealt))) == 1
        rows = list(chain(*chain(*dealt)))
        kept = len(groups) - drop_last * (len(groups) % (16 * world_size))
        assert len(rows) == len(set(rows)) == kept
        assert_whole(chain(*dealt), groups)
        epochs.append(set(map(frozenset, chain(*dealt))))
    assert len(epochs[0] & epochs[1]) < len(epochs[0]) / 4


@pytest.mark.parametrize("options", [{"split_groups": True}, {"groups": None, "lengths": [1] * 9}])
def test_without_whole_groups_the_order_is_the_samplers(options):
    sampler = sl.BatchSampler(**{"groups": list("aaabbbccc"), "batch_size": 4} | options)
    assert runs_of(sampler.flat(), 4) == list(sampler)


def test_it_resumes_after_a_run():
    first, second = (
        sl.BatchSampler(groups=groups_of([2, 4] * 9), batch_size=6).flat() for _ in "ab"
    )
    first.set_epoch(3)
    rest = iter(first)
    assert len(list(islice(rest, 12))) == 12
    second.load_state_dict(first.state_dict())
    assert (list(second), second.epoch) == (list(rest), 4)
    with pytest.raises(sl.SeqloomError, match="flat order"):
        second.load_state_dict(sl.BatchSampler(groups=[0], batch_size=6).state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": list("aaabbbccc")}, r"left over: \{3: 3\}"),
        ({"groups": list("aaaaabbb"), "split_groups": "oversized"}, "left over"),
        ({"groups": list("aaabbbcd"), "shuffle": False}, "shuffle=True"),
        ({"groups": list("aaaabbccdddd"), "world_size": 2}, "drop_last=True"),
        ({"lengths": [1, 2], "max_tokens": 8}, "batch_size alone"),
    ],
)
def test_what_cannot_fill_its_runs_is_refused(options, message):
    sampler = sl.BatchSampler(batch_size=4, **options)
    with pytest.raises(sl.SeqloomError, match=message):
        sampler.flat()
