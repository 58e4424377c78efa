"""Models whose weights, slots and gradients do not fit: they live on the host, and are updated on the card."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from benchmarks import workloads
from benchmarks.trial import make_reference
from benchmarks.workloads import Workload
from mtflms import softgpu
from mtflms.units import MIB
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child(runs.CARDS)
mesh_child = Child("16MiB,16MiB,256MiB,256MiB")
WIDTH, LAYERS, MICROBATCHES = 512, 18, 2  # The weights alone take 18 MiB.
OPTIMIZERS = {"Adam": lambda: tf.train.AdamOptimizer(1e-3), "momentum": lambda: tf.train.MomentumOptimizer(0.01, 0.9)}
# The optimizer, the version of TensorFlow's behaviour, and whether gradients are accumulated in a loop.
FORMS = {
    "fused Adam on ref variables": ("Adam", 1, False),
    "fused Adam on resource variables": ("Adam", 2, False),
    "a loop of frames": ("momentum", 1, True),
    "a functional loop": ("momentum", 2, True),
}


def _wide_model(optimizer, loops):
    """Its first weight is tied to its last, and its gradients are clipped by their global norm."""
    points = tf.constant(np.random.default_rng(0).normal(size=(MICROBATCHES, 16, WIDTH)).astype(np.float32))
    weights = [
        tf.get_variable(f"w{n}", [WIDTH, WIDTH], initializer=tf.glorot_uniform_initializer(n)) for n in range(LAYERS)
    ]

    def loss_of(x):
        for weight in weights:
            x += 0.1 * tf.tanh(x @ weight)
        return tf.reduce_mean((x @ tf.transpose(weights[0])) ** 2)

    def accumulate(n, total, *sums):
        loss = loss_of(tf.gather(points, n))
        return n + 1, total + loss, *(own + new for own, new in zip(sums, tf.gradients(loss, weights), strict=True))

    if loops:
        start = [0, 0.0, *(tf.zeros([WIDTH, WIDTH]) for _ in weights)]
        _, loss, *gradients = tf.while_loop(lambda n, *_: n < MICROBATCHES, accumulate, start, parallel_iterations=1)
    else:
        loss = loss_of(points[0])
        gradients = tf.gradients(loss, weights)
    clipped, _ = tf.clip_by_global_norm(gradients, 1.0)
    step = tf.train.get_or_create_global_step()
    return [OPTIMIZERS[optimizer]().apply_gradients(zip(clipped, weights, strict=True), step), loss]


def _train(form, swap, save_to, restore_from=None):
    """Initializing, saving and restoring are measured with the steps."""
    optimizer, version, loops = FORMS[form]
    cards = runs.SMALL if swap else runs.LARGE

    def run():
        with models.behaviour(version), tf.Graph().as_default():
            fetches, initializer, saver = (
                _wide_model(optimizer, loops),
                tf.global_variables_initializer(),
                tf.train.Saver(),
            )
            if swap:
                mtflms.rewrite(fetches, swap, session_config=models.on_cards(cards))
            with tf.Session(config=models.on_cards(cards)) as session:
                session.run(initializer)
                if restore_from:
                    saver.restore(session, restore_from)
                losses = [float(session.run(fetches)[1]) for _ in range(3)]
                saver.save(session, save_to, write_meta_graph=False)
                return losses

    return models.measured(cards, run)


@child.cases(FORMS)
def pair(form):
    """Each side trains, and then goes on from the other's checkpoint."""
    first = _train(form, None, "./stock"), _train(form, mtflms.SwapConfig(), "./ours")
    if form != "fused Adam on ref variables":
        return {"stock": first[0], "ours": first[1]}
    stock, ours = _train(form, None, "./x", "./ours"), _train(form, mtflms.SwapConfig(), "./y", "./stock")
    for later, earlier in zip((stock, ours), first, strict=True):
        later["results"] += earlier["results"]
    return {"stock": stock, "ours": ours}


class TestStateOnTheHost(runs.FitsAndAgrees):
    def test_more_than_the_card_holds_lives_on_the_host(self, pair):
        assert pair["ours"]["report"]["devices"][0]["host_state_bytes"] > runs.BUDGET_BYTES

    def test_the_state_is_pinned_and_the_host_holds_about_what_was_planned(self, pair):
        device, pinned_bytes = pair["ours"]["report"]["devices"][0], pair["ours"]["cards"][0]["pinned_host_peak_bytes"]
        assert device["host_state_bytes"] <= pinned_bytes
        assert 0.7 <= pinned_bytes / device["host_peak_bytes"] <= 1.3

    def test_the_card_does_the_arithmetic(self, pair):
        assert pair["ours"]["report"]["placement"]["gpu_flop_share"] > 0.999


@child.cases((1, 2))
def initializing(version):
    """The card's peak while 24 MiB of the host's variables get their first values, over a slow link."""
    config = models.on_cards(runs.SMALL)
    with models.behaviour(version), tf.Graph().as_default():
        fetches = models.mlp()
        for number in range(24):
            value = 0.1 * tf.random.normal([WIDTH, WIDTH], seed=number)
            with tf.device("/cpu:0"):
                tf.Variable(value)
        initializer = tf.global_variables_initializer()
        mtflms.rewrite(fetches, mtflms.SwapConfig(), session_config=config)
        with tf.Session(config=config) as session:
            softgpu.reset()
            softgpu.set_link_speed(20)
            try:
                session.run(initializer)
            finally:
                softgpu.set_link_speed(0)
            return softgpu.stats(0).peak_bytes


def test_first_values_of_the_hosts_variables_do_not_pile_up_on_the_card(initializing):
    assert initializing < 4 * MIB


@child.case
def refusals():
    build = lambda: _wide_model("Adam", False)  # noqa: E731
    short = refusal(models.train, build, mtflms.SwapConfig(host_budget="32MiB"))
    needed = short["fix"].split("'")[1]
    return {
        "no offload": refusal(models.train, build, mtflms.SwapConfig(offload_state=False)),
        "short host": short,
        "with the host that it asks for": models.train(build, mtflms.SwapConfig(host_budget=needed))["results"],
    }


def test_without_offloading_the_state_is_named_as_the_cause(refusals):
    error = refusals["no offload"]
    assert error["type"] == "DoesNotFitError"
    assert "54.0 MiB of variables" in error["message"]
    assert "SwapConfig.offload_state=True" in error["fix"]


def test_a_short_host_is_refused_with_a_budget_that_works(refusals):
    assert (refusals["short host"]["type"], refusals["short host"]["code"]) == ("DoesNotFitError", "host_does_not_fit")
    assert len(refusals["with the host that it asks for"]) == runs.STEPS


@child.case
def host_use():
    """The planner is told that the link is very fast, so that it would rather swap."""
    swaps = [mtflms.SwapConfig(host_budget=size, link_bandwidth="1000GB/s") for size in ("1GiB", "7MiB")]
    return [models.train(models.mlp, swap)["report"]["devices"][0] for swap in swaps]


def test_a_short_host_makes_it_recompute_more(host_use):
    roomy, short = host_use
    assert short["host_peak_bytes"] <= 6 * MIB < roomy["host_peak_bytes"]
    assert short["recomputed_bytes"] > roomy["recomputed_bytes"]


WIDE = Workload(layers=1, d_model=384, d_ff=1024, heads=6, vocabulary=512, batch=4, inputs=16, targets=16)
TRANSFORMERS = {
    "Adafactor in a loop": WIDE.but(microbatches=2, dropout=0.0),
    "Adam on two cards": WIDE.but(adam=True, mesh="model:2", dropout=0.0),
}


class _Initializing(tf.train.SessionRunHook):
    """Once training is over, notes on which devices the initializers draw their random numbers."""

    def end(self, session):
        metadata, options = tf.RunMetadata(), tf.RunOptions(output_partition_graphs=True)
        session.run(session.graph.get_collection(tf.GraphKeys.INIT_OP), options=options, run_metadata=metadata)
        nodes = [node for graph in metadata.partition_graphs for node in graph.node]
        self.devices = sorted({node.device[-5:] for node in nodes if "Normal" in node.op})


@mesh_child.cases(TRANSFORMERS)
def transformer(form):
    """Trains through an Estimator, with Mesh TF's own restoring and saving."""
    workload = TRANSFORMERS[form]

    def run(folder, cards, wrap):
        cards = ",".join(cards[: workload.cards])
        config = models.run_config(folder, cards)

        def model_fn(features, mode):
            spec = workloads.model_fn(workload, folder)(features, None, mode)
            if folder == "stock":
                make_reference(spec.train_op)
            return spec

        estimator = wrap(tf.estimator.Estimator(model_fn, config=config))
        hooks = losses, initializing = models.Losses(), _Initializing()
        with models.behaviour(1):
            trained = models.measured(cards, lambda: estimator.train(workloads.input_fn(workload), hooks, 3) and 0)
        waits = softgpu.stats(int(cards[0])).memory_wait_ns
        return trained | {"results": losses.values, "waits": waits, "initializers": initializing.devices}

    return {"stock": run("stock", "23", lambda estimator: estimator), "ours": run("ours", "01", mtflms.wrap_estimator)}


def test_mesh_tf_streams_its_slices(transformer):
    stock, ours = transformer["stock"], transformer["ours"]
    assert ours["results"] == pytest.approx(stock["results"], rel=1e-4)
    assert min(card["peak_bytes"] for card in stock["cards"]) > runs.BUDGET_BYTES
    assert all(device["host_state_bytes"] for device in ours["report"]["devices"])
    assert (ours["waits"], runs.alarms(ours["report"])) == (0, [])


def test_its_masters_are_still_initialized_on_the_host(transformer):
    assert transformer["ours"]["initializers"] == transformer["stock"]["initializers"] == ["CPU:0"]


@child.case
def predictions():
    def predict(cards, swap):
        with tf.Graph().as_default():
            loss, initializer = _wide_model("Adam", False)[1], tf.global_variables_initializer()
            report = mtflms.rewrite(loss, swap, session_config=models.on_cards(cards)) if swap else None
            with tf.Session(config=models.on_cards(cards)) as session:
                session.run(initializer)
                return [float(session.run(loss)), report and report.devices[0].host_state_bytes]

    return predict(runs.LARGE, None), predict(runs.SMALL, mtflms.SwapConfig())


def test_a_step_that_only_reads_streams_too(predictions):
    (expected, _), (value, host_state_bytes) = predictions
    assert value == pytest.approx(expected, rel=1e-5)
    assert host_state_bytes > runs.BUDGET_BYTES
