"""Times a few kernels and copies on a card, within a small share of its memory."""

from __future__ import annotations

import contextlib
import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import tensorflow.compat.v1 as tf

from mtflms.devices import pinned_pool
from mtflms.devices.options import OwnGraph
from mtflms.graph.op_types import TO_CARD, TO_HOST
from mtflms.planner.costs import Link, Roofline

Fetch: TypeAlias = tf.Tensor | tf.Operation

_REPEATS = 4
_RUNS = 3
_LONG_ENOUGH_SECONDS = 1e-3  # For one kernel or copy, so that its launch is a small part of it.
_WIDTH = 512
_WIDEST = 2048
_PEER_PROBE_BYTES = 64 << 20
_OVERLAP_SECONDS = 0.05
_PIECES = 64
_SMALL_COPIES, _SMALL_COPY_BYTES = 8, 256 << 10


@contextlib.contextmanager
def scratch_session(target: str, config: tf.ConfigProto) -> Iterator[tf.Session]:
    """Its graph is the default one meanwhile, and nothing in it is optimized away."""
    config = copy.deepcopy(config)
    config.allow_soft_placement, config.log_device_placement, config.isolate_session_state = True, False, True
    config.graph_options.Clear()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.OFF
    with OwnGraph().as_default() as graph, tf.Session(target, graph, config) as session:
        graph.seed = 1  # A program may have asked for determinism.
        yield session


@contextlib.contextmanager
def _bench(target: str, config: tf.ConfigProto) -> Iterator[Callable[[Fetch], float]]:
    """Yields a function that times an op of a scratch graph."""
    with scratch_session(target, config) as session:

        def seconds(op: Fetch) -> float:
            times = []
            for _ in range(_RUNS + 1):
                start = time.perf_counter()
                session.run(op)
                times.append(time.perf_counter() - start)
            return statistics.median(times[1:])

        yield seconds


def _in_a_row(make: Callable[[], Fetch], count: int) -> Fetch:
    last: list[Fetch] = []
    for _ in range(count):
        with tf.control_dependencies(last):
            last = [make()]
    return tf.group(last)


def copy_of(op_type: str, tensor: tf.Tensor) -> tf.Tensor:
    attrs = {"T": tf.AttrValue(type=tensor.dtype.as_datatype_enum)}
    with tf.device(tensor.device):
        return tensor.graph.create_op(op_type, [tensor], name="probe", attrs=attrs).outputs[0]


def _kernels(rows: int) -> dict[str, tuple[Callable[[Fetch], Fetch], float]]:
    """For each kind of work, a kernel on a float32 [rows, 512] tensor, and its amount of work."""
    elements, blocks, side = rows * _WIDTH, max(rows // 256, 1), min(rows, 256)
    # A fast card gets many rows. With narrow matrices its memory, and not its arithmetic, would set a product's time.
    depth = max(256, min(rows // 16, _WIDEST))
    width = side if depth == 256 else depth

    def as_blocks(x: tf.Tensor) -> Fetch:
        return tf.reshape(x, [blocks, rows // blocks, 8, _WIDTH // 8])

    def with_gradients(a: tf.Tensor, b: tf.Tensor) -> Fetch:
        """A training step has each product in three forms, which differ in speed."""
        product = tf.matmul(a, b)
        return tf.group(tf.matmul(product, b, transpose_b=True), tf.matmul(a, product, transpose_a=True))

    def matmul(x: tf.Tensor) -> Fetch:
        weights = tf.reshape(x[: depth * width // _WIDTH], [depth, width])
        return with_gradients(tf.reshape(x[: rows // 2], [-1, depth]), weights)

    def batch_matmul(x: tf.Tensor) -> Fetch:
        return with_gradients(tf.reshape(x[: rows // 4], [-1, side, 64]), tf.reshape(x[: rows // 4], [-1, 64, side]))

    def conv(x: tf.Tensor) -> Fetch:
        return tf.nn.conv2d(tf.reshape(x, [-1, 32, 32, 32]), tf.reshape(x[:18], [3, 3, 32, 32]), 1, "SAME")

    return {
        "stream": (lambda x: tf.add(x, x), 2 * 4 * elements),
        "matmul": (matmul, 6 * (elements // 2) * width),
        "batch_matmul": (batch_matmul, 6 * (elements // 4) * side),
        "conv": (conv, 2 * elements * 9 * 32),
        "transpose": (lambda x: tf.transpose(as_blocks(x), [0, 2, 1, 3]), 4 * elements),
        "scatter": (lambda x: tf.transpose(as_blocks(x), [0, 1, 3, 2]), 4 * elements),
        "broadcast": (lambda x: as_blocks(x) * tf.reshape(x[:blocks], [blocks, 1, 8, -1]), elements),
        "reduce": (lambda x: tf.reduce_sum(tf.reshape(x, [-1, 64, _WIDTH]), 1), elements),
        "exp": (tf.exp, elements),
        "softmax": (tf.nn.softmax, elements),
        "compare": (lambda x: tf.greater(x, 0.5), elements),
        "random": (lambda x: tf.random.uniform(x.shape), elements),
        "one_hot": (lambda x: tf.one_hot(tf.zeros([rows], tf.int64), _WIDTH), elements),
    }


KINDS = tuple(_kernels(_WIDTH))


def measure_roofline(target: str, config: tf.ConfigProto, card: str, room_bytes: int) -> tuple[Roofline, bool]:
    """Also says whether there was room for probes large enough to speak for any model on this card."""
    with _bench(target, config) as seconds, tf.device(card):
        tiny = tf.ones([2])
        launch = max(seconds(_in_a_row(lambda: tiny * tiny, 201)) - seconds(tiny.op), 2e-5) / 200

        def time_of(kernel: Callable[[Fetch], Fetch], x: tf.Tensor, base: float) -> float:
            return max(seconds(_in_a_row(lambda: kernel(x), _REPEATS)) - base, launch) / _REPEATS

        rows = 64
        while True:
            x = tf.fill([rows, _WIDTH], 0.25)
            base = seconds(x.op)
            large_enough = time_of(tf.exp, x, base) > max(_LONG_ENOUGH_SECONDS / 4, 20 * launch) and rows >= 2048
            if large_enough or 4 * (2 * rows * _WIDTH * 4) > room_bytes:
                break
            rows *= 2
        units = {kind: time_of(kernel, x, base) / amount for kind, (kernel, amount) in _kernels(rows).items()}
    return Roofline(launch, units), large_enough


def measure_mixed_launch(target: str, config: tf.ConfigProto, card: str) -> float:
    """What a small op takes among others of many kinds, whose code and data are not at hand as one op's repeats are."""
    with _bench(target, config) as seconds, tf.device(card):
        first = x = tf.fill([4, 16, 64], 0.25)
        weights, count = tf.fill([64, 64], 0.01), 0
        for _ in range(100):
            normed = x * tf.rsqrt(tf.reduce_sum(tf.square(x), 2, keepdims=True))
            x, count = tf.maximum(tf.transpose(tf.einsum("abc,cd->bad", normed, weights), [1, 0, 2]), x) + x, count + 8
        return max(seconds(x.op) - seconds(first.op), 0.0) / count


def measure_matmul(
    target: str, config: tf.ConfigProto, card: str, room_bytes: int, dtype: str = "float32", most_rows: int = 2048
) -> float:
    """A quick look at the seconds for one FLOP."""
    rows = 1 << max(64, min(most_rows, room_bytes // (16 * _WIDTH))).bit_length() - 1
    kernel, flops = _kernels(rows)["matmul"]
    with _bench(target, config) as seconds, tf.device(card):
        x = tf.fill([rows, _WIDTH], tf.constant(0.25, dtype))
        return seconds(_in_a_row(lambda: kernel(x), 2)) / 2 / flops


def measure_link(target: str, config: tf.ConfigProto, cards: Sequence[str], room_bytes: int) -> Link:
    """All cards copy at once, so that cards on one link each get their share."""
    with _bench(target, config) as seconds:
        size_bytes = min(256 << 10, room_bytes // 8 // 4 * 4)
        while True:
            sources = []
            for card in cards:
                with tf.device(card):
                    sources.append(tf.raw_ops.Empty(shape=[size_bytes // 4], dtype=tf.float32))
            sent = [copy_of(TO_HOST, source) for source in sources]
            returned = [copy_of(TO_CARD, tensor) for tensor in sent]
            base, out = (seconds([tensor.op for tensor in tensors]) for tensors in (sources, sent))
            pinned_pool.note([size_bytes] * len(cards) * (not target))
            growth = min(8 * _LONG_ENOUGH_SECONDS / max(out - base, 1e-6), 16, room_bytes / 3 / size_bytes)
            if growth < 2:
                break
            size_bytes *= 1 << int(math.log2(growth))
        back = seconds([tensor.op for tensor in returned])
        with tf.device(cards[0]):
            small = tf.raw_ops.Empty(shape=[min(size_bytes, _SMALL_COPY_BYTES) // 4], dtype=tf.float32)
            each = (seconds(_in_a_row(lambda: copy_of(TO_HOST, small), _SMALL_COPIES)) - base) / _SMALL_COPIES
    # A difference of two timings can be lost in their noise, and no link is many times faster one way.
    out_seconds = max(out - base, out / 8)
    latency = max(1e-6, each - out_seconds * min(1, _SMALL_COPY_BYTES / size_bytes))
    return Link(size_bytes / out_seconds, size_bytes / max(back - out, out_seconds / 2), "measured", latency)


def measure_overlap(target: str, config: tf.ConfigProto, card: str, room_bytes: int, link: Link) -> float:
    """The share of a copy's time that is hidden when kernels run for as long."""
    rows = max(64, int(min(room_bytes / 8, link.to_host_bytes_per_second * _OVERLAP_SECONDS)) // (4 * _WIDTH))
    with _bench(target, config) as seconds, tf.device(card):
        x = tf.fill([rows, _WIDTH], 0.25)
        base, sent = seconds(x.op), copy_of(TO_HOST, x).op
        copying = max(seconds(sent) - base, 1e-6)
        count = min(math.ceil(2 * copying / max(seconds(tf.exp(x).op) - base, 1e-6)), 500)
        kernels = _in_a_row(lambda: tf.exp(x), count)
        return min(1.0, max(0.0, 1 - (seconds([sent, kernels]) - seconds(kernels)) / copying))


def measure_room(target: str, config: tf.ConfigProto, card: str, wanted_bytes: int) -> int:
    """How much of `wanted_bytes` the card holds at once."""
    elements = -(-wanted_bytes // (4 * _PIECES))
    with _bench(target, config) as seconds, tf.device(card):
        pieces: list[Fetch] = []
        for _ in range(_PIECES):
            with tf.control_dependencies(pieces[-1:]):
                pieces.append(tf.fill([elements], 0.25))
        try:
            seconds(tf.identity_n(pieces)[0].op)
        except tf.errors.ResourceExhaustedError as error:
            return 4 * elements * [piece.op for piece in pieces].index(error.op)
    return 4 * elements * _PIECES


def measure_peer_link(target: str, config: tf.ConfigProto, source: str, destination: str, room_bytes: int) -> float:
    """The bytes a second from one card to another."""
    size_bytes = min(_PEER_PROBE_BYTES, room_bytes // 16 * 4)
    with _bench(target, config) as seconds:
        with tf.device(source):
            tensor = tf.raw_ops.Empty(shape=[size_bytes // 4], dtype=tf.float32)
        with tf.device(destination):
            copied = tf.identity(tensor)
        base, total = seconds(tensor.op), seconds(copied.op)
    return size_bytes / max(total - base, total / 8)
