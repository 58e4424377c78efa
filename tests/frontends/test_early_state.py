"""Keras, functions and Sessions whose variables do not fit the card, and `tf.distribute`'s strategies.

Stock's run comes first, on the large cards. Then mtflms is switched on, and the same code runs on the small ones.
"""

import functools
import gc

import numpy as np
import tensorflow as tf

import mtflms
from mtflms import softgpu
from mtflms.runtime import journal
from mtflms.units import MIB
from tests.graph import runs
from tests.graph.child import Child

child = Child("16MiB,256MiB,16MiB,256MiB", env={"TF_ENABLE_ONEDNN_OPTS": "0"})
SMALL, LARGE = (0, 2), (1, 3)
WIDTH, LAYERS = 512, 10  # With Adam, 30 MiB of state.
ROWS = np.random.default_rng(0).normal(size=(38, WIDTH)).astype("f")
layers, v1 = tf.keras.layers, tf.compat.v1


def _adam():
    return tf.keras.optimizers.Adam(0.01, epsilon=0.01, jit_compile=False)


def _dense(width=WIDTH, count=LAYERS, **options):
    return tf.keras.Sequential(
        [tf.keras.Input([width]), *(layers.Dense(width, "tanh", **options) for _ in range(count))]
    )


def _fit(model, x=ROWS, y=ROWS, batch_size=16):
    losses = model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0).history["loss"]
    return [np.array(losses), *model.get_weights()]


def _saved(cards):
    """What is saved is read again by stock, on the CPU."""
    model = _dense()
    model.compile(_adam(), "mse")
    results = _fit(model)
    model.save_weights("weights.h5")
    path = tf.train.Checkpoint(model=model).write("checkpoint")
    tf.saved_model.save(model, "saved")
    model.load_weights("weights.h5")
    tf.train.Checkpoint(model=model).read(path)
    results += _fit(model)
    reader = tf.train.load_checkpoint(path)
    results += [reader.get_tensor(name) for name in sorted(reader.get_variable_to_shape_map()) if "VALUE" in name]
    with tf.device("/cpu:0"):
        return [*results, *(own.numpy() for own in tf.saved_model.load("saved").variables)]


def _loss_scaled(cards):
    """The update is in a branch. Its products stay float32, which a software card is far faster at."""
    model = _dense()
    model.compile(tf.keras.mixed_precision.LossScaleOptimizer(_adam()), "mse")
    return _fit(model)


def _table(cards):
    """It is larger than the card."""
    model = tf.keras.Sequential([layers.Embedding(10_000, WIDTH), layers.GlobalAveragePooling1D(), layers.Dense(WIDTH)])
    model.compile(_adam(), "mse")
    return _fit(model, np.arange(38 * 5).reshape(38, 5) * 50)


def _several_steps(cards):
    model = _dense(count=6)
    model.compile(_adam(), "mse", steps_per_execution=2)
    results = [model.predict(ROWS, 8, verbose=0), np.array(model.evaluate(ROWS, ROWS, 8, verbose=0)), *_fit(model)]
    whole = tf.data.Dataset.from_tensor_slices((ROWS, ROWS)).batch(8, drop_remainder=True)
    return results + _fit(model, whole, None, None)


def _recurrent(cards):
    model = tf.keras.Sequential([tf.keras.Input([48, 4]), layers.LSTM(64), layers.Dense(1)])
    model.compile("sgd", "mse")
    return _fit(model, np.resize(ROWS, [500, 48, 4]), np.ones([500, 1]), 256)


def _two_functions(cards):
    """One makes the sums of gradients and adds to them, and the other, which runs no model, applies them."""
    model, optimizer, sums = _dense(count=6), _adam(), []

    @tf.function
    def add(x):
        if not sums:
            sums.extend(tf.Variable(tf.zeros_like(own)) for own in model.weights)
        for own, new in zip(sums, tf.gradients(tf.reduce_mean((model(x) - x) ** 2), model.weights), strict=True):
            own.assign_add(new)

    apply = tf.function(lambda: optimizer.apply_gradients(zip(sums, model.weights, strict=True)))
    for _ in range(2):
        add(ROWS)
        apply()
    return model.get_weights()


def _seeded_and_eager(cards):
    """Its first values share one seed. Its gradients come from a function, and a fused op applies them eagerly."""
    weights = [tf.Variable(lambda: tf.random.uniform([WIDTH, WIDTH], -0.1, 0.1, seed=3)) for _ in range(6)]
    optimizer = tf.keras.optimizers.legacy.Adam(0.01, epsilon=0.01)

    @tf.function
    def gradient(x):
        for weight in weights:
            x = tf.tanh(x @ weight)
        return tf.gradients(tf.reduce_mean(x**2), weights[0])[0]

    for _ in range(2):
        first = gradient(np.resize(ROWS, [640, WIDTH]))
        optimizer.apply_gradients([(first, own) for own in weights])
    return [own.numpy() for own in weights]


def _built_in_a_trace(cards):
    """The card has no room for all the first values at once, nor for the arithmetic on the seeded one."""
    made = [layers.Dense(width, "tanh") for width in (1024, WIDTH) * 4]
    made.append(layers.Dense(2560, kernel_initializer=lambda shape, dtype: tf.random.uniform(shape, -0.1, 0.1, seed=3)))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(functools.reduce(lambda x, layer: layer(x), made, x) ** 2)
        weights = tape.watched_variables()
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)
        return loss

    return [np.array([step(ROWS) for _ in range(2)]), *(layer.kernel.numpy() for layer in made)]


def _odd_inputs(cards):
    """Text, ragged numbers, and labels of unknown rank."""
    text, ragged = tf.keras.Input([], dtype=tf.string), tf.keras.Input([None], dtype=tf.int32, ragged=True)
    words = layers.Embedding(9, WIDTH)(layers.TextVectorization(vocabulary=list("abc"))(text))
    x = tf.reduce_mean(words, 1) + tf.reduce_mean(layers.Embedding(9, WIDTH)(ragged), 1)
    model = tf.keras.Model([text, ragged], _dense(count=6)(x))
    model.compile(_adam(), "mse")
    inputs = (["a b", "c", "b b a", "a"] * 2, tf.ragged.constant([[1], [2, 3], [4, 5, 6], [7]] * 2))
    batches = tf.data.Dataset.from_tensor_slices((inputs, ROWS[:8])).batch(4)
    return _fit(model, batches.map(lambda x, y: (x, tf.numpy_function(np.sin, [y], tf.float32))), None, None)


def _fused_and_large(cards):
    """Its weights stay on the card, which has no room for their slots during an update."""
    model = _dense(960, count=2)
    model.compile(tf.keras.optimizers.legacy.Adam(0.01, epsilon=0.01), "mse")
    return _fit(model, rows := np.resize(ROWS, [38, 960]), rows)


def _session(cards):
    """One run sums gradients, and another, which runs no model, applies them."""
    with tf.Graph().as_default(), tf.device(f"/gpu:{cards[0]}"):
        x = rows = v1.placeholder(tf.float32, [None, WIDTH])
        for n in range(LAYERS):
            x = tf.tanh(x @ v1.get_variable(f"w{n}", [WIDTH, WIDTH], initializer=v1.glorot_uniform_initializer(n)))
        weights, optimizer = v1.trainable_variables(), v1.train.AdamOptimizer(0.01, epsilon=0.01)
        sums = [v1.Variable(tf.zeros(own.shape), trainable=False) for own in weights]
        gradients = tf.gradients(tf.reduce_mean((x - rows) ** 2), weights)
        add = tf.group([own.assign_add(new) for own, new in zip(sums, gradients, strict=True)])
        apply, saver = optimizer.apply_gradients(zip(sums, weights, strict=True)), v1.train.Saver()
        with v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
            session.run(v1.global_variables_initializer())
            for _ in range(2):
                session.run(add, {rows: ROWS})
                session.run(apply)
                saver.restore(session, saver.save(session, "./session", write_meta_graph=False))
            return session.run(v1.global_variables())


def _averaged_table(cards):
    """The table stays on the card, and the host takes its moving average, which must see the table's update."""
    with tf.Graph().as_default(), tf.device(f"/gpu:{cards[0]}"):
        first = v1.glorot_uniform_initializer(1)
        table, weight = (
            v1.get_variable(f"v{n}", [n, WIDTH], initializer=first, use_resource=False) for n in (1900, 512)
        )
        loss = tf.reduce_sum(tf.tanh(tf.gather(table, tf.range(64)) @ weight))
        with tf.control_dependencies([v1.train.AdamOptimizer(0.01, epsilon=0.01).minimize(loss)]):
            step = v1.train.ExponentialMovingAverage(0.5).apply([table])
        with v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
            for variable in v1.global_variables():  # In one run, stock too may read the table before it has a value.
                session.run(variable.initializer)
            for _ in range(2):
                session.run(step)
            return session.run(v1.global_variables())


def _mirrored(cards):
    """Its gradients are packed into more than a card holds. The last batch leaves one replica with none."""
    strategy = tf.distribute.MirroredStrategy([f"/gpu:{card}" for card in cards])
    with strategy.scope():
        model = _dense()
        model.compile(_adam(), "mse")
    return _fit(model, ROWS[:33], ROWS[:33])


def _one_device(cards):
    with tf.distribute.OneDeviceStrategy(f"/gpu:{cards[0]}").scope():
        model = _dense()
        model.compile(_adam(), "mse")
    return _fit(model)


def _estimator_of(model_fn, folder, batch, **options):
    config = tf.estimator.RunConfig(folder, tf_random_seed=1, **options)
    estimator = model_fn(config)
    rows = np.resize(ROWS, [batch, 64])
    estimator.train(
        lambda: tf.data.Dataset.from_tensor_slices(({"x": rows}, rows[:, :1])).repeat().batch(batch), steps=2
    )
    return [estimator.get_variable_value(name) for name in estimator.get_variable_names() if "OBJECT" not in name]


def _mirrored_estimator(cards):
    def model_fn(features, labels, mode):
        x = features["x"]
        for n in range(12):
            x += tf.tanh(x @ v1.get_variable(f"w{n}", [64, 64], initializer=v1.glorot_uniform_initializer(n)))
        train_op = v1.train.GradientDescentOptimizer(0.01).minimize(
            loss := tf.reduce_mean(x**2), v1.train.get_global_step()
        )
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    adding = tf.distribute.ReductionToOneDevice()  # An Estimator's default is NCCL, which a software card lacks.
    strategy = tf.distribute.MirroredStrategy([f"/gpu:{card}" for card in cards], adding)
    return _estimator_of(
        lambda config: tf.estimator.Estimator(model_fn, config=config),
        f"run{cards[0]}",
        4096,
        train_distribute=strategy,
    )


PROGRAMS = {
    own.__name__: own
    for own in (
        _saved,
        _loss_scaled,
        _table,
        _several_steps,
        _recurrent,
        _two_functions,
        _seeded_and_eager,
        _built_in_a_trace,
        _odd_inputs,
        _fused_and_large,
        _session,
        _averaged_table,
        _mirrored,
        _one_device,
        _mirrored_estimator,
    )
}


def _run(program, cards, swap):
    tf.keras.backend.clear_session()
    tf.keras.utils.set_random_seed(0)
    mtflms.enable(swap)
    gc.collect()
    softgpu.reset()
    with tf.device(f"/gpu:{cards[0]}"):
        results = program(cards)
    return results, softgpu.stats(cards[0])


@child.cases(PROGRAMS)
def both(name):
    stock, stock_card = _run(PROGRAMS[name], LARGE, mtflms.SwapConfig(enabled=False))
    ours, card = _run(PROGRAMS[name], SMALL, mtflms.SwapConfig(link_bandwidth="10GB/s"))
    errors = [np.abs(own - theirs).max() / (np.abs(theirs).max() or 1) for own, theirs in zip(ours, stock, strict=True)]
    return {
        "name": name,
        "error": float(max(errors)),
        "stock": stock_card.peak_bytes,
        "card": card._asdict(),
        "report": runs.summary(journal.latest()),
    }


def test_it_trains_as_in_stock_on_a_card_that_stock_does_not_fit(both):
    assert both["error"] < 1e-5
    assert both["stock"] > 16 * MIB
    assert (both["card"]["memory_wait_ns"], both["report"]["action"]) == (0, "rewritten")


def test_the_card_does_the_work(both):
    assert both["report"]["placement"]["gpu_flop_share"] > 0.99
    assert runs.alarms(both["report"]) == ["update_on_host"] * both["name"].endswith(
        ("_table", "_fused_and_large", "_trace")
    )
