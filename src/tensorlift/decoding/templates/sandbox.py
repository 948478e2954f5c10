"""The jinja2 environment of chat templates: transformers' dialect and refusals, under a meter."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tensorlift.decoding.templates import metering
from tensorlift.decoding.templates.metering import Estimate, Meter, TemplateLimitError

# Compiling is not metered. Published templates reach 155,000.
MOST_SOURCE_CHARACTERS = 500_000

_meter: ContextVar[Meter] = ContextVar("meter")


def render(source: str, variables: dict[str, object]) -> str:
    template = _compile(source)
    token = _meter.set(Meter(variables))
    try:
        return template.render(variables)
    finally:
        _meter.reset(token)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    if len(source) > MOST_SOURCE_CHARACTERS:
        raise TemplateLimitError(f"is longer than {MOST_SOURCE_CHARACTERS:,} characters")
    sandbox = _Sandbox()
    return sandbox.from_string(_Reporting().visit(sandbox.parse(source)).set_environment(sandbox))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self) -> None:
        # The optimiser would evaluate expressions while compiling.
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _Generation])
        self.filters["tojson"] = _to_json
        self.filters = {name: _metered(x, metering.FILTER_COSTS.get(name)) for name, x in self.filters.items()}
        self.filters |= {"_made": _made, "_written": _written}
        self.tests |= {name: _metered(self.tests[name], cost) for name, cost in metering.TEST_COSTS.items()}
        self.globals |= {
            "dict": _Dict(),
            "namespace": _Namespace,
            "raise_exception": _raise,
            "strftime_now": _Now().strftime,
        }
        del self.globals["lipsum"]  # random text of any length

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        meter = _meter.get()
        meter.made(text := "".join(meter.counted(pieces)))
        return text

    def getitem(self, obj: object, argument: object) -> object:
        _meter.get().tick()  # A filter may follow a long path for each item.
        return super().getitem(obj, argument)

    def call_test(self, *args: Any, **kwargs: Any) -> object:
        _meter.get().tick()  # A filter may test any number of items and yield none.
        return super().call_test(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: object, right: object) -> object:
        meter = _meter.get()
        if operator == "+":
            return meter.added(left, right)
        if estimate := metering.OPERATOR_COSTS.get(operator):
            meter.expect(estimate(meter, left, right))
        return meter.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        meter = _meter.get()
        if isinstance(function, Macro):
            # Its `varargs` and `kwargs` are containers that nothing else would measure.
            meter.tick()
            meter.expect(sum(map(meter.size, (*args, *_given(kwargs).values()))))
        elif estimate := metering.METHOD_COSTS.get(getattr(function, "__name__", "")):
            args = _listed(args)
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)  # jinja2 wraps `format`
            is_method = isinstance(subject, str | bytes | int)
            meter.expect(estimate(meter, *((subject, *args) if is_method else args), **_given(kwargs)))
        return meter.made(super().call(context, function, *args, **kwargs))


def _metered(function: Any, estimate: Estimate | None) -> Callable[..., object]:
    first = int(hasattr(function, "jinja_pass_arg"))  # jinja2 then puts its own state first

    @wraps(function)
    def metered(*args: object, **kwargs: object) -> object:
        meter = _meter.get()
        if estimate:
            args = _listed(args)
            meter.expect(estimate(meter, *args[first:], **kwargs))
        return meter.made(function(*args, **kwargs))

    return metered


def _given(kwargs: dict[str, object]) -> dict[str, object]:
    """Without those that jinja2 adds for itself."""
    return {name: x for name, x in kwargs.items() if name not in ("_loop_vars", "_block_vars")}


def _listed(args: tuple[object, ...]) -> tuple[object, ...]:
    """An estimate needs an iterator's length."""
    return tuple(list(x) if isinstance(x, Iterator) else x for x in args)


@jinja2.pass_context  # which keeps the compiler from evaluating it
def _made(context: Context, value: object) -> object:
    return _meter.get().made(value)


@jinja2.pass_context
def _written(context: Context, value: object) -> object:
    return _meter.get().made(value if isinstance(value, str) else str(value))


class _Reporting(NodeTransformer):
    """Makes a template report to the meter wherever the environment has no hook."""

    def generic_visit(self, node: nodes.Node, *args: object, **kwargs: object) -> Any:
        node = super().generic_visit(node)
        match node:
            case nodes.Compare(ops=[nodes.Operand(expr=nodes.Const(), op="eq" | "ne")]):
                pass  # the commonest step, and no longer than its constant
            case nodes.Compare() | nodes.Test(args=[_, *_]) | nodes.Test(name="in" | "lower" | "upper"):
                return _through("_made", node)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _through("_made", node)
            case nodes.Concat():
                return _through("join", _through("_made", nodes.List(node.nodes, lineno=node.lineno)))
            case nodes.Output():
                node.nodes = [_through("_written", child) for child in node.nodes]
            case nodes.For():
                node.test = node.test and _through("_made", node.test)
                node.body.insert(0, nodes.ExprStmt(_through("_made", nodes.Const(None)), lineno=node.lineno))
            case nodes.AssignBlock(target=nodes.NSRef() as target):
                # Only a plain assignment checks that its target is a namespace. This one could change a measured dict.
                same = nodes.Getattr(nodes.Name(target.name, "load"), target.attr, "load")
                return [nodes.Assign(target, same).set_lineno(node.lineno), node]
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training. In a prompt it is only its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Dict:
    """Stands in for the class, whose unbound methods and `mro` would get round the sandbox."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: object, **kwargs: object) -> dict[str, object]:
        return dict(*args, **kwargs)


class _Namespace(Namespace):
    """Python takes its entries for attributes, so one named like `__html__` would be called outside the sandbox."""

    def __init__(self, /, *args: object, **kwargs: object) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"a name in a namespace must not start with an underscore, as {name!r:.40} does")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"  # Its entries change, so their size is not known.


class _Now:
    def strftime(self, format: str) -> str:
        return datetime.now().strftime(format)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """jinja2's own filter sorts keys and escapes for HTML, which no model was trained on."""
    meter = _meter.get()
    # Each level of nesting repeats the indent.
    meter.expect(1000 * (len(indent) if isinstance(indent, str) else indent or 0))
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    is_plain = indent is None and separators is None
    return encoder.encode(value) if is_plain else "".join(meter.counted(encoder.iterencode(value)))
