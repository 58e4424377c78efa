"""Runs that make, load and update variables beside a step: in turns or planned if they lack room, or as in stock."""

import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.runtime.job import Job
from mtflms.units import MIB
from tests.graph import models, runs
from tests.graph.child import Child

child = Child("128MiB")
KINDS = ("ref", "resource")
_STARTS = {
    "drawn": lambda shape: tf.random.truncated_normal(shape, stddev=0.1),
    "mixed": lambda shape: tf.random.normal(shape) * tf.random.uniform(shape) + tf.random.normal(shape),
    "cast": lambda shape: tf.cast(tf.random.normal(shape, dtype=tf.float64), tf.float32),
    "orthogonal": lambda shape: tf.orthogonal_initializer()(shape),
    "summed": lambda shape: tf.add_n([tf.random.normal(shape) for _ in range(6)]),
    "in a function": lambda shape: tf.function(lambda: tf.reduce_mean(tf.random.normal([8, *shape]), 0))(),
}


def _session(tables, budget_mib):
    """With a step that takes the mean of each table."""
    means = [tf.reduce_max(tf.ones([1, table.shape[0]]) @ table) / int(table.shape[0]) for table in tables]
    config = models.on_cards(runs.SMALL)
    mtflms.rewrite(means, mtflms.SwapConfig(budget=budget_mib * MIB), session_config=config)
    assert Job.of(tf.get_default_graph()).declared.decision.action == "left_alone"
    return tf.Session(config=config), means


@child.cases([f"{kind}, {start}" for kind in KINDS for start in _STARTS])
def loaded_with_no_plan(name):
    """The variables take 35% of the budget, and the step next to nothing. They are made, then loaded from float64."""
    (kind, start), shape = name.split(", "), [360, 1024]
    with tf.Graph().as_default():
        tables = [tf.Variable(_STARTS[start](shape), use_resource=kind == "resource") for _ in range(2)]
        with tf.device("/cpu:0"):
            fed = tf.placeholder(tf.float64, shape)
            values = [fed + n for n in range(len(tables))]
        load = tf.group(*(own.assign(tf.cast(value, tf.float32)) for own, value in zip(tables, values, strict=True)))
        session, means = _session(tables, 8)
        with session:
            softgpu.reset()
            session.run(tf.global_variables_initializer())
            session.run(load, {fed: np.full(shape, 3)})
            found = np.array(session.run(means)).tolist()
    return found, runs.counters(runs.SMALL)[0]["peak_bytes"]


def test_the_variables_of_a_step_with_no_plan_get_their_values_within_the_budget(loaded_with_no_plan):
    found, peak_bytes = loaded_with_no_plan
    assert found == [3, 4]
    assert peak_bytes <= 8 * MIB


@child.cases(KINDS)
def reset(kind):
    with tf.Graph().as_default():
        tables = [tf.Variable(tf.ones([256, 1024]), use_resource=kind == "resource") for _ in range(4)]
        initializer = tf.global_variables_initializer()
        session, means = _session(tables, 32)
        with session:
            session.run(initializer)
            softgpu.reset()
            session.run(initializer)
            return softgpu.stats(0).to_device_bytes, np.array(session.run(means)).tolist()


def test_variables_that_have_room_are_reset_on_the_card(reset):
    assert reset == [0, [1] * 4]


@child.cases(KINDS)
def reloaded_while_read(kind):
    """The table takes 45% of the budget, so a second copy just fits."""
    with tf.Graph().as_default():
        table = tf.Variable(tf.ones([3686, 1024]), use_resource=kind == "resource")
        fed = tf.placeholder(tf.float32, table.shape)
        load, values, seen = table.assign(fed, read_value=False), np.ones(table.shape, np.float32), set()
        session, (mean,) = _session([table], 32)
        with session:
            session.run(tf.global_variables_initializer())
            seen.add(float(session.run(mean)))
            loader = threading.Thread(target=lambda: [session.run(load, {fed: values}) for _ in range(30)])
            loader.start()
            try:
                while loader.is_alive():
                    seen.add(float(session.run(mean)))
            finally:
                loader.join()
    return sorted(seen)


def test_another_thread_can_read_a_variable_that_is_loaded_with_room_for_both(reloaded_while_read):
    assert reloaded_while_read == [1]


def _crowd(kind):
    """Tables that take 66% of a budget of 8 MiB."""
    return [tf.Variable(tf.ones([224, 1024]), use_resource=kind == "resource") for _ in range(6)]


def _on_host(shape):
    with tf.device("/cpu:0"):
        return tf.placeholder(tf.float32, shape)


@child.cases(KINDS)
def loaded_in_parts(kind):
    """A partial run gives the tables their values from the last to the first."""
    with tf.Graph().as_default():
        tables = _crowd(kind)
        feeds = [_on_host(table.shape) for table in tables]
        loaded = [tf.reduce_max(table.assign(fed)) for table, fed in zip(tables, feeds, strict=True)]
        session, _ = _session(tables, 8)
        with session:
            session.run(tf.global_variables_initializer())
            handle = session.partial_run_setup(loaded, feeds)
            return [
                session.partial_run(handle, loaded[n], {feeds[n]: np.full([224, 1024], n)}) for n in (5, 4, 3, 2, 1, 0)
            ]


def test_a_partial_run_loads_variables_in_any_order(loaded_in_parts):
    assert loaded_in_parts == [5, 4, 3, 2, 1, 0]


@child.cases([f"{kind}, {order}" for kind in KINDS for order in ("forward", "backward")])
def loaded_through_a_queue(name):
    """One table's value is queued only once another has its own."""
    kind, order = name.split(", ")
    with tf.Graph().as_default():
        tables = _crowd(kind)
        fed = _on_host(tables[0].shape)
        with tf.device("/cpu:0"):
            queue = tf.FIFOQueue(1, tf.float32, tables[0].shape)
            taken = queue.dequeue()
        second, first = tables[0].assign(taken, read_value=False), tables[1].assign(fed, read_value=False)
        with tf.device("/cpu:0"), tf.control_dependencies([first]):
            given = queue.enqueue(fed + 1)
        session, means = _session(tables, 8)
        with session:
            session.run(tf.global_variables_initializer())
            ops = [second, given] if order == "forward" else [given, second]
            session.run(ops, {fed: np.full(fed.shape, 2)}, tf.RunOptions(timeout_in_ms=30_000))
            return session.run(means)


def test_a_turn_does_not_wait_for_a_queue_that_waits_for_it(loaded_through_a_queue):
    assert loaded_through_a_queue == pytest.approx([3, 2, 1, 1, 1, 1])


_UPDATES = {
    "assigned": lambda table, source: table.assign(table / 2 + source * 2),
    "added": lambda table, source: table.assign_add(source * 2 - table / 2),
    "subtracted": lambda table, source: table.assign_sub(table / 2 - source * 2),
    "by an optimizer": lambda table, source: tf.train.GradientDescentOptimizer(1.0).apply_gradients(
        [(table / 2 - source * 2, table)]
    ),
    "drawn again": lambda table, source: table.assign(tf.clip_by_value(tf.random.normal(table.shape), 3.25, 3.25)),
    "in a branch": lambda table, source: tf.cond(
        tf.reduce_max(source) > 0, lambda: tf.group(table.assign(table / 2 + source * 2)), tf.no_op
    ),
}


@child.cases([f"{kind}, {update}" for kind in KINDS for update in _UPDATES])
def averaged(name):
    """Each table but the first moves toward the first, as a moving average or a target network does."""
    kind, update = name.split(", ")
    with models.behaviour(1 if kind == "ref" else 2), tf.Graph().as_default():
        source, *tables = _crowd(kind)
        move = tf.group(*(_UPDATES[update](table, source) for table in tables))
        session, means = _session([source, *tables], 8)
        with session:
            session.run(tf.global_variables_initializer())
            softgpu.reset()
            session.run(move)
            session.run(move)
            return session.run(means), runs.counters(runs.SMALL)[0]["peak_bytes"]


def test_values_that_are_computed_for_variables_stay_within_the_budget(averaged):
    found, peak_bytes = averaged
    assert found == pytest.approx([1] + [3.25] * 5)
    assert peak_bytes <= 8 * MIB


def _accumulated(kind, layers, swap):
    """Adding up gradients, applying them, clearing them and averaging the weights are runs of their own."""
    with models.behaviour(1 if kind == "ref" else 2), tf.Graph().as_default():
        x = tf.constant(np.random.default_rng(0).normal(size=(16, 384)), tf.float32)
        for layer in range(layers):
            x += 0.1 * tf.tanh(models.dense(x, 384, f"layer_{layer}"))
        loss, weights = tf.reduce_mean(x**2), tf.trainable_variables()
        sums = [tf.Variable(tf.zeros(own.shape), trainable=False) for own in weights]
        add = tf.group(*(own.assign_add(new) for own, new in zip(sums, tf.gradients(loss, weights), strict=True)))
        clipped, _ = tf.clip_by_global_norm(sums, 1.0)
        apply = tf.train.MomentumOptimizer(0.01, 0.9).apply_gradients(zip(clipped, weights, strict=True))
        clear = tf.group(*(own.assign(own * 0) for own in sums))
        average = tf.train.ExponentialMovingAverage(0.9).apply(weights)
        initializer, config = tf.global_variables_initializer(), models.on_cards(runs.SMALL)
        if swap:
            mtflms.rewrite([add, loss], swap, session_config=config)
        with tf.Session(config=config) as session:
            softgpu.reset()
            for fetches in [initializer, *[clear, [add, loss], [add, loss], apply, average] * 2]:
                session.run(fetches)
            peak_bytes = runs.counters(runs.SMALL)[0]["peak_bytes"]
            return np.array([session.run(own) for own in tf.global_variables()]), peak_bytes


@child.cases([f"{kind}, {layers} layers" for kind in KINDS for layers in (9, 14)])
def accumulated(name):
    kind, layers = name.removesuffix(" layers").split(", ")
    stock, _ = _accumulated(kind, int(layers), None)
    ours, peak_bytes = _accumulated(kind, int(layers), mtflms.SwapConfig(budget=24 * MIB))
    np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-8)
    return peak_bytes


def test_training_in_several_runs_gives_stocks_variables_within_the_budget(accumulated):
    assert accumulated <= 24 * MIB
