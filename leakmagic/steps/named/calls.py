"""A call of a function as a step. Finding the function runs none of the user's code."""

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Sequence
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

from leakmagic.runtime.classes import attributes, class_name, is_a, members, mro
from leakmagic.runtime.faults import Tolerating
from leakmagic.runtime.frames import local_variables
from leakmagic.runtime.interpreter import referents
from leakmagic.runtime.origin import is_library
from leakmagic.steps.named.place import StepStart, body, key

_DEEPEST_WRAPPER = 12


class _Callee(NamedTuple):
    """A function, and what tells its calls from others of the same code."""

    function: Any
    instance: int = 0
    """The address of its `self`."""
    heir: type | None = None
    """The class through which an inherited method was named."""

    def is_running(self, frame: FrameType) -> bool:
        code, closure = frame.f_code, self.function.__closure__ or ()
        if key(code) != key(self.function.__code__):
            return False
        if not (closure or self.instance or self.heir is not None):
            return True
        variables = local_variables(frame)
        for name, cell in zip(self.function.__code__.co_freevars, closure, strict=True):
            if any(variables.get(name, value) is not value for value in referents(cell)):
                return False
        if code.co_argcount:
            first = variables.get(code.co_varnames[0])
        elif code.co_flags & inspect.CO_VARARGS:
            first = next(iter(variables.get(code.co_varnames[code.co_kwonlyargcount], ())), None)
        else:
            return True
        return self.instance in (0, id(first)) and (self.heir is None or is_a(first, self.heir))


def _member(cls: type, name: str) -> Any:
    return next((members(base)[name] for base in mro(cls) if name in members(base)), None)


def _attribute(obj: Any, name: str) -> Any:
    """`getattr`, with no properties and no `__getattr__`. None if it is absent."""
    if is_a(obj, type):
        return _member(obj, name)
    own = attributes(obj)
    children: Any = own.get("_modules")  # a torch module keeps them apart
    for table in (own, children):
        if is_a(table, dict) and (found := dict.get(table, name)) is not None:
            return found
    found = _member(type(obj), name)
    if type(found) is MemberDescriptorType:
        with Tolerating(AttributeError):
            return found.__get__(obj)
    return MethodType(found, obj) if type(found) is FunctionType and obj is not None else found


def _callee(obj: Any) -> _Callee | None:
    instance = 0
    for _ in range(_DEEPEST_WRAPPER):
        if type(obj) is FunctionType:
            return _Callee(obj, instance)
        if obj is None or is_a(obj, type):
            break
        if type(obj) is MethodType:
            obj, instance = obj.__func__, id(obj.__self__)
        elif type(obj) in (staticmethod, classmethod):
            obj = obj.__func__
        elif is_a(obj, functools.partial):
            obj = members(functools.partial)["func"].__get__(obj)
        elif type(call := _member(type(obj), "__call__")) is FunctionType:
            # A library's `__call__` only runs hooks around the `forward` that the user thinks of.
            forward = _attribute(obj, "forward") if is_library(call.__code__.co_filename) else None
            obj = MethodType(call, obj) if forward is None else forward
        else:
            obj = attributes(obj).get("__wrapped__")
    return None


def _undecorated(obj: Any, name: str, depth: int = _DEEPEST_WRAPPER) -> FunctionType | None:
    """The function that was defined under this name, inside whatever wraps it."""
    if type(obj) is FunctionType and obj.__code__.co_name == name:
        return obj
    inner = [attributes(obj)["__wrapped__"]] if "__wrapped__" in attributes(obj) else []
    if not inner and type(obj) is FunctionType:
        inner = [
            value for value in referents(*obj.__closure__ or ()) if type(value) is FunctionType and value is not obj
        ][:1]
    return _undecorated(inner[0], name, depth - 1) if inner and depth else None


class _Call(StepStart):
    """The start of a function."""

    def _callee(self) -> _Callee | None:
        raise NotImplementedError

    def function(self) -> FunctionType | None:
        callee = self._callee()
        return callee.function if callee else None

    def offsets(self, code: CodeType) -> frozenset[int]:
        return frozenset([body(code)[0].offset])


class GivenCall(_Call):
    """Of a callable that we were handed, and hold weakly."""

    def __init__(self, step: object) -> None:
        callee = _callee(step)
        if callee is None:
            what = f"the class {class_name(step)}" if is_a(step, type) else f"a {class_name(type(step))}"  # type: ignore[arg-type]
            raise TypeError(f"step must be a function or method written in Python, a name, or FILE:LINE, not {what}")
        self._function, self._instance = weakref.ref(callee.function), callee.instance
        self.description = f"a call of {callee.function.__qualname__.rpartition('<locals>.')[2]}"

    def _callee(self) -> _Callee | None:
        function = self._function()
        return _Callee(function, self._instance) if function else None

    def is_in(self, code: CodeType, qualname: str, module: object) -> bool:
        return False

    def counts(self, frame: FrameType) -> bool:
        callee = self._callee()
        return callee is not None and callee.is_running(frame)


class NamedCall(_Call):
    """Of what a dotted name means when the call is made or, while it means nothing, of a function defined under it."""

    def __init__(self, name: str, namespaces: Sequence[dict[str, Any]]) -> None:
        self.description = f"a call of {name}"
        self._parts, self._namespaces = name.replace(".<locals>", "").split("."), namespaces
        if not all(map(str.isidentifier, self._parts)):
            raise ValueError(f"{name!r} is not a step: give a function, Class.method, module.function or FILE:LINE")
        if len(self._parts) > 1 and type(self._look_up()[1]) is BuiltinFunctionType:
            raise TypeError(f"{name} is not written in Python, so its calls cannot be seen: name its caller")

    def _look_up(self) -> tuple[Any, Any]:
        """What the name means, after the object of which that is an attribute."""
        first, *rest = self._parts
        owner, obj = (
            None,
            next((namespace[first] for namespace in self._namespaces if first in namespace), sys.modules.get(first)),
        )
        for part in rest:
            if obj is None:
                break
            owner, obj = obj, _attribute(obj, part)
        return owner, obj

    def _callee(self) -> _Callee | None:
        (owner, obj), name = self._look_up(), self._parts[-1]
        callee = _callee(_undecorated(obj, name) or obj)
        if callee is None:
            return None
        is_inherited = is_a(owner, type) and type(obj) is FunctionType and name not in members(owner)
        function = _undecorated(callee.function, name) or callee.function
        return _Callee(function, callee.instance, owner if is_inherited else None)

    def may_come_to_be_in(self, code: CodeType) -> bool:
        return code.co_name == self._parts[-1]

    def is_in(self, code: CodeType, qualname: str, module: object) -> bool:
        if code.co_name != self._parts[-1] or not code.co_flags & inspect.CO_OPTIMIZED:
            return False
        if len(self._parts) == 1:  # `train` must not mean every library's, nor `Module.train`
            return qualname.rpartition("<locals>.")[2] == code.co_name and not is_library(code.co_filename)
        stem = os.path.splitext(os.path.basename(code.co_filename))[0]
        paths = (f"{owner}.{qualname}".replace(".<locals>", "") for owner in (module, stem) if type(owner) is str)
        return any(path.split(".")[-len(self._parts) :] == self._parts for path in paths)

    def counts(self, frame: FrameType) -> bool:
        callee = self._callee()
        return callee is None or callee.is_running(frame)
