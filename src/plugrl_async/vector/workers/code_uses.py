"""Read from a function's bytecode which names it reads and assigns.

Bytecode is there for code that has no source, such as that of `python -c`. It tells nothing of
values: `sharing.py` looks those up.
"""

import dis
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_FILLERS = ("EXTENDED_ARG", "NOP", "PUSH_NULL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Scope(Enum):
    GLOBAL = auto()
    MODULE = auto()  # a local name that an `import` in the function has bound
    LOCAL = auto()  # or a variable of an enclosing function
    RESULT = auto()  # of a call, an index or any other expression


class Name(NamedTuple):
    """A dotted name, such as `np.random.rand`."""

    scope: Scope
    root: str = ""
    attributes: tuple[str, ...] = ()

    def plus(self, attribute: str) -> "Name":
        return self._replace(attributes=(*self.attributes, attribute))

    def __str__(self) -> str:
        return ".".join([self.root or "(...)", *self.attributes])


@dataclass
class Uses:
    """Of a function together with the functions inside it. Dicts keep the code's order."""

    reads: dict[Name, None] = field(default_factory=dict)
    assigns: dict[Name, None] = field(default_factory=dict)  # globals, attributes and nonlocals
    words: set[str] = field(default_factory=set)  # its globals, attributes and keyword arguments
    codes: set[CodeType] = field(default_factory=set)


@lru_cache(4096)
def uses_of(code: CodeType) -> Uses:
    uses = Uses()
    _read(code, uses, {})
    return uses


def uses_from(kind: type, methods: Iterable[str], but: Container[str] = ()) -> list[Uses]:
    """Of these methods of a class, and of the methods and global functions that they name."""
    found: dict[CodeType, Uses] = {}

    def named(words: Iterable[str], namespaces: Iterable[Mapping[str, Any]]) -> list[FunctionType]:
        members = [x.get(word) for x in namespaces for word in words if word not in but]
        return [member for member in members if isinstance(member, FunctionType)]

    classes = [vars(base) for base in kind.__mro__]
    functions = named(list(methods), classes)
    while functions:
        if (function := functions.pop()).__code__ not in found:
            uses = found[function.__code__] = uses_of(function.__code__)
            beside = named(uses.words, [function.__globals__])
            functions += named(uses.words, classes)
            functions += [x for x in beside if x.__globals__ is function.__globals__]
    return list(found.values())


def _read(code: CodeType, uses: Uses, imported: dict[str, Name]) -> None:
    uses.codes.add(code)
    uses.words.update(code.co_names)
    imported = dict(imported)
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _FILLERS]
    current = module = Name(Scope.RESULT)  # what the instruction before has left on the stack
    updated: dict[str, Name] = {}  # by attribute: the `a` of an `a.b += c` that has begun
    for k, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        before = instructions[k - 1].opname
        if operation in _ATTRIBUTE_LOADS:
            if before == "COPY":
                updated[name] = current
            current = current.plus(name)
            continue
        if operation == "COPY":
            continue
        if operation in ("STORE_ATTR", "DELETE_ATTR"):
            owner = updated.get(name, current) if before == "SWAP" else current
            uses.assigns[owner.plus(name)] = None
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            uses.assigns[Name(Scope.GLOBAL, name)] = None
        elif operation == "STORE_DEREF" and name in code.co_freevars:
            uses.assigns[Name(Scope.LOCAL, name)] = None
        elif operation.startswith("STORE_") and before in ("IMPORT_NAME", "IMPORT_FROM"):
            bound = name[0] if isinstance(name, tuple) else name
            # `import a.b` binds `a`.
            whole_package = before == "IMPORT_NAME" and module.root.startswith(f"{bound}.")
            imported[bound] = Name(Scope.MODULE, bound) if whole_package else current
            current = Name(Scope.RESULT)
        # `setattr(self, ...)` is as harmless as `self.a = ...`.
        harmless = current == Name(Scope.GLOBAL, "setattr") and _loads_self(instruction)
        if current.scope is not Scope.RESULT and not harmless and operation != "IMPORT_FROM":
            uses.reads[current] = None
        if operation == "IMPORT_NAME":
            current = module = Name(Scope.MODULE, name)
        elif operation == "IMPORT_FROM":
            current = module.plus(name)
        else:
            current = _loaded_by(instruction, imported)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _read(constant, uses, imported)
        elif isinstance(constant, tuple):  # such as the keywords of a call
            uses.words.update(word for word in constant if isinstance(word, str))


def _loaded_by(instruction: dis.Instruction, imported: dict[str, Name]) -> Name:
    operation, name = instruction.opname, instruction.argval
    if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
        return imported.get(name, Name(Scope.GLOBAL, name))
    if "LOAD_FAST" in operation or operation == "LOAD_DEREF":
        name = name[-1] if isinstance(name, tuple) else name  # one instruction may name two
        return imported.get(name, Name(Scope.LOCAL, name))
    return Name(Scope.RESULT)


def _loads_self(instruction: dis.Instruction) -> bool:
    name = instruction.argval
    first = name[0] if isinstance(name, tuple) and name else name
    return instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and first == "self"
