"""Reads the text of PTX into a `Kernel`: one list of instructions, with every call inlined."""

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from . import collectives, conversions, floats, integers, memory  # noqa: F401 (they fill the table)
from .opcodes import TYPES, Operation, PtxError, operation_of

FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\((?P<result>[^)]*)\)\s*)?(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)(?P<directives>[^{;]*)\{(?P<body>.*?)\n\}\s*?(?=\n\s*\.\w|\s*\Z)",
    re.DOTALL,
)
VARIABLE = re.compile(
    r"\.(global|const|shared|local|param)\s+(?:\.align (\d+)\s+)?\.(\w+)\s+(?:\.ptr .*\s)?([\w$]+)"
    r"(?:\[(\d*)\])?(?:\s*=\s*\{?([^}]*)\}?)?"
)
STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
VARIABLE_SPACING = 1 << 20
SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
SPECIAL += ["%laneid", "%cluster_ctarank", "%cluster_nctarank"]


@dataclass(eq=False, slots=True)
class Register:
    name: str
    itemsize: int


@dataclass(eq=False, slots=True)
class Label:
    position: int | None = None


class Variable(NamedTuple):
    name: str
    space: str
    address: int
    size: int | None  # None for dynamic shared memory
    alignment: int
    initial: bytes


class Instruction(NamedTuple):
    text: str
    guard: Register | None
    guard_is_negated: bool
    target: Label | None = None
    operation: Operation | None = None
    results: tuple = ()
    """Each a `Register` and a dtype."""
    sources: tuple = ()
    """Each a `Register` or a constant array, and a dtype."""


class Kernel:
    def __init__(self, ptx, name):
        ptx = re.sub(r"//.*", "", ptx)
        self._functions = {found["name"]: found for found in FUNCTION.finditer(ptx)}
        self.instructions, self.variables, self._labels = [], [], []
        self.special = {name: Register(name, 4) for name in SPECIAL}
        self._module = {**self.special, "carry": Register("carry", 1)}
        for line in re.findall(r"^(?:\.extern |\.visible )?(\.[^;({]*(?:\{.*\})?);", ptx, re.M):
            self._module |= self._declared(line) if VARIABLE.fullmatch(line) else {}

        entry = self._functions[name]
        parameters = self._formal(entry["parameters"])
        self.parameters = list(parameters.values())
        sizes = {
            directive: math.prod(map(int, numbers.split(",")))
            for directive, numbers in re.findall(r"\.(\w+) ([\d, ]+)", entry["directives"])
        }
        self.max_threads = sizes.get("maxntid", 1024)
        self.cluster = sizes.get("reqnctapercluster", 1)
        self._inline(entry, parameters)
        self.joins = {label.position for label in self._labels}
        """The positions at which threads that have parted may meet again."""

    def _declared(self, text):
        """The names that a directive declares."""
        if text.startswith(".pragma"):
            return {}
        if found := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text):
            itemsize = TYPES[{"f16x2": "b32"}.get(found[1], found[1])].itemsize
            names = re.findall(r"[%\w$]+", found[2])
            if "<" in text:
                names = [f"{names[0]}{i}" for i in range(int(names[1]))]
            return {name: Register(name, itemsize) for name in names}
        if not (found := VARIABLE.fullmatch(text)):
            raise PtxError(f"unknown directive {text}")
        space, alignment, type, name, count, values = found.groups()
        dtype, address = TYPES[type], (len(self.variables) + 1) * VARIABLE_SPACING
        size = None if count == "" else int(count or 1) * dtype.itemsize
        initial = b"".join(
            constant(v, dtype).tobytes() for v in re.findall(r"[-\w]+", values or "")
        )
        variable = Variable(name, space, address, size, int(alignment or dtype.itemsize), initial)
        self.variables.append(variable)
        return {name: variable}

    def _formal(self, text):
        return dict(item for part in _split(text) for item in self._declared(part).items())

    def _inline(self, function, parameters):
        end = self._label()
        scope, outer_scopes = self._module | parameters, []
        statements = STATEMENT.findall(function["body"])
        self._declare_labels(statements, 0, scope)
        for number, statement in enumerate(statements):
            if statement == "{":
                outer_scopes.append(scope)
                scope = scope.copy()
                self._declare_labels(statements, number + 1, scope)
            elif statement == "}":
                scope = outer_scopes.pop()
            elif statement.endswith(":"):
                scope[statement[:-1]].position = len(self.instructions)
            elif statement.startswith("."):
                scope.update(self._declared(statement[:-1].strip()))
            else:
                self._add(" ".join(statement[:-1].split()), scope, end)
        end.position = len(self.instructions)

    def _label(self):
        self._labels.append(label := Label())
        return label

    def _declare_labels(self, statements, start, scope):
        """A branch may come before its label, which belongs to the innermost braces."""
        depth = 0
        for number in range(start, len(statements)):
            statement = statements[number]
            depth += (statement == "{") - (statement == "}")
            if depth < 0:
                break
            if not depth and statement.endswith(":"):
                scope[statement[:-1]] = self._label()

    def _add(self, text, scope, end):
        negation, guard, opcode, operands = INSTRUCTION.fullmatch(text).groups()
        start = text, guard and scope[guard], bool(negation)
        if opcode in ("bra", "bra.uni", "ret"):
            self.instructions.append(Instruction(*start, scope[operands] if operands else end))
        elif opcode in ("call", "call.uni") and not guard:
            result, name, arguments = re.fullmatch(r"(\(.*?\),)? ?(\w+)(.*)", operands).groups("")
            callee = self._functions[name]
            formal = _split(f"{callee['result'] or ''},{callee['parameters']}")
            names = [VARIABLE.fullmatch(part)[4] for part in formal]
            actual = [scope[name] for name in re.findall(r"\w+", result + arguments)]
            self._inline(callee, dict(zip(names, actual, strict=True)))
        else:
            self.instructions.append(Instruction(*start, None, *_decoded(opcode, operands, scope)))


def _split(text):
    return [part.strip() for part in text.split(",") if part.strip()]


def _decoded(opcode, operands, scope):
    """An instruction's operation, results and sources. Marks on the opcode tell its forms apart."""
    names = re.findall(r"[^\s,{}|\[\]+]+", re.sub(r"\[([^+\]]*)\]", r"[\1+0]", operands))
    if opcode.startswith("mov") and "{" in operands:
        opcode += f".{'split' if operands[0] == '{' else 'join'}{len(names) - 1}"
    elif "|" in operands:
        opcode += ".pair"
    elif ".cc" in opcode or opcode.startswith(("addc", "subc", "madc")):
        names[1:1] = ["carry"] * (".cc" in opcode)
        names += ["carry"] * (opcode[3] == "c")
        opcode += ".carry"
    operation = operation_of(opcode)
    types = operation.results + operation.sources
    if len(names) != len(types):
        raise PtxError(f"unknown instruction {opcode} with {len(names)} operands")
    typed = [_operand(name, TYPES[type], scope) for name, type in zip(names, types, strict=True)]
    return operation, typed[: len(operation.results)], typed[len(operation.results) :]


def _operand(name, dtype, scope):
    if name[0] in "-0123456789":
        return constant(name, dtype), dtype
    found = Register(name, dtype.itemsize) if name == "_" else scope.get(name)
    if found is None:
        raise PtxError(f"unknown operand {name}")
    return constant(str(found.address), dtype) if isinstance(found, Variable) else found, dtype


@cache
def constant(text, dtype):
    """An integer, or the bits of a float after 0f or 0d."""
    is_float = text[:2].lower() in ("0f", "0d")
    value = int(text[2:], 16) if is_float else int(text.rstrip("U"), 0)
    if dtype.kind == "f" and not (is_float and len(text) == 2 + 2 * dtype.itemsize):
        raise PtxError(f"unknown constant {text} of type {dtype}")
    bits = np.array([value % 2 ** (8 * dtype.itemsize)], f"u{dtype.itemsize}")
    return bits != 0 if dtype.kind == "b" else bits.view(dtype)
