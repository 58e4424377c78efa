"""A one-layer Mesh TF transformer whose step needs nearly twice the budget, trained in a plain Session."""

import functools

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

import mtflms
from benchmarks import workloads
from benchmarks.trial import make_reference
from mtflms import softgpu
from tests.graph import models, runs

TINY = workloads.Workload(layers=1, d_model=32, d_ff=256, d_kv=8, vocabulary=256, batch=8, inputs=96, targets=96)


@functools.cache
def built(workload, version):
    """Also names the train op, the loss, and the two ops that set the variables. Importing beats building again."""
    mtflms.compat.install()
    with models.behaviour(version), tf.Graph().as_default() as graph:
        tf.train.get_or_create_global_step()
        with tf.device("/cpu:0"):
            features = tf.data.make_one_shot_iterator(workloads.input_fn(workload)()).get_next()
        spec = workloads.model_fn(workload, "run")(features, None, "train")
        to_slices = spec.training_chief_hooks[0]._lowering.copy_masters_to_slices()
        names = [item.name for item in (spec.train_op, spec.loss, tf.global_variables_initializer(), to_slices)]
    return graph, graph.as_graph_def(add_shapes=True), names


def imported(graph_def):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def train(graph, names, cards, swap=None, link_mbps=0, regroups=True):
    train_op, loss, *setting_up = map(graph.as_graph_element, names)
    config = models.on_cards(cards)
    if not regroups:
        config.graph_options.rewrite_options.arithmetic_optimization = RewriterConfig.OFF

    def run():
        if swap:
            mtflms.rewrite([train_op, loss], swap, session_config=config)
        else:
            make_reference(train_op)
        with tf.Session(graph=graph, config=config) as session:
            for op in setting_up:
                session.run(op)
            softgpu.reset()
            softgpu.set_link_speed(link_mbps)
            return [float(session.run([train_op, loss])[1]) for _ in range(runs.STEPS)]

    try:
        return models.measured(cards, run)
    finally:
        softgpu.set_link_speed(0)
