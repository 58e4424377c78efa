"""What loops keep for their gradient, and tensors whose size depends on the data, stay within the budget."""

import itertools
import operator
import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.graph import optimize
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.graph.passes import loop_invariants
from mtflms.graph.read import shapes
from mtflms.runtime import journal
from mtflms.units import MIB
from tests.generated import stress
from tests.graph import models, runs
from tests.graph.child import Child
from tests.graph.compared import assert_all_move_as_in_stock, compared

child = Child(runs.CARDS)
TRIPS, ROWS, WIDTH = 24, 512, 256  # A state takes half a MiB, and a weight a quarter.


def _weight(name="w"):
    return tf.get_variable(name, [WIDTH, WIDTH], initializer=tf.glorot_uniform_initializer(len(name)))


def _start(rows=ROWS):
    return tf.random.stateless_normal([rows, WIDTH], [1, 2])


def _cell(x, weight):
    return 0.9 * x + 0.1 * tf.tanh(x @ weight)


def _trained(outputs):
    loss = tf.reduce_mean(tf.square(outputs - 1))
    return [tf.train.GradientDescentOptimizer(0.5).minimize(loss), loss]


def _while(weight):
    return tf.while_loop(lambda n, _: n < TRIPS, lambda n, x: (n + 1, _cell(x, weight)), (0, _start()))[1]


def _until_the_data_says(weight):
    limit = tf.random.stateless_uniform([], [1, tf.cast(weight[0, 0] > 9, tf.int32)], TRIPS, TRIPS + 1, tf.int32)
    return tf.while_loop(lambda n, _: n < limit, lambda n, x: (n + 1, _cell(x, weight)), (0, _start()))[1]


def _with_a_branch(weight):
    def body(n, x):
        return n + 1, tf.cond(n % 3 > 0, lambda: _cell(x, weight), lambda: tf.sin(x))

    return tf.while_loop(lambda n, _: n < TRIPS, body, (0, _start()))[1]


def _nested(weight):
    def inner(x):
        return tf.while_loop(lambda n, _: n < TRIPS // 4, lambda n, x: (n + 1, _cell(x, weight)), (0, x))[1]

    return tf.while_loop(lambda n, _: n < 4, lambda n, x: (n + 1, inner(x)), (0, _start()))[1]


def _mapped(weight):
    def narrow(scale):
        return tf.reduce_mean(_cell(_cell(scale * _start(), weight), weight), 1)

    return tf.map_fn(narrow, tf.linspace(1.0, 2.0, TRIPS))


LOOPS = {build.__name__: build for build in (_while, _until_the_data_says, _with_a_branch, _nested, _mapped)}


@child.cases([f"{name} {version}" for name in LOOPS for version in (1, 2)])
def looped(form):
    name, version = form.split()
    with models.behaviour(int(version)):
        return compared(lambda: _trained(LOOPS[name](_weight())), mtflms.SwapConfig("8MiB"), steps=2)


def test_what_a_loop_stacks_up_waits_on_the_host(looped):
    assert_all_move_as_in_stock(looped)
    assert looped["card"]["peak_bytes"] <= 8 * MIB < looped["stock_peak_bytes"] / 2
    assert looped["report"]["findings"] == []


@child.case
def counted():
    """The weight is read in each iteration, and version 2 stacks up each read."""
    return compared(lambda: _trained(_while(_weight())), mtflms.SwapConfig("8MiB"), steps=1)


def test_the_stacks_are_counted_as_stock_holds_them(counted):
    device = counted["report"]["devices"][0]
    assert device["unswapped_peak_bytes"] == pytest.approx(counted["stock_peak_bytes"], rel=0.15)
    assert device["host_state_bytes"] <= 2 * TRIPS * ROWS * WIDTH * 4
    assert device["resident_bytes"] < MIB


@child.case
def unread():
    """The gradient reads one of the four tensors in its body. Another loop has an update."""

    def build():
        weight, trips = _weight(), tf.get_variable("trips", [], initializer=tf.zeros_initializer(), trainable=False)

        def body(n, x):
            return n + 1, tf.tanh(tf.nn.bias_add(tf.nn.bias_add(x @ weight, weight[0]), weight[1]))

        def counting(n, x):
            return n + 1, x + 0 * tf.stop_gradient(trips.assign_add(1))

        x = tf.while_loop(lambda n, _: n < TRIPS, body, (0, _start(ROWS // 4)))[1]
        return _trained(tf.while_loop(lambda n, _: n < 2, counting, (0, x))[1])

    tf.experimental.output_all_intermediates(True)  # As in a Keras layer.
    try:
        return compared(build, mtflms.SwapConfig("10MiB"), steps=2)
    finally:
        tf.experimental.output_all_intermediates(None)


def test_what_no_gradient_reads_is_not_stacked_up(unread):
    assert all(error <= 1e-4 * unread["moved"][name] for name, error in unread["error"].items())
    assert min(unread["moved"].values()) > 0
    assert unread["card"]["peak_bytes"] < 1.1 * unread["stock_peak_bytes"]
    assert unread["report"]["devices"][0]["to_host_bytes"] == 0


@child.case
def counters():
    """The gradient needs the counter of each trip."""

    def build():
        weight = _weight()
        rows = tf.map_fn(lambda row: tf.tanh(row[None] @ weight)[0], _start() @ weight)
        return _trained(_deep(rows, weight))

    found = compared(build, mtflms.SwapConfig("8MiB"), steps=2)
    stacks = (row for row in journal.latest().devices[0].tensors if row.name.endswith("/contents"))
    return found | {"of_int32": sorted({row.action for row in stacks if row.dtype == "int32"})}


def test_a_stack_of_counters_waits_on_the_host(counters):
    assert_all_move_as_in_stock(counters)
    assert counters["of_int32"] == ["swapped"]


def test_entries_that_stay_on_the_card_leave_no_wide_layer_without_room(tmp_path):
    rows = stress.train([[31, [1, 1.25]], [22, [1.7]], [25, [1.25]], [39, [1.25]]], tmp_path / "rows.jsonl")
    assert [(row["verdict"], row["detail"]) for row in rows] == [("trained", "")] * 5


def _deep(x, weight):
    for _ in range(TRIPS):
        x = _cell(x, weight)
    return x


def _masked(weight):
    return _deep(tf.boolean_mask(x := _start() @ weight, x[:, 0] > -9), weight)


def _in_slices(weight):
    """The slices follow the counter, and each is far smaller than what it is cut from."""
    whole = _start(4 * ROWS)

    def body(n, total):
        return n + 1, total + tf.gradients(
            tf.reduce_mean(_deep(whole[n * ROWS : (n + 1) * ROWS], weight) ** 2), weight
        )[0]

    total = tf.while_loop(lambda n, _: n < 4, body, (0, tf.zeros([WIDTH, WIDTH])), parallel_iterations=1)[1]
    return [weight.assign_sub(total).op]


def _repeated(weight):
    """Nothing bounds the number of its rows, and there are more in each step."""
    step = tf.train.get_or_create_global_step()
    with tf.control_dependencies([x := _deep(tf.tile(_start(ROWS // 4), [3 + tf.cast(step, tf.int32), 1]), weight)]):
        return [*_trained(x), step.assign_add(1)]


def _growing(weight):
    def body(n, x):
        return n + 1, tf.concat([x, _start(ROWS // 4)], 0)

    open_shapes = (tf.TensorShape([]), tf.TensorShape([None, WIDTH]))
    return _trained(_deep(tf.while_loop(lambda n, _: n < 3, body, (0, _start(ROWS // 4)), open_shapes)[1], weight))


SIZED = {
    "bounded": lambda weight: _trained(_masked(weight)),
    "sliced": _in_slices,
    "tiled": _repeated,
    "growing": _growing,
}


@child.cases(SIZED)
def sized(name):
    return compared(lambda: SIZED[name](_weight()), mtflms.SwapConfig("10MiB"), steps=5) | {"name": name}


def test_a_size_that_depends_on_the_data_is_bounded_or_measured(sized):
    assert_all_move_as_in_stock(sized)
    assert sized["card"]["peak_bytes"] <= 16 * MIB < sized["stock_peak_bytes"]
    assert sized["report"]["devices"][0]["measured_peak_bytes"] <= 10 * MIB
    is_measured = sized["name"] in ("tiled", "growing")
    assert [finding["code"] for finding in sized["report"]["findings"]] == ["sizes_measured"] * is_measured


@pytest.mark.parametrize("seed", range(40))
def test_a_loops_trips_follow_from_its_condition(seed):
    chance = random.Random(seed)
    start, stride, limit, most = (
        chance.randint(-5, 9),
        chance.choice([1, 2, 3, -1, -4]),
        chance.randint(-9, 20),
        chance.choice([None, 4]),
    )
    holds = chance.choice([operator.lt, operator.le] if stride > 0 else [operator.gt, operator.ge])
    expected = len(
        list(itertools.islice(itertools.takewhile(lambda n: holds(n, limit), itertools.count(start, stride)), most))
    )
    with models.behaviour(1 + seed % 2), tf.Graph().as_default() as graph:
        rows = tf.placeholder(tf.float32, [None], "rows")
        end = tf.shape(rows)[0] - 10 if seed % 3 else limit
        ended = tf.while_loop(lambda n: holds(n, end), lambda n: n + stride, [start], maximum_iterations=most)
    step = SessionGraph(graph, ()).capture([], tf.nest.flatten(ended), [rows])
    step = loop_invariants.hoist(optimize.inline(step, keeps_xla=False))
    specs = shapes.infer(step, {"rows:0": (limit + 10,)})
    assert [specs[name][0].trips for name, node in step.nodes.items() if node.op == "LoopCond"] == [expected]


BOUNDED = {
    "unique": lambda x, n: tf.unique_with_counts(tf.cast(x[:, 0], tf.int32))[2],
    "where": lambda x, n: tf.where(x > 1),
    "partition": lambda x, n: tf.dynamic_partition(x, tf.cast(x[:, 0] > 1, tf.int32), 2)[1],
    "slice": lambda x, n: x[:n],
    "top": lambda x, n: tf.math.top_k(x, n)[1],
}


@pytest.mark.parametrize("name", BOUNDED)
def test_no_data_makes_a_tensor_larger_than_its_bound(name):
    with tf.Graph().as_default() as graph, tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
        x, n = tf.placeholder(tf.float32, [6, 6]), tf.placeholder(tf.int32, [])
        result, chance = BOUNDED[name](x, n), np.random.default_rng(0)
        values = [chance.normal(size=[6, 6]) for _ in range(5)] + [np.arange(2, 38).reshape(6, 6)]
        sizes = [session.run(result, {x: own, n: count + 1}).size for count, own in enumerate(values)]
    specs = shapes.infer(SessionGraph(graph, ()).capture([], [result], [x, n]), {})
    assert np.prod(specs[result.op.name][result.value_index].shape) == max(sizes)


def test_what_is_left_over_by_a_bounded_size_has_no_bound_from_it():
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [64])
        count = tf.shape(tf.where(x > 0))[0]
        rest, tail = tf.ones([65 - count, 8]), x[count:]
        ended = tf.while_loop(lambda n: n < 64, lambda n: n + 1, [count])
    step = SessionGraph(graph, ()).capture([], [rest, tail, *tf.nest.flatten(ended)], [x])
    specs = shapes.infer(step := loop_invariants.hoist(optimize.inline(step, keeps_xla=False)), {})
    assert (specs[rest.op.name][0].shape, specs[tail.op.name][0].shape) == (None, (64,))
    assert [specs[name][0].trips for name, node in step.nodes.items() if node.op == "LoopCond"] == [None]
