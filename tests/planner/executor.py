"""Runs an edited Program as a hostile executor would, to judge the checker and the planner by something else.

An op starts at any time after its inputs exist, and ends at any time after that. Buffers are counted by reference,
variables are overwritten where they lie, and a value is the tensor that it should equal. Nothing here reads the chains.
"""

import heapq
from collections import Counter, defaultdict
from typing import NamedTuple

from mtflms.planner.edits import Edits
from mtflms.planner.program import HOST, LOAD, NONE, RECEIVE, Op

_COPIES = ("to_host", LOAD, RECEIVE)
_TYPES = {"to_card": LOAD, "receive": RECEIVE}


class Run(NamedTuple):
    """`wrong` names the ops that saw a value which they should not have."""

    peaks: Counter
    wrong: list


def expected_inputs(program):
    """What each op should read: of a variable, what the writers that it waits for have left there, and no other's."""
    ancestors, value, variable_of, expected = [], {}, {}, []
    writers = defaultdict(set)
    for index, op in enumerate(program.ops):
        for variable in op.writes:
            writers[variable].add(index)
    for index, op in enumerate(program.ops):
        before = {program.tensors[tensor].op for tensor in op.inputs} | set(op.after)
        ancestors.append(before.union(*(ancestors[other] for other in before)))
        expected.append(
            tuple(
                (variable_of[t], len(writers[variable_of[t]] & ancestors[index])) if t in variable_of else value[t]
                for t in op.inputs
            )
        )
        for tensor in op.outputs:
            own = program.tensors[tensor]
            if own.role == "variable" and own.view_of == NONE:
                variable_of[tensor] = tensor
            elif own.view_of in variable_of:
                variable_of[tensor] = variable_of[own.view_of]
            elif own.view_of != NONE or op.type == RECEIVE:
                value[tensor] = expected[index][0]
            else:
                value[tensor] = tensor
    return expected


class Graph:
    def __init__(self, program, edits=None):
        self.program, self.edits = program, edits or Edits()
        self.ops, self.tensors = list(program.ops), list(program.tensors)
        self.original = list(range(len(self.ops)))
        self.expected = expected_inputs(program)
        for new in self.edits.new_ops:
            self._add(new)
        for (index, at), tensor in self.edits.inputs.items():
            inputs = self.ops[index].inputs
            self.ops[index] = self.ops[index]._replace(inputs=(*inputs[:at], tensor, *inputs[at + 1 :]))
        read = {tensor for op in self.ops for tensor in op.inputs}
        for index, _ in self.edits.inputs:  # A view that is only waited for no longer shows its old buffer.
            for tensor in set(self.ops[index].outputs) - read if program.is_view[index] else ():
                self.tensors[tensor] = self.tensors[tensor]._replace(bytes=0, view_of=NONE)
        self.waits = [{self.tensors[tensor].op for tensor in op.inputs} | set(op.after) for op in self.ops]
        for first, then in self.edits.edges:
            self.waits[then].add(first)
        self.buffer = []
        for index, tensor in enumerate(self.tensors):
            self.buffer.append(index if tensor.view_of == NONE else self.buffer[tensor.view_of])
        self.bodies = {
            index: Graph(op.loop.body, self.edits.bodies.get(index)) for index, op in enumerate(self.ops) if op.loop
        }

    def _add(self, new):
        index = len(self.ops)
        self.original.append(new.of)
        if new.kind == "repeat":
            old = self.program.ops[new.of]
            self.ops.append(
                old._replace(name=f"again/{old.name}", card=new.card, inputs=new.inputs, outputs=new.outputs)
            )
            for tensor in map(self.tensors.__getitem__, old.outputs):
                self.tensors.append(
                    tensor._replace(op=index, view_of=NONE if tensor.view_of == NONE else new.inputs[0])
                )
            return
        self.ops.append(Op(new.kind, _TYPES.get(new.kind, new.kind), new.card, new.inputs, new.outputs))
        for tensor in map(self.tensors.__getitem__, new.inputs[: len(new.outputs)]):
            card = HOST if new.kind == "to_host" else new.card
            self.tensors.append(tensor._replace(op=index, card=card, view_of=NONE, role="value"))

    def needed_by(self, ops):
        needed, stack = set(ops), list(ops)
        while stack:
            new = self.waits[stack.pop()] - needed
            needed |= new
            stack += new
        return needed

    def run(self, chance, one_at_a_time=False):
        """Each kind of op gets its own haste to start and to end, so that a whole kind may be as slow as can be."""
        ops, tensors, program = self.ops, self.tensors, self.program
        running = sorted(self.needed_by([*program.targets, *(tensors[result].op for result in program.results)]))
        followers, references = defaultdict(list), Counter(self.buffer[result] for result in program.results)
        for index in running:
            references.update(self.buffer[tensor] for tensor in ops[index].inputs + ops[index].outputs)
            for before in self.waits[index]:
                followers[before].append(index)
        haste = defaultdict(lambda: chance.choice([-1, 0, 0, 1]))
        for kind in (LOAD, RECEIVE, "Map") if chance.random() < 0.5 else ():
            haste[kind, False], haste["to_host", True] = -2, 2
        haste["Argument", False] = -9
        events, waiting = [], {index: len(self.waits[index]) for index in running}

        def enqueue(index, ends):
            when = -99 if ends and one_at_a_time else haste[ops[index].type, ends] + chance.random()
            heapq.heappush(events, (when, index, ends))

        used, peaks, wrong = Counter(), Counter(), []
        value, version, extra = {}, Counter(), {}
        for index, tensor in enumerate(tensors):
            if tensor.role != "value" and tensor.view_of == NONE:
                used[tensor.card] += tensor.bytes
                references[index] += 1

        def release(released):
            for buffer in map(self.buffer.__getitem__, released):
                references[buffer] -= 1
                if not references[buffer]:
                    used[tensors[buffer].card] -= tensors[buffer].bytes

        def read(index):
            buffers = [self.buffer[tensor] for tensor in ops[index].inputs]
            seen = tuple((b, version[b]) if tensors[b].role == "variable" else value[b] for b in buffers)
            is_view = any(tensors[tensor].view_of != NONE for tensor in ops[index].outputs) and not ops[index].writes
            if (
                ops[index].type not in (*_COPIES, "release", "await")
                and not is_view
                and seen != self.expected[self.original[index]][: len(seen)]
            ):
                wrong.append(ops[index].name)
            return seen

        for index in running:
            if not waiting[index]:
                enqueue(index, False)
        while events:
            _, index, ends = heapq.heappop(events)
            op = ops[index]
            seen, carried = read(index), op.loop.carried if op.loop else ()
            owned = [t for t in op.outputs if tensors[t].view_of == NONE and tensors[t].role != "variable"]
            if not ends:
                release([op.inputs[at] for at in carried])
                made = Counter()
                for tensor in owned:
                    made[tensors[tensor].card] += tensors[tensor].bytes * (tensors[tensor].role == "value")
                extra[index] = Counter({op.card: sum(op.scratch)})
                if op.loop:
                    inner = self.bodies[index].run(chance, one_at_a_time)
                    extra[index] = inner.peaks - made
                    wrong += inner.wrong
                for at in op.overwrites:
                    buffer = self.buffer[op.inputs[at]]
                    if references[buffer] == 1 and tensors[buffer].bytes == tensors[op.outputs[0]].bytes:
                        extra[index][op.card] -= tensors[buffer].bytes
                        break
                used.update(made)
                used.update(extra[index])
                peaks |= used
                enqueue(index, True)
                continue
            for tensor in owned:
                if op.type in _COPIES:
                    value[tensor] = seen[0]
                elif op.pure or index == self.original[index]:
                    value[tensor] = program.ops[self.original[index]].outputs[op.outputs.index(tensor)]
                else:
                    value[tensor] = "another draw"
            version.update(op.writes)
            used.subtract(extra.pop(index))
            release([tensor for at, tensor in enumerate(op.inputs) if at not in carried] + list(op.outputs))
            del waiting[index]
            for follower in followers[index]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    enqueue(follower, False)
        assert not waiting, f"deadlock at {ops[min(waiting)].name}"
        return Run(peaks, wrong)
