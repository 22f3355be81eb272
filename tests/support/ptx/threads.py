"""Steps many threads through a kernel together. A register is an array over the threads.

Threads that branch apart wait at their own positions. Those at the earliest go first, so the paths
of a branch, and the turns of a loop, meet again. A set of threads is an int, with a bit for each.
"""

import math
import operator
from collections import defaultdict
from functools import reduce

import numpy as np

from .collectives import WARP
from .integers import select
from .opcodes import TYPES, PtxError
from .parser import Register
from .races import Races

POISON = np.array([-1], np.int64)
"""What an uninitialised register holds. It is a NaN in every format."""


class Threads:
    """All threads of some whole clusters. Each block is filled up to whole warps."""

    def __init__(self, kernel, grid, block, block_numbers):
        self.kernel = kernel
        self.per_block = math.prod(block) + -math.prod(block) % WARP
        self.per_cluster = self.per_block * kernel.cluster
        self.count = self.per_block * len(block_numbers)
        self.number = np.arange(self.count)
        self.lane = (self.number % WARP).astype(np.uint32)
        self.exists = self.number % self.per_block < math.prod(block)
        self.regions, self.races = [], Races()
        # Of the cluster's barrier: two counts, and the time of the last arrival that publishes.
        self.arrivals, self.waits, self.released = np.zeros((3, self.count), int)

        self.values = {}
        self.defined = defaultdict(int)
        """The threads in which a register holds more than what came of uninitialised ones."""
        self.living = self.set_of(self.exists)
        self.activate(self.living)
        in_grid = np.repeat(block_numbers, self.per_block)
        special = {"%laneid": self.lane, "%cluster_ctarank": in_grid % kernel.cluster}
        special["%cluster_nctarank"] = [kernel.cluster]
        for name, number, sizes in (
            ("tid", self.number % self.per_block, block),
            ("ctaid", in_grid, grid),
        ):
            for axis, size in zip("xyz", sizes, strict=True):
                number, special[f"%{name}.{axis}"] = np.divmod(number, size)
                special[f"%n{name}.{axis}"] = [size]
        for name, register in kernel.special.items():
            self.write(register, np.array(special[name], np.uint32), self.living)

    def each(self, values):
        """A value for each thread, where there may be one for all."""
        return values if len(values) == self.count else values.repeat(self.count)

    def set_of(self, flags):
        return int.from_bytes(np.packbits(self.each(flags), bitorder="little").tobytes(), "little")

    def activate(self, running):
        self.running = running
        bits = np.frombuffer(running.to_bytes(self.count // 8, "little"), np.uint8)
        self.active = np.unpackbits(bits, bitorder="little").view(bool)

    def read(self, source, dtype):
        if type(source) is not Register:
            return source
        value = self.values.get(source, POISON)
        if value.itemsize != dtype.itemsize:
            value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
        return value if value.dtype is dtype else value.view(dtype)

    def write(self, register, value, defined):
        """Set a register of the running threads. No array is ever changed in place."""
        if value.itemsize != register.itemsize:
            kind = "i" if value.dtype.kind == "i" else "u"
            value = value.view(f"{kind}{value.itemsize}").astype(f"{kind}{register.itemsize}")
        if others := self.defined[register] & self.living & ~self.running:
            value = np.where(self.active, value, self.values[register].view(value.dtype))
        self.values[register], self.defined[register] = value, others | defined

    def defined_in(self, source):
        return self.defined[source] if type(source) is Register else self.running

    def require_defined(self, source):
        if self.running & ~self.defined_in(source):
            raise PtxError(f"{source.name} is uninitialised, or comes of a register that is")

    def execute(self, instruction):
        """The compiler may compute with uninitialised registers, if nothing comes of it."""
        operation, defined = instruction.operation, self.running
        values = [self.read(source, dtype) for source, dtype in instruction.sources]
        for source, _ in instruction.sources:
            defined &= self.defined_in(source)
        if defined != self.running:
            defined = self.defined_after(instruction, values)
        results = operation.function(*[self] * operation.has_effect, *values)
        results = results if type(results) is tuple else (results,)
        for (register, dtype), value in zip(instruction.results, results, strict=False):
            self.write(register, value.astype(dtype, copy=False), defined)

    def defined_after(self, instruction, values):
        """Where the results are defined, of an instruction whose sources are not all so."""
        operation, sources = instruction.operation, [source for source, _ in instruction.sources]
        if operation.has_effect:
            for source in sources:
                self.require_defined(source)
        defined = [self.running & self.defined_in(source) for source in sources]
        if operation.function is select:
            takes_first = self.set_of(values[2])
            return defined[2] & (defined[0] & takes_first | defined[1] & ~takes_first)
        return reduce(operator.or_ if operation.packs else operator.and_, defined)

    def guarded(self, instruction):
        """Those of the running threads that the instruction's predicate lets through."""
        if not instruction.guard:
            return self.running
        self.require_defined(instruction.guard)
        holds = self.set_of(self.read(instruction.guard, TYPES["pred"]))
        return self.running & (~holds if instruction.guard_is_negated else holds)

    def step(self, instruction):
        """Run one instruction. Return the threads that jump, or that must wait before it."""
        running, chosen = self.running, self.guarded(instruction)
        if instruction.target or not chosen:
            return chosen
        if chosen != running:
            self.activate(chosen)
        waiting = 0
        if gate := instruction.operation.gate:
            values = [self.read(source, dtype) for source, dtype in instruction.sources]
            if waiting := chosen & ~self.set_of(gate(self, *values)):
                self.activate(chosen & ~waiting)
        if self.running:
            self.execute(instruction)
        if self.running != running:
            self.activate(running)
        return waiting

    def advance(self, position, at):
        """Run the threads at a position up to the next at which they may part or meet others.

        Return whether any of them got anywhere.
        """
        instructions, start = self.kernel.instructions, position
        self.activate(at.pop(position))
        while True:
            instruction = instructions[position]
            try:
                parting = self.step(instruction)
            except PtxError as error:
                raise PtxError(f"{error}, at `{instruction.text}`") from None
            if parting:
                at[instruction.target.position if instruction.target else position] |= parting
            position += 1
            if parting or position in self.kernel.joins:
                break
        if going_on := self.running & ~parting:
            at[position] |= going_on
        self.living &= ~at.pop(len(instructions), 0)
        return bool(going_on or instruction.target or position - 1 > start)

    @np.errstate(all="ignore")
    def run(self):
        at = defaultdict(int, {0: self.living})
        while at:
            if not any(self.advance(position, at) for position in sorted(at)):
                text = self.kernel.instructions[min(at)].text
                raise PtxError(f"some thread never reaches the barrier, vote or shuffle `{text}`")
