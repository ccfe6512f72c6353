"""From YAML to plain values, as OmegaConf reads it, except where that would not be what the writer meant."""

import re
from typing import Any

import yaml
from omegaconf._yaml import get_yaml_loader  # OmegaConf.load gives neither the lines nor the text of a number.

from nibble.core.errors import InputError
from nibble.rl.recipe.errors import Places
from nibble.rl.recipe.keys import Key, readings_of_blank, takes_text

_TAG = "tag:yaml.org,2002:"
_MISREAD_NUMBERS = {
    r"0[0_]*[1-7][0-7_]+": "a number with a leading 0 as octal",
    r".*:.*": "digits with a colon as a number in base 60",
    r"[\d_]*_\d\d?": "digits joined by _ as one number",
}
_QUOTED = re.compile(r"""\s*('([^']|'')*'|"([^"\\]|\\.)*")\s*""", re.DOTALL)

Loader = get_yaml_loader()
Loader.add_constructor(f"{_TAG}value", Loader.construct_yaml_str)  # A lone = is text.


def read_yaml(text: str, places: Places, under: Key = ()) -> Any:
    """A recipe's file, whose lines are noted in `places`, or the value of the override of `under`."""
    name = places.of(under)

    def at(line: int) -> str:
        return name if under else f"{name}, line {line + 1}"

    def as_meant(node: yaml.Node, key: Key) -> yaml.Node:
        if isinstance(node, yaml.ScalarNode):
            return _scalar_as_meant(node, key, at(node.start_mark.line))
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(node.tag, [as_meant(item, (*key, str(n))) for n, item in enumerate(node.value)])
        pairs: list[tuple[yaml.Node, yaml.Node]] = []
        for left, right in node.value:
            inner = key
            if left.tag != f"{_TAG}merge":
                places[inner := (*key, str(left.value))] = at(left.start_mark.line)
                # OmegaConf compares only the keys that are text.
                if any((left.tag, left.value) == (other.tag, other.value) for other, _ in pairs):
                    raise InputError(f"{places[inner]}: duplicate key {left.value}: keep one of them")
            pairs.append((as_meant(left, ()), as_meant(right, inner)))
        return yaml.MappingNode(node.tag, pairs)

    if found := yaml.reader.Reader.NON_PRINTABLE.search(text):
        place = at(text.count("\n", 0, found.start()))
        raise InputError(f"{place}: it holds a control character, or bytes that are not UTF-8: save it as plain UTF-8")
    if takes_text(under, text) and text.strip() not in ("", "null") and not _QUOTED.fullmatch(text):
        if re.search(r"(^|\s)#", text):
            raise InputError(f"{name}: YAML drops what follows a #: put the value in quotes, as in \"key='a #1'\"")
        return text
    try:
        yaml.load(text, Loader)  # It refuses duplicate keys, and aliases that loop or grow without bound.
    except yaml.MarkedYAMLError as error:
        problem = re.sub(r"(?<=the tag) .*", "", str(error.problem))  # It may be a password that starts with a !.
        mend = "check the keys, quotes and brackets, and indent with spaces, not tabs or no-break spaces"
        place = at(error.problem_mark.line if error.problem_mark else 0)
        raise InputError(f"{place}: cannot read it as YAML ({problem}): {mend}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # Their words repeat the value.
        raise InputError(f"{name}: cannot read a value in it: remove any !!tag, or put the value in quotes") from None
    root = yaml.compose(text, Loader)
    if under and _drops_text(text, root):
        raise InputError(
            f"{name}: YAML would drop or change some of this text: put it in quotes, as in \"key='&a #1'\""
        )
    return root and Loader("").construct_document(as_meant(root, under))


def _scalar_as_meant(node: yaml.ScalarNode, key: Key, place: str) -> yaml.Node:
    if node.tag == f"{_TAG}null" and not node.value:
        reading, *others = readings_of_blank(key)
        if others:
            raise InputError(
                f"{place}: {'.'.join(key)} is empty: write {{}} to run it with its defaults, or null to skip"
            )
        return node if reading is None else yaml.MappingNode(f"{_TAG}map", [])
    if node.tag in (f"{_TAG}int", f"{_TAG}float"):
        if takes_text(key):
            return yaml.ScalarNode(f"{_TAG}str", node.value)
        for pattern, misreading in _MISREAD_NUMBERS.items():
            if re.fullmatch(pattern, node.value.lstrip("+-")):
                raise InputError(f"{place}: YAML reads {misreading}: write a plain number, or quote it if it is text")
    return node


def _drops_text(text: str, root: Any) -> bool:
    """In an override, YAML's marks are more likely to be part of a text: `&bold text` would be read as `text`."""
    if isinstance(root, yaml.ScalarNode) and not text.startswith("!!"):
        return root.value != text.strip() and not _QUOTED.fullmatch(text)
    tokens = list(yaml.scan(text, Loader))
    anchors = {token.value for token in tokens if isinstance(token, yaml.AnchorToken)}
    aliases = {token.value for token in tokens if isinstance(token, yaml.AliasToken)}
    has_bare_tag = any(isinstance(token, yaml.TagToken) and token.value[0] != "!!" for token in tokens)
    return bool(anchors - aliases) or has_bare_tag or "#" in text[root.end_mark.index if root else 0 :]
