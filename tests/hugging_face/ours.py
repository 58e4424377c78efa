"""What the real Mesh TF and BERT graphs make of a model_dir. They set global state, so each runs in a child."""

from mtflms import compat
from tests.convert.graphs import allow_googles_bert


def vocabulary_of(folder):
    from mtflms.frontends.t5.vocabulary import Chooser

    return Chooser(folder, (folder,), None, None, False).choose()


def tokenize(folder, lines):
    compat.install()
    vocabulary = vocabulary_of(folder)
    return [vocabulary.encode(line) for line in lines], vocabulary.encode_tf(lines).to_list()


def run_t5(folder, pairs):
    compat.install()
    import gin
    import mesh_tensorflow as mtf
    import tensorflow.compat.v1 as tf
    from mesh_tensorflow.transformer import utils

    gin.parse_config_file(f"{folder}/operative_config.gin")
    vocabulary = vocabulary_of(folder)
    results = []
    for pair in pairs:
        ids = [[*vocabulary.encode(text), 1] for text in pair]
        with tf.Graph().as_default(), tf.Session() as session:
            mesh = mtf.Mesh(mtf.Graph(), "mesh")
            model = utils.build_model("bitransformer", *[vocabulary.vocab_size] * 2, layout_rules="", mesh_shape="")
            tensors = [mtf.import_tf_tensor(mesh, tf.constant([x]), f"batch:1,length:{len(x)}") for x in ids]
            logits, _ = model.call_simple(*tensors, False, mode="eval", variable_dtype=utils.get_variable_dtype())
            lowering = mtf.Lowering(mesh.graph, {mesh: mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""])})
            tf.train.Saver().restore(session, tf.train.latest_checkpoint(folder))
            session.run(lowering.copy_masters_to_slices())
            results.append({"ids": ids, "logits": session.run(lowering.export_to_tf_tensor(logits))[0]})
    return results


def run_bert(program, folder, pretrained, text):
    allow_googles_bert()
    import importlib

    import tensorflow.compat.v1 as tf
    from bert import modeling, tokenization

    create_model = importlib.import_module(f"bert.{program}").create_model
    tf.flags.FLAGS.mark_as_parsed()
    tokenizer = tokenization.FullTokenizer(f"{pretrained}/vocab.txt")
    ids = tokenizer.convert_tokens_to_ids(["[CLS]", *tokenizer.tokenize(text), "[SEP]"])
    config = modeling.BertConfig.from_json_file(f"{pretrained}/bert_config.json")
    inputs = config, False, tf.constant([ids]), None, None
    logits = create_model(*inputs, False) if program == "run_squad" else create_model(*inputs, [0], 2, False)[2:3]
    with tf.Session() as session:
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(folder))
        return {"ids": ids, "logits": [part[0] for part in session.run(list(logits))]}
