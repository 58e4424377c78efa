import os

# `make test-transformers` names the Python of an environment that has Transformers and PyTorch.
collect_ignore_glob = [] if os.environ.get("MTFLMS_TRANSFORMERS_PYTHON") else ["test_*.py"]
