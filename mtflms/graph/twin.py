"""A private copy of a step, made when its first batch arrives.

Note [Twins]: Keras, a `tf.function` and a loop that feeds a Session reveal their step only by running it. By then the
variables exist, and TensorFlow has a copy of the graph that no edit reaches. So a twin of the step is planned and
rewritten, and runs in its place on the same variables. The user's graph stays as it was, and so does all that is saved
from it. A larger batch, or another step on the same graph, gets a twin of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

import tensorflow.compat.v1 as tf

from mtflms.errors import ConfigError
from mtflms.graph import flatten, surgery, walk
from mtflms.graph.flatten import Flattener, functions_of, node_name
from mtflms.graph.op_facts import RUNS_A_FUNCTION, VARIABLES, Shape
from mtflms.graph.step import Step

if TYPE_CHECKING:
    from mtflms.graph.seeded import Counter

# Takes the values of the inputs, the RunOptions and the RunMetadata to fill in.
Runner = Callable[[Sequence[Any], Any, Any], list[Any]]

_HEAVY = ("MatMul", "BatchMatMul", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv", "CudnnRNN")
_SEALED = frozenset({"ReduceDataset"})
_WRITERS = ("Assign", "Apply", "SparseApply", "Scatter", "ResourceApply", "ResourceSparseApply", "ResourceScatter")


@dataclass(frozen=True)
class Recipe:
    """A step as NodeDefs.

    Attributes:
        inputs: For each value that a run supplies, the Placeholder among `nodes` that takes it.
        aliases: Tensors whose readers are to read another one, such as one of those Placeholders.
        shapes: The largest batches, by tensor name, of input pipelines, which are not among `nodes`.
    """

    nodes: Sequence[Any]
    library: Mapping[str, Any]
    versions: Any
    inputs: Sequence[str]
    results: Sequence[str]
    targets: Sequence[str]
    aliases: Mapping[str, str] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    is_compiled: bool = False


@dataclass(frozen=True)
class Twin:
    """`results` are in the Recipe's order. `loses_xla` says that a function with real work is no longer compiled."""

    step: Step
    results: Sequence[Any]
    mode: Literal["train", "eval", "infer"]
    loses_xla: bool
    has_collectives: bool


class Source(Protocol):
    """A step that its program is about to run. See Note [Twins]."""

    def values(self, given: Sequence[Any]) -> list[Any]:
        """Adds the next batch to what the program gives, where only that shows its size."""

    def session(self) -> tuple[str, Any]:
        """The target and the options with which its cards are open."""

    def strategy(self) -> Any:
        """The distribution strategy that made its variables, if one did."""

    def may_vary(self) -> bool:
        """Whether a later run of the same ops may need another plan."""

    def recipe(self) -> Recipe: ...

    def new_graph(self) -> Any: ...

    def start(self, counters: Sequence[Counter]) -> None:
        """Gives them their first values."""

    def stock_runner(self) -> Runner:
        """Runs the program's own step."""

    def runner_of(self, twin: Twin, is_planned: bool) -> Runner:
        """A twin that has no plan runs with all of the program's options."""


def holds(node: Any, library: Mapping[str, Any], types: tuple[str, ...] = _HEAVY) -> bool:
    """Whether running the node runs an op of one of these types. An input pipeline's functions do not count."""
    if node.op.startswith(types):
        return True
    if node.op not in (*RUNS_A_FUNCTION, *_SEALED) and node.op not in library:
        return False
    return any(holds(inner, library, types) for own in functions_of(node, library) for inner in own.node_def)


def runs_a_model(nodes: Sequence[Any], library: Mapping[str, Any]) -> bool:
    """Whether a product or a convolution depends on a variable. `nodes` each come after their inputs."""
    learned = set()
    for node in nodes:
        if node.op in VARIABLES or any(name[0] != "^" and node_name(name) in learned for name in node.input):
            if holds(node, library):
                return True
            learned.add(node.name)
    return False


def placeholder(name: str, tensor: Any, device: str = "") -> Any:
    shape = tf.AttrValue(shape=tensor.shape.as_proto())
    return surgery.node_of("Placeholder", name, device, dtype=tensor.dtype, shape=shape)


def node_with_shapes(op: Any) -> Any:
    """A NodeDef alone would lose the shapes that the program has set."""
    node = op.node_def
    if op.outputs:
        node.attr["_output_shapes"].list.ClearField("shape")
        node.attr["_output_shapes"].list.shape.extend(tensor.shape.as_proto() for tensor in op.outputs)
    return node


def build(recipe: Recipe, graph: Any, truths: Mapping[str, bool] | None) -> Twin:
    """Fills the empty `graph`. `truths` are the inputs that are conditions; with None, nothing is flattened."""
    nodes, aliases = [_copy(node) for node in recipe.nodes], dict(recipe.aliases)
    for name, truth in (truths or {}).items():
        value = tf.AttrValue(tensor=tf.make_tensor_proto(truth))
        nodes.insert(0, surgery.node_of("Const", f"{name}/known", "", dtype=tf.bool, value=value))
        aliases[f"{name}:0"] = f"{name}/known:0"
    flat = Flattener(nodes, recipe.library, aliases)
    for node in nodes:
        (flat.keep if truths is None else flat.add)(node)
    results = [flat.tensor(name) for name in recipe.results]
    if untaken := next(filter(flat.is_dead, results), None):
        raise ConfigError(f"{untaken} is in a branch that this run does not take.", "Fetch the result of the tf.cond.")
    targets = [name for name in recipe.targets if not flat.is_dead(name)]
    used = flatten.in_order(flat.nodes.values(), [*map(node_name, results), *targets])
    if truths is not None:
        _require_readable(used, recipe.library)
    kept = {node.name: node for node in (*(flat.nodes[name] for name in recipe.inputs), *used)}
    _import(kept, recipe, graph)
    tensors = [graph.get_tensor_by_name(name) for name in results]
    step = Step.of([*tensors, *map(graph.get_operation_by_name, targets)], graph)
    loses_xla = any(holds(node, recipe.library) for function in flat.compiled for node in function.node_def)
    shared = any(holds(node, recipe.library, ("Horovod",)) for node in used)
    return Twin(step, tensors, _mode(kept, recipe.library), loses_xla or recipe.is_compiled, shared)


def _copy(node: Any) -> Any:
    copy = tf.NodeDef()
    copy.CopyFrom(node)
    return copy


def _require_readable(nodes: Sequence[Any], library: Mapping[str, Any]) -> None:
    for node in nodes:
        if node.op in _SEALED and holds(node, library):
            raise ConfigError(
                f"The model runs inside {node.name} ({node.op}), which no plan can see into.",
                "Make one step a tf.function, and write the loop over the dataset in Python.",
                code="step_hidden",
            )
        if node.op in RUNS_A_FUNCTION and holds(node, library) and _takes_open_batches(node, library):
            raise ConfigError(
                f"The step takes batches of an open shape inside {node.name}, where their size cannot be seen.",
                "Take one batch for each call (in Keras, steps_per_execution=1), or batch with drop_remainder=True.",
                code="step_hidden",
            )


def _takes_open_batches(node: Any, library: Mapping[str, Any]) -> bool:
    if node.op.startswith(walk.BATCH_SOURCES) and "output_shapes" in node.attr:
        return not all(tf.TensorShape(shape).is_fully_defined() for shape in node.attr["output_shapes"].list.shape)
    return any(_takes_open_batches(inner, library) for own in functions_of(node, library) for inner in own.node_def)


def _import(nodes: Mapping[str, Any], recipe: Recipe, graph: Any) -> None:
    for node in nodes.values():
        if "_class" in node.attr:
            group = node.attr["_class"].list.s
            partners = [nodes.get(name.decode().removeprefix("loc:@")) for name in group]
            group[:] = [name for name, other in zip(group, partners, strict=True) if other and other.op != "NoOp"]
            if not group:
                del node.attr["_class"]
    graph_def = tf.GraphDef(node=nodes.values(), versions=recipe.versions)

    def called(users: Any) -> list[str]:
        return [own.signature.name for node in users for own in functions_of(node, recipe.library)]

    names = walk.needed_by(called(nodes.values()), lambda name: called(recipe.library[name].node_def))
    graph_def.library.function.extend(recipe.library[name] for name in sorted(names))
    with graph.as_default(), graph.device(None):
        tf.import_graph_def(graph_def, name="")


def _mode(nodes: Mapping[str, Any], library: Mapping[str, Any]) -> Literal["train", "eval", "infer"]:
    """Training writes a variable that a product or a convolution needs. Evaluation writes only others: its metrics."""

    def sources(name: str) -> list[str]:
        return [node_name(tensor) for tensor in flatten.data_inputs(nodes[name])]

    def through_views(name: str) -> list[str]:
        return sources(name)[:1] if nodes[name].op.endswith(("Identity", "Enter", "Switch")) else []

    writers = [node for node in nodes.values() if holds(node, library, _WRITERS)]
    firsts = [name for node in writers for name in sources(node.name)[: 1 if node.op.startswith(_WRITERS) else None]]
    weighty = walk.needed_by([name for name, node in nodes.items() if holds(node, library)], sources)
    if any(nodes[name].op in VARIABLES for name in weighty & walk.needed_by(firsts, through_views)):
        return "train"
    return "eval" if writers else "infer"
