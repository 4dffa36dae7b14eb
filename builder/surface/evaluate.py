"""An abstract interpreter: it works out what a package's declarations come to, without running them.

It walks syntax trees. A module's or class's name is worked out when it is first used, from the statements
that bind or change it. What is neither in the package nor modelled in values.py is UNKNOWN. Both branches of
a condition on an UNKNOWN are read, and what they assign is UNKNOWN too.
"""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from builder.surface import values as model
from builder.surface.names import Names, bound_by
from builder.surface.values import MISSING, UNKNOWN, Class, External, Function, Hint, Instance, Opaque, Raised

MAX_STEPS = 3_000_000
_MAX_LENGTH = 20_000
_UNSAFE_METHODS = re.compile("_|format|center|[lr]just|zfill|expandtabs|to_bytes|mro")
_MUTATORS = {"append", "extend", "add", "update", "remove", "discard", "insert", "pop", "setdefault", "clear"}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mult: lambda a, b: a * b if abs(a) + abs(b) < 2**64 else UNKNOWN,
    ast.Pow: lambda a, b: a**b if abs(a) < 2**64 and abs(b) <= 64 else UNKNOWN,
    ast.LShift: lambda a, b: a << b if abs(a) < 2**64 and b <= 64 else UNKNOWN,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_BAD_OPERAND = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
FAILURES = (Opaque, *_BAD_OPERAND, RecursionError, SyntaxError, re.error)
"""What an operation raises when it is given a value that the model does not cover."""


class TooLong(Exception):
    """The code takes more than MAX_STEPS to read."""


class _Jump(Exception):
    def __init__(self, node: ast.stmt, value: Any = None) -> None:
        self.node, self.value = node, value


class Scope(model.StandIn):
    """The names of a module, a class or a call. Those that `body` binds are worked out on first use."""

    def __init__(self, reader: "Evaluator", module: str, parent: Self | None, body: list[ast.stmt]) -> None:
        self.reader, self.module, self.parent, self.body = reader, module, parent, body
        self.values: dict[str, Any] = {}
        self.owner: Class | None = None
        self.unsure = False
        """Whether the current statement may not be reached."""
        self.may_have_returned = False
        self.pending: dict[str, list[ast.stmt]] = defaultdict(list)
        self._done: set[ast.stmt] = set()
        for node in body:
            for name in set(_touched(node)):
                self.pending[name].append(node)

    def own(self, name: str) -> Any:
        """Returns the value of a name of this very scope, or MISSING."""
        for node in self.pending.pop(name, ()):
            if node not in self._done:
                self._done.add(node)
                unsure, self.unsure = self.unsure, False
                try:
                    self.reader.run([node], self)
                except (Raised, _Jump):
                    self.values[name] = UNKNOWN
                self.unsure = unsure
        value = self.values.get(name, MISSING)
        return value() if isinstance(value, _Import) else value

    def lookup(self, name: str) -> Any:
        value = self.own(name)
        if value is not MISSING or name in self.values:
            return value
        if self.parent:
            return self.parent.lookup(name)
        found = self.reader.starred(self, name)
        return self.reader.builtins.get(name, UNKNOWN) if found is MISSING else found


class _Import(partial[Any]):
    """An imported name. Its module is read only if the name is used."""


def _touched(node: ast.AST) -> Iterator[str]:
    """Yields the names that a statement binds, or whose values it changes."""
    if isinstance(node, ast.stmt):
        yield from bound_by(node)
    roots = [node.value] if isinstance(node, ast.Expr) else getattr(node, "targets", [])
    for root in roots:
        while isinstance(root, ast.Attribute | ast.Subscript | ast.Call):
            root = root.func if isinstance(root, ast.Call) else root.value
        if isinstance(root, ast.Name):
            yield root.id
    if isinstance(node, ast.If | ast.Try | ast.With | ast.For | ast.While | ast.ExceptHandler):
        for child in ast.iter_child_nodes(node):
            yield from _touched(child)


class Evaluator:
    def __init__(self, names: Names, calls: Mapping[str, Callable[..., Any]] | None = None) -> None:
        """`calls` adds models of outside functions to those of values.py."""
        self.names = names
        self.calls = {**model.CALLS, **(calls or {})}
        self.on_skip: Callable[[ast.AST, Scope], None] = lambda _node, _scope: None
        """Called with each call or statement whose effect is unknown."""
        self.builtins = model.BUILTINS | {
            "getattr": self._getattr,
            "hasattr": lambda value, name: self._getattr(value, name, ...) is not ...,
            "map": lambda function, values: [self.call(function, each) for each in values],
            "vars": lambda cls: {key: cls.scope.own(key) for key in [*cls.scope.pending, *cls.scope.values]},
        }
        self._modules: dict[str, Scope] = {}
        self._steps = 0

    def value(self, reference: str) -> Any:
        """Returns the value of `MODULE:EXPRESSION`, or UNKNOWN. Raises TooLong."""
        module, _, text = reference.partition(":")
        with suppress(Raised):
            if isinstance(scope := self.module(module), Scope):
                return self.evaluate(ast.parse(text, mode="eval").body, scope)
        return UNKNOWN

    def module(self, name: str) -> Any:
        if name not in self.names.modules:
            name = name.replace("typing_extensions", "typing")
            inside = name.partition(".")[0] in self.names.modules
            return UNKNOWN if inside else model.MODELS.get(name, model.external(name))
        if name not in self._modules:
            self._modules[name] = Scope(self, name, None, self.names.parse(name).body)
            self._modules[name].values["__name__"] = name
        return self._modules[name]

    def scope(self, parent: Scope, values: Mapping[str, Any]) -> Scope:
        scope = Scope(self, parent.module, parent, [])
        scope.values.update(values)
        return scope

    def starred(self, scope: Scope, name: str) -> Any:
        """Returns what a module's `import *` statements give `name`, or MISSING."""
        for node in scope.pending.get("*", ()):
            origin = self.names.absolute(scope.module, node) if isinstance(node, ast.ImportFrom) else ""
            if self.names.has(origin, name):
                return self._imported(origin, name)
        return MISSING

    def _imported(self, module: str, name: str) -> Any:
        return self.attribute(self.module(module), name)

    # Attributes and calls.

    def attribute(self, value: Any, name: str) -> Any:
        """Raises AttributeError if there is no such attribute."""
        match value:
            case _ if value is UNKNOWN:
                return UNKNOWN
            case External() | Hint() | Class() | type() if name == "__module__":
                origin = value.origin if isinstance(value, Hint) else value
                return "builtins" if isinstance(origin, type) else "elsewhere"
            case External():
                return self.module(f"{value.name}.{name}")
            case Scope():
                return self._global(value, name)
            case model.Field():
                return value.annotation() if name == "type" else vars(value).get(name, UNKNOWN)
            case Instance() if name in value.attributes:
                return value.attributes[name]
            case Instance():
                return self._inherited(_line(value), value, name)
            case model.Super():
                line = _line(value.of)
                return self._inherited(line[line.index(value.after) + 1 :], value.of, name)
            case Class() if name == "__annotations__" and name not in value.scope.values:
                return {each.name: each.annotation() for each in value.fields}
            case Class():
                special = {"__name__": value.name, "__mro__": value.mro, "__members__": value.members}
                found = (special | value.members).get(name, MISSING)
                return self._inherited(value.mro, value, name) if found is MISSING else found
        is_data = isinstance(value, (*model.DATA, re.Match)) or value in model.DATA
        if is_data and not _UNSAFE_METHODS.match(name) and callable(method := getattr(value, name)):
            return method
        raise Opaque

    def _global(self, module: Scope, name: str) -> Any:
        if (submodule := f"{module.module}.{name}") in self.names.modules:
            is_defined = any(not isinstance(each, ast.ImportFrom) for each in module.pending.get(name, ()))
            imports = (e for e in module.body if isinstance(e, ast.ImportFrom) and name in bound_by(e))
            shadowed = any(self.names.absolute(module.module, each) != module.module for each in imports)
            return module.own(name) if is_defined or shadowed else self.module(submodule)
        for find in (module.own, partial(self.starred, module)):
            if (found := find(name)) is not MISSING:
                return found
        return MISSING if name in module.values else self.call(module.own("__getattr__"), name)

    def _inherited(self, line: list[Any], receiver: Instance | Class, name: str) -> Any:
        for cls in line:
            if isinstance(cls, External) and (method := self.calls.get(f"{cls.name}.{name}")):
                return partial(method, receiver)
            if isinstance(cls, Class) and (found := cls.scope.own(name)) is not MISSING:
                if isinstance(found, model.Field):
                    return found.default if found.default is not MISSING else self.call(found.default_factory)
                if not isinstance(found, Function) or "staticmethod" in found.decorators:
                    return found
                if "classmethod" in found.decorators:
                    return partial(found, _line(receiver)[0])
                if isinstance(receiver, Class):
                    return found
                is_property = found.decorators & {"property", "cached_property"}
                return found(receiver) if is_property else partial(found, receiver)
        if all(isinstance(each, Class) for each in line) and name != "__getattr__":
            raise AttributeError(name)
        raise Opaque

    def _getattr(self, value: Any, name: str, *default: Any) -> Any:
        if value is UNKNOWN or name is UNKNOWN:
            raise Opaque
        try:
            return self.attribute(value, name)
        except AttributeError:
            return default[0] if default else UNKNOWN

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Raises Opaque if the effect of the call is unknown, and Raised if the call is sure to fail."""
        function = function.origin if isinstance(function, Hint) else function
        if isinstance(function, Class):
            return self._construct(function, args, kwargs)
        if isinstance(function, External):
            function = self.calls.get(function.name)
        if function is type:
            return model.type_of(*args)
        is_host = isinstance(function, type | type(len)) and function.__name__ not in {*_MUTATORS, "dict"}
        if not callable(function) or (is_host and any(each is UNKNOWN for each in args)):
            raise Opaque
        if function in (bytes, object):
            return Instance(model.external("builtins.object"))
        if function in (len, min, max) and any(each is UNKNOWN for each in args[0]):
            raise Opaque
        try:
            return function(*args, **kwargs)
        except (ValueError, LookupError) as error:
            raise Raised(type(error)) from None

    def _construct(self, cls: Class, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if cls.members:
            return next((each for each in cls if each.attributes["value"] in args), UNKNOWN)
        instance = Instance(cls)
        try:
            constructor = self._inherited(cls.mro, instance, "__init__")
        except (Opaque, AttributeError):
            names = [each.name for each in cls.fields] if args else []
            instance.attributes = dict(zip(names, args, strict=False)) | kwargs
        else:
            self.call(constructor, *args, **kwargs)
        return instance

    def enter(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result of a call to one of the package's own functions."""
        node, signature = function.node, function.node.args
        positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        named = {*positional, *(each.arg for each in signature.kwonlyargs)}
        values = dict.fromkeys(named, UNKNOWN) | function.defaults | dict(zip(positional, args, strict=False))
        values |= {key: each for key, each in kwargs.items() if key in named}
        if signature.vararg:
            values[signature.vararg.arg] = args[len(positional) :]
        if signature.kwarg:
            values[signature.kwarg.arg] = {key: each for key, each in kwargs.items() if key not in named}
        owner = function.scope.owner
        scope = self.scope((owner and function.scope.parent) or function.scope, values)
        if owner and args:
            scope.values["super"] = lambda *_: model.Super(owner, args[0])
        if isinstance(node, ast.Lambda):
            return self.evaluate(node.body, scope)
        result = None
        try:
            self.run(node.body, scope)
        except _Jump as jump:
            result = jump.value
        except Raised:
            if not scope.may_have_returned:
                raise
        return UNKNOWN if scope.may_have_returned else result

    # Statements.

    def run(self, body: list[ast.stmt], scope: Scope) -> None:
        for node in body:
            try:
                self._execute(node, scope)
            except FAILURES:
                self.on_skip(node, scope)
                scope.may_have_returned |= any(isinstance(each, ast.Return) for each in ast.walk(node))
                for name in _touched(node):
                    _spoil(scope.values.get(name))
                    scope.values[name] = UNKNOWN

    def _execute(self, node: ast.stmt, scope: Scope) -> None:
        value = partial(self.evaluate, scope=scope)
        match node:
            case ast.Expr(ast.Yield() | ast.YieldFrom()):
                scope.may_have_returned = True
            case ast.Expr():
                value(node.value)
            case ast.Assign():
                result = value(node.value)
                for target in node.targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign() if node.value:
                self._assign(node.target, value(node.value), scope)
            case ast.AugAssign():
                self._assign(node.target, value(ast.BinOp(node.target, node.op, node.value)), scope)
            case ast.Delete([ast.Subscript(holder, key)]) if not scope.unsure:
                value(holder).pop(value(key), None)
            case ast.Return() | ast.Break() | ast.Continue():
                raise _Jump(node, value(node.value) if isinstance(node, ast.Return) and node.value else None)
            case ast.Raise():
                kind = value(getattr(node.exc, "func", node.exc)) if node.exc else None
                raise Raised(kind if isinstance(kind, type) else Exception)
            case ast.If() if (test := self._truth(value(node.test))) is not None:
                self.run(node.body if test else node.orelse, scope)
            case ast.If():
                self._maybe([node.body, node.orelse], scope)
            case ast.For():
                self._loop(node, scope)
            case ast.With():
                self.run(node.body, scope)
            case ast.Try():
                self._try(node, scope)
            case ast.Import():
                for alias in node.names:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    scope.values[alias.asname or module] = _Import(self.module, module)
            case ast.ImportFrom():
                origin = self.names.absolute(scope.module, node)
                for alias in node.names:
                    scope.values[alias.asname or alias.name] = _Import(self._imported, origin, alias.name)
            case ast.FunctionDef():
                scope.values[node.name] = self._function(node, scope)
            case ast.ClassDef():
                bases = [getattr(base, "origin", base) for base in map(value, node.bases)]
                cls = Class(node.name, bases, Scope(self, scope.module, scope, node.body))
                scope.values[node.name] = cls.scope.owner = cls
                for decorator in node.decorator_list:
                    with suppress(Raised, *FAILURES):
                        self.call(value(decorator), cls)
            case ast.Pass() | ast.Assert() | ast.Global() | ast.Nonlocal() | ast.AnnAssign():
                pass
            case _:
                raise Opaque

    def _maybe(self, branches: list[list[ast.stmt]], scope: Scope) -> None:
        """Reads branches that may not run. After one that may leave the block, the rest may not run."""
        stays_unsure = scope.unsure
        for branch in branches:
            scope.unsure = True
            try:
                self.run(branch, scope)
            except Raised:
                pass
            except _Jump as jump:
                stays_unsure = True
                scope.may_have_returned |= isinstance(jump.node, ast.Return)
        scope.unsure = stays_unsure

    def _loop(self, node: ast.For, scope: Scope) -> None:
        unsure = scope.unsure
        for item in list(self.evaluate(node.iter, scope)):
            self._assign(node.target, item, scope)
            try:
                self.run(node.body, scope)
            except _Jump as jump:
                if isinstance(jump.node, ast.Return):
                    raise
                if isinstance(jump.node, ast.Break):
                    return
            scope.unsure = unsure or scope.may_have_returned
        self.run(node.orelse, scope)

    def _try(self, node: ast.Try, scope: Scope) -> None:
        try:
            self.run(node.body, scope)
        except Raised as error:
            for handler in node.handlers:
                caught = self.evaluate(handler.type, scope) if handler.type else Exception
                kinds = caught if isinstance(caught, tuple) else (caught,)
                if any(not isinstance(each, type) or issubclass(error.kind, each) for each in kinds):
                    self.run(handler.body, scope)
                    break
            else:
                raise
        else:
            self.run(node.orelse, scope)
        self.run(node.finalbody, scope)

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        value = UNKNOWN if scope.unsure else value
        match target:
            case ast.Name():
                scope.values[target.id] = value
            case ast.Tuple() | ast.List():
                parts = [UNKNOWN] * len(target.elts) if value is UNKNOWN else list(value)
                if len(parts) != len(target.elts):
                    raise Opaque
                for each, part in zip(target.elts, parts, strict=True):
                    self._assign(each, part, scope)
            case ast.Subscript():
                holder, key = self.evaluate(target.value, scope), self.evaluate(target.slice, scope)
                if isinstance(holder, dict) or (isinstance(holder, list) and isinstance(key, int)):
                    holder[key] = value
                else:
                    _spoil(holder)
            case ast.Attribute():
                holder = self.evaluate(target.value, scope)
                if isinstance(holder, Instance | Class):
                    names = holder.attributes if isinstance(holder, Instance) else holder.scope.values
                    names[target.attr] = value
            case _:
                raise Opaque

    def _function(self, node: ast.FunctionDef | ast.Lambda, scope: Scope) -> Function:
        signature = node.args
        pairs = [
            *zip([*signature.posonlyargs, *signature.args][::-1], signature.defaults[::-1], strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        return Function(node, scope, {arg.arg: self.evaluate(given, scope) for arg, given in pairs if given})

    # Expressions.

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooLong
        try:
            value = self._expression(node, scope)
        except FAILURES:
            if isinstance(node, ast.Call):
                self.on_skip(node, scope)
            return UNKNOWN
        too_long = isinstance(value, model.DATA) and operator.length_hint(value) > _MAX_LENGTH
        return UNKNOWN if too_long else value

    def annotation(self, node: ast.expr, scope: Scope) -> Any:
        """Returns a type hint, which may be written as a string."""
        with suppress(Raised, *FAILURES):
            return self._unquoted(self.evaluate(node, scope), scope)
        return UNKNOWN

    def _unquoted(self, value: Any, scope: Scope) -> Any:
        return self.evaluate(ast.parse(value, mode="eval").body, scope) if isinstance(value, str) else value

    def _truth(self, value: Any) -> bool | None:
        is_unknown = value is UNKNOWN or (isinstance(value, External) and value.name not in self.calls)
        return None if is_unknown else bool(value)

    def _expression(self, node: ast.expr, scope: Scope) -> Any:
        value = partial(self.evaluate, scope=scope)
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return scope.lookup(node.id)
            case ast.Attribute():
                return self.attribute(value(node.value), node.attr)
            case ast.Call():
                return self._call(node, scope)
            case ast.List() | ast.Tuple() | ast.Set():
                kind = {ast.List: list, ast.Tuple: tuple, ast.Set: set}[type(node)]
                return kind(self._items(node.elts, scope))
            case ast.Dict():
                found: dict[Any, Any] = {}
                for key, each in zip(node.keys, map(value, node.values), strict=True):
                    found |= {value(key): each} if key else {UNKNOWN: UNKNOWN} if each is UNKNOWN else each
                return found
            case ast.Subscript():
                return self._subscript(value(node.value), value(node.slice), scope)
            case ast.Slice():
                return slice(*(each and value(each) for each in (node.lower, node.upper, node.step)))
            case ast.JoinedStr():
                return "".join(map(value, node.values))
            case ast.FormattedValue() if not node.format_spec:
                return (repr if node.conversion == ord("r") else str)(value(node.value))
            case ast.BoolOp():
                return self._boolean(node, scope)
            case ast.IfExp() if (test := self._truth(value(node.test))) is not None:
                return value(node.body if test else node.orelse)
            case ast.UnaryOp(ast.Not()) if (test := self._truth(value(node.operand))) is not None:
                return not test
            case ast.UnaryOp(ast.USub()):
                return -value(node.operand)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                left, right = value(node.left), value(node.right)
                if isinstance(node.op, ast.BitOr) and not isinstance(left, model.DATA):
                    return model.hint(model.UNION, (left, right))
                return _OPERATORS[type(node.op)](left, right)
            case ast.Compare():
                sides = [value(each) for each in (node.left, *node.comparators)]
                return all(map(_compare, node.ops, sides, sides[1:]))
            case ast.NamedExpr():
                self._assign(node.target, result := value(node.value), scope)
                return result
            case ast.Lambda():
                return self._function(node, scope)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp():
                items = list(self._generate(node.elt, node.generators, self.scope(scope, {})))
                return set(items) if isinstance(node, ast.SetComp) else items
            case ast.DictComp():
                pair = ast.Tuple([node.key, node.value])
                pairs = self._generate(pair, node.generators, self.scope(scope, {}))
                return dict((UNKNOWN, UNKNOWN) if each is UNKNOWN else each for each in pairs)
        raise Opaque

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        function = self.evaluate(node.func, scope)
        if function is UNKNOWN:
            raise Opaque
        args = self._items(node.args, scope)
        keys = [ast.Constant(each.arg) if each.arg else None for each in node.keywords]
        kwargs = self._expression(ast.Dict(list(keys), [each.value for each in node.keywords]), scope)
        if kwargs.pop(UNKNOWN, None) is not None:
            kwargs["**"] = UNKNOWN
        holder = getattr(function, "__self__", None)
        if not (isinstance(holder, list | set | dict) and function.__name__ in _MUTATORS):
            return self.call(function, *args, **kwargs)
        with suppress(*FAILURES):
            if not scope.unsure:
                return self.call(function, *args, **kwargs)
        _spoil(holder)
        raise Opaque

    def _items(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        items = []
        for node in nodes:
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node, scope)
            items += list(value) if isinstance(node, ast.Starred) and value is not UNKNOWN else [value]
        return items

    def _subscript(self, holder: Any, key: Any, scope: Scope) -> Any:
        if isinstance(holder, Class) and holder.members:
            holder = holder.members
        if isinstance(holder, External | Class | type):
            args = key if isinstance(key, tuple) else (key,)
            types = 0 if holder is model.LITERAL else 1 if holder is model.ANNOTATED else len(args)
            unquoted = (self._unquoted(each, scope) for each in args[:types])
            return model.hint(holder, (*unquoted, *args[types:]))
        return holder[key]

    def _boolean(self, node: ast.BoolOp, scope: Scope) -> Any:
        decisive, sure = isinstance(node.op, ast.Or), True
        for each in node.values:
            truth = self._truth(value := self.evaluate(each, scope))
            if truth is decisive:
                return value if sure or isinstance(value, bool) else UNKNOWN
            sure &= truth is not None or each is node.values[-1]
        return value if sure else UNKNOWN

    def _generate(self, element: ast.expr, loops: list[ast.comprehension], scope: Scope) -> Iterator[Any]:
        if not loops:
            yield self.evaluate(element, scope)
            return
        for item in list(self.evaluate(loops[0].iter, scope)):
            self._assign(loops[0].target, item, scope)
            tests = [self._truth(self.evaluate(each, scope)) for each in loops[0].ifs]
            if False not in tests:
                yield from [UNKNOWN] if None in tests else self._generate(element, loops[1:], scope)


def _line(value: Instance | Class) -> list[Any]:
    cls = value.cls if isinstance(value, Instance) else value
    return cls.mro if isinstance(cls, Class) else [cls]


def _spoil(holder: Any) -> None:
    """Marks a container as one that was changed in an unknown way."""
    if isinstance(holder, dict):
        holder[UNKNOWN] = UNKNOWN
    elif isinstance(holder, list | set):
        (holder.append if isinstance(holder, list) else holder.add)(UNKNOWN)


def _compare(op: ast.cmpop, left: Any, right: Any) -> bool:
    if left is UNKNOWN or right is UNKNOWN:
        raise Opaque
    if isinstance(op, ast.Is | ast.IsNot):
        return (left is right) is isinstance(op, ast.Is)
    if isinstance(op, ast.In | ast.NotIn):
        found = not any(right is each for each in model.EMPTY) and left in right
    elif isinstance(op, ast.Eq | ast.NotEq):
        found = left == right
        if isinstance(left, External | Instance) and isinstance(right, str | int):
            raise Opaque
    else:
        return bool(_OPERATORS[type(op)](left, right))
    containers = (each for each in (left, right) if isinstance(each, list | tuple | set | dict))
    if not found and any(UNKNOWN in each for each in containers):
        raise Opaque
    return found is isinstance(op, ast.In | ast.Eq)
