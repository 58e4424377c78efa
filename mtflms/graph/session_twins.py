"""Runs a twin in the place of what a Session is asked for. See Note [Twins]."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.errors import ConfigError
from mtflms.graph import collective_names, seeded, session_options, sessions, shapes, strategies, surgery, twin, walk
from mtflms.graph.kernels import signature
from mtflms.graph.twin import Recipe, Runner, Twin

_SCOPE = f"{surgery.SCOPE}_twin"
_PLACEHOLDERS = ("Placeholder", "PlaceholderWithDefault")


class SessionStep:
    """The values of a run are those of its feeds, and then a batch whose size its pipeline leaves open."""

    def __init__(self, session: Any, targets: Sequence[Any], results: Sequence[Any], feeds: Sequence[Any]) -> None:
        self._session, self._graph = session, session.graph
        self._targets, self._results, self._feeds = list(targets), list(results), list(feeds)
        self._library = {name: own.cached_definition for name, own in self._graph._functions.items()}
        self._pulled = [tensor for op in self._needed() if self._is_open_batch(op) for tensor in op.outputs]
        self._feeds += self._pulled

    def _needed(self) -> list[Any]:
        fed = {tensor.ref() for tensor in self._feeds}
        placeholders = {tensor.op for tensor in self._feeds if tensor.op.type in _PLACEHOLDERS}

        def inputs(op: Any) -> list[Any]:
            before = [tensor.op for tensor in op.inputs if tensor.ref() not in fed] + op.control_inputs
            return [other for other in before if other not in placeholders]

        ends = [*self._targets, *(tensor.op for tensor in self._results if tensor.ref() not in fed)]
        needed = walk.needed_by([op for op in ends if op not in placeholders], inputs)
        return [op for op in walk.as_made(needed) if op in needed]

    def _is_open_batch(self, op: Any) -> bool:
        """One that something waits for would be taken again by the step."""
        if not op.type.startswith(walk.BATCH_SOURCES) or op._control_outputs or op in self._targets:
            return False
        known = shapes.input_shapes([op], {}, {})
        is_open = any(shapes.static_shape(tensor) is None and tensor.ref() not in known for tensor in op.outputs)
        is_plain = all(tensor.dtype != tf.variant and self._graph.is_feedable(tensor) for tensor in op.outputs)
        return is_open and is_plain and op._get_control_flow_context() is None

    def runs_a_model(self) -> bool:
        return twin.runs_a_model([op.node_def for op in self._needed()], self._library)

    def may_draw(self) -> bool:
        """Whether it may run a seeded random op."""
        return any(walk.runs_a_function(op) or seeded.is_seeded(op.node_def) for op in self._needed())

    def values(self, fed: Sequence[Any]) -> list[Any]:
        if not self._pulled:
            return list(fed)
        return [*fed, *sessions.run_as_it_is(self._session, [], self._pulled, self._feeds[: len(fed)], fed, None, None)]

    def session(self) -> tuple[str, Any]:
        return tf.compat.as_str(self._session.sess_str), self._session._config

    def strategy(self) -> Any:
        return strategies.maker_of(self._graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES))

    def may_vary(self) -> bool:
        return True  # Any run may fetch other things.

    def recipe(self) -> Recipe:
        inputs = [twin.placeholder(_name_for(tensor), tensor, tensor.device) for tensor in self._feeds]
        aliases = {
            tensor.name: f"{_name_for(tensor)}:0" for tensor in self._feeds if tensor.op.type not in _PLACEHOLDERS
        }
        needed = self._needed()
        return Recipe(
            [*inputs, *map(twin.node_with_shapes, needed)],
            self._library,
            self._graph.graph_def_versions,
            [node.name for node in inputs],
            [tensor.name for tensor in self._results],
            [op.name for op in self._targets],
            aliases,
            {key.deref().name: shape for key, shape in shapes.input_shapes(needed, {}, {}).items()},
        )

    def new_graph(self) -> Any:
        return tf.Graph()

    def start(self, counters: Sequence[seeded.Counter]) -> None:
        with self._adding_ops(), self._graph.name_scope(f"{_SCOPE}_counters"):
            initializers = seeded.initializers(counters)
        sessions.run_as_it_is(self._session, initializers, [], [], [], None, None)

    def stock_runner(self) -> Runner:
        return functools.partial(sessions.run_as_it_is, self._session, self._targets, self._results, self._feeds)

    def runner_of(self, twin: Twin, is_planned: bool) -> Runner:
        if is_planned:
            _require_options(self._session._config)
        graph, shared = self._graph, _shared_state(twin.step.graph, self._graph)
        scope = self._graft(twin, shared)
        fetched = {tensor.op for tensor in twin.results}
        targets = [graph.get_operation_by_name(scope + op.name) for op in twin.step.targets if op not in fetched]
        results = [
            shared.get(t.name) if t.name in shared else graph.as_graph_element(scope + t.name) for t in twin.results
        ]
        feeds = [graph.get_tensor_by_name(f"{scope}{_name_for(tensor)}:0") for tensor in self._feeds]

        def run(values: Sequence[Any], options: Any, metadata: Any) -> list[Any]:
            outputs = sessions.run_as_it_is(self._session, targets, results, feeds, values, options, metadata)
            for node in (node for part in metadata.partition_graphs for node in part.node) if metadata else ():
                node.name, node.input[:] = node.name.replace(scope, ""), [n.replace(scope, "") for n in node.input]
            return outputs

        return run

    def _graft(self, twin: Twin, shared: dict[str, Any]) -> str:
        """Adds the twin to the session's graph, and returns what the names of its ops start with."""
        graph, graph_def = self._graph, twin.step.graph.as_graph_def()
        edited = [own for own in graph_def.library.function if own.signature.name not in graph._functions]
        graph_def.ClearField("library")
        graph_def.library.function.extend(edited)
        collective_names.free_of_scope(graph_def.node)
        with self._adding_ops():
            scope = graph.unique_name(_SCOPE, mark_as_used=False)
            tf.import_graph_def(graph_def, shared, name=scope)
        return f"{scope}/"

    @contextlib.contextmanager
    def _adding_ops(self) -> Iterator[None]:
        """Opens the session's graph, with none of the program's scopes in force."""
        graph = self._graph
        _leave_twins_out_of_exports()
        with (
            surgery.editing(graph),
            graph.as_default(),
            graph.name_scope(None),
            graph.device(None),
            graph.control_dependencies(None),
        ):
            yield


def _name_for(fed: Any) -> str:
    return fed.op.name if fed.op.type in _PLACEHOLDERS else f"{fed.op.name}/fed_{fed.value_index}"


def _shared_state(twin_graph: Any, graph: Any) -> dict[str, Any]:
    """The variables, iterators, tables and queues. A twin must use the graph's own."""
    own = {op.name for op in graph.get_operations()}
    return {
        tensor.name: graph.get_tensor_by_name(tensor.name)
        for op in twin_graph.get_operations()
        if not op.inputs and signature(op.type).is_stateful and op.name in own
        if op.type != "TemporaryVariable"
        for tensor in op.outputs
        if tensor.dtype == tf.resource or tensor.dtype._is_ref_dtype
    }


@functools.cache
def _leave_twins_out_of_exports() -> None:
    """A meta graph or a SavedModel with a twin in it could not be loaded on a machine with no card."""
    stock = tf.Graph._as_graph_def

    @functools.wraps(stock)
    def as_graph_def(graph: Any, *args: Any, **kwargs: Any) -> Any:
        graph_def, version = stock(graph, *args, **kwargs)
        if _SCOPE not in graph._names_in_use:
            return graph_def, version
        own = [node for node in graph_def.node if not node.name.startswith(_SCOPE)]
        return tf.GraphDef(node=own, library=graph_def.library, versions=graph_def.versions), version

    tf.Graph._as_graph_def = as_graph_def


def _require_options(config: Any) -> None:
    """A session keeps the options with which it was made. See Note [Grappler]."""
    if not session_options.has_memory_passes_off(config):
        raise ConfigError(
            "The session was made before mtflms was switched on, with options that would undo the plan.",
            "Import mtflms.tflms, or call mtflms.enable(), before the session is made. Or use `mtflms run`.",
            code="session_too_early",
        )
    for finding in session_options.overruled(config):
        if finding.code != "allow_growth":
            what = "XLA auto-clustering" if finding.code == "xla_turned_off" else "automatic mixed precision"
            message = f"The step needs a plan, and its session is open with {what}, which would change the plan."
            raise ConfigError(message, finding.fix, code="xla_refused")
