import numba
import numpy as np
import pytest

from seqloom.randomness import derive_key, philox, uniform


@numba.njit
def words(key, stream, count):
    return philox(key, stream, count)


@numba.njit
def uniforms(key, count):
    return np.array([uniform(key, 0, i) for i in range(count)])


@pytest.mark.parametrize(
    ("key", "stream", "count", "expected"),
    [  # the known answers that the generator's authors publish with Random123
        (0, 0, 0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            0x299F31D0_A4093822,
            0x03707344_13198A2E,
            0x85A308D3_243F6A88,
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_published_words(key, stream, count, expected):
    assert words(np.uint64(key), np.uint64(stream), np.uint64(count)) == expected


def test_uniforms_cover_the_unit_interval_evenly():
    counts, _ = np.histogram(uniforms(3, 100_000), bins=10, range=(0, 1))
    assert counts.sum() == 100_000
    assert np.abs(counts - 10_000).max() < 400


def test_neighbouring_seeds_and_epochs_share_no_key():
    keys = {derive_key(seed, "order", epoch) for seed in range(30) for epoch in range(30)}
    assert len(keys) == 900
