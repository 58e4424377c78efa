"""Host memory: the pinned pool, checkpoints in pieces, and Mesh TF's masters."""

import functools
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.devices import pinned_pool
from mtflms.graph.passes import checkpoints
from mtflms.units import MIB
from tests.graph import models
from tests.graph.child import Child, refusal

pool_child = Child("256MiB")
child = Child("16MiB,16MiB,256MiB,256MiB")


def _tall():
    x = tf.random.uniform([10240, 128])
    for layer in range(16):
        x = tf.tanh(models.dense(x, 128, f"layer_{layer}"))
    loss = tf.reduce_mean(x * x)
    return [models.minimize(loss), loss]


@pool_child.case
def pool():
    swap = mtflms.SwapConfig("62MiB", "64MiB", "10GB/s", recompute=False)
    limited = models.on_cards("0")
    limited.gpu_options.experimental.gpu_host_mem_limit_in_mb = 16
    run = models.train(_tall, swap, cards="0")
    return {
        "held": run["cards"][0]["pinned_host_peak_bytes"],
        "regions": softgpu.stats().pinned_pool_bytes,
        "counted": pinned_pool.as_it_is(None).bytes,
        "limited": refusal(models.train, _tall, mtflms.SwapConfig("30MiB", recompute=False), cards="0", config=limited),
    }


def test_the_pinned_pool_is_as_counted_and_within_the_host_budget(pool):
    assert 32 * MIB < pool["held"] <= pool["regions"] == pool["counted"] <= 64 * MIB


def test_a_limit_on_pinned_memory_is_named(pool):
    assert pool["limited"]["code"] == "host_does_not_fit"
    assert "gpu_host_mem_limit_in_mb" in pool["limited"]["fix"]


def _in_small_pieces(function):
    @functools.wraps(function)
    def run(*args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoints, "_LEAST_PIECE_BYTES", 2 * MIB)
            return function(*args)

    return run


def _values(prefix):
    reader = tf.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def _are_equal(own, other, rtol=0):
    return own.keys() == other.keys() and all(np.allclose(own[name], other[name], rtol, rtol) for name in own)


@child.cases([(1, False), (2, True)])
@_in_small_pieces
def saved(form):
    version, is_sharded = form
    Path("run").mkdir()
    with tf.Graph().as_default(), models.behaviour(version):
        x = tf.random.normal([64, 512], seed=1)
        for layer in range(10):
            x = tf.tanh(models.dense(x, 512, f"layer_{layer}"))
        fetches, config = [models.minimize(loss := tf.reduce_mean(x * x)), loss], models.on_cards("0")
        saver, start = tf.train.Saver(sharded=is_sharded), tf.global_variables_initializer()
        variables = {own.op.name: own for own in tf.global_variables()}
        with_more = tf.train.Saver([*variables.values(), tf.get_variable("later", [512, 512])])
        mtflms.rewrite(fetches, session_config=config)
        with tf.Session(config=config) as session:
            session.run(start)
            session.run(fetches)
            prefix, then = saver.save(session, "run/model", 1), session.run(variables)
            session.run(fetches)
            saver.restore(session, prefix)
            is_restored = _are_equal(session.run(variables), then)
            session.run(fetches)
            now = session.run(variables)
            with pytest.raises(tf.errors.NotFoundError, match="later"):
                with_more.restore(session, prefix)
            is_untouched = _are_equal(session.run(variables), now)
    return {
        "is untouched": is_untouched,
        "files": sorted(path.name for path in Path("run").iterdir()),
        "is saved": _are_equal(_values(prefix), then),
        "is restored": is_restored,
    }


def test_a_checkpoint_in_pieces_is_an_ordinary_one(saved):
    assert saved["is saved"]
    assert saved["is restored"]
    assert sum(".data-" in name for name in saved["files"]) > 5
    assert not [name for name in saved["files"] if "temp" in name]


def test_a_restore_that_lacks_a_key_changes_nothing(saved):
    assert saved["is untouched"]


MESHES = {"stacked, on two cards": ("all:2", True, "float32"), "masters of bfloat16": ("all:1", False, "bfloat16")}


class _Meddler(tf.train.SessionRunHook):
    """Reads a master after each step. In the end it assigns one, which its slices must not follow."""

    def __init__(self):
        self.read, self.pinned_bytes = [], 0

    def begin(self):
        self.master = tf.trainable_variables()[0]
        self.zero = self.master.assign(tf.zeros_like(self.master))

    def after_run(self, run_context, run_values):
        self.read.append(float(np.abs(np.float32(run_context.session.run(self.master))).sum()))
        if len(self.read) == 2:
            run_context.session.run(self.zero.op)


@child.cases(MESHES)
@_in_small_pieces
def mesh(form):
    mtflms.compat.install()
    import mesh_tensorflow as mtf

    shape, stacks, master_dtype = MESHES[form]
    count = int(shape[-1])

    def model_fn(features, mode, config):
        graph, dtype = mtf.Graph(), mtf.VariableDType(tf.as_dtype(master_dtype), tf.float32, tf.float32)
        own, (rows, a, b) = mtf.Mesh(graph, "mesh"), map(mtf.Dimension, ("rows", "a", "b"), (1024, 256, 1024))
        x = mtf.import_tf_tensor(own, tf.tile(features["points"][:1024], [1, 32]), [rows, a])
        for layer in range(12):
            start = tf.random_normal_initializer(0, 0.03, layer + 1)
            weight = mtf.get_variable(own, f"w{layer}", [a, b], dtype, initializer=start)
            x = mtf.tanh(mtf.einsum([x, weight], [rows, a if layer % 2 else b]))
        loss = mtf.reduce_mean(x * x)
        gradients = mtf.gradients([loss], [variable.outputs[0] for variable in graph.trainable_variables])
        updates = mtf.optimize.SgdOptimizer(20.0).apply_grads(gradients, graph.trainable_variables)
        impl = mtf.placement_mesh_impl.PlacementMeshImpl(shape, "b:all", [f"gpu:{card}" for card in range(count)])
        lowering = mtf.Lowering(graph, {own: impl}, autostack=stacks)
        train_op = tf.group(*map(lowering.lowered_operation, updates), tf.train.get_global_step().assign_add(1))
        saver = tf.train.Saver(sharded=True)
        tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
        saving = tf.train.CheckpointSaverHook(
            config.model_dir, save_steps=100, saver=saver, listeners=[mtf.MtfCheckpointSaverListener(lowering)]
        )
        hooks = [mtf.MtfRestoreHook(lowering), saving]
        return tf.estimator.EstimatorSpec(
            mode, None, lowering.export_to_tf_tensor(loss), train_op, training_chief_hooks=hooks
        )

    def run(folder, cards, wrap):
        meddler = _Meddler()
        with models.behaviour(1):
            for hooks in ([], [meddler]):
                estimator = tf.estimator.Estimator(model_fn, config=models.run_config(folder, ",".join(cards[:count])))
                wrap(estimator).train(models.batches, hooks, steps=3)
        return _values(folder), meddler.read

    (stock, _), (ours, read) = run("stock", "23", lambda own: own), run("ours", "01", mtflms.wrap_estimator)
    as_floats = [{name: np.float32(value) for name, value in own.items()} for own in (ours, stock)]
    return {"are equal": _are_equal(*as_floats, 1e-2 if master_dtype == "bfloat16" else 1e-5), "read": read}


def test_checkpoints_of_a_mesh_are_stocks_with_no_masters_between_them(mesh):
    assert mesh["are equal"]


def test_a_master_shows_its_slices_until_it_is_assigned(mesh):
    first, second, third = mesh["read"]
    assert 0 < first != second
    assert third == 0
