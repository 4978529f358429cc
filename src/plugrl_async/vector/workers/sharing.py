"""The rule that says whether an env may share its process with other envs.

An env may if it and each of its wrappers
- comes from a package that our tests cover (`shared/libraries.py`),
- or declares `metadata["shares_process"]`,
- or is plain Python that keeps its state on `self`. Its code assigns no global, uses nothing
  changeable at module or class level, draws from no global generator, and uses no unknown library.

The rule looks at an env that has been built: at what it holds, and at the code that this leads to.
It runs none of that code. Whatever it cannot follow is a doubt, which only costs speed.
"""

import builtins
import gc
import io
import logging
import os
import random
import re
import sys
import types
from collections.abc import Iterator, Sequence
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from plugrl_async._base import pickling
from plugrl_async.envs.layers import layers_of, wrapped_by
from plugrl_async.vector.shared.libraries import (
    COVERED,
    is_copied,
    is_installed,
    is_trusted,
    libraries_kept_apart_by,
    package_of,
)
from plugrl_async.vector.workers.code_uses import Name, Scope, uses_of

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, object})
_CONSTANTS = (
    *(Enum, Decimal, Fraction, PurePath, re.Pattern, np.generic, np.dtype, np.ufunc, CodeType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias, types.UnionType),
    *(types.EllipsisType, types.NotImplementedType, logging.Logger, io.TextIOBase),
)
_CONSTANT_PACKAGES = ("typing", "typing_extensions", "dataclasses", "datetime", "loguru")
_CONSTANT_HOLDERS = (tuple, frozenset, property, staticmethod, classmethod, types.MappingProxyType)
_UNFOLLOWED = (globals, vars, exec, eval, __import__, setattr, delattr, os.chdir, os.putenv)
_BOOKKEEPING = re.compile(r"__\w+__|_\w+_|_abc_impl|_is_protocol|_field_defaults|metadata")
"""Class attributes that are Python's own, such as an enum's members, or that Gymnasium asks for."""
DRAWS_GLOBALLY = "it draws from a global random generator"
SAMPLES_SHARED_SPACE = "its code may sample"
_MOST_BYTES = 1 << 21
_MISSING = object()


class Holder(Enum):
    ENV = auto()  # this env alone
    FACTORY = auto()  # its factory, of which each env has a copy
    PROCESS = auto()  # a module or a class, and so every env of the process


def declaration(env: Any) -> bool | None:
    """What an env or a wrapper says of itself. A wrapper only passes the metadata beneath it on."""
    own = getattr(env, "__dict__", {})
    metadata = own.get("metadata") or own.get("_metadata") or getattr(type(env), "metadata", None)
    if not isinstance(metadata, dict) or metadata is getattr(wrapped_by(env), "metadata", None):
        return None
    return metadata.get("shares_process")


class SharingRule:
    """For the envs of one worker. It looks only once at code that they have in common."""

    def __init__(self) -> None:
        self.packages: set[str] = set()  # that the envs were seen to use, but for trusted ones
        self.words: set[str] = set()  # the attributes and keywords in their own code
        self.shared_values: dict[str, tuple[str, Any]] = {}  # by doubt: a name and its value
        self.package_of_doubt: dict[str, str] = {}
        self.shared_spaces: list[tuple[str, Space[Any]]] = []  # of classes and modules
        self._seen_for_good: dict[tuple[int, bool], Any] = {}
        self._own_packages: set[str] = set()
        self._shared_names: dict[str, str] = {}  # data of the classes and modules: name -> owner
        self._assigned_names: set[str] = set()  # attributes assigned on objects other than `self`
        # By name: each changeable global that factories use, and its pickle after the first build.
        self._factory_globals: dict[str, tuple[Any, bytes | None]] = {}

    def doubts(self, env: Any, factory: Any, exempt: Sequence[Any] = ()) -> Iterator[str]:
        """Each reason why this env might disturb another in its process, or be disturbed.

        The layers in `exempt` are not looked at.
        """
        self._seen: dict[tuple[int, Holder], Any] = {}
        self._copied_code: set[CodeType] = set()
        self._factory_classes: set[type] = set()  # of the objects that the factory holds
        layers = layers_of(env)
        self._own_packages |= {package_of(_module_of(type(layer))) for layer in layers}
        self._kept_apart = {name for layer in layers for name in libraries_kept_apart_by(layer)}
        self._declared = _declared_layers(layers) | {id(layer): layer for layer in exempt}
        for layer in layers:
            if declaration(layer) is False and not any(layer is other for other in exempt):
                yield f"{type(layer).__name__} declares that it cannot share one"
        if id(layers[-1]) not in self._declared:
            yield from self._factory_doubts(factory, layers)
        self._in_factory = False
        yield from self._follow([(layer, Holder.ENV, type(layer).__name__) for layer in layers])
        for name in sorted(self._assigned_names & self._shared_names.keys()):
            yield f"its code may assign {self._shared_names[name]}.{name}"
        if self.shared_spaces and "sample" in self.words:
            yield f"{SAMPLES_SHARED_SPACE} {self.shared_spaces[-1][0]}, whose generator is shared"

    def _factory_doubts(self, factory: Any, layers: list[Any]) -> Iterator[str]:
        """A factory may be a method of a whole trainer, so only methods that it names count."""
        self._in_factory = True
        named = [x for layer in layers for x in _entry_points(getattr(layer, "__dict__", {}))]
        found = [(x, Holder.FACTORY, "its factory") for x in (factory, *named)]
        found += [(x, Holder.PROCESS, name) for name, (x, _) in self._factory_globals.items()]
        while found:
            yield from self._follow(found)
            methods = [
                member
                for kind in self._factory_classes
                for name, member in vars(kind).items()
                if name == "__call__" or name in self.words
            ]
            unseen = [x for x in methods if (id(x), Holder.FACTORY) not in self._seen]
            self._seen |= {(id(x), Holder.FACTORY): x for x in unseen}
            found = [(x, Holder.PROCESS, "its factory") for x in unseen]
        if any((id(layer), Holder.FACTORY) in self._seen for layer in layers):
            yield "its factory holds an env that exists already"
        for name, (value, first) in self._factory_globals.items():
            if first is None or _pickled(value) != first:
                yield f"its factory may change {name}, which all envs of a process share"

    def _follow(self, found: list[tuple[Any, Holder, str]]) -> Iterator[str]:
        """Each entry is a value, who holds it, and its name for people."""
        self._found = found
        while found:
            value, holder, name = found.pop()
            if type(value) in _ATOMS or not self._is_new(value, holder):
                continue
            if doubt := self._look_at(value, holder, name):
                yield doubt

    def _is_new(self, value: Any, holder: Holder) -> bool:
        is_code = issubclass(type(value), (type, ModuleType))
        for_good = is_code or (holder is Holder.PROCESS and not self._in_factory)
        seen: dict[Any, Any] = self._seen_for_good if for_good else self._seen
        key = id(value), self._in_factory if for_good else holder
        if key in seen:
            return False
        seen[key] = value  # which keeps its id taken
        return True

    def _add(self, values: Any, holder: Holder, name: str) -> None:
        if not _ATOMS.issuperset(map(type, values)):  # quick for a long list of numbers
            self._found += [(value, holder, name) for value in values]

    def _look_at(self, value: Any, holder: Holder, name: str) -> str | None:
        kind = type(value)
        if _is_global_generator(value):
            return f"{DRAWS_GLOBALLY}, through {name}"
        if any(value is function for function in _UNFOLLOWED):
            return f"it calls {value.__name__}()"
        if issubclass(kind, ModuleType):
            if is_trusted(value.__name__) and value is not np:
                return None
            if value is np or self._is_own(value.__name__):
                return f"it passes the module {value.__name__} around"
            return self._unknown(value.__name__)
        if issubclass(kind, type):
            return self._look_at_class(value)
        if kind is FunctionType:
            return self._look_at_function(value, holder)
        if kind is types.MethodType:
            self._add([value.__func__, value.__self__], holder, name)
        elif kind is cached_property:
            self._add([value.func], holder, name)
        elif _is_native_function(value):
            owner = getattr(value, "__self__", None)
            if owner is None or isinstance(owner, ModuleType):
                home = getattr(value, "__objclass__", value)  # a method's class
                return self._native(getattr(home, "__module__", None) or _module_of(kind))
            self._add([owner], holder, name)
        elif not (
            issubclass(kind, _CONSTANTS) or package_of(_module_of(kind)) in _CONSTANT_PACKAGES
        ):
            return self._look_at_object(value, holder, name)
        elif issubclass(kind, Enum):
            self._add([kind, value.value], holder, name)
        return None

    def _look_at_object(self, value: Any, holder: Holder, name: str) -> str | None:
        kind = type(value)
        if holder is Holder.ENV and id(value) in self._declared:
            return None
        if holder is Holder.ENV and package_of(_module_of(kind)) in self._kept_apart:
            return None
        if holder is Holder.PROCESS and issubclass(kind, Space):
            self.shared_spaces.append((name, value))
            self._add([kind], holder, name)
            return None
        is_of_process = holder is Holder.PROCESS or (id(value), Holder.PROCESS) in self._seen
        if is_of_process and not issubclass(kind, Space) and not _cannot_change(value):
            if not self._in_factory:
                self._add([kind], holder, name)
                doubt = f"it uses {name}, a changeable {kind.__name__} that a whole process shares"
                self.shared_values[doubt] = name, value
                return doubt
            if name not in self._factory_globals:  # such as settings, which it only reads
                self._factory_globals[name] = value, _pickled(value)
        own_classes = [base for base in kind.__mro__ if self._is_own(_module_of(base))]
        if holder is Holder.FACTORY:
            self._factory_classes.update(own_classes)
        else:
            self._add([kind], holder, name)
        if own_classes or is_trusted(_module_of(kind)):
            self._add(_parts_of(value), holder, name)
            if hasattr(kind, "_code_by_name"):  # a family, which loads code that its options name
                self._add(value._code_by_name(), holder, name)
        copied = holder is Holder.ENV and (id(value), Holder.FACTORY) in self._seen
        if copied and any(vars(x).keys() & {"__getstate__", "__reduce__"} for x in own_classes):
            return f"a copy of the {kind.__name__} that its factory holds may differ from it"
        return None

    def _look_at_class(self, kind: type) -> str | None:
        if any(type(layer) is kind for layer in self._declared.values()):
            return None
        known = self._kept_apart if is_trusted(_module_of(kind)) else ()
        bases = [base for base in kind.__bases__ if package_of(_module_of(base)) not in known]
        self._add(bases, Holder.PROCESS, kind.__name__)
        if _module_of(kind) == "builtins" and _is_from_an_extension(kind):
            return self._native(kind.__name__)
        if is_trusted(_module_of(kind)):
            if package_of(_module_of(kind)) in COVERED:
                self._add(_patches_in(kind), Holder.PROCESS, kind.__name__)
                self._add(_patches_in(sys.modules.get(_module_of(kind))), Holder.PROCESS, "a patch")
            return None
        if not self._is_own(_module_of(kind)):
            return self._unknown(_module_of(kind))
        self._add([type(kind)], Holder.PROCESS, kind.__name__)
        defaults = getattr(kind, "__dataclass_fields__", ())
        for name, member in vars(kind).items():
            if callable(member) or not _BOOKKEEPING.fullmatch(name):
                self._add([member], Holder.PROCESS, f"{kind.__name__}.{name}")
                if not (hasattr(member, "__get__") or name in defaults):
                    self._shared_names[name] = kind.__name__
        return None

    def _look_at_function(self, function: FunctionType, holder: Holder) -> str | None:
        module, title = function.__globals__.get("__name__"), function.__qualname__
        cells = _closure_of(function)
        if is_trusted(module) or str(module).startswith("namedtuple_"):
            wrapped = [x for x in cells.values() if callable(x)]  # as a decorator has
            self._add(wrapped, holder, title)
            return None
        # A fresh interpreter may have got a lambda by value, and never have imported its module.
        if package_of(module) in sys.modules and not self._is_own(module):
            return self._unknown(module)
        uses = uses_of(function.__code__)
        self.words |= uses.words
        if not is_copied(function):
            holder = Holder.PROCESS
        elif holder is Holder.FACTORY:
            self._copied_code |= uses.codes
        has_own_globals = holder is not Holder.PROCESS and function.__code__ in self._copied_code
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._add(defaults, holder, f"a default argument of {title}")
        self._add(vars(function).values(), holder, f"an attribute of {title}")
        self._add(_cells_not_followed(cells), holder, f"a variable that {title} uses")
        doubt = None
        for name in uses.reads:
            value, is_root = self._look_up(name, function, cells)
            if value is not _MISSING:
                private = is_root and (has_own_globals or name.scope is Scope.LOCAL)
                self._add([value], holder if private else Holder.PROCESS, str(name))
            elif name.scope is Scope.MODULE and not is_trusted(name.root):
                doubt = self._unknown(name.root) or doubt  # which it has yet to import
            elif name.scope is Scope.MODULE and "random" in (name.root, *name.attributes):
                doubt = f"{DRAWS_GLOBALLY}, through {name}"
        for name in uses.assigns:
            if self._assigns_to_process(name, function, cells, holder):
                return f"{title} assigns {name}"
        return doubt

    def _look_up(self, name: Name, function: FunctionType, cells: Any) -> tuple[Any, bool]:
        """The first value along a dotted name that is no module, and whether that is its root."""
        value = _root_of(name, function, cells)
        is_root = True
        for attribute in name.attributes:
            if not isinstance(value, ModuleType):
                break
            if not (is_trusted(value.__name__) or self._is_own(value.__name__)):
                break
            value, is_root = getattr(value, attribute, _MISSING), False
        return value, is_root

    def _assigns_to_process(
        self, name: Name, function: FunctionType, cells: dict[str, Any], holder: Holder
    ) -> bool:
        if not name.attributes:  # `global` or `nonlocal`
            return name.scope is Scope.GLOBAL or (name.root in cells and holder is not Holder.ENV)
        if name.root == "self" and len(name.attributes) == 1:
            return False
        if isinstance(_root_of(name, function, cells), (type, ModuleType, FunctionType)):
            return True
        # The object is in a variable, or is a result. It may be a class that the code has fetched.
        self._assigned_names.add(name.attributes[-1])
        return name.root == "cls" or bool(uses_of(function.__code__).words & {"type", "__class__"})

    def _is_own(self, module: str | None) -> bool:
        """Whether the rule reads this module's code: the user's, or that of the env's package."""
        if is_trusted(module):
            return False
        return package_of(module) in self._own_packages or not is_installed(package_of(module))

    def _unknown(self, module: str | None) -> str | None:
        """A factory may use any library, as only what it hands to the env stays in use."""
        package = package_of(module)
        return self._doubt_about(package, f"it uses {package}, which may keep state of its own")

    def _native(self, module: str) -> str | None:
        if is_trusted(module):
            return None
        return self._doubt_about(package_of(module), f"it uses the native code of {module}")

    def _doubt_about(self, package: str, doubt: str) -> str | None:
        self.packages.add(package)
        self.package_of_doubt[doubt] = package
        return None if self._in_factory else doubt


def _declared_layers(layers: list[Any]) -> dict[int, Any]:
    """By id. A library's wrapper needs no declaration, so one on it speaks for what is beneath."""
    declared = [k for k, layer in enumerate(layers) if declaration(layer)]
    if declared and is_trusted(_module_of(type(layers[declared[-1]]))):
        declared += range(declared[-1], len(layers))
    return {id(layers[k]): layers[k] for k in declared}


def _entry_points(attributes: dict[str, Any]) -> list[Any]:
    """The function or class that `gymnasium.make` called, which no factory holds."""
    if not isinstance(spec := attributes.get("spec"), EnvSpec):
        return []
    if not isinstance(spec.entry_point, str):
        return [spec.entry_point]
    module, _, name = spec.entry_point.partition(":")
    return [getattr(sys.modules.get(module), name, None)]


def _root_of(name: Name, function: FunctionType, cells: dict[str, Any]) -> Any:
    if name.scope is Scope.GLOBAL:
        return function.__globals__.get(name.root, getattr(builtins, name.root, _MISSING))
    if name.scope is Scope.MODULE:
        return sys.modules.get(name.root, _MISSING)
    return cells.get(name.root, _MISSING)


def _closure_of(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            cells[name] = cell.cell_contents
        except ValueError:  # it has no value yet
            cells[name] = None
    return cells


def _cells_not_followed(cells: dict[str, Any]) -> list[Any]:
    """A module is followed only to those of its attributes that the code names."""
    return [value for value in cells.values() if not isinstance(value, ModuleType)]


def _patches_in(owner: Any) -> list[FunctionType]:
    """The functions that somebody has put into a library's class or module."""
    functions = [x for x in getattr(owner, "__dict__", {}).values() if type(x) is FunctionType]
    packages = {x: package_of(x.__globals__.get("__name__")) for x in functions}
    return [x for x, package in packages.items() if not is_installed(package)]


def _is_global_generator(value: Any) -> bool:
    if value is random or value is np.random or value is np.random.mtrand._rand:  # noqa: SLF001
        return True
    if isinstance(value, type) or not callable(value) or value is np.random.default_rng:
        return False
    name = getattr(value, "__name__", "") if is_trusted(_module_of(type(value))) else ""
    if _is_native_function(value):
        name = value.__name__
    return any(vars(module).get(name) is value for module in (random, np.random))


def _is_native_function(value: Any) -> bool:
    kind = type(value)
    native = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
    return kind in native or kind.__name__ in _NATIVE_CALLABLES


_NATIVE_CALLABLES = (
    *("cython_function_or_method", "fused_cython_function", "instancemethod"),
    *("_ArrayFunctionDispatcher", "nb_func", "nb_method"),
)


def _module_of(kind: type) -> str:
    return str(getattr(kind, "__module__", "builtins"))  # a class of an extension may have none


def _is_from_an_extension(kind: type) -> bool:
    """Extensions that are written in Rust give their classes the module `builtins`."""
    heap_type = 1 << 9
    is_pointer = kind.__name__ == "SwigPyObject"  # what holds it tells whose it is
    return bool(kind.__flags__ & heap_type) and not (is_pointer or hasattr(builtins, kind.__name__))


def _parts_of(value: Any) -> list[Any]:
    """Its items and its attributes."""
    if type(value) is np.ndarray and value.dtype == object:
        return value.ravel().tolist()
    if type(value) is types.MappingProxyType:
        return list(value.values())
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    attributes = getattr(value, "__dict__", {})
    parts = [x for x in gc.get_referents(value) if x is not attributes and x is not type(value)]
    return [*parts, *attributes.values()]


def _pickled(value: Any) -> bytes | None:
    """None if that fails, or would take too long to repeat for every env."""
    try:
        data = pickling.dumps(value)
    except Exception:
        return None
    return data if len(data) < _MOST_BYTES else None


def _cannot_change(value: Any) -> bool:
    """Itself, that is. What it holds is looked at next."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return not value.flags.writeable
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    index_helper = _module_of(kind).startswith("numpy.lib")  # such as `np.r_`
    field = kind.__name__ == "_tuplegetter"
    return issubclass(kind, _CONSTANT_HOLDERS) or frozen or index_helper or field
