"""The model of the pinned pool, and how it is sized."""

import random

import pytest

from mtflms.planner.pinned import PinnedPool, Stay, growth, peak_bytes
from mtflms.units import MIB


def _stays(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([1, 3, 4, 16]) * MIB for _ in range(chance.choice([100, 400, 1500]))]
    starts = [chance.random() / 2 for _ in sizes]
    return [Stay(-1, 2, size) if seed % 2 else Stay(at, 1 - at, size) for at, size in zip(starts, sizes, strict=True)]


def test_left_to_itself_it_doubles_and_skips_sizes():
    pool = PinnedPool().after([Stay(0, 1, size * MIB) for size in (1, 5, 5, 5, 5, 5)])
    assert [size // MIB for size in pool.regions] == [2, 8, 8, 16]


@pytest.mark.parametrize("seed", range(12))
def test_grown_beforehand_it_holds_everything_with_little_to_spare(seed):
    stays = _stays(seed)
    grown = growth(PinnedPool(), stays)
    assert grown.pool.after(stays) == grown.pool
    assert peak_bytes(stays) <= grown.pool.bytes <= 1.2 * peak_bytes(stays)
    assert list(grown.requests) == sorted(set(grown.requests))


def test_a_limit_is_used_to_its_last_byte():
    stays = [Stay(0, 1, 10 * MIB)] * 9
    assert growth(PinnedPool(limit_bytes=100 * MIB), stays).pool.bytes <= 100 * MIB
    assert growth(PinnedPool(limit_bytes=80 * MIB), stays).pool.bytes > 80 * MIB
