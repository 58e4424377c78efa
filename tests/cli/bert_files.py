"""A tiny BERT's config, vocabulary and data, in the forms that its programs read."""

import json
import random

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "who", "on", "mat", "."]
LENGTH, WIDTH, MASKED = 128, 32, 4


def write(folder):
    """Writes bert_config.json, vocab.txt and squad.json."""
    config = {"vocab_size": 16, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
    config |= {"intermediate_size": 64, "max_position_embeddings": LENGTH, "type_vocab_size": 2}
    (folder / "bert_config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "?"]) + "\n")
    answers = [{"text": "cat", "answer_start": 4}]
    questions = [{"id": str(number), "question": "who sat ?", "answers": answers} for number in range(19)]
    paragraph = {"context": "the cat sat on a mat .", "qas": questions}
    (folder / "squad.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))


def write_pretraining_records(path):
    """This imports TensorFlow."""
    import tensorflow as tf

    chance = random.Random(0)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number in range(32):
            integers = {
                "input_ids": chance.choices(range(5, 15), k=LENGTH),
                "input_mask": [1] * LENGTH,
                "segment_ids": [0] * LENGTH,
                "masked_lm_positions": chance.sample(range(LENGTH), MASKED),
                "masked_lm_ids": chance.choices(range(5, 15), k=MASKED),
                "next_sentence_labels": [number % 2],
            }
            example = tf.train.Example()
            for name, values in integers.items():
                example.features.feature[name].int64_list.value.extend(values)
            example.features.feature["masked_lm_weights"].float_list.value.extend([1.0] * MASKED)
            writer.write(example.SerializeToString())


def assert_swapped(model_dir, cards=1):
    """The training step ran on each card, within a budget that stock would have passed."""
    report = json.loads((model_dir / "mtflms" / "report.json").read_text())
    assert report["placement"]["verdict"] == "ok"
    assert len(report["devices"]) == cards
    for device in report["devices"]:
        assert 0 < device["measured_peak_bytes"] <= device["budget_bytes"] < device["unswapped_peak_bytes"]
    return report
