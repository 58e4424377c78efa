"""Runs Steps in a session whose graph is our own, behind the user's Session object.

Note [Own graph]: Grappler's options belong to a session, a session's state cannot leave it, and whatever is added to
the user's graph is saved with it. So the Session keeps showing the user's graph, and runs on another. Each Step goes
into that one under a scope of its own. Variables, iterators, tables, queues and seeded random ops go in once, under
their own names, and all Steps share them.

TensorFlow cannot take a node out of a session. A Step's executors and constants are freed with the last reference to
its Graft; its nodes stay, and serve again if the same Step comes back.
"""

from __future__ import annotations

import hashlib
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.client import pywrap_tf_session as c_api

from mtflms import patches
from mtflms.devices.cards import Session
from mtflms.devices.options import OwnGraph, with_small_constants
from mtflms.findings import Finding
from mtflms.graph.control_flow import split_into_frames
from mtflms.graph.kernels import holds_state, input_types
from mtflms.graph.nodes import SCOPE, Node, constant, identity, producer
from mtflms.graph.passes import loop_devices, seeded
from mtflms.graph.step import Step
from mtflms.runtime import collective_names
from mtflms.runtime.sequences import Sequences

Fed = Sequence[tuple[tf.Tensor, np.ndarray]]

_MOST_EXECUTORS = 4


def config_for(session: Session) -> tf.ConfigProto:
    """The user's options, but for Grappler, which has had its turn. See Note [Grappler]."""
    config = with_small_constants(session.config)
    config.allow_soft_placement = True
    if session.target:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    else:  # This keeps Grappler from the session's own graph, and leaves it on for an input pipeline's functions.
        config.graph_options.place_pruned_graph = True
    return config


class OwnSession:
    """`session` is the user's Session object, made on `graph`. It must not be kept alive from here."""

    def __init__(self, session: tf.Session, graph: OwnGraph) -> None:
        self.session, self.graph, self.lock = session, graph, threading.RLock()
        self._shared: dict[str, tf.Operation] = {}
        self._grafts: dict[bytes, Graft] = {}
        self._sequences = Sequences()

    def install(self, step: Step, shares_draws: bool = True, spare_bytes: float = math.inf) -> Graft:
        """Only a callable can share the seeded ops, since their inputs are connected in its options.

        Each set of fetches has executors with constants of their own. A card has `spare_bytes` for all but the first.
        """
        shares_draws = shares_draws and not self.session.sess_str
        key = hashlib.sha256(repr(shares_draws).encode())
        for node in step.nodes.values():
            key.update(node.as_def().SerializeToString(deterministic=True))
        with self.lock:
            if key.digest() not in self._grafts:
                self._grafts[key.digest()] = self._graft(step, shares_draws)
            more = min(_MOST_EXECUTORS - 1, spare_bytes / max(1, _constant_bytes(step)))
            return replace(self._grafts[key.digest()], most_executors=1 + int(more))

    def _graft(self, step: Step, shares_draws: bool) -> Graft:
        outside_loops = [step.nodes[name] for name in split_into_frames(step.nodes).names]
        state = [n for n in outside_loops if holds_state(n) and not n.after and not n.name.startswith(f"{SCOPE}/")]
        draws = {node.name: node for node in outside_loops if shares_draws and seeded.is_seeded(node)}
        step, counters, findings = self._sequences.continued_by(loop_devices.tell_each(step), draws)
        if counters:
            self._start(counters, step)
        with self.graph.as_default():  # A one-shot iterator names the function that makes its dataset.
            tf.import_graph_def(self._with_new_functions(tf.GraphDef(library=step.as_graph_def(state).library)))
        nodes, connections = dict(step.nodes), []
        for node in state:
            self._share(node, [])
        for draw in draws.values():
            ways = [
                Node(f"{draw.name}/{SCOPE}_{at}", "Placeholder", device=draw.device) for at in range(len(draw.inputs))
            ]
            self._share(
                draw,
                [self._share(way.with_attrs(dtype=own), []) for way, own in zip(ways, input_types(draw), strict=True)],
            )
            for way, tensor, dtype in zip(ways, draw.inputs, input_types(draw), strict=True):
                nodes[way.name] = identity(way.name, tensor, dtype, draw.device, draw.after)
                connections.append(way.output())
        shared = {name: self._shared[name] for name in (*(node.name for node in state), *draws)}
        inputs = {tensor.name: tensor for op in shared.values() for tensor in op.outputs}
        inputs |= {f"^{name}": op.outputs[0] for name, op in shared.items()}
        own, names = collective_names.settled(nodes)
        with self.graph.as_default():
            scope = self.graph.unique_name(f"{SCOPE}_copy", mark_as_used=False)
            tf.import_graph_def(self._with_new_functions(step.as_graph_def(own)), inputs, name=scope)
        self.session._extend_graph()
        names = {name: name if name in shared else f"{scope}/{names.get(name, name)}" for name in step.nodes}
        placeholders = [name for name, node in step.nodes.items() if node.op == "Placeholder"]
        return Graft(self, f"{scope}/", names, placeholders, connections, findings)

    def _with_new_functions(self, graph_def: tf.GraphDef) -> tf.GraphDef:
        functions = graph_def.library.function
        for position in reversed(range(len(functions))):
            if functions[position].signature.name in self.graph._functions:
                del functions[position]
        return graph_def

    def _share(self, node: Node, inputs: Sequence[tf.Operation]) -> tf.Operation:
        if node.name not in self._shared:
            with self.graph.as_default(), self.graph.device(node.device):
                tensors, exact_name = [op.outputs[0] for op in inputs], f"{node.name}/"
                self._shared[node.name] = self.graph.create_op(
                    node.op, tensors, name=exact_name, attrs=dict(node.attrs)
                )
        return self._shared[node.name]

    def _start(self, counters: Iterable[Node], step: Step) -> None:
        nodes, assigns = dict[str, Node](), []
        for counter in counters:
            value = constant(f"{counter.name}/first", seeded.first_value(counter), tf.int64, counter.device)
            assign = Node(
                f"{counter.name}/start", "AssignVariableOp", (counter.output(), value.output()), (), counter.device
            )
            nodes |= {own.name: own for own in (counter._replace(after=()), value, assign.with_attrs(dtype=tf.int64))}
            assigns.append(assign.name)
        starting = Step(nodes, {}, step.source, targets=tuple(assigns))
        self.install(starting).run(starting, {}, None, None)


def _constant_bytes(step: Step) -> int:
    values = (node.attrs["value"].tensor for node in step.nodes.values() if node.op == "Const" and "GPU" in node.device)
    return sum(math.prod(dim.size for dim in own.tensor_shape.dim) * tf.as_dtype(own.dtype).size for own in values)


class _Executors(tf.Session._Callable):
    """For one set of fetches, feeds and options. Unlike those of `Session.run`, they are freed with this object."""

    hands_out_graphs = False

    def __del__(self) -> None:
        try:  # noqa: SIM105 (as Python exits, contextlib may have gone)
            super().__del__()
        except ReferenceError:  # The session has gone first, and has taken them along.
            pass


@dataclass(eq=False)
class Graft:
    """One Step in our own graph. `names` says what each of its nodes is called there."""

    owner: OwnSession
    scope: str
    names: Mapping[str, str]
    placeholders: Sequence[str]
    connections: Sequence[str]
    findings: Sequence[Finding]
    most_executors: int = _MOST_EXECUTORS
    _executors: dict[bytes, _Executors] = field(default_factory=dict, init=False)

    def name_of(self, tensor: str) -> str:
        return self.names[producer(tensor)] + tensor[tensor.rindex(":") :]

    def run(
        self,
        asked: Step,
        values: Mapping[str, np.ndarray],
        options: tf.RunOptions | None,
        metadata: tf.RunMetadata | None,
    ) -> list[np.ndarray]:
        feeds = [name for name in self.placeholders if name in values]
        if self.owner.session.sess_str:  # A remote callable returns no metadata.
            find = self.owner.graph.as_graph_element
            targets, results = (
                [find(self.names[n]) for n in asked.targets],
                [find(self.name_of(t)) for t in asked.results],
            )
            fed = [(find(f"{self.names[name]}:0"), values[name]) for name in feeds]
            found = run_plainly(self.owner.session, targets, results, fed, options, metadata)
            self._take_scope_out(metadata or tf.RunMetadata())
            return found
        wanted = CallableOptions(
            feed=[f"{self.names[name]}:0" for name in feeds],
            fetch=map(self.name_of, asked.results),
            target=[self.names[name] for name in asked.targets],
            run_options=options,
        )
        # It adds the lines of the user's program that made the op at fault.
        return self.owner.session._do_call(self._run, wanted, [values[name] for name in feeds], metadata)

    def _run(
        self, wanted: CallableOptions, values: list[np.ndarray], metadata: tf.RunMetadata | None
    ) -> list[np.ndarray]:
        try:
            results = self._executors_for(wanted)(*values, run_metadata=metadata)
        except tf.errors.OpError as error:
            error._message = error.message.replace(self.scope, "")
            raise
        if metadata is not None:
            self._take_scope_out(metadata)
        # Unlike `Session.run`, it may return a variable's own memory, which the next step would change.
        return [own.copy() if isinstance(own, np.ndarray) else own for own in results]

    def _executors_for(self, wanted: CallableOptions) -> _Executors:
        """Those that hand out their partition graphs mostly serve one step, so they go when others are built."""
        key = wanted.SerializeToString(deterministic=True)
        with self.owner.lock:
            if (found := self._executors.pop(key, None)) is None:
                kept = [own for own in self._executors.items() if not own[1].hands_out_graphs]
                self._executors = dict(kept[max(0, len(kept) + 1 - self.most_executors) :])
                del kept
                for tensor in self.connections:
                    wanted.tensor_connection.add(from_tensor=self.scope + tensor, to_tensor=tensor)
                found = _Executors(self.owner.session, wanted)
                found.hands_out_graphs = wanted.run_options.output_partition_graphs
            self._executors[key] = found
            return found

    def _take_scope_out(self, metadata: tf.RunMetadata) -> None:
        """A profiler looks for the names in the user's graph."""
        for node in (node for graph in metadata.partition_graphs for node in graph.node):
            node.name, node.input[:] = (
                node.name.replace(self.scope, ""),
                [n.replace(self.scope, "") for n in node.input],
            )
        for stats in (stats for device in metadata.step_stats.dev_stats for stats in device.node_stats):
            stats.node_name = stats.node_name.replace(self.scope, "")
            stats.timeline_label = stats.timeline_label.replace(self.scope, "")
        for cost in metadata.cost_graph.node:
            cost.name = cost.name.replace(self.scope, "")


def run_plainly(
    session: tf.Session,
    targets: Sequence[tf.Operation],
    results: Sequence[tf.Tensor],
    fed: Fed,
    options: tf.RunOptions | None,
    metadata: tf.RunMetadata | None,
) -> list[np.ndarray]:
    """Runs flat lists of ops and tensors, as `Session.run` does once it has flattened them."""
    asked = c_api.TF_NewBufferFromString(options.SerializeToString()) if options else None
    told = c_api.TF_NewBuffer() if metadata else None
    try:
        values = {tensor.ref(): value for tensor, value in fed}
        outputs = patches.SESSION_DO_RUN.stock(session, None, targets, results, values, asked, told)
        if metadata:
            metadata.ParseFromString(tf.compat.as_bytes(c_api.TF_GetBuffer(told)))
        return outputs
    finally:
        for buffer in filter(None, (asked, told)):
            c_api.TF_DeleteBuffer(buffer)
