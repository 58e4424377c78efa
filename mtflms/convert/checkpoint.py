"""Writes a TensorFlow checkpoint from a stream of arrays, without ever holding the model."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mtflms.units import MIB

# TensorFlow writes a shard in one go, so a shard's worth is in memory at once.
SHARD_BYTES = 64 * MIB


def write(prefix: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Also writes the `checkpoint` file, with a relative path, so that the folder can be moved."""
    import tensorflow.compat.v1 as tf

    cpu_only = tf.ConfigProto(device_count={"GPU": 0})
    parts: list[str] = []
    try:
        for shard in _shards(arrays):
            parts.append(str(prefix.with_name(f"part-{len(parts)}")))
            with tf.Graph().as_default(), tf.Session(config=cpu_only) as session:
                feeds = {tf.placeholder(array.dtype): array for array in shard.values()}
                save = tf.raw_ops.SaveV2(
                    prefix=parts[-1], tensor_names=list(shard), shape_and_slices=[""] * len(shard), tensors=list(feeds)
                )
                session.run(save, feeds)
            feeds.clear()
        with tf.Graph().as_default(), tf.Session(config=cpu_only) as session:
            merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False
            )
            session.run(merge)
    except tf.errors.OpError as error:
        raise OSError(errno.EIO, error.message.strip().splitlines()[0]) from None
    state = (f'{key}: "{prefix.name}"\n' for key in ("model_checkpoint_path", "all_model_checkpoint_paths"))
    prefix.with_name("checkpoint").write_text("".join(state))


def _shards(arrays: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, array in arrays:
        shard[name] = array
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            yield shard
            shard.clear()
    if shard:
        yield shard
