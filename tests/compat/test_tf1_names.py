import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.compat import tf1_names

TF = "import tensorflow as tf\n"


def found(folder, files, packages=()):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    use = tf1_names.first_use(folder / "main.py", "__main__", packages, [str(folder), str(folder / "site-packages")])
    return use and use.name


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (TF + "tf.flags.FLAGS", "tf.flags"),
        (TF + "def f():\n  return tf.train.AdamOptimizer()", "tf.train.AdamOptimizer"),
        ("import tensorflow\ntensorflow.contrib.tpu", "tf.contrib"),
        ("from tensorflow.contrib import layers", "tf.contrib"),
        ("from tensorflow import train as t\nt.Saver", "tf.train.Saver"),
        (codecs.BOM_UTF8 + b"import tensorflow as tf\r\ntf.Session()\r\n", "tf.Session"),
        (b"# coding: latin-1\nimport tensorflow as tf\ntf.app.run('\xe9')", "tf.app"),
        (TF + "try:\n  tf.Session()\nexcept KeyError:\n  pass", "tf.Session"),
        (TF + "tf.estimator.Estimator, tf.nn.relu, tf.compat.v1.flags, tf.no_such_name", None),
        (TF + "'tf.contrib'  # tf.flags", None),
        ("import tensorflow.compat.v1 as tf\ntf.flags", None),
        (TF + "tf = tf.compat.v1\ntf.flags", None),
        ("import other as tf\ntf.flags", None),
        (TF + "if tf.__version__ < '2':\n  tf.Session()", None),
        ("try:\n  import tensorflow.contrib\nexcept ImportError:\n  pass", None),
        (TF + "print 'python 2', tf.flags", None),
        (TF + "tf" + ".a" * 100_000, None),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_only_a_name_that_would_fail_counts(tmp_path, source, name):
    assert found(tmp_path, {"main.py": source}) == name


def test_local_imports_are_followed_and_never_run(tmp_path):
    files = {"main.py": "import own.a", "own/__init__.py": "raise SystemExit", "own/a.py": "from .deep import b"}
    files |= {"own/deep/b.py": "import main\nfrom .. import a, c", "own/c.py": TF + "tf.gfile"}
    assert found(tmp_path, files) == "tf.gfile"


def test_a_library_counts_only_if_it_cannot_be_imported_at_all(tmp_path):
    files = {"main.py": "import library", "site-packages/library.py": TF + "def unused(): tf.Session()"}
    assert found(tmp_path, files) is None
    assert found(tmp_path, files, packages=["library"]) == "tf.Session"
    assert found(tmp_path, {"site-packages/library.py": "from tensorflow.contrib import layers"}) == "tf.contrib"


PIECES = ["import ", "from ", "tensorflow", " as ", "tf", ".", "..", "flags", "*", "\n", "(", "\0", "\xff", "main"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_no_source_makes_it_raise(tmp_path_factory, pieces):
    name = found(tmp_path_factory.mktemp("source"), {"main.py": TF + "".join(pieces)})
    assert name is None or (name == "tf.flags" and "flags" in pieces)
