import gin
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.compat import shims
from mtflms.gin_support.gin_loading import Loader
from mtflms.gin_support.gin_saving import separate_own_bindings
from mtflms.redaction import of_process


@gin.configurable(module="saving_test")
def program(steps=1, train_fn=None, password=None):
    return steps


@pytest.fixture(autouse=True)
def clean_gin():
    gin.clear_config()
    yield
    of_process.cache_clear()
    gin.clear_config()


def test_stock_gets_its_bindings_and_ours_go_to_their_own_file(tmp_path):
    shims.distutils_version()
    import gin.tf

    gin.parse_config("""
        import mtflms
        size = '12GiB'
        switch = @mtflms.train_model
        SwapConfig.budget = %size
        saving_test.program.train_fn = %switch
        saving_test.program.steps = 7
    """)
    program()
    mtflms.SwapConfig()
    hook = gin.tf.GinConfigSaverHook(str(tmp_path), summarize_config=False, include_step_in_filename=False)
    for _ in range(2):
        separate_own_bindings([object(), hook], None)
    hook.after_create_session()

    stock = (tmp_path / "operative_config.gin").read_text()
    assert "program.steps = 7" in stock
    assert not any(word in stock for word in ("mtflms", "SwapConfig", "switch"))
    gin.clear_config()
    gin.parse_config_file(str(tmp_path / "mtflms" / "config.gin"))
    assert mtflms.SwapConfig().budget == "12GiB"
    assert gin.get_bindings(program).keys() == {"train_fn"}


def test_the_saved_files_keep_a_secret_for_the_next_run_and_tensorboard_does_not_show_it(tmp_path):
    shims.distutils_version()
    import gin.tf

    gin.parse_config("word = 'MADEUP1'\nsaving_test.program.password = %word")
    gin.parse_config("saving_test.program.train_fn = (@mtflms.SwapConfig, 'a://b:MADEUP2@c')")
    program()
    before = gin.config_str()
    with tf.Graph().as_default():
        hook = gin.tf.GinConfigSaverHook(str(tmp_path), include_step_in_filename=False)
        separate_own_bindings([hook], None)
        hook.after_create_session()

    (events,) = [path.read_bytes() for path in tmp_path.glob("events.*")]
    assert b"program.password" in events
    assert b"MADEUP" not in events
    gin.clear_config()
    Loader().load([str(tmp_path / "operative_config.gin"), str(tmp_path / "mtflms/config.gin")])
    assert all(line in gin.config_str() for line in before.splitlines())


def test_a_model_without_gin_gets_a_file_only_if_something_is_bound(tmp_path):
    separate_own_bindings([], None)
    separate_own_bindings([], str(tmp_path))
    assert not list(tmp_path.iterdir())
    gin.parse_config("SwapConfig.recompute = False")
    separate_own_bindings([], str(tmp_path))
    assert "SwapConfig.recompute = False" in (tmp_path / "mtflms" / "config.gin").read_text()
