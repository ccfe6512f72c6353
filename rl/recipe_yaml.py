"""Between YAML and plain values. Scalars mean what they do in OmegaConf, except where that misreads them."""

import re
from pathlib import PurePath
from typing import Any

import yaml
from omegaconf._yaml import get_yaml_loader

from policy.errors import InputError
from rl.recipe_keys import Key, readings_of_blank, takes_text
from rl.recipe_limits import TOO_DEEP, Refused, Size

_Loader = get_yaml_loader(max_yaml_expanded_nodes=None)  # `Size` counts them, and knows the line.
_TAG = "tag:yaml.org,2002:"
_MISREAD_NUMBERS = {
    r"0[0_]*[1-7][0-7_]+": "a number with a leading 0 as octal",
    r".*:.*": "digits with a colon as a number in base 60",
    r"[\d_]*_\d\d?": "digits joined by _ as one number",
}


class Document:
    """A recipe's file, or with `under`, the value of an override."""

    def __init__(self, text: str, name: str, size: Size, under: Key = ()) -> None:
        self._name, self._size, self._under = name, size, under
        self._line = 0
        self.places: dict[Key, str] = {under: name}
        """Where each key was written."""
        try:
            self._check_outline(text)
            self._loader = _Loader(text)
            root = self._loader.get_single_node()
            if under and text[root.end_mark.index if root else 0 :].lstrip().startswith("#"):
                raise Refused("YAML drops what follows a #: put the value in quotes, as in \"key='a #1'\"")
            self.value = self._build(root, under, len(under)) if root else None
            return
        except Refused as error:
            reason = str(error)
        except yaml.MarkedYAMLError as error:
            self._line = error.problem_mark.line if error.problem_mark else 0
            reason = _explain(error, text)
        except (yaml.YAMLError, UnicodeError):
            found = yaml.reader.Reader.NON_PRINTABLE.search(text)
            self._line = text.count("\n", 0, found.start() if found else 0)
            reason = "it holds a control character, or bytes that are not UTF-8: write it as plain text in UTF-8"
        raise InputError(f"{self._place()}: {reason}")

    def _place(self) -> str:
        return self._name if self._under else f"{self._name}, line {self._line + 1}"

    def _check_outline(self, text: str) -> None:
        """libyaml builds its tree by recursion in C, which deep nesting would crash."""
        depth, documents, size = 0, 0, Size()
        for event in yaml.parse(text, _Loader):
            self._line = event.start_mark.line if event.start_mark else 0
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            documents += isinstance(event, yaml.DocumentStartEvent)
            if documents > 1:
                raise Refused("a second YAML document starts here: remove the ---")
            if isinstance(event, yaml.NodeEvent):
                size.add(None, depth)

    def _build(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._line = node.start_mark.line
        self._size.add(node.value, depth)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, key)
        value = self._mapping(node, key, depth) if isinstance(node, yaml.MappingNode) else self._list(node, key, depth)
        return value if node.tag == f"{_TAG}{'map' if isinstance(value, dict) else 'seq'}" else self._construct(node)

    def _list(self, node: yaml.Node, key: Key, depth: int) -> list[Any]:
        items = []
        for index, item in enumerate(node.value):
            self._line = item.start_mark.line
            self.places[*key, str(index)] = self._place()
            items.append(self._build(item, (*key, str(index)), depth + 1))
        return items

    def _mapping(self, node: yaml.Node, key: Key, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for value in (value for name, value in node.value if name.tag == f"{_TAG}merge"):
            for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(more := self._build(source, key, depth + 1), dict):
                    raise Refused("<< takes a mapping, or a list of them: correct it")
                merged |= more
        own: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for name_node, value in (pair for pair in node.value if pair[0].tag != f"{_TAG}merge"):
            name = self._build(name_node, (), depth + 1)
            if not isinstance(name, str | int | float | bytes):
                raise Refused("a key must be a name: correct it. Within { } or [ ], put a ${...} in quotes")
            if name in own:
                raise Refused(f"duplicate key {name!r}, first on line {lines[name] + 1}: keep one of them")
            lines[name], self.places[*key, str(name)] = self._line, self._place()
            own[name] = self._build(value, (*key, str(name)), depth + 1)
        return {name: value for name, value in merged.items() if name not in own} | own

    def _scalar(self, node: yaml.ScalarNode, key: Key) -> Any:
        kind, text = node.tag.removeprefix(_TAG), node.value
        if kind == "value" or (kind in ("int", "float") and takes_text(key)):
            return text
        if kind == "null" and not text:
            reading, *others = readings_of_blank(key)
            if others:
                raise Refused(f"{'.'.join(key)} is empty: write {{}} to run it with its defaults, or null to skip it")
            return reading
        if kind in ("int", "float"):
            if len(text) > 1000:
                raise Refused("a number has at most 1,000 digits: put it in quotes if it is text")
            for pattern, misreading in _MISREAD_NUMBERS.items():
                if re.fullmatch(pattern, text.lstrip("+-")):
                    raise Refused(f"YAML reads {misreading}: write a plain number, or put it in quotes if it is text")
        return self._construct(node)

    def _construct(self, node: yaml.Node) -> Any:
        self._line = node.start_mark.line
        try:
            return self._loader.construct_object(node, deep=True)
        except Exception:  # Each tag fails in its own way, with words that repeat the value.
            raise Refused("a recipe cannot have this tag or value: remove any !tag, or put it in quotes") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and so meets a limit of its own first.
        return TOO_DEEP
    nearby = "".join(text.split("\n")[max(line - 1, 0) : line + 1])
    if "\t" in nearby:
        mend = "indent with spaces, not tabs"
    elif "\xa0" in nearby:
        mend = "replace each no-break space, on this line or the one before, with a plain one"
    else:
        start = error.context_mark.line if error.context_mark else line
        mend = "check the indentation, quotes and brackets" + (f", from line {start + 1} on" if start < line else "")
    return f"cannot read it as YAML ({error.problem}): {mend}"


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as 1e3, which only OmegaConf takes for a number."""


for _first, _resolvers in _Loader.yaml_implicit_resolvers.items():
    for _tag, _pattern in _resolvers:
        _Dumper.add_implicit_resolver(_tag, _pattern, [_first])


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(_escaped(values), Dumper=_Dumper, sort_keys=False)


def _escaped(value: Any) -> Any:
    """OmegaConf takes ${ for a reference and ??? for a missing value, unless a backslash comes first."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    if not isinstance(value, str | PurePath):
        return value
    text = str(value)
    return f"\\{text}" if text.lstrip("\\") == "???" else re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)
