"""From a signature to a public function, which sorts its arguments and dispatches them.

A small call is mostly Python's time, so an argument that is left out costs nothing.
"""

import functools
import inspect
from collections.abc import Callable
from operator import index  # keeps torch.compile from taking a place in a list for a symbol
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, cast

from xnorm import _plugins
from xnorm._api import arguments
from xnorm._api.arguments import KNOWN_AS, NUMBERS, OPTIONS, TUPLES, entries
from xnorm._api.dispatch import dispatch
from xnorm._core.call import Scalars
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Options, Request
from xnorm._core.summary import GroupedSummary

F = TypeVar("F", bound=Callable[..., Any])


class _Meaning(NamedTuple):
    kind: Literal["slot", "number", "option", "steps", "array", "tuple", "groups"]
    place: Any
    """The index of the argument's slot or number, or else the name of its option, chain or role."""
    default: Any


def public(function: Function, **fixed: Any) -> Callable[[F], F]:
    """Give a body to a definition that has only its signature and its docstring.

    `fixed` are options for which the signature has no keyword.
    """

    def define(declared: F) -> F:
        return cast(F, functools.wraps(declared)(_body(function, declared, tuple(fixed.items()))))

    return define


def _body(function: Function, declared: Callable[..., Any], fixed: Options) -> Callable[..., Any]:
    parameters = inspect.signature(declared).parameters.values()
    meanings = {one.name: _meaning(function, one) for one in parameters}
    positional = [one.name for one in parameters if one.kind is not one.KEYWORD_ONLY]
    fewest, most = sum(one.default is one.empty for one in parameters), len(positional)
    slots = {role: i for i, role in enumerate(function.standing_slots)}
    required = [set(positional[n:fewest]) for n in range(fewest)]
    absent: Arrays = (None,) * len(slots)
    default_options, default_scalars = _defaults(function, meanings, fixed)

    # For each number of positional arguments: the arrays' slots, the others, the keywords that may
    # follow, and the slots of those that are arrays.
    forms = [
        (
            [(i, slots[name]) for i, name in enumerate(positional[:n]) if name in slots],
            [(i, name) for i, name in enumerate(positional[:n]) if name not in slots],
            set(meanings) - set(positional[:n]),
            {
                k: m.place
                for k, m in meanings.items()
                if m.kind == "slot" and k not in positional[:n]
            },
        )
        for n in range(most + 1)
    ]

    def body(*args: Any, **keywords: Any) -> Any:
        # A call of the bare signature raises Python's own error for the arguments.
        if len(args) > most or (len(args) < fewest and not set(keywords) >= required[len(args)]):
            declared(*args, **keywords)
        arrays, (places, others, allowed, open_slots) = [*absent], forms[len(args)]
        for i, slot in places:
            arrays[index(slot)] = args[i]
        if not others:
            for keyword in keywords:
                if keyword not in open_slots:
                    break
                arrays[index(open_slots[keyword])] = keywords[keyword]
            else:
                return dispatch(function, default_options, tuple(arrays), default_scalars)
        for keyword in keywords:
            if keyword not in allowed:
                _refuse(declared, args, keywords)
        for i, keyword in others:
            keywords[keyword] = args[i]

        options, scalars, steps = default_options, [*default_scalars], {}
        by = using = None
        further: tuple[str, ...] = ()
        for keyword in keywords:
            value, (kind, place, default) = keywords[keyword], meanings[keyword]
            if value is default:
                if keyword == "axis":  # A table's axis is never guessed.
                    options += ((place, value),)
                continue
            if kind == "slot":
                arrays[index(place)] = value
            elif kind == "number":
                _, least, largest = NUMBERS[keyword]
                if type(value) is not float or not least <= value <= largest:
                    if arguments.is_array(keyword, value):
                        arrays.append(value)
                        further += (f"{keyword}_array",)
                        continue
                    value = arguments.number(function, keyword, value)
                scalars[index(place)] = value
            elif kind == "option":
                check = OPTIONS.get(keyword)
                options += ((place, check(function, keyword, value) if check else bool(value)),)
            elif kind == "steps":
                steps[place] = value
            elif kind == "groups":
                by = value
            else:
                one = kind == "array"
                using = value if not one and isinstance(value, GroupedSummary) else using
                for role, array in ((place, value),) if one else entries(function, keyword, value):
                    if role in slots:
                        arrays[index(slots[role])] = array
                    else:
                        arrays.append(array)
                        further += (role,)
        if further:
            options += (("further", further),)
        if steps:
            options += arguments.chains(function, steps, arrays, scalars)
        if by is not None or using is not None:
            return _plugins.grouped.run(function, options, tuple(arrays), tuple(scalars), by, using)
        return dispatch(function, options, tuple(arrays), tuple(scalars))

    # Profiles, tracebacks and torch.compile's cache go by the code object.
    body.__code__ = body.__code__.replace(co_name=function.name, co_qualname=function.name)
    return body


def _meaning(function: Function, parameter: inspect.Parameter) -> _Meaning:
    name, default = KNOWN_AS.get(parameter.name, parameter.name), parameter.default
    if name in ("pre", "post", "steps"):
        return _Meaning("steps", "pre" if name == "pre" else "post", default)
    if name == "by":
        return _Meaning("groups", name, default)
    if name in Request._fields:
        return _Meaning("option", name, default)
    if name in NUMBERS:
        return _Meaning("number", function.scalars.index(name), default)
    if name in function.standing_slots:
        return _Meaning("slot", function.standing_slots.index(name), default)
    return _Meaning("tuple" if name in TUPLES else "array", name, default)


def _defaults(
    function: Function, meanings: dict[str, _Meaning], options: Options
) -> tuple[Options, Scalars]:
    """Return the options and numbers of a call that leaves all at their defaults, or at 0."""
    for keyword, (kind, name, default) in meanings.items():
        if kind == "option" and isinstance(default, int):
            value = OPTIONS[keyword](function, keyword, default) if keyword in OPTIONS else default
            if value != Request._field_defaults[name]:
                options += ((name, value),)
    scalars = (meanings[name].default if name in meanings else 0 for name in function.scalars)
    return options, tuple(map(float, scalars))


def _refuse(declared: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> NoReturn:
    fixed = [f"{n}=" for n in inspect.signature(declared).parameters if n.startswith("fixed_")]
    if not (given := [name for name in keywords if fixed and name in ("mean", "var")]):
        declared(*args, **keywords)
    raise TypeError(
        f"{declared.__name__}() got an unexpected keyword argument {given[0]!r}: pass statistics "
        "that the forward call returned as stats=, and those that it was given as "
        + " and ".join(fixed)
    )
