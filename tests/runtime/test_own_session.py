"""A Session that runs on a graph of our own: whatever works in stock works, and the user's graph never changes."""

import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.frontends import sessions
from mtflms.runtime import own_session
from mtflms.runtime.job import Job
from mtflms.runtime.process import PROCESS
from tests import processes
from tests.graph import models
from tests.graph.child import Child, refusal

child = Child("256MiB")
SWAP = mtflms.SwapConfig("10MiB", link_bandwidth="100MB/s")


class Program:
    def __init__(self):
        self.points, self.hidden = tf.placeholder(tf.float32, [models.BATCH, 8], "points"), None
        self.scale = tf.placeholder_with_default(1.0, [], "scale")
        self.loss, self.outputs = models.network(self.points, middle=self._middle)
        optimizer = tf.train.MomentumOptimizer(0.01, 0.9)
        self.gradients = optimizer.compute_gradients(self.loss)
        self.train_op = optimizer.apply_gradients(self.gradients, tf.train.get_or_create_global_step())
        self.feed = {self.points: models.POINTS[0]}

    def _middle(self, x):
        self.hidden = tf.exp(0.1 * x * self.scale) - 1
        return self.hidden


def activation_with_the_step(session, own):
    return session.run([own.train_op, own.hidden], own.feed)[1][:2]


def activation_that_is_fed(session, own):
    return session.run([own.train_op, own.loss], own.feed | {own.hidden: np.ones(own.hidden.shape, "f")})[1]


def default_that_is_fed(session, own):
    return session.run([own.train_op, own.loss], own.feed | {own.scale: 0.5})[1]


def weight_that_is_fed(session, own):
    read = next(op for op in session.graph.get_operations() if op.name == "last/MatMul").inputs[1]
    return session.run(own.loss, own.feed | {read: np.ones(read.shape, "f")})


def lone_gradient(session, own):
    return session.run(own.gradients[0][0], own.feed)[0]


def by_name_and_nested(session, own):
    found = session.run({"a": (own.loss.name, [own.train_op.name]), "b": own.loss}, {"points:0": models.POINTS[1]})
    return [found["a"][0], found["b"]]


def op_that_is_made_later(session, own):
    return session.run(tf.reduce_max(own.outputs) + tf.reduce_sum(tf.trainable_variables()[0]), own.feed)


def feed_that_is_not_needed(session, own):
    return session.run(tf.train.get_global_step(), own.feed)


def callables(session, own):
    with_feeds, without = (
        session.make_callable(own.loss, [own.points]),
        session.make_callable(tf.trainable_variables()[0]),
    )
    return [with_feeds(models.POINTS[2]), without().sum()]


def partial_run(session, own):
    a, b = tf.placeholder(tf.float32, []), tf.placeholder(tf.float32, [])
    first = a + tf.reduce_sum(tf.trainable_variables()[0])
    handle = session.partial_run_setup([first, second := first * b], [a, b])
    found = [session.partial_run(handle, first, {a: 1}), session.partial_run(handle, second, {b: 2})]
    with pytest.raises(tf.errors.InvalidArgumentError):
        session.partial_run(session.partial_run_setup(second, [a, b]), second, {a: 1})
    return found


def tensor_handle(session, own):
    handle = session.run(tf.get_session_handle(tf.range(3.0)))
    holder, tensor = tf.get_session_tensor(handle.handle, tf.float32)
    return session.run(2 * tensor, {holder: handle.handle})


def sparse_and_strings(session, own):
    sparse, words = tf.sparse_placeholder(tf.float32), tf.placeholder(tf.string, [None])
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 2.0]), 0.0)
    session.run(table.initializer)
    fed = {sparse: ([[0], [2]], [1.0, 2.0], [3]), words: ["b", "c", "a"]}
    return session.run(tf.sparse.to_dense(sparse) + table.lookup(words), fed)


def queue_and_threads(session, own):
    queue, value = tf.FIFOQueue(1, tf.float32, []), tf.placeholder(tf.float32, [])
    put, take = queue.enqueue(value), queue.dequeue()
    filler = threading.Thread(target=lambda: [session.run(put, {value: n}) for n in range(4)])
    filler.start()
    return [session.run(take) for _ in range(4)]


def initializer_run_twice(session, own):
    """A seeded op goes on with its sequence in each run that has it."""
    weight = tf.trainable_variables()[0]
    session.run(weight.initializer)
    return session.run(weight)[0]


def value_is_not_changed_by_later_steps(session, own):
    values = session.run(tf.global_variables())
    session.run(own.train_op, own.feed)
    return [value.sum() for value in values]


def empty_and_misshapen_feeds(session, own):
    past, new = tf.placeholder(tf.float32, [None, None]), tf.placeholder(tf.float32, [None, 8])
    total = tf.reduce_sum(tf.concat([past, new], 0) @ tf.trainable_variables()[0])
    with pytest.raises(tf.errors.InvalidArgumentError):
        session.run(total, {past: np.ones((1, 3)), new: np.ones((1, 8))})
    return [session.run(total, {past: np.ones((rows, 8)), new: np.ones((1, 8))}) for rows in (0, 5, 0)]


def errors(session, own):
    checked = tf.check_numerics(tf.reduce_sum(own.points) / 0, "no number", name="checked")
    with pytest.raises(tf.errors.InvalidArgumentError, match="must feed a value for placeholder tensor 'points'"):
        session.run(checked)
    with pytest.raises(tf.errors.InvalidArgumentError, match="no number") as raised:
        session.run(checked, own.feed)
    assert raised.value.op is checked.op
    return []


def trace(session, own):
    metadata = tf.RunMetadata()
    session.run([own.train_op, own.loss], own.feed, tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), metadata)
    return "last/MatMul" in {node.node_name for device in metadata.step_stats.dev_stats for node in device.node_stats}


USES = {
    use.__name__: use
    for use in (
        *(activation_with_the_step, activation_that_is_fed, default_that_is_fed, weight_that_is_fed, lone_gradient),
        *(by_name_and_nested, op_that_is_made_later, feed_that_is_not_needed, callables, partial_run, tensor_handle),
        *(sparse_and_strings, queue_and_threads, initializer_run_twice, value_is_not_changed_by_later_steps),
        *(empty_and_misshapen_feeds, errors, trace),
    )
}


def _used(use, swap):
    """What the use gives between two steps, and each variable's sum afterwards."""
    config = models.on_cards("0")
    with models.behaviour(1), tf.Graph().as_default():
        own, initializer = Program(), tf.global_variables_initializer()
        if swap:
            assert mtflms.rewrite([own.train_op, own.loss], swap, session_config=config).action == "rewritten"
        with tf.Session(config=config) as session:
            session.run(initializer)
            session.run([own.train_op, own.loss], own.feed)
            found = np.ravel(USES[use](session, own)).tolist()
            loss = session.run([own.train_op, own.loss], own.feed)[1]
            return [*found, float(loss), *(float(value.sum()) for value in session.run(tf.global_variables()))]


@child.cases(USES)
def used(use):
    return _used(use, None), _used(use, SWAP)


def test_what_works_in_stock_gives_the_same(used):
    stock, ours = used
    assert ours == pytest.approx(stock, rel=1e-4, abs=1e-5)


def _wide(points):
    """Its 12 MiB of weights and slots cannot all stay on the card."""
    x = points[:8]
    for layer in range(6):
        x = tf.tanh(models.dense(x, 512, f"layer_{layer}"))
    return tf.reduce_mean(tf.square(tf.identity(x, "outputs") - 1))


@child.cases(["rewrite", "hook"])
def saved(way):
    config = models.on_cards("0")
    with models.behaviour(1), tf.Graph().as_default() as graph:
        points = tf.placeholder(tf.float32, [models.BATCH, 8], "points")
        loss = _wide(points)
        fetches, scaffold = [models.minimize(loss), loss], tf.train.Scaffold().finalize()
        before = graph.as_graph_def()
        graph._unsafe_unfinalize()
        if way == "rewrite":
            mtflms.rewrite(fetches, SWAP, session_config=config)
        hooks = [mtflms.SwapHook(SWAP, fetches)] * (way == "hook")
        with tf.train.SingularMonitoredSession(hooks, scaffold, config=config) as monitored:
            session = monitored.raw_session()
            session.run(fetches, {points: models.POINTS[0]})
            outputs = session.run("outputs:0", {points: models.POINTS[0]})
            path = scaffold.saver.save(session, "./model")
            is_same = graph.as_graph_def() == before == session.graph_def
        host_state_bytes = Job.of(graph).declared.report.value.devices[0].host_state_bytes
    on_a_cpu = processes.call(_loaded, path, env={"LD_PRELOAD": None}, cwd=".")
    return {"is_same": is_same, "host_state": host_state_bytes, "outputs": outputs[0, :4], "on_a_cpu": on_a_cpu}


def _loaded(path):
    with tf.Graph().as_default(), tf.Session() as session:
        assert not tf.config.list_physical_devices("GPU")
        tf.train.import_meta_graph(f"{path}.meta").restore(session, path)
        return session.run("outputs:0", {"points:0": models.POINTS[0]})[0, :4]


def test_the_users_graph_is_the_same_after_training_even_with_state_on_the_host(saved):
    assert saved["is_same"]
    assert saved["host_state"] > 0


def test_the_meta_graph_runs_with_no_card(saved):
    assert saved["on_a_cpu"] == pytest.approx(saved["outputs"], rel=1e-4)


@child.case
def evaluated():
    plans = []
    with PROCESS.announcing_to(lambda question: plans.append(question.model.mode)):
        model = mtflms.wrap_estimator(models.estimator("run", "0"), SWAP)
        model.train(models.batches, steps=1)
        model.evaluate(models.batches, steps=2)
        next(model.predict(models.batches))
    return plans


def test_an_estimator_plans_again_only_for_a_large_summary(evaluated):
    assert evaluated == ["train", "train", "eval", "infer"]


def _count_before_each_batch(swap):
    """Three steps, and what the session says of its graph. Nothing shows the size of a batch before it is taken."""
    with tf.Graph().as_default() as graph:
        job = Job.of(graph)
        job.swaps, job.swap = True, swap
        rows = tf.data.Dataset.from_generator(lambda: iter(np.ones((9, 2, 8), "f")), tf.float32, (None, 8))
        iterator, count = tf.data.make_one_shot_iterator(rows), tf.Variable(0)
        with tf.control_dependencies([count.assign_add(1)]):
            step = models.dense(iterator.get_next(), 8, "layer")
        with tf.Session(config=models.on_cards("0")) as session:
            session.run(tf.global_variables_initializer())
            for _ in range(3):
                session.run(step)
            return session.run(count), session._mtflms_runs.own is None


@child.case
def counted():
    sessions.install()
    given, off = mtflms.SwapConfig(shapes={"IteratorGetNext": [2, 8]}), mtflms.SwapConfig(enabled=False)
    return refusal(_count_before_each_batch, SWAP), _count_before_each_batch(given), _count_before_each_batch(off)


def test_what_a_batch_waits_for_is_never_done_twice(counted):
    without_shapes, (with_shapes, _), _ = counted
    assert without_shapes["code"] == "unknown_shape"
    assert with_shapes == 3


def test_with_swapping_off_the_session_is_stocks(counted):
    assert counted[2] == [3, True]


@child.case
def profiled():
    """How many executors have been built after each of four runs that all ask for their partition graphs."""
    built, counts, config = [], [], models.on_cards("0")
    make = own_session._Executors
    with pytest.MonkeyPatch.context() as patch, models.behaviour(1), tf.Graph().as_default():
        fetches, initializer = models.mlp(), tf.global_variables_initializer()
        mtflms.rewrite(fetches, SWAP, session_config=config)
        with tf.Session(config=config) as session:
            session.run(initializer)
            patch.setattr(own_session, "_Executors", lambda *args: built.append(1) or make(*args))
            for _ in range(4):
                session.run(fetches, None, tf.RunOptions(output_partition_graphs=True), tf.RunMetadata())
                counts.append(len(built))
    return counts


def test_a_run_that_is_repeated_builds_its_executors_once(profiled):
    assert profiled == [2, 2, 2, 2]  # The other starts the counters of its dropout.
