"""Lets all twins of a step go on with one sequence of random numbers, which is the one that stock draws.

Note [Seeded draws]: a seeded random op keeps its place in its sequence in its kernel, so each copy of it would start
from the beginning, and repeat dropout's masks. In a twin it becomes the stateless op of the same distribution, and its
place is kept in a counter on the host that all twins share. Both forms use Philox, and skip 256 blocks for each number.

Rarer ops, like a shuffle or a sampler, have no such form. A later copy of one gets another seed, so nothing repeats.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context

from mtflms.graph import flatten, surgery
from mtflms.graph.kernels import signature
from mtflms.graph.op_facts import RUNS_A_FUNCTION
from mtflms.graph.twin import Recipe

_PHILOX = 1
_RESEEDING_SHIFT = 32  # Programs' own seeds have 31 bits.
_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}


class Counter(NamedTuple):
    """A variable on the host, found by its shared `name`, that holds Philox's counter and key."""

    name: str
    device: str
    start: tuple[int, int, int]


class Drawing(NamedTuple):
    """A step whose seeded random ops draw from Sequences.

    Attributes:
        counters: For each op that has become stateless, by its path through the step's calls.
        uncounted: The paths of those that still keep their place in their kernel.
        reseeded: The paths of those that could not go on where an earlier copy stopped.
    """

    recipe: Recipe
    counters: dict[str, Counter]
    uncounted: list[str]
    reseeded: list[str]


def initializers(counters: Sequence[Counter]) -> list[tf.Operation]:
    """In eager mode they have run, too."""
    ops = []
    for counter in counters:
        with tf.device(counter.device):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=counter.name)
            ops.append(tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(counter.start, tf.int64)))
    return ops


class Sequences:
    """The random sequences of what shares its kernels in stock: a session, or one concrete function."""

    def __init__(self) -> None:
        self._scope = f"{surgery.SCOPE}_draws_{uuid.uuid4().hex}"
        self._started: set[Counter] = set()
        self._generator: object = None  # Python's, which the eager context makes anew for each seed.
        self._kernels = collections.Counter[str]()  # How many have drawn from each sequence, out of a counter's sight.

    def shared_by(self, recipe: Recipe, keeps_xla: bool) -> Drawing:
        """With `keeps_xla`, what XLA compiles is left to its own generator."""
        rewriter = _Rewriter(self._scope, self._kernels, recipe.library, keeps_xla)
        nodes = recipe.nodes if keeps_xla and recipe.is_compiled else rewriter.nodes(recipe.nodes, path="")
        reseeded = [path for path in (*rewriter.counters, *rewriter.uncounted) if self._kernels[path]]
        recipe = dataclasses.replace(recipe, nodes=nodes, library=rewriter.library)
        return Drawing(recipe, rewriter.counters, rewriter.uncounted, reseeded)

    def adopt(self, drawing: Drawing) -> list[Counter]:
        """Notes that a twin of it will run. Returns the counters that are new, for the caller to initialize."""
        self._kernels.update(drawing.uncounted)
        new = [counter for counter in drawing.counters.values() if counter not in self._started]
        self._started.update(new)
        return new

    def is_counting(self, drawing: Drawing) -> bool:
        """Whether a twin draws from one of its sequences, which the program's own kernel would then repeat."""
        return not self._started.isdisjoint(drawing.counters.values())

    def leave_to_stock(self, drawing: Drawing) -> None:
        """Notes that the program's own kernels will draw from its sequences."""
        self._kernels.update([path for path in (*drawing.counters, *drawing.uncounted) if not self._kernels[path]])

    def follow_set_seed(self) -> None:
        """`tf.random.set_seed` drops the kernels of all functions, so that their sequences start again."""
        if (generator := getattr(context.context(), "_rng", None)) is not self._generator:
            self._generator = generator
            initializers(list(self._started))


def is_seeded(node: tf.NodeDef) -> bool:
    has_seed = any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))
    return has_seed and signature(node.op).is_stateful and not node.op.endswith(("Queue", "QueueV2"))


class _Rewriter:
    """TensorFlow inlines a function at each call, so each call gets a copy of it, with sequences of its own."""

    def __init__(
        self, scope: str, kernels: Mapping[str, int], library: Mapping[str, FunctionDef], keeps_xla: bool
    ) -> None:
        self._scope, self._kernels, self._keeps_xla = scope, kernels, keeps_xla
        self.library = dict(library)
        self.counters: dict[str, Counter] = {}
        self.uncounted: list[str] = []

    def nodes(self, nodes: Sequence[tf.NodeDef], path: str) -> list[tf.NodeDef]:
        """`path` leads through the calls to the function that holds `nodes`, and is empty at the top."""
        result: list[tf.NodeDef] = []
        for node in nodes:
            if node.op in RUNS_A_FUNCTION:
                result.append(self._call(node, path))
            elif not is_seeded(node):
                result.append(node)
            else:
                draw = copy.deepcopy(node)
                draw.attr["seed2"].i ^= self._kernels[path + node.name] << _RESEEDING_SHIFT
                if node.op in _STATELESS:
                    result += self._counted(draw, path)
                else:
                    result.append(draw)
                    self.uncounted.append(path + node.name)
        return result

    def _call(self, call: tf.NodeDef, path: str) -> tf.NodeDef:
        call = copy.deepcopy(call)
        for attr, value in call.attr.items():
            for number, named in enumerate((value.func, *value.list.func)):
                if named.name in self.library:
                    named.name = self._function(self.library[named.name], f"{path}{call.name}/{attr}_{number}/")
        return call

    def _function(self, function: FunctionDef, path: str) -> str:
        """Returns the name of what to call in its place. A graph holds one definition for each name."""
        before = len(self.counters) + len(self.uncounted)
        nodes = [] if self._keeps_xla and flatten.is_compiled(function) else self.nodes(function.node_def, path)
        if len(self.counters) + len(self.uncounted) == before:
            return function.signature.name
        function = copy.deepcopy(function)
        function.ClearField("node_def")
        function.node_def.extend(nodes)
        function.signature.name += f"_{uuid.uuid4().hex}"
        self.library[function.signature.name] = function
        return function.signature.name

    def _counted(self, draw: tf.NodeDef, path: str) -> Iterator[tf.NodeDef]:
        host, shape_type = surgery.host_of(draw.device), tf.as_dtype(draw.attr["T"].type)
        start = (0, draw.attr["seed2"].i, draw.attr["seed"].i)
        counter = self.counters[path + draw.name] = Counter(f"{self._scope}/{start[1]}/{path}{draw.name}", host, start)
        added: list[tf.NodeDef] = []

        def add(op_type: str, name: str, inputs: Sequence[str] = (), **attrs: Any) -> str:
            """What reads nothing waits for the first op, which puts it in the same loop and branch as the draw."""
            added.append(node := surgery.node_of(op_type, f"{draw.name}/{surgery.SCOPE}_{name}", host, **attrs))
            node.input.extend(inputs or [f"^{added[0].name}"])
            return f"{node.name}:{signature(op_type).op_def.output_arg[0].name}:0" if path else f"{node.name}:0"

        def constant(name: str, value: int | list[int]) -> str:
            return add("Const", name, dtype=tf.int32, value=tf.AttrValue(tensor=tf.make_tensor_proto(value, tf.int32)))

        shape, *bounds = [name for name in draw.input if name[0] != "^"]
        after = flatten.control_inputs(draw)
        sides = add("Cast", "sides", [shape, *after], SrcT=shape_type, DstT=tf.int64)
        size = add("Prod", "size", [sides, zero := constant("zero", [0])], T=tf.int64, Tidx=tf.int32)
        handle = add(
            "VarHandleOp",
            "handle",
            dtype=tf.int64,
            shape=tf.AttrValue(shape=tf.TensorShape([3]).as_proto()),
            shared_name=tf.AttrValue(s=counter.name.encode()),
        )
        algorithm, drawn = constant("algorithm", _PHILOX), add("Bitcast", "drawn", [size], T=tf.int64, type=tf.uint64)
        signed = add("RngReadAndSkip", "skip", [handle, algorithm, drawn])
        state = add("Bitcast", "state", [signed], T=tf.int64, type=tf.uint64)
        one, two = constant("one", [1]), constant("two", [2])
        place = add("Slice", "counter", [state, zero, two], T=tf.uint64, Index=tf.int32)
        key = add("Slice", "key", [state, two, one], T=tf.uint64, Index=tf.int32)

        dtype = tf.as_dtype(draw.attr["Tout" if bounds else "dtype"].type)
        stateless = surgery.node_of(_STATELESS[draw.op], draw.name, draw.device, dtype=dtype, Tshape=shape_type)
        stateless.input.extend([shape, key, place, algorithm, *bounds, *after])
        for name in filter(lambda name: name[0] == "_", draw.attr):
            stateless.attr[name].CopyFrom(draw.attr[name])
        yield from (*added, stateless)
