"""From a signature to a public function, which sorts its arguments and dispatches them.

A small call is mostly Python's time, so an argument that is left out costs nothing.
"""

import functools
import inspect
from collections.abc import Callable
from operator import index  # keeps torch.compile from taking a place in a list for a symbol
from typing import Any, NoReturn, TypeVar, cast

from xnorm._api import arguments
from xnorm._api.arguments import KNOWN_AS, NUMBERS, OPTIONS, TUPLES
from xnorm._api.dispatch import dispatch
from xnorm._core.functions import Function
from xnorm._core.request import Request

F = TypeVar("F", bound=Callable[..., Any])


def public(function: Function) -> Callable[[F], F]:
    """Give a body to a definition that has only its signature and its docstring."""
    return lambda declared: cast(F, functools.wraps(declared)(_body(function, declared)))


def _body(function: Function, declared: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(declared).parameters
    positional = [name for name, one in parameters.items() if one.kind is not one.KEYWORD_ONLY]
    fewest, most = sum(one.default is one.empty for one in parameters.values()), len(positional)
    slots = {role: i for i, role in enumerate(function.standing_slots)}
    meanings = {name: (*_meaning(function, name), one.default) for name, one in parameters.items()}
    options_by_position = [(i, name) for i, name in enumerate(positional) if name in OPTIONS]
    steps_come_last = positional[-1] == "steps"
    usual_scalars = tuple(
        float(meanings[n][-1]) if n in meanings else 0.0 for n in function.scalars
    )
    usual_options = tuple(
        (place, check(function, name, default) if check else default)
        for name, (kind, place, check, default) in meanings.items()
        if kind == "option" and isinstance(default, int)
    )
    usual_options = tuple(
        pair for pair in usual_options if pair not in Request._field_defaults.items()
    )

    # For each number of positional arguments: their slots, and the keywords that may follow.
    forms = [
        (
            [(i, slots[name]) for i, name in enumerate(positional[:n]) if name in slots],
            {name: meanings[name] for name in [*meanings][n:]},
        )
        for n in range(most + 1)
    ]
    absent: tuple[Any, ...] = (None,) * len(slots)

    def body(*args: Any, **keywords: Any) -> Any:
        if not fewest <= len(args) <= most:
            declared(*args, **keywords)  # raises Python's own error, unless keywords make up for it
        arrays, (places, allowed) = [*absent], forms[len(args)]
        for i, slot in places:
            arrays[index(slot)] = args[i]
        if not (keywords or options_by_position or steps_come_last):
            return dispatch(function, usual_options, tuple(arrays), usual_scalars)

        scalars, options = [*usual_scalars], usual_options
        further: tuple[str, ...] = ()
        for i, name in options_by_position:
            if i < len(args):
                options += ((name, OPTIONS[name](function, name, args[i])),)
        steps = {"post": args[-1]} if steps_come_last and len(args) == most else {}
        for name in keywords:
            if name not in allowed:
                _refuse(declared, name, args, keywords)
            value, (kind, place, check, default) = keywords[name], allowed[name]
            if value is default:
                continue
            if kind == "number":
                scalars[index(place)] = check(function, name, value)
            elif kind == "option":
                options += ((place, check(function, name, value) if check else bool(value)),)
            elif kind == "steps":
                steps[place] = value
            else:
                for role, array in check(function, name, value) if check else ((place, value),):
                    if role in slots:
                        arrays[index(slots[role])] = array
                    else:
                        arrays.append(array)
                        further += (role,)
        if further:
            options += (("further", further),)
        if steps:
            options += arguments.chains(function, steps, arrays, scalars)
        return dispatch(function, options, tuple(arrays), tuple(scalars))

    # Profiles, tracebacks and torch.compile's cache go by the code object.
    body.__code__ = body.__code__.replace(co_name=function.name, co_qualname=function.name)
    return body


def _meaning(function: Function, name: str) -> tuple[str, Any, Any]:
    """An argument's kind, where its value goes, and its check if it has one."""
    known = KNOWN_AS.get(name, name)
    if name in ("pre", "post", "steps"):
        return "steps", "pre" if name == "pre" else "post", None
    if name in NUMBERS:
        return "number", function.scalars.index(name), arguments.number
    if known in Request._fields:
        return "option", known, OPTIONS.get(name)
    return "arrays", known, arguments.entries if name in TUPLES else None


def _refuse(declared: Callable[..., Any], name: str, args: Any, keywords: Any) -> NoReturn:
    fixed = [n for n in inspect.signature(declared).parameters if n.startswith("fixed_")]
    if f"fixed_{name}" not in fixed:
        declared(*args, **keywords)
    raise TypeError(
        f"{declared.__name__}() got an unexpected keyword argument {name!r}: pass statistics that "
        "the forward call returned as stats=, and those that it was given as "
        + " and ".join(f"{keyword}=" for keyword in fixed)
    )
