"""Fine-tunes DistilBERT with Keras on a card that is smaller than its weights. It needs Transformers 4."""

import sys

import tf_keras as keras
import transformers

import mtflms

NAME = "distilbert/distilbert-base-uncased"  # 255 MiB of weights, and three times that with Adam's slots.
REVIEWS = {"A joy from start to end.": 1, "Dull, and far too long.": 0, "I loved it.": 1, "What a waste.": 0}

mtflms.enable(mtflms.SwapConfig(budget="200MiB"))  # Before the model is made.
keras.utils.set_random_seed(0)
model = transformers.TFAutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(list(REVIEWS), padding=True, return_tensors="np")
model.compile(keras.optimizers.Adam(2e-5))
model.fit(dict(tokens), keras.backend.constant(list(REVIEWS.values()), "int32"), epochs=4)
model.save_pretrained(sys.argv[1])
