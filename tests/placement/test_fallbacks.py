"""Work that would not run on the cards stops the run before its first step, with a fix that works."""

import ast
import re
from pathlib import Path

import tensorflow.compat.v1 as tf

import mtflms
from mtflms.report import store
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child("128MiB,128MiB")
without_cards = Child(None)


def _matmul(x, device):
    with tf.device(device):
        return tf.matmul(x, tf.tanh(x[: models.WIDTH]), name="culprit")  # a large matmul


def _solver(x, cured):
    blocks = tf.reshape(tf.stop_gradient(x), [-1, models.WIDTH, models.WIDTH])
    if cured:
        return x + 0.01 * tf.reshape(tf.matmul(blocks, blocks), x.shape)
    root = tf.linalg.sqrtm(0.01 * blocks + tf.eye(models.WIDTH), name="culprit")  # no kernel
    return x + tf.reshape(root, x.shape)


def _integers(x, dtype):
    whole = tf.cast(tf.stop_gradient(x), dtype)
    product = tf.matmul(whole, whole[: models.WIDTH], name="culprit")  # no kernel for its type
    return x + 0.01 * tf.cast(product, tf.float32)


def _group(x, device):
    with tf.device(device):
        anchor = tf.identity(x[: models.WIDTH], name="culprit")  # drags its group
    with tf.get_default_graph().colocate_with(anchor):
        return 0.1 * tf.matmul(x, anchor, name="dragged")


# By the comment on the line at fault: the faulty layer, the layer with the fix applied, and words of the fix.
LAYERS = {
    "a large matmul": (lambda x: _matmul(x, "/cpu:0"), lambda x: _matmul(x, "/gpu:0"), "tf.device('/gpu:0')"),
    "no kernel": (lambda x: _solver(x, False), lambda x: _solver(x, True), "Replace MatrixSquareRoot"),
    "no kernel for its type": (lambda x: _integers(x, tf.int64), lambda x: _integers(x, tf.float32), "to float32"),
    "drags its group": (lambda x: _group(x, "/cpu:0"), lambda x: _group(x, "/gpu:0"), "tf.device('/gpu:0')"),
}


def _line(comment):
    lines = Path(__file__).read_text().splitlines()
    return f"{Path(__file__).name}:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))}"


def _train(model, hooks=(), placement=None):
    model = model if hooks else mtflms.wrap_estimator(model, placement=placement)
    model.train(models.batches, list(hooks), steps=1)
    return _left_behind()


def _left_behind():
    report = runs.summary(store.read(Path("run/mtflms/report.json")))
    return {"report": report, "checkpoint": tf.train.latest_checkpoint("run")}


def _stopped(model, hooks=()):
    return {"error": refusal(_train, model, hooks)} | _left_behind()


def _with_layer(layer):
    return models.estimator("run", cards=None, middle=layer)


def _assert_stopped(run, code, verdict="fallback"):
    assert (run["error"]["type"], run["error"]["code"], run["checkpoint"]) == ("PlacementError", code, None)
    assert run["report"]["placement"]["verdict"] == verdict
    assert code in runs.alarms(run["report"])


def _assert_healthy(run):
    placement = run["report"]["placement"]
    assert (placement["verdict"], placement["basis"], runs.alarms(run["report"])) == ("ok", "step", [])
    assert placement["gpu_flop_share"] > 0.99


@child.cases(LAYERS)
def layer(name):
    faulty, cured, _ = LAYERS[name]
    return {"name": name, "faulty": _stopped(_with_layer(faulty)), "cured": _train(_with_layer(cured))}


def test_a_layer_on_the_cpu_stops_the_run(layer):
    _assert_stopped(layer["faulty"], "op_on_cpu")


def test_the_error_names_the_op_and_the_users_line(layer):
    assert "culprit" in layer["faulty"]["error"]["message"]
    assert _line(layer["name"]) in layer["faulty"]["error"]["message"]


def test_the_fix_for_the_layer_works(layer):
    assert LAYERS[layer["name"]][2] in layer["faulty"]["error"]["fix"]
    _assert_healthy(layer["cured"])


def _mesh_model(shape, devices):
    mtflms.compat.install()
    import mesh_tensorflow as mtf

    def model_fn(features, mode):
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh")
        batch, width, hidden = mtf.Dimension("batch", models.BATCH), mtf.Dimension("x", 8), mtf.Dimension("hidden", 256)
        points = mtf.import_tf_tensor(mesh, features["points"], [batch, width])
        wide = mtf.layers.dense(points, [hidden], [width], activation=mtf.tanh, name="up")
        loss = mtf.reduce_mean(mtf.square(mtf.layers.dense(wide, [width], [hidden], name="down") - points))
        gradients = mtf.gradients([loss], [variable.outputs[0] for variable in graph.trainable_variables])
        updates = mtf.optimize.SgdOptimizer(0.1).apply_grads(gradients, graph.trainable_variables)
        cards = mtf.placement_mesh_impl.PlacementMeshImpl(shape, "hidden:model", devices)
        lowering = mtf.Lowering(graph, {mesh: cards})
        train_op = tf.group(*map(lowering.lowered_operation, updates), tf.assign_add(tf.train.get_global_step(), 1))
        hooks = [mtf.MtfRestoreHook(lowering)]
        return tf.estimator.EstimatorSpec(
            mode, None, lowering.export_to_tf_tensor(loss), train_op, training_hooks=hooks
        )

    return models.estimator("run", None, model_fn)


MESHES = {
    "masters for slices": ("", [""], "op_on_cpu"),
    "a missing card": ("model:2", ["gpu:0", "gpu:2"], "mesh_device_missing"),
    "one card named twice": ("model:2", ["gpu:0", "gpu:0"], "mesh_devices_shared"),
    "no card named": ("model:2", ["", ""], "mesh_devices_shared"),
}


@child.cases(MESHES)
def mesh(name):
    shape, devices, code = MESHES[name]
    with models.behaviour(1):
        faulty = _stopped(_mesh_model(shape, devices))
        advised = ast.literal_eval(re.search(r"\['gpu[^]]*]", faulty["error"]["fix"])[0])
        return {"code": code, "faulty": faulty, "cured": _train(_mesh_model(shape, advised))}


def test_a_mesh_that_is_not_on_its_cards_stops_the_run(mesh):
    _assert_stopped(mesh["faulty"], mesh["code"])
    if mesh["code"] == "op_on_cpu":
        assert f"{Path(__file__).name}:" in mesh["faulty"]["error"]["message"]


def test_the_devices_that_it_advises_work(mesh):
    _assert_healthy(mesh["cured"])


SEVERITIES = {"warn": "warning", "ignore": "harmless"}


@child.cases(SEVERITIES)
def allowed(choice):
    model = _with_layer(LAYERS["a large matmul"][0])
    return _train(model, placement=mtflms.PlacementConfig(choice)) | {"choice": choice}


def test_warn_and_ignore_go_on_and_keep_the_verdict(allowed):
    findings = [(finding["code"], finding["severity"]) for finding in allowed["report"]["findings"]]
    assert findings == [("op_on_cpu", SEVERITIES[allowed["choice"]])]
    assert (allowed["report"]["placement"]["verdict"], allowed["checkpoint"]) == ("fallback", "run/model.ckpt-1")


@child.case
def hook_alone():
    faulty, cured = (_with_layer(layer) for layer in LAYERS["a large matmul"][:2])
    return {"faulty": _stopped(faulty, [mtflms.PlacementHook()]), "cured": _train(cured, [mtflms.PlacementHook()])}


def test_the_hook_alone_stops_a_fallback(hook_alone):
    _assert_stopped(hook_alone["faulty"], "op_on_cpu")


def test_the_hook_alone_checks_a_real_step_and_plans_nothing(hook_alone):
    _assert_healthy(hook_alone["cured"])
    assert hook_alone["cured"]["report"]["action"] == "not_planned"


def _busy_host(features, mode, params):
    with tf.device("/cpu:0"):
        points = tf.nn.l2_normalize(features["points"] - tf.reduce_mean(features["points"], 0), 1)
    spec = models.model_fn({"points": points}, mode, params)
    with tf.device("/cpu:0"):
        for variable in tf.trainable_variables():
            tf.summary.histogram(variable.op.name, variable)
            tf.summary.scalar(f"{variable.op.name}/norm", tf.norm(variable))
    return spec


@child.cases([1, 2])
def busy_host(version):
    with models.behaviour(version):
        return _train(models.estimator("run", None, _busy_host))


def test_inputs_and_summaries_on_the_cpu_raise_no_alarm(busy_host):
    _assert_healthy(busy_host)


@child.case
def card_forbidden():
    config = tf.estimator.RunConfig("run", session_config=tf.ConfigProto(device_count={"GPU": 0}))
    return _stopped(tf.estimator.Estimator(models.model_fn, config=config))


def test_a_session_that_allows_no_card_stops_the_run(card_forbidden):
    _assert_stopped(card_forbidden, "no_gpu", "no_gpu")
    assert "device_count" in card_forbidden["error"]["fix"]


@without_cards.cases(["wrapper", "hook"])
def no_card(way):
    built = []
    model = _with_layer(lambda x: built.append(x) or x)

    def hooks(*config):
        return [mtflms.PlacementHook(*config)] if way == "hook" else []

    stopped, warn = _stopped(model, hooks()), mtflms.PlacementConfig("warn")
    return {"stopped": stopped, "built": (len(built), way == "hook"), "allowed": _train(model, hooks(warn), warn)}


def test_no_card_stops_the_run(no_card):
    _assert_stopped(no_card["stopped"], "no_gpu", "no_gpu")


def test_only_a_hook_waits_for_the_model_to_be_built(no_card):
    assert no_card["built"][0] == no_card["built"][1]


def test_with_a_warning_it_trains_on_the_cpu(no_card):
    report = no_card["allowed"]["report"]
    assert (report["placement"]["verdict"], no_card["allowed"]["checkpoint"]) == ("no_gpu", "run/model.ckpt-1")
    assert "no_gpu" in runs.alarms(report)
