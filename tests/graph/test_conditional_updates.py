"""Updates that lie in a branch, a loop or a call, and that the train op reaches only through groups."""

import tensorflow.compat.v1 as tf

import mtflms
from tests.graph import models, runs
from tests.graph.child import Child
from tests.graph.compared import assert_all_move_as_in_stock, compared

child = Child(runs.CARDS)


def _counted(count):
    with tf.control_dependencies([count.assign_add(1.0)]):
        return tf.constant(1)


HOLDERS = {
    "cond": lambda count, step: tf.cond(step >= 0, lambda: _counted(count), lambda: 0),
    "switch_case": lambda count, step: tf.switch_case(tf.minimum(step, 0), [lambda: _counted(count), lambda: step]),
    "while_loop": lambda count, step: tf.while_loop(lambda n: n < 2, lambda n: n + _counted(count), [0]),
}


@child.cases(HOLDERS)
def grouped(holder):
    def build():
        count = tf.get_variable("count", initializer=0.0, trainable=False)
        step = tf.cast(tf.train.get_or_create_global_step(), tf.int32)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.group(tf.group(HOLDERS[holder](count, step))))
        return models.mlp()

    return compared(build)


def test_an_update_that_only_a_nested_group_waits_for_runs(grouped):
    assert_all_move_as_in_stock(grouped)


@child.case
def batch_norm():
    def middle(x):
        training = tf.placeholder_with_default(True, [])
        return x + tf.layers.batch_normalization(x[:64], training=training, momentum=0.5)[:1]

    def build():
        loss, _ = models.network(models.next_points(), middle=middle)
        with tf.control_dependencies([tf.group(tf.get_collection(tf.GraphKeys.UPDATE_OPS))]):
            return [tf.train.GradientDescentOptimizer(0.02).minimize(loss), loss]

    return compared(build)


def test_batch_normalization_keeps_its_statistics(batch_norm):
    assert "batch_normalization/moving_mean" in batch_norm["moved"]
    assert_all_move_as_in_stock(batch_norm)


def _wide(layer):
    """Its 12 MiB of weights and their state do not fit the card."""
    x = tf.ones([4, 512])
    for n in range(12):
        x = layer(x, tf.get_variable(f"w{n}", [512, 512], initializer=tf.glorot_uniform_initializer(n)))
    return tf.reduce_mean(x**2)


def _dense(x, weight):
    return x + 0.1 * tf.tanh(x @ weight)


@child.case
def averaged():
    def build():
        loss = _wide(_dense)
        with tf.control_dependencies([tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)]):
            return [tf.train.ExponentialMovingAverage(0.5).apply(tf.trainable_variables()[::3]), loss]

    with models.behaviour(1):
        return compared(build)


def test_a_moving_average_sees_the_updated_weights(averaged):
    assert averaged["report"]["devices"][0]["host_state_bytes"] > 12 << 20
    assert_all_move_as_in_stock(averaged)


@child.case
def differentiated_loop():
    """Its weights are all that the loop has on the host, whose part of it must still run in each iteration."""

    def layer(x, weight):
        return tf.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, _dense(x, weight)), (0, x))[1]

    def build():
        loss = _wide(layer)
        return [tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss), loss]

    with models.behaviour(1):
        return compared(build)


def test_a_loop_with_a_gradient_trains_with_its_state_on_the_host(differentiated_loop):
    assert differentiated_loop["report"]["devices"][0]["host_state_bytes"] > 0
    assert_all_move_as_in_stock(differentiated_loop)


def _sums(loss):
    weights = tf.trainable_variables()
    sums = [
        tf.get_variable(f"sum{n}", own.shape, initializer=tf.zeros_initializer(), trainable=False)
        for n, own in enumerate(weights)
    ]
    return weights, sums, tf.gradients(loss, weights)


def _accumulating():
    """Each sum has a writer in either branch, and a third branch reads what they return."""
    (weights, sums, gradients), step = _sums(loss := _wide(_dense)), tf.train.get_or_create_global_step()
    is_first, pairs = tf.equal(step % 2, 0), list(zip(sums, gradients, strict=True))
    totals = tf.cond(is_first, lambda: [a.assign(b) for a, b in pairs], lambda: [a.assign_add(b) for a, b in pairs])
    optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
    update = tf.cond(is_first, tf.no_op, lambda: optimizer.apply_gradients(zip(totals, weights, strict=True)))
    with tf.control_dependencies([update]):
        return [step.assign_add(1), loss]


def _several_writers():
    """Nothing orders the two updates of a weight, and the run asks for each by name."""
    loss, weights = _wide(_dense), tf.trainable_variables()
    gradients = tf.gradients(loss, weights)
    with tf.control_dependencies(gradients):
        return [
            w.assign_sub(rate * g, use_locking=True).op
            for w, g in zip(weights, gradients, strict=True)
            for rate in (0.1, 0.3)
        ]


def _written_in_a_loop():
    weights, sums, gradients = _sums(loss := _wide(_dense))

    def body(n):
        with tf.control_dependencies([own.assign_add(new) for own, new in zip(sums, gradients, strict=True)]):
            return [n + 1]

    with tf.control_dependencies(tf.nest.flatten(tf.while_loop(lambda n: n < 2, body, [0], parallel_iterations=1))):
        return [tf.group([w.assign_sub(0.1 * own.read_value()) for w, own in zip(weights, sums, strict=True)]), loss]


def _looked_up():
    """The table is half as large as the card, and its slots are too."""
    table = tf.get_variable("table", [4096, 512], initializer=tf.glorot_uniform_initializer(0))
    rows = tf.nn.embedding_lookup(table, [7, 99, 7, 4000])
    loss = tf.reduce_mean(
        _dense(rows, tf.get_variable("w", [512, 512], initializer=tf.glorot_uniform_initializer(1))) ** 2
    )
    return [tf.train.AdamOptimizer(0.01, epsilon=1e-4).minimize(loss), loss]


STREAMED = {build.__name__: build for build in (_accumulating, _several_writers, _written_in_a_loop, _looked_up)}


@child.cases([f"{name} {version}" for name in STREAMED for version in (1, 2)])
def streamed(form):
    name, version = form.split()
    with models.behaviour(int(version)):
        return compared(STREAMED[name], mtflms.SwapConfig("10MiB"), steps=4) | {"name": name}


def test_state_streams_through_branches_loops_and_lookups(streamed):
    assert_all_move_as_in_stock(streamed)
    assert streamed["card"]["peak_bytes"] <= 10 << 20 < streamed["stock_peak_bytes"] / 2
    assert runs.alarms(streamed["report"]) == ["update_on_host"] * (streamed["name"] == "_looked_up")


@child.cases([f"{version} {which}" for version in (1, 2) for which in ("update", "increment")])
def counted(form):
    """Nothing orders a conditional update and the step's increment, and one of them waits for the backward pass."""
    version, late = form.split()
    with models.behaviour(int(version)), tf.Graph().as_default():
        loss, step = models.network(models.next_points())[0], tf.train.get_or_create_global_step()
        seen = tf.get_variable("seen", initializer=0.0, trainable=False)
        train_op = tf.train.GradientDescentOptimizer(0.01).minimize(loss, step if late == "increment" else None)
        update = tf.cond(
            loss > 0 if late == "update" else step >= 0,
            lambda: tf.group(seen.assign(tf.cast(step, tf.float32))),
            tf.no_op,
        )
        fetches = [update, train_op, step.assign_add(1) if late == "update" else loss]
        initializer, config = tf.global_variables_initializer(), models.on_cards(runs.SMALL)
        mtflms.rewrite(fetches, mtflms.SwapConfig(), session_config=config)
        with tf.Session(config=config) as session:
            session.run(initializer)
            return late, [float(session.run(fetches) and session.run(seen)) for _ in range(3)]


def test_a_conditional_update_sees_the_count_that_it_does_in_stock(counted):
    late, seen = counted
    assert seen == ([1, 2, 3] if late == "update" else [0, 1, 2])
