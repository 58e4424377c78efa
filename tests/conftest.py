import os

# Before any test imports TensorFlow: nothing may ask a cloud metadata server for credentials.
os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
