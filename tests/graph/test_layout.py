"""Where tensors lie on a card: the same in every step, as the planner's replay has it, however the card was opened."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.devices import allocators, cards
from mtflms.devices.options import with_exact_chunks
from mtflms.graph.nodes import Node
from mtflms.planner.arena import STOCK_UNSPLIT_BYTES, Arena
from mtflms.planner.program import NONE
from mtflms.planner.replay import Replay
from mtflms.runtime.job import Job
from mtflms.units import MIB
from tests.generated import stress
from tests.graph import models, runs
from tests.graph.child import Child

child = Child("16MiB,256MiB,256MiB,16MiB")
SWAPPING = mtflms.SwapConfig(link_bandwidth="100GB/s")


def _addresses(session, fetches):
    metadata = tf.RunMetadata()
    session.run(fetches, options=tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), run_metadata=metadata)
    return {
        f"{node.node_name}:{output.slot}": block.ptr
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
        for output in node.output
        if "GPU" in (block := output.tensor_description.allocation_description).allocator_name
        if block.requested_bytes >= MIB // 2
    }


def _steps(build, link_speeds):
    """The plan, and the addresses in a step at each speed."""
    with tf.Graph().as_default() as graph:
        fetches, config = build(), models.on_cards(runs.SMALL)
        mtflms.rewrite(fetches, SWAPPING, session_config=config)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            found = [softgpu.set_link_speed(mbps) or _addresses(session, fetches) for mbps in link_speeds]
    softgpu.set_link_speed(0)
    return Job.of(graph).declared.decision.fitted.plan, found


def _from_the_lowest(addresses):
    return {name: address - min(addresses.values()) for name, address in addresses.items()}


def _attending(x):
    """Its scores are twice the card."""
    keys = x[: models.BATCH // 2]
    return x + tf.nn.softmax(tf.matmul(tf.sin(x), keys, transpose_b=True)) @ tf.cos(keys)


@child.cases(["whole", "in slices"])
def swapped(how):
    middle, link_speeds = (_attending, (0, 200)) if how == "in slices" else (lambda x: x, (0, 50, 2000, 200))
    plan, steps = _steps(lambda: models.mlp(middle=middle), link_speeds)
    assert bool(plan.loops) == (how == "in slices")
    own, names = plan.cards[0], [tensor.name for tensor in plan.program.tensors]
    timeline = own.schedule.timeline
    replay = Replay(own.schedule)
    arena = Arena(own.room.unsplit_bytes).extend(runs.BUDGET_BYTES - timeline.fixed_bytes)
    replayed = {
        names[buffer]: block[0]
        for position, buffer, _, block in replay.requests(arena)
        if buffer in timeline.steps[position].makes and not timeline.steps[position].again and names[buffer] in steps[0]
    }
    measured = _from_the_lowest({name: steps[0][name] for name in replayed})
    return {
        "sends": len(own.schedule.sends),
        "steps": list(map(_from_the_lowest, steps)),
        "measured": measured,
        "replayed": _from_the_lowest(replayed),
    }


def test_the_links_speed_moves_no_tensor(swapped):
    assert swapped["sends"] > 5
    assert all(step == swapped["steps"][0] for step in swapped["steps"])


def test_the_replay_has_each_tensor_where_it_is(swapped):
    assert len(swapped["replayed"]) > 20
    assert swapped["measured"] == swapped["replayed"]


@child.case
def read_after_assigning():
    """As Keras's momentum is. Where that read finds the variable, and where the next run does."""
    with tf.Graph().as_default():
        memory = tf.get_variable(
            "memory", [models.BATCH, models.WIDTH], initializer=tf.ones_initializer(), trainable=False
        )
        reads = []

        def middle(x):
            with tf.control_dependencies([memory.assign(0.5 * x, read_value=False)]):
                reads.append(tf.raw_ops.ReadVariableOp(resource=memory.handle, dtype=tf.float32, name="late"))
            return x + 0.1 * reads[0]

        fetches, config = models.mlp(middle=middle), models.on_cards(runs.SMALL)
        mtflms.rewrite(fetches, mtflms.SwapConfig(offload_state=False), session_config=config)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            found = _addresses(session, fetches)
    return [found["late:0"], *(at for name, at in found.items() if name.endswith("/DeepCopy:0"))]


def test_a_read_after_an_assignment_holds_no_second_buffer(read_after_assigning):
    late, *homes = read_after_assigning
    assert late in homes


def _with_memory(looks_up, adds):
    """It carries an activation from step to step in a resource variable."""
    memory = tf.get_variable("memory", [models.BATCH, models.WIDTH], initializer=tf.ones_initializer(), trainable=False)
    kept = []

    def middle(x):
        kept.append(x)
        return x + 0.1 * (tf.gather(memory, tf.range(models.BATCH)) if looks_up else memory.read_value())

    train_op, loss = models.mlp(middle=middle)
    with tf.control_dependencies([train_op]):
        return [(memory.assign_add if adds else memory.assign)(0.5 * kept[0], read_value=False), loss]


@child.cases(["read whole", "looked up in", "looked up in and added to"])
def carried(how):
    """After each step, whether the card's free memory is still one piece."""
    with tf.Graph().as_default():
        fetches, config = _with_memory("looked" in how, "added" in how), models.on_cards(runs.SMALL)
        report = mtflms.rewrite(fetches, mtflms.SwapConfig(offload_state=False), session_config=config)
        with tf.device("/gpu:0"):
            rest = tf.raw_ops.Empty(
                shape=[int(0.97 * runs.BUDGET_BYTES - report.devices[0].resident_bytes) // 4], dtype=tf.float32
            )
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            return [len(session.run(fetches)) and session.run(rest.op) is None for _ in range(6)]


def test_an_assigned_variable_stays_where_it_is(carried):
    assert carried == [True] * 6


@child.cases([f"{kind}, {count} of {mib}" for kind in ("ref", "resource") for count, mib in ((2, 6), (20, 0.5))])
def reloaded(name):
    """A step that needs little beside its variables, which are loaded three times, and then from a wrong shape."""
    kind, count, _, mib = name.split()
    shape, config = [int(float(mib) * MIB) // 1024, 256], models.on_cards(runs.SMALL)
    with tf.Graph().as_default():
        zeros = {"initializer": tf.zeros_initializer(), "use_resource": kind == "resource,"}
        tables = [tf.get_variable(f"table{n}", shape, **zeros) for n in range(int(count))]
        with tf.device("/cpu:0"):
            fed = tf.placeholder(tf.float32)
            values = [fed + n for n in range(len(tables))]
        load = tf.group(*(table.assign(value, read_value=False) for table, value in zip(tables, values, strict=True)))
        sums = [tf.reduce_max(tf.matmul(tf.ones([1, shape[0]]), table)) / shape[0] for table in tables]
        report = mtflms.rewrite(sums, mtflms.SwapConfig(), session_config=config)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            softgpu.reset()
            found = [session.run(load, {fed: np.full(shape, n)}) or session.run(sums) for n in range(3)]
            if kind == "ref,":
                with pytest.raises(tf.errors.InvalidArgumentError):
                    session.run(load, {fed: np.zeros(3)})
            found.append(session.run(sums))
    return report.devices[0].host_state_bytes, np.array(found).tolist(), runs.counters(runs.SMALL)[0]


def test_variables_are_loaded_again_with_no_room_for_a_second_copy(reloaded):
    on_host, found, card = reloaded
    assert found == [[n + first for n in range(len(found[0]))] for first in (0, 1, 2, 2)]
    assert (on_host, card["memory_wait_ns"]) == (0, 0) and card["peak_bytes"] < 13 * MIB


@child.case
def large_constant():
    def build():
        table = tf.constant(np.random.default_rng(0).normal(size=(4, models.BATCH, models.WIDTH)).astype("float32"))
        return models.mlp(middle=lambda x: x + 0.01 * tf.reduce_mean(table * x, 0))

    with tf.Graph().as_default():
        fetches, config = build(), models.on_cards(runs.LARGE)
        summary = tf.summary.scalar("loss", fetches[1])
        mtflms.rewrite(fetches, mtflms.SwapConfig("20MiB"), session_config=config)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            for more in ([], [summary], [], [tf.train.get_global_step()], []):
                session.run([*fetches, *more])
            return softgpu.stats(1).bytes_in_use


def test_other_fetches_bring_no_second_copy_of_a_large_constant(large_constant):
    assert 4 * MIB < large_constant < 6 * MIB


@child.case
def opened_by_others():
    """With TensorFlow's own options, which may give a tensor up to twice its size."""
    config = models.on_cards("2")
    tf.Session(graph=tf.Graph(), config=config).close()
    (card,) = cards.open_cards("", config)
    run = models.train(models.mlp, mtflms.SwapConfig("12MiB"), cards="2")
    return {
        "peak": run["cards"][0]["peak_bytes"],
        "unsplit": allocators.stock_unsplit_bytes(card, cards.Session("", config), MIB),
    }


def test_a_card_that_was_opened_before_keeps_the_budget(opened_by_others):
    assert opened_by_others["unsplit"] == STOCK_UNSPLIT_BYTES
    assert opened_by_others["peak"] <= 12 * MIB


@child.case
def growing():
    """The step has a tensor of more than half of the card, which regions that double would leave no room for."""

    def middle(x):
        return x + 0.01 * tf.reduce_max(tf.tile(tf.stop_gradient(x)[None], [9, 1, 1]), 0)

    config = models.on_cards("3")
    config.gpu_options.allow_growth = True
    ours = models.train(lambda: models.mlp(middle=middle), mtflms.SwapConfig(), cards="3", config=config)
    return {"ours": ours, "stock": models.train(lambda: models.mlp(middle=middle))}


def test_a_card_that_grows_is_taken_in_one_piece(growing):
    assert growing["ours"]["results"] == pytest.approx(growing["stock"]["results"], rel=1e-4)
    assert runs.alarms(growing["ours"]["report"]) == []


@child.case
def probed():
    session = cards.Session("", with_exact_chunks(models.on_cards(runs.SMALL)))
    forms = {
        allocators.Form(op, "float32", ranks): Node("", op).with_attrs(T=tf.float32)
        for op, ranks in {"Mul": (2, 1), "Exp": (2,), "MatMul": (2, 2)}.items()
    }
    return sorted(allocators.copying(forms, cards.open_cards(*session)[0], session))


def test_a_kernel_that_does_not_write_over_its_input_is_found_out(probed):
    assert probed == ["MatMul"]


def test_short_runs_on_their_smallest_cards_never_run_out_of_memory(tmp_path):
    rows = stress.train([["t5-mini-2gpu", 2], 0, 79, 132, 174], tmp_path / "rows.jsonl")
    assert [(row["verdict"], row["detail"]) for row in rows] == [("trained", "")] * 6


CUTS = {
    "first rows": lambda x: x[:64],
    "one row": lambda x: x[3],
    "one row, with a new axis": lambda x: x[None, 3, :],
    "rows between, all columns": lambda x: x[8:40, ..., 0:16],
    "rows by Slice": lambda x: tf.slice(x, [8, 0, 0], [8, -1, -1]),
    "every other row": lambda x: x[::2],
    "one column": lambda x: x[:, 3],
    "the last axis": lambda x: x[..., :8],
    "a corner": lambda x: x[:8, :8],
    "at most all columns": lambda x: x[:64, : tf.minimum(tf.random.uniform([], 5, 9, tf.int32), 128)],
    "short rows": lambda x: tf.reshape(x, [-1, 4])[:64],
}


@child.case
def cuts():
    """For each, whether the step was read as showing its input, and whether its memory is the input's."""
    with tf.Graph().as_default() as graph:
        whole = tf.sin(tf.random.normal([128, 128, 16]), name="whole")
        made = {name: cut(whole) for name, cut in CUTS.items()}
        fetches = [tf.no_op(), tf.add_n([tf.tensordot(own, own, own.shape.rank) for own in made.values()])]
        config, metadata = models.on_cards(runs.LARGE), tf.RunMetadata()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        mtflms.rewrite(fetches, mtflms.SwapConfig(recompute=False), session_config=config)
        with tf.Session(config=config) as session:
            session.run(fetches, options=tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), run_metadata=metadata)
    outputs = (
        (node, own) for device in metadata.step_stats.dev_stats for node in device.node_stats for own in node.output
    )
    buffer = {node.node_name: own.tensor_description.allocation_description.allocation_id for node, own in outputs}
    views = {own.name: own.view_of != NONE for own in Job.of(graph).declared.read.program.tensors}
    return {name: [views[own.name], buffer[own.op.name] == buffer["whole"]] for name, own in made.items()}


def test_a_cut_counts_as_its_input_just_where_it_keeps_that_alive(cuts):
    assert cuts == {name: [at < 5] * 2 for at, name in enumerate(CUTS)}


@child.case
def stacked():
    """Where the tensors lie that come between a loop and its gradient, with its entries on the card.

    It comes last, since making the loop opens every card.
    """
    with tf.Graph().as_default() as graph:
        weight = tf.get_variable("weight", [256, 256])
        x = tf.random.normal([12, 512, 256]) * weight[0, 0]
        x = tf.map_fn(lambda own: tf.tanh(tf.sin(own @ weight)), x)
        x = tf.sin(tf.concat([x, x], 1, name="between"))
        fetches, config = (
            [tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_max(x))],
            models.on_cards(runs.LARGE),
        )
        mtflms.rewrite(fetches, mtflms.SwapConfig("110MiB", link_bandwidth="1MB/s"), session_config=config)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            measured = _addresses(session, fetches)
    plan = Job.of(graph).declared.decision.fitted.plan
    own, names = plan.cards[0], [tensor.name for tensor in plan.program.tensors]
    requests = Replay(own.schedule).requests(Arena(own.room.unsplit_bytes).extend(256 * MIB))
    replayed = {names[buffer]: block[0] for _, buffer, _, block in reversed(list(requests)) if buffer != NONE}
    first = next(name for name in reversed(replayed) if name in measured)
    return [found["between:0"] - found[first] for found in (measured, replayed)]


def test_the_replay_has_a_loops_entries_where_they_are(stacked):
    assert stacked[0] == stacked[1] > 18 * MIB
