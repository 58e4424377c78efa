"""Lays a step out as one flat graph: calls are inlined, and of a branch whose condition is known only one side is left.

The planner cannot order or move what is inside a call or a branch, and Keras puts each batch normalization into one.
TensorFlow would do the same to the graph after the plan.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.graph import surgery, walk
from mtflms.graph.kernels import signature
from mtflms.graph.op_facts import BRANCHES, CALLS, MERGES, SWITCHES

COMPILED = "_XlaMustCompile"
_SAME_TRUTH = ("Identity", "Squeeze", "PlaceholderWithDefault")


def node_name(reference: str) -> str:
    """The node behind an entry of `NodeDef.input`."""
    return reference.removeprefix("^").partition(":")[0]


def data_inputs(node: Any) -> list[str]:
    return [name if ":" in name else f"{name}:0" for name in node.input if name[0] != "^"]


def control_inputs(node: Any) -> list[str]:
    return [name for name in node.input if name[0] == "^"]


def functions_of(node: Any, library: Mapping[str, Any]) -> Iterator[Any]:
    """The FunctionDefs that the node names."""
    if node.op in library:
        yield library[node.op]
    elif library:
        for value in node.attr.values():
            yield from (library[own.name] for own in (value.func, *value.list.func) if own.name in library)


def is_compiled(function: Any) -> bool:
    return COMPILED in function.attr and function.attr[COMPILED].b


def in_order(nodes: Iterable[Any], wanted: Iterable[str] | None = None) -> list[Any]:
    """What `wanted` needs, or all nodes. Each comes after its inputs, a loop's next iteration aside."""
    by_name = {node.name: node for node in nodes}
    inputs = {name: [node_name(reference) for reference in node.input] for name, node in by_name.items()}
    needed = by_name.keys() if wanted is None else walk.needed_by(wanted, lambda name: inputs.get(name, []))

    def before(name: str) -> list[str]:
        return [other for other in inputs[name] if other in by_name and by_name[other].op not in walk.NEXT_ITERATIONS]

    return [by_name[name] for name in walk.inputs_first([name for name in by_name if name in needed], before)]


class Flattener:
    """Takes over the NodeDefs that it is given. A node that stays keeps its name.

    Attributes:
        nodes: The flat graph.
        compiled: The inlined functions that XLA was to compile.
    """

    def __init__(self, nodes: Sequence[Any], library: Mapping[str, Any], aliases: Mapping[str, str]) -> None:
        """Readers of a tensor in `aliases` are given the other one."""
        self.nodes: dict[str, Any] = {}
        self.compiled: list[Any] = []
        self._library, self._aliases = library, dict(aliases)
        self._taken = {node.name for node in nodes}
        self._truth: dict[str, bool] = {}
        self._zeros: set[str] = set()
        self._dead: set[str] = set()  # Nodes, and the untaken outputs of a Switch.
        self._idle_triggers: set[str] = set()
        read = {name for node in nodes for name in data_inputs(node)}
        self._partly_read = {  # Such a node may be there for the effects behind its other inputs.
            node.name
            for node in nodes
            if node.op == "IdentityN" and "_gradient_op_type" not in node.attr
            if any(f"{node.name}:{n}" not in read for n in range(len(data_inputs(node))))
        }
        self._has_switches = any(node.op in SWITCHES for node in nodes)

    def tensor(self, name: str) -> str:
        """What a tensor is called in the flat graph."""
        while name in self._aliases:
            name = self._aliases[name]
        return name

    def is_dead(self, name: str) -> bool:
        return name in self._dead or node_name(name) in self._dead

    def keep(self, node: Any) -> None:
        """Adds a node as it is."""
        node.input[:] = [*map(self.tensor, data_inputs(node)), *control_inputs(node)]
        self.nodes[node.name] = node

    def add(self, node: Any) -> None:
        if self._idle_triggers:
            node.input[:] = [name for name in node.input if node_name(name) not in self._idle_triggers]
        if node.op == "ControlTrigger" and any(map(self.is_dead, node.input)):
            # It fires after a branch that is not taken too. A loop's gradient has one for what a branch stacks up.
            node.input[:] = [name for name in node.input if not self.is_dead(name)]
            if not node.input:
                self._idle_triggers.add(node.name)
                return
        inputs, after = [self.tensor(name) for name in data_inputs(node)], control_inputs(node)
        if self._dead and self._is_untaken(node, inputs, after):
            self._dead.add(node.name)
            return
        if node.op in SWITCHES and inputs[1] in self._truth:
            taken = int(self._truth[inputs[1]])
            self._dead.add(f"{node.name}:{1 - taken}")
            self._pass_on(node, {taken: inputs[0]}, after, [node.attr["T"].type])
        elif node.op in MERGES and len(alive := [name for name in inputs if not self.is_dead(name)]) == 1 < len(inputs):
            after = [name for name in after if not self.is_dead(name)]
            self._pass_on(node, {0: alive[0]}, after, [node.attr["T"].type])
        elif node.op == "OptionalGetValue" and (wrapped := self._wrapped_in(inputs[0])):
            self._pass_on(node, dict(enumerate(wrapped)), after, node.attr["output_types"].list.type)
        elif node.op == "IdentityN" and node.name not in self._partly_read:  # Keras sends all gradients through one.
            self._pass_on(node, dict(enumerate(inputs)), after, node.attr["T"].list.type)
        elif node.op == "AddN" and len(terms := [name for name in inputs if name not in self._zeros]) < len(inputs):
            self._add_up(node, terms or inputs[:1], after)
        elif node.op in BRANCHES and inputs[0] in self._truth:
            branch = node.attr["then_branch" if self._truth[inputs[0]] else "else_branch"].func.name
            self._inline(node, self._library[branch], inputs[1:], after)
        elif function := self._function_to_inline(node):
            self._inline(node, function, inputs, after)
        else:
            self.keep(node)
            self._note_truth(node, inputs)
            self._note_zeros(node, inputs)

    def _add_up(self, node: Any, terms: Sequence[str], after: Sequence[str]) -> None:
        """The gradient of a branch that is not taken is a block of zeros, as large as an activation."""
        node.input[:], node.attr["N"].i = [*terms, *after], len(terms)
        self.keep(node)
        if terms[0] in self._zeros:
            self._zeros.add(f"{node.name}:0")

    def _note_zeros(self, node: Any, inputs: Sequence[str]) -> None:
        if node.op == "Const" and not node.attr["value"].tensor.tensor_shape.dim:
            is_zero = tf.as_dtype(node.attr["dtype"].type).is_floating and not tf.make_ndarray(
                node.attr["value"].tensor
            )
        else:
            passes_on = node.op in ("Identity", "Fill", "OptionalGetValue")
            is_zero = node.op == "ZerosLike" or (passes_on and inputs[-1] in self._zeros)
        if is_zero:
            self._zeros.add(f"{node.name}:0")

    def _is_untaken(self, node: Any, inputs: Sequence[str], after: Sequence[str]) -> bool:
        if node.op in MERGES:  # What has not been seen yet is a loop's next iteration.
            return all(self.is_dead(name) or node_name(name) not in self.nodes for name in inputs)
        return any(map(self.is_dead, (*inputs, *after)))

    def _note_truth(self, node: Any, inputs: Sequence[str]) -> None:
        known = [self._truth.get(name) for name in inputs]
        if node.op == "Const" and node.attr["dtype"].type == tf.bool.as_datatype_enum:
            if not node.attr["value"].tensor.tensor_shape.dim:
                self._truth[f"{node.name}:0"] = bool(tf.make_ndarray(node.attr["value"].tensor))
        elif node.op in (*_SAME_TRUTH, "LogicalAnd", "LogicalNot") and None not in known:
            self._truth[f"{node.name}:0"] = all(known) != (node.op == "LogicalNot")

    def _wrapped_in(self, optional: str) -> list[str]:
        """A branch hands its activations to its gradient in optionals."""
        node = self.nodes[node_name(optional)]
        while node.op == "Identity":
            node = self.nodes[node_name(node.input[0])]
        return data_inputs(node) if node.op == "OptionalFromValue" else []

    def _pass_on(self, node: Any, outputs: Mapping[int, str], after: Sequence[str], types: Sequence[int]) -> None:
        """Puts a NoOp in the place of `node`, for what waits for it, and lets its readers read `outputs`."""
        for (position, source), dtype in zip(outputs.items(), types, strict=True):
            if after:
                source = self._identity(node, source, dtype, after)
            self._aliases[f"{node.name}:{position}"] = source
        self._stand_in(node, [*after, *(f"^{node_name(source)}" for source in outputs.values())])

    def _identity(self, beside: Any, source: str, dtype: int, after: Sequence[str]) -> str:
        op_type, name = "RefIdentity" if beside.op.startswith("Ref") else "Identity", f"{beside.name}/passed"
        node = surgery.node_of(op_type, self._unique(name), beside.device, T=tf.as_dtype(dtype))
        node.input[:] = [source, *after]
        self.add(node)
        return f"{node.name}:0"

    def _stand_in(self, node: Any, after: Iterable[str]) -> None:
        self.nodes[node.name] = tf.NodeDef(name=node.name, op="NoOp", device=node.device, input=dict.fromkeys(after))

    def _function_to_inline(self, node: Any) -> Any:
        function = self._library.get(node.attr["f"].func.name if node.op in CALLS else node.op)
        if function is None or "api_implements" in function.attr:  # Grappler swaps such a one, an LSTM, for cuDNN's.
            return None
        if is_compiled(function):
            self.compiled.append(function)
            return function
        return None if "_noinline" in function.attr and function.attr["_noinline"].b else function

    def _inline(self, call: Any, function: Any, inputs: Sequence[str], after: Sequence[str]) -> None:
        """What has an effect waits for all that the call waited for, and the call's NoOp waits for those effects."""
        arguments = function.signature.input_arg
        own = {node.name: node for node in function.node_def}
        scope = f"{call.name}/"
        names = {name: self._unique(name if name.startswith(scope) else scope + name) for name in own}
        given = {argument.name: source for argument, source in zip(arguments, inputs, strict=True)}
        starts = list(after)
        if self._has_switches and inputs:  # In a loop or a branch, what reads nothing would run outside of it.
            starts = [f"^{node_name(self._identity(call, inputs[0], arguments[0].type, after))}"]

        def renamed(reference: str) -> str:
            name = node_name(reference)
            if reference[0] == "^":
                return f"^{names.get(name) or node_name(given[name])}"
            if name not in own:
                return given[name]
            _, output, index = reference.split(":")
            return f"{names[name]}:{self._first_output(own[name], output) + int(index)}"

        for inner in in_order(own.values()):
            node = tf.NodeDef()
            node.CopyFrom(inner)
            node.name, node.input[:] = names[inner.name], list(map(renamed, inner.input))
            if signature(node.op).is_stateful or (self._has_switches and not node.input):
                node.input.extend(starts)
            if "_class" in node.attr:
                del node.attr["_class"]  # A handle's edges keep an op with its variable.
            node.device = node.device or call.device
            self.add(node)
        for position, result in enumerate(function.signature.output_arg):
            self._aliases[f"{call.name}:{position}"] = renamed(function.ret[result.name])
        effects = sorted(function.control_ret.values()) or [n for n in own if signature(own[n].op).is_stateful]
        self._stand_in(call, [*after, *(f"^{names[name]}" for name in effects if not self.is_dead(names[name]))])

    def _first_output(self, node: Any, name: str) -> int:
        """In a function, a tensor is named by the op's output argument, which may be a list."""
        position = 0
        for argument in (signature(node.op).op_def or self._library[node.op].signature).output_arg:
            if argument.name == name:
                break
            if argument.number_attr:
                position += node.attr[argument.number_attr].i
            else:
                position += len(node.attr[argument.type_list_attr].list.type) if argument.type_list_attr else 1
        return position

    def _unique(self, name: str) -> str:
        numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        name = next(candidate for candidate in numbered if candidate not in self._taken)
        self._taken.add(name)
        return name
