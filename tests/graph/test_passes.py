"""Each pass, on seeded random graphs: it does what it is for, and no result changes. They run on the CPU."""

import collections
import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from mtflms.devices.options import OwnGraph
from mtflms.graph import optimize
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.graph.control_flow import Conditions
from mtflms.graph.passes import (
    identity_n,
    known_conditions,
    loop_invariants,
    optionals,
    replicas,
    seeded,
    sums,
    transfers,
)
from mtflms.graph.placer import place
from mtflms.graph.read import shapes
from mtflms.graph.step import library_of

SEEDS = range(8)
AS_IT_IS = tf.ConfigProto()
AS_IT_IS.graph_options.rewrite_options.disable_meta_optimizer = True
AS_IT_IS.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0


def _block(chance, x, flags, depth):
    """A few ops, and perhaps a branch, a loop or a call around more."""
    other = tf.sin(x * chance.random())
    kind = chance.choice(["cond", "case", "loop", "call", "sum", "identity_n"] if depth else ["sum", "identity_n"])

    def inner(x, seed=chance.random()):  # noqa: B008
        return _block(random.Random(seed), tf.tanh(x * other), flags, depth - 1)

    if kind == "cond":
        return tf.cond(chance.choice(flags), lambda: inner(x), lambda: tf.exp(other) * x)
    if kind == "case":
        return tf.switch_case(tf.cast(chance.choice(flags), tf.int32), [lambda: x * other, lambda: inner(x), lambda: x])
    if kind == "loop":
        return tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, tf.tanh(y * other)), (0, x))[1]
    if kind == "call":
        return tf.function(lambda x: tf.cos(x) * other, autograph=False)(x)
    if kind == "sum":
        return tf.add_n([x, tf.zeros_like(x), other, tf.cos(x), x * other][: chance.randint(2, 5)])
    return tf.multiply(*tf.identity_n([x, other]))


def _step(seed):
    chance = random.Random(seed)
    with tf.Graph().as_default() as graph:
        x = y = tf.placeholder(tf.float32, [2, 3], "x")
        flags = [tf.placeholder(tf.bool, [], name) for name in "ab"]
        for _ in range(3):
            y = _block(chance, y, flags, depth=2)
        results = [tf.identity(y), tf.identity(tf.gradients(y, x)[0])]
    return SessionGraph(graph, ()).capture([], results, [x, *flags])


def _results(step, a, b, runs=1):
    step = place(step, (), None)
    with OwnGraph().as_default(), tf.Session(config=AS_IT_IS) as session:
        tf.import_graph_def(step.as_graph_def(), name="")
        for name, counter in seeded.counters_of(step).items():
            handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=name)
            session.run(tf.raw_ops.AssignVariableOp(resource=handle, value=np.int64(seeded.first_value(counter))))
        given = {"x": np.linspace(-1, 1, 6).reshape(2, 3), "a": a, "b": b}
        feeds = {f"{n}:0": value for n, value in given.items() if n in step.nodes and step.nodes[n].op == "Placeholder"}
        return np.array([session.run(step.results, feeds) for _ in range(runs)])


def _in_pairs(step):
    return sums.in_pairs(step, shapes.infer(step, {}))[0]


def _wide_sums(step):
    return sum(node.op == "AddN" and len(node.inputs) > 2 for node in step.nodes.values())


def _count(*op_types):
    return lambda step: sum(node.op in op_types for node in step.nodes.values())


# Each pass, and what it makes fewer of.
PASSES = {
    optionals.unwrap: _count("OptionalGetValue"),
    loop_invariants.hoist: _count("NextIteration"),
    identity_n.split: _count("IdentityN"),
    _in_pairs: _wide_sums,
}


@pytest.fixture(scope="module")
def steps():
    return [(step, optimize.inline(step, keeps_xla=False)) for step in map(_step, SEEDS)]


def test_an_imported_graph_is_read_though_its_function_has_a_namesake():
    graphs = []
    for factor in (2.0, 3.0):
        with tf.Graph().as_default() as graph:
            tf.function(lambda x, factor=factor: factor * x, autograph=False)(tf.ones([]))
        library = graph.as_graph_def().library
        library.function[0].signature.name = "namesake"
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(tf.GraphDef(library=library))
        graphs.append(imported)
    first, second = (library_of(graph)["namesake"] for graph in graphs)
    assert first != second


def test_inlining_leaves_no_function_and_changes_no_result(steps):
    for step, flat in steps:
        assert not flat.as_graph_def().library.function
        np.testing.assert_array_equal(_results(flat, True, False), _results(step, True, False))


@pytest.mark.parametrize("seed", SEEDS)
def test_what_a_loop_adds_to_comes_first_in_each_sum(seed):
    chance = random.Random(seed)

    def body(n, total):
        for term in range(3):
            total = chance.choice([tf.add_n, lambda pair: pair[0] + pair[1]])(
                [tf.sin(x + term), total][:: chance.choice([-1, 1])]
            )
        return n + 1, total

    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [2, 3], "x")
        result = tf.identity(tf.while_loop(lambda n, _: n < 3, body, (0, x))[1])
    step = optimize.inline(SessionGraph(graph, ()).capture([], [result], [x]), keeps_xla=False)
    changed = sums.carried_first(step)
    with_a_term = [
        [changed.nodes[own.split(":")[0]].op == "Sin" for own in node.inputs] for node in changed.nodes.values()
    ]
    assert [own for own in with_a_term if any(own)] == [[False, True]] * 3
    np.testing.assert_array_equal(_results(changed, True, True), _results(step, True, True))


@pytest.mark.parametrize("change", PASSES, ids=lambda change: change.__name__)
def test_a_pass_does_its_work_and_changes_no_result(steps, change):
    counts = collections.Counter()
    for seed, (_, flat) in enumerate(steps):
        changed = change(flat)
        counts.update(before=PASSES[change](flat), after=PASSES[change](changed))
        for flags in ((seed % 2 == 0, True), (seed % 2 == 1, False)):
            np.testing.assert_allclose(_results(changed, *flags), _results(flat, *flags), 1e-5, 1e-6)
    assert counts["after"] < 0.8 * counts["before"]


def test_known_conditions_take_the_branches_that_feeding_them_does(steps):
    for _, flat in steps:
        truths = {name: truth for name, truth in (("a", True), ("b", False)) if name in flat.nodes}
        settled = known_conditions.settle(flat, truths)
        np.testing.assert_array_equal(_results(settled, False, True), _results(flat, True, False))


def test_what_is_fetched_runs_under_no_condition_and_a_branch_under_one(steps):
    inside = 0
    for _, flat in steps:
        conditions = Conditions(flat.nodes)
        assert not any(map(conditions.of_tensor, flat.results))
        branch = [name for name in flat.nodes if "/then/" in name or "/branch1/" in name]
        assert all(map(conditions.of_node, branch))
        inside += len(branch)
    assert inside


@pytest.mark.parametrize("seed", SEEDS)
def test_counted_draws_are_those_of_the_ops_that_they_replace(seed):
    chance = random.Random(seed)
    shape = [chance.randint(1, 40), chance.randint(1, 9)]
    with tf.Graph().as_default() as graph:
        draws = [
            draw(shape, seed=seed + 1) for draw in (tf.random.uniform, tf.random.normal, tf.random.truncated_normal)
        ]
        draws.append(tf.cast(tf.random.uniform(shape, 0, 1 << 20, tf.int64, seed=seed + 1), tf.float32))
    step = SessionGraph(graph, ()).capture([], draws, [])
    counted = seeded.count_draws(step, step.nodes, "scope")
    assert not any(map(seeded.is_seeded, counted.nodes.values()))
    np.testing.assert_array_equal(_results(counted, True, True, runs=3), _results(step, True, True, runs=3))


@pytest.mark.parametrize("seed", range(8))
def test_all_reduces_that_go_to_the_host_keep_their_partners(seed):
    """Two groups of two cards make their ops in any order."""
    chance = random.Random(seed)
    ops = [(card, key) for card in range(4) for key in range(3)]
    chance.shuffle(ops)
    with tf.Graph().as_default() as graph:
        sums = []
        for card, key in ops:
            with tf.device(f"/gpu:{card}"):
                keys = {"group_size": 2, "group_key": card // 2, "instance_key": key}
                term = tf.fill([64], 10.0**card * (key + 1))
                sums.append(
                    tf.raw_ops.CollectiveReduceV2(input=term, ordering_token=[], merge_op="Add", final_op="Id", **keys)
                )
    cards = tuple(f"/device:GPU:{card}" for card in range(4))
    step = SessionGraph(graph, cards).capture([], sums, [])
    joined, _ = replicas.join(step, shapes.infer(step, {}), budget_bytes=1)
    assert _results(joined, True, True)[0, :, 0].tolist() == [(11, 1100)[card // 2] * (key + 1) for card, key in ops]


def _pooled(x, data_format):
    return tf.nn.max_pool(x, 1, 1, "VALID", data_format=data_format)


_MAY_MOVE = {
    "channels last": (lambda x: _pooled(x, "NHWC"), True),
    "channels first": (lambda x: _pooled(x, "NCHW"), False),
    "a collective": (lambda x: tf.raw_ops.CollectiveReduceV2(input=x, **_ALL_REDUCE), False),
}
_ALL_REDUCE = {"group_size": 2, "group_key": 1, "instance_key": 1, "ordering_token": [], "merge_op": "Add"}
_ALL_REDUCE |= {"final_op": "Id"}
_MOVES = {
    "first values": lambda step: transfers.first_values_on_host(step, 0),
    "updates": lambda step: transfers.updates_on_host(step, 0),
    "for a variable on the host": lambda step: transfers.keep_off_the_cards(step, ["weights"], 0),
}


@pytest.mark.parametrize("move", _MOVES)
@pytest.mark.parametrize("op", _MAY_MOVE)
def test_want_of_room_moves_no_op_that_the_host_cannot_run_or_that_other_ranks_share(op, move):
    make, may_move = _MAY_MOVE[op]
    with tf.Graph().as_default() as graph:
        before = tf.random.normal([16] * 4)
        made = make(before)
        weights = tf.Variable(made, name="weights")
        end = weights.initializer if move == "first values" else weights.assign(made, read_value=False)
    moved = _MOVES[move](SessionGraph(graph, ("/device:GPU:0",)).capture([end], [], []))
    assert (moved.nodes[before.op.name].is_on_host, moved.nodes[made.op.name].is_on_host) == (True, may_move)
