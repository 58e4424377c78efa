"""This process's pool of pinned host memory. TensorFlow does not show it, so mtflms follows what it asks of it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence

import tensorflow.compat.v1 as tf

from mtflms.devices.options import OwnGraph
from mtflms.planner import pinned
from mtflms.planner.pinned import Growth, PinnedPool, Stay
from mtflms.units import MIB

_LIMIT = "TF_GPU_HOST_MEM_LIMIT_IN_MB"
HOW_IT_IS_SET = f"It is gpu_options.experimental.gpu_host_mem_limit_in_mb, or else the environment's {_LIMIT}."
_STATE_FOR_EACH_WAITING = 4

_pool = PinnedPool()  # One for the process, as TensorFlow's is.


def as_it_is(config: tf.ConfigProto | None) -> PinnedPool:
    options, text = (config or tf.ConfigProto()).gpu_options.experimental, os.environ.get(_LIMIT, "").strip()
    limit_mib = max(0, options.gpu_host_mem_limit_in_mb) or (int(text) if text.isdecimal() else 0)
    pool = _pool._replace(limit_bytes=int(limit_mib * MIB) or PinnedPool().limit_bytes)
    return pool._replace(regions=(pool.limit_bytes,)) if options.gpu_host_mem_disallow_growth else pool


def note(sizes: Iterable[int]) -> None:
    """These have been in the pool at once."""
    global _pool
    _pool = _pool.after(Stay(0, 1, size) for size in sizes)


def make_room(state: Sequence[int], config: tf.ConfigProto) -> None:
    """For variables of these sizes that go to the host before there is a plan, and for what one may add to them."""
    sizes = [*state, *state[::_STATE_FOR_EACH_WAITING]]
    grow(pinned.growth(as_it_is(config), [Stay(0, 1, size) for size in sizes]), config)


def grow(growth: Growth, config: tf.ConfigProto) -> None:
    """See Note [The pinned pool]."""
    global _pool
    config = copy.deepcopy(config)
    config.gpu_options.force_gpu_compatible = config.isolate_session_state = True
    for size_bytes in (own for own in growth.requests if own > max(_pool.regions, default=0)):
        with OwnGraph().as_default() as graph, tf.device("/cpu:0"), tf.Session(graph=graph, config=config) as session:
            session.run(tf.raw_ops.Empty(shape=[size_bytes // 256, 64], dtype=tf.float32).op)
    _pool = max(_pool, growth.pool, key=lambda pool: pool.bytes)
