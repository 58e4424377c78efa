"""Loads converted folders. The real Mesh TF and BERT graphs set global state, so those run in a child."""

import sys
import types

from mtflms import compat


def variables(folder):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def t5_logits(folders, inputs, targets):
    """Builds each model from its operative config alone, and restores every variable, the optimizer's too."""
    compat.install()
    import gin
    import mesh_tensorflow as mtf
    import tensorflow.compat.v1 as tf
    from mesh_tensorflow.transformer import utils

    from tests.convert.tiny import PIECES

    results = []
    for folder in folders:
        gin.clear_config()
        gin.parse_config_file(f"{folder}/operative_config.gin")
        with tf.Graph().as_default(), tf.Session() as session:
            graph = mtf.Graph()
            mesh = mtf.Mesh(graph, "mesh")
            model = utils.build_model("bitransformer", PIECES + 100, PIECES + 100, layout_rules="", mesh_shape="")
            ids = [mtf.import_tf_tensor(mesh, tf.constant([x]), f"batch:1,length:{len(x)}") for x in (inputs, targets)]
            logits, loss = model.call_simple(*ids, True, mode="eval", variable_dtype=utils.get_variable_dtype())
            gradients = mtf.gradients([loss], [variable.outputs[0] for variable in graph.trainable_variables])
            mtf.optimize.AdafactorOptimizer().apply_grads(gradients, graph.trainable_variables)
            lowering = mtf.Lowering(graph, {mesh: mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""])})
            tf.train.get_or_create_global_step()
            checkpoint = tf.train.latest_checkpoint(folder)
            assert {name for name, _ in tf.train.list_variables(checkpoint)} == {
                v.op.name for v in tf.global_variables()
            }
            tf.train.Saver().restore(session, checkpoint)
            session.run(lowering.copy_masters_to_slices())
            results.append(session.run(lowering.export_to_tf_tensor(logits))[0])
    return results


def allow_googles_bert():
    compat.install()
    import tensorflow.compat.v1 as tf

    def layer_norm(inputs, begin_norm_axis, begin_params_axis, scope):
        with tf.variable_scope(scope, "LayerNorm"):
            beta, gamma = (tf.get_variable(name, inputs.shape[-1:]) for name in ("beta", "gamma"))
            return tf.nn.batch_normalization(inputs, *tf.nn.moments(inputs, [-1], keep_dims=True), beta, gamma, 1e-12)

    tf.disable_v2_behavior()
    sys.modules["tensorflow.contrib"] = types.SimpleNamespace(layers=types.SimpleNamespace(layer_norm=layer_norm))


def bert_log_probabilities(folder, ids, token_types):
    """Builds Google's pre-training model, and restores every variable."""
    allow_googles_bert()
    import tensorflow.compat.v1 as tf
    from bert import modeling, run_pretraining

    config = modeling.BertConfig.from_json_file(f"{folder}/bert_config.json")
    model = modeling.BertModel(config, False, tf.constant([ids]), token_type_ids=tf.constant([token_types]))
    _, _, words = run_pretraining.get_masked_lm_output(
        config, model.get_sequence_output(), model.get_embedding_table(), [list(range(len(ids)))], ids, [1.0] * len(ids)
    )
    _, _, sentence = run_pretraining.get_next_sentence_output(config, model.get_pooled_output(), [0])
    with tf.Session() as session:
        tf.train.Saver().restore(session, f"{folder}/bert_model.ckpt")
        return session.run([words, sentence])
