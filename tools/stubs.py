"""Writes the stubs beside xnorm/_api's signatures: an array goes in, and the same kind comes out.

python -m tools.stubs
"""

import ast
import copy
from pathlib import Path

from xnorm._core.functions import FUNCTIONS
from xnorm._math.formulas import Norm

FOLDER = Path(__file__).parents[1] / "xnorm/_api"
MODULES = ("forward", "backward", "statistics", "elementwise", "defined")
FLAGS = ("return_stats", "return_norm", "return_operand_grads")
"""Each adds a part to the result."""

HEADER = """\
# Written by `python -m tools.stubs`.
# ruff: noqa: E501, F401, I001, RUF100
# fmt: off
from typing import Literal
from typing import overload as typed  # Under this name, Jedi shows the last one, whole.
{imports}

"""


def results(function):
    """The type of the result, and of that with the function's flag."""
    is_l2 = function.norm is Norm.L2
    if function.backward:
        usual = "Gradients[_A]" if function.has_parameters else "_A"
        return usual, f"tuple[{usual}, tuple[_A | None, ...]]"
    if function.name == "summarize":
        return "Summary[_A]", None
    pair = function.adds or not (function.normalizes or is_l2)
    with_flag = f"tuple[{'_A, ' * (1 + pair)}{'_A' if is_l2 else 'Stats[_A]'}]"
    return "tuple[_A, _A]" if pair else "_A", with_flag


def overload(definition, result, **narrowed):
    """`narrowed` has the new types of some arguments. A flag that is true has no default."""
    arguments = copy.deepcopy(definition.args)
    for argument in arguments.args + arguments.kwonlyargs:
        if argument.arg in narrowed:
            argument.annotation = ast.Name(narrowed[argument.arg])
            if narrowed[argument.arg] == "Literal[True]":
                arguments.kw_defaults[arguments.kwonlyargs.index(argument)] = None
    return f"@typed\ndef {definition.name}({ast.unparse(arguments)}) -> {result}: ...\n"


def stub(module):
    body = ast.parse((FOLDER / f"{module}.py").read_text("utf-8")).body
    overloads = ""
    for definition in (node for node in body if isinstance(node, ast.FunctionDef)):
        usual, with_flag = results(FUNCTIONS[definition.name])
        flags = [one.arg for one in definition.args.kwonlyargs if one.arg in FLAGS]
        plain = {"x": "_A", **dict.fromkeys([*flags, "dynamic_scale"], "Literal[False]")}
        overloads += overload(definition, usual, **plain)
        for flag in flags:
            overloads += overload(definition, with_flag, **{**plain, flag: "Literal[True]"})
        if FUNCTIONS[definition.name].backward:
            overloads += overload(definition, usual.replace("_A", "Any"), **{**plain, "x": "Array"})
        overloads += overload(definition, "Any")
    homes = {a.name: n.module for n in body if isinstance(n, ast.ImportFrom) for a in n.names}
    homes |= {"Gradients": "xnorm._core.functions", "_A": "xnorm._api.arrays"}
    imports = (f"from {home} import {name}" for name, home in homes.items() if name in overloads)
    return HEADER.format(imports="\n".join(imports)) + overloads


if __name__ == "__main__":
    for name in MODULES:
        (FOLDER / f"{name}.pyi").write_text(stub(name), "utf-8")
