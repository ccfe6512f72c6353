"""Bounds on what OmegaConf does for a `${...}`, for which it has no settings. They hold only within `bounded()`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from omegaconf import Container, _utils, grammar_parser
from omegaconf.grammar_visitor import GrammarVisitor, OmegaConfGrammarLexer

from rl.recipe_limits import MAX_BYTES, Allowance, Refused, Size
from rl.recipe_yaml import Document

_RESOLVERS = [
    f"oc.{name}" for name in ("env", "select", "decode", "create", "coerce", "deprecated", "dict.keys", "dict.values")
]
_MAX_NESTING = 10
_PLAIN_TYPES = ("bool", "bytes", "float", "int", "str", "pathlib.Path")


class _Work:
    def __init__(self) -> None:
        self.parsed = Allowance(100_000, "characters parsed for ${...}")
        self.symbols = Allowance(5_000, "names and symbols parsed for ${...}")
        self.open_brackets = 0
        self.produced = Allowance(MAX_BYTES, "characters that come from ${...}")
        self.created = Size()


_work: ContextVar[_Work | None] = ContextVar("work", default=None)


@contextmanager
def bounded() -> Iterator[None]:
    token = _work.set(_Work())
    try:
        yield
    finally:
        _work.reset(token)


def _is_reference(text: str, validate: bool, original: Any = _utils._is_interpolation_string) -> bool:
    """The early check of the syntax takes quadratic time in a run of spaces. Resolving checks it too."""
    return original(text, validate and not _work.get())


def _input_stream(text: str, original: Any = grammar_parser.InputStream) -> Any:
    """The parser is slow, and reads a string again for each reference to it."""
    if work := _work.get():
        work.parsed.spend(len(text))
        work.open_brackets = 0
    return original(text)


def _next_token(self: Any, original: Any = OmegaConfGrammarLexer.nextToken) -> Any:
    """The parser looks ahead through all that is nested, at each level."""
    token = original(self)
    if work := _work.get():
        work.open_brackets += (token.type == self.BRACKET_OPEN) - (token.type == self.BRACKET_CLOSE)
        if len(self._modeStack) + work.open_brackets > _MAX_NESTING:
            raise Refused(f"a ${{...}} passes its limit of {_MAX_NESTING} levels: nest less")
        work.symbols.spend()
    return token


def _visit_interpolation(self: Any, context: Any, original: Any = GrammarVisitor.visitInterpolation) -> Any:
    """Strings that each name the last one twice double in length."""
    if not (work := _work.get()):
        return original(self, context)
    result = original(self, context)
    text = str(result)
    work.produced.spend(len(text))
    if isinstance(result, Container):  # Printing one takes as long as parsing as much text.
        work.parsed.spend(len(text))
    return result


def _evaluate_resolver(self: Any, original: Any = Container._evaluate_custom_resolver, **call: Any) -> Any:
    """oc.coerce imports the module that it is given, and any library may have registered an `eval`."""
    if work := _work.get():
        name, first = call["inter_type"], next(iter(call["inter_args"]), None)
        if name not in _RESOLVERS:
            raise Refused(f"a recipe cannot run code: before the colon of a ${{...}}, use {', '.join(_RESOLVERS)}")
        if name == "oc.coerce" and first not in _PLAIN_TYPES:
            raise Refused(f"a recipe cannot import code: give oc.coerce one of {', '.join(_PLAIN_TYPES)}")
        if name == "oc.create" and isinstance(first, str):
            Document(first, "the YAML given to oc.create", work.created)
    return original(self, **call)


_utils._is_interpolation_string = _is_reference  # type: ignore[assignment]
grammar_parser.InputStream = _input_stream  # type: ignore[assignment, misc]
OmegaConfGrammarLexer.nextToken = _next_token  # type: ignore[method-assign]
GrammarVisitor.visitInterpolation = _visit_interpolation  # type: ignore[method-assign, assignment]
Container._evaluate_custom_resolver = _evaluate_resolver  # type: ignore[method-assign, assignment]
