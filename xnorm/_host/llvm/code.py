"""One LLVM function, written as text: its instructions, variables and control flow."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count

from xnorm._host.llvm.compiler import Target
from xnorm._host.llvm.vector import BITS, Vector, VectorLike, literal, matched, type_name

_NAME = re.compile(r"%v\d+")


class Code:
    """A function that returns an i64. Each method appends to it."""

    def __init__(self, name: str, target: Target, *parameters: str) -> None:
        self.name, self.target = name, target
        self.parameters = [Vector(self, kind, 1, f"%p{i}") for i, kind in enumerate(parameters)]
        self._numbers = count()
        self._declarations: dict[str, str] = {}
        self._variables: list[str] = []
        self._body: list[str] = []
        self.emit = self._body.append
        self._hoisted: list[str] = []
        self._varying: set[str] | None = None
        self._known: dict[Hashable, Vector] = {}
        self._subroutines: dict[Hashable, str] = {}

    def returning(self, result: Vector) -> str:
        """The module that holds the finished function."""
        lines = [
            self._definition(result, "nounwind"),
            *self._declarations.values(),
            "!0 = !{}",
            "!1 = !{i32 1}",
            '!2 = !{!"branch_weights", i32 1, i32 100000}',
        ]
        return "\n".join(lines)

    def _definition(self, result: Vector, attributes: str) -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f"define {result.type} @{self.name}({parameters}) {attributes} {{"
        return "\n".join([head, *self._variables, *self._body, f"ret {result}", "}"])

    def subroutine(self, key: Hashable, body: Callable[..., Vector], *arguments: Vector) -> Vector:
        """`body(*arguments)` as a call of a function with no effects. All have one type."""
        first, key = arguments[0], (key, arguments[0].type)
        if key not in self._subroutines:
            code = Code(f"{self.name}.{len(self._subroutines)}", self.target)
            code._declarations, self._subroutines[key] = self._declarations, code.name
            code.parameters = [
                Vector(code, first.kind, first.lanes, f"%p{i}") for i in range(len(arguments))
            ]
            attributes = "noinline nounwind willreturn memory(none)"
            definition = code._definition(body(*code.parameters), attributes)
            self._declarations[code.name] = definition.replace("define", "define internal", 1)
        call = f"call {first.type} @{self._subroutines[key]}({', '.join(map(str, arguments))})"
        return self.once(call, lambda: self.value(first.kind, first.lanes, call))

    def value(self, kind: str, lanes: int, instruction: str) -> Vector:
        name, varying = f"%v{next(self._numbers)}", self._varying
        movable = lanes > 1 and not instruction.startswith("load")
        if varying is not None and movable and varying.isdisjoint(_NAME.findall(instruction)):
            self._hoisted.append(f"{name} = {instruction}")
        else:
            self.emit(f"{name} = {instruction}")
            if varying is not None:
                varying.add(name)
        return Vector(self, kind, lanes, name)

    def once(self, key: Hashable, compute: Callable[[], Vector]) -> Vector:
        """A value that is computed only if no code that always runs before this has done so.

        LLVM itself merges equal instructions, but not equal branches.
        """
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def constant(self, kind: str, number: float, lanes: int = 1) -> Vector:
        text = literal(kind, number)
        return Vector(self, kind, lanes, text if lanes == 1 else f"splat ({kind} {text})")

    def integer(self, number: VectorLike) -> Vector:
        return number if isinstance(number, Vector) else self.constant("i64", number)

    def call(self, result_type: str, name: str, *arguments: Vector) -> str:
        """The instruction that calls an intrinsic, for `value` or `emit`."""
        types = ", ".join(argument.type for argument in arguments)
        self._declarations[name] = f"declare {result_type} @{name}({types})"
        return f"call {result_type} @{name}({', '.join(map(str, arguments))})"

    def symbol(self, module: str, name: str) -> Vector:
        """The address of a Python object or a C function, which is filled in on linking."""
        symbol = f'@"{module}:{name}"'
        self._declarations[symbol] = f"{symbol} = external global i8"
        return Vector(self, "ptr", 1, symbol)

    def table(self, name: str, content: bytes) -> Vector:
        """The address of constant bytes."""
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        self._declarations[name] = f'@{name} = private constant [{len(content)} x i8] c"{escaped}"'
        return Vector(self, "ptr", 1, f"@{name}")

    def call_address(self, kind: str, function: Vector, *arguments: Vector) -> Vector:
        return self.value(kind, 1, f"call {kind} {function.name}({', '.join(map(str, arguments))})")

    def load(self, address: Vector, kind: str, lanes: int = 1) -> Vector:
        return self.value(kind, lanes, f"load {type_name(kind, lanes)}, {address}, align 1")

    def load_first(self, count: Vector, address: Vector, kind: str, lanes: int) -> Vector:
        """So many lanes, and zeros. The memory of the others is not touched."""
        zeros, mask = self.constant(kind, 0, lanes), self.first(count, lanes)
        name = f"llvm.masked.load.v{lanes}{kind}.p0"
        call = self.call(zeros.type, name, address, self.constant("i32", 1), mask, zeros)
        return self.value(kind, lanes, call)

    def store_first(self, count: Vector, address: Vector, v: Vector) -> None:
        name, mask = f"llvm.masked.store.v{v.lanes}{v.kind}.p0", self.first(count, v.lanes)
        self.emit(self.call("void", name, v, address, self.constant("i32", 1), mask))

    def first(self, count: Vector, lanes: int) -> Vector:
        """A condition that holds in the first so many lanes."""
        bits = ((self.integer(1) << count) - 1).cast("trunc", f"i{lanes}")
        return self.value("i1", lanes, f"bitcast {bits} to <{lanes} x i1>")

    def load_invariant(self, address: Vector, kind: str) -> Vector:
        """A load from memory that does not change during the call."""
        return self.value(kind, 1, f"load {kind}, {address}, !invariant.load !0")

    def store(self, address: Vector, v: Vector) -> None:
        self.emit(f"store {v}, {address}, align 1")

    def store_past_caches(self, address: Vector, v: Vector) -> None:
        """The address is a multiple of v's size. It needs a `fence`."""
        # LLVM would see through to a vector of bfloat, for which it has only the plain store.
        words = v.lanes * BITS[v.kind] // 32
        v = self.value("float", words, f"bitcast {v} to {type_name('float', words)}")
        v = v.intrinsic("arithmetic.fence")
        self.emit(f"store {v}, {address}, align {4 * words}, !nontemporal !1")

    def fence(self) -> None:
        if self.target.is_x86:
            self.emit(self.call("void", "llvm.x86.sse.sfence"))

    def prefetch(self, address: Vector) -> None:
        """Into the second-level cache, which has more misses in flight. It never faults."""
        read, keep, data = (self.constant("i32", flag) for flag in (0, 2, 1))
        self.emit(self.call("void", "llvm.prefetch.p0", address, read, keep, data))

    def fetch_add(self, address: Vector, amount: VectorLike) -> Vector:
        return self.value("i64", 1, f"atomicrmw add {address}, {self.integer(amount)} acq_rel")

    def load_atomic(self, address: Vector) -> Vector:
        return self.value("i64", 1, f"load atomic i64, {address} acquire, align 8")

    def swap_if(self, address: Vector, expected: VectorLike, new: VectorLike) -> Vector:
        """Whether the word was as expected, and so was replaced, in one atomic step."""
        operands = f"{address}, {self.integer(expected)}, {self.integer(new)}"
        pair = self.value("{i64, i1}", 1, f"cmpxchg {operands} acq_rel acquire")
        return self.value("i1", 1, f"extractvalue {pair}, 1")

    def pause(self) -> None:
        """A few dozen idle cycles, for a loop that polls."""
        if self.target.is_x86:
            self.emit(self.call("void", "llvm.x86.sse2.pause"))
        elif self.target.triple.startswith(("aarch64", "arm64")):
            self.emit(self.call("void", "llvm.aarch64.isb", self.constant("i32", 15)))

    def stack(self, llvm_type: str) -> Vector:
        """The address of room for one value, which lasts until the function returns."""
        address = Vector(self, "ptr", 1, f"%v{next(self._numbers)}")
        self._variables.append(f"{address.name} = alloca {llvm_type}, align 8")
        return address

    def variable(self, initial: VectorLike) -> "Variable":
        initial = self.integer(initial)
        return Variable(self.stack(initial.type), initial)

    def lasting(self, initial: int) -> Vector:
        """The address of an i64 that gets this value once, when the function starts."""
        address = self.stack("i64")
        self._variables.append(f"store i64 {initial}, {address}")
        return address

    @contextmanager
    def when(self, condition: Vector, *, rarely: bool = False) -> Iterator[None]:
        inside, after, known = self._label(), self._label(), dict(self._known)
        weights = ", !prof !2" if rarely else ""
        self.emit(f"br {condition}, label %{inside}, label %{after}{weights}\n{inside}:")
        yield
        self._known = known
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self, condition: Callable[[], Vector]) -> Iterator[None]:
        """A while loop."""
        test = self._label()
        self.emit(f"br label %{test}\n{test}:")
        inside, after, known = self._label(), self._label(), dict(self._known)
        self.emit(f"br {condition()}, label %{inside}, label %{after}\n{inside}:")
        yield
        self._known = known
        self.emit(f"br label %{test}\n{after}:")

    @contextmanager
    def loop(self, start: VectorLike, stop: VectorLike, step: VectorLike = 1) -> Iterator[Vector]:
        index = self.variable(start)
        with self.repeat(lambda: index.get() < stop):
            i = index.get()
            yield i
            # This call does nothing, but hides the step from LLVM's strength reduction, which would
            # double the time to compile and gain nothing.
            index.set((i + step).intrinsic("expect", self.integer(0)))

    @contextmanager
    def stepping(
        self, starts: Mapping[str, Vector], steps: Mapping[str, Vector], count: Vector
    ) -> Iterator[tuple[Vector, dict[str, Vector]]]:
        """A loop in which each of these values moves on by its step."""
        moving = {name: self.variable(v) for name, v in starts.items()}
        with self.loop(0, count) as i:
            yield i, {name: variable.get() for name, variable in moving.items()}
            for name, variable in moving.items():
                variable.add(steps[name])

    @contextmanager
    def hoisting(self) -> Iterator[None]:
        """Vector arithmetic on values from before this block is done ahead of it, just once.

        llvmlite offers no pass that moves such code out of a loop. These blocks do not nest.
        """
        start, self._hoisted, self._varying = len(self._body), [], set()
        yield
        self._body[start:start], self._varying = self._hoisted, None

    def _label(self) -> str:
        return f"b{next(self._numbers)}"


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, address: Vector, initial: Vector) -> None:
        self._address, self._initial = address, initial
        self.set(initial)

    def get(self) -> Vector:
        return self._address.code.load(self._address, self._initial.kind, self._initial.lanes)

    def set(self, v: VectorLike) -> None:
        self._address.code.store(self._address, matched(self._initial, v)[1])

    def add(self, v: VectorLike) -> None:
        self.set(self.get() + v)
