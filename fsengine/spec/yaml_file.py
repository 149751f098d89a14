"""Parses a YAML spec file, without the YAML 1.1 coercions that would corrupt column names."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from fsengine.errors import SpecError
lazy from fsengine.spec.encoding import detect_encoding

MAX_SPEC_BYTES = 16_000_000
MAX_SPEC_VALUES = 1_000_000  # with aliases expanded: ten for each column of the widest table
MAX_SPEC_DEPTH = 50  # libyaml's composer recurses in C, without a guard
MAX_INTEGER_LENGTH = 100  # characters; far more would overflow a float, or take quadratic time


class _Loader(yaml.CSafeLoader):
    """A safe loader that rejects duplicate keys and reads dates, `no` and `on` as strings."""

    yaml_implicit_resolvers = {
        first_character: [
            (tag, pattern)
            for tag, pattern in resolvers
            if not tag.endswith("timestamp")
            and not (tag.endswith("bool") and str(first_character) in "yYnNoO")
        ]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"a key in line {line} is a list or a mapping")
            if key.value in seen:
                raise yaml.YAMLError(f"line {line} repeats {key.value[:100]!r}")
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        for label in _iter_label_nodes(node):
            # Keep labels such as 01, 3.10 and TRUE as strings: their values do not round-trip.
            if label.tag in _NON_STRING_TAGS and label.value != str(self.construct_object(label)):
                del self.constructed_objects[label]
                label.tag = "tag:yaml.org,2002:str"
        return super().construct_document(node)

    def construct_decimal_int(self, node: yaml.ScalarNode) -> int:
        """Read 010 as ten, where YAML 1.1 reads it as octal."""
        if len(node.value) > MAX_INTEGER_LENGTH:
            line = node.start_mark.line + 1
            raise yaml.YAMLError(f"an integer in line {line} has over {MAX_INTEGER_LENGTH} digits")
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal_int)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",  # YAML 1.1 reads 1e-3 as a string
    re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"),
    list("-+0123456789"),
)
_NON_STRING_TAGS = [f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "null")]


def _iter_label_nodes(spec: yaml.Node) -> Iterator[yaml.Node]:
    """Yield the nodes that hold a column name, a sheet name or a missing-value marker."""

    def get_entries(node: yaml.Node | None) -> dict[str, yaml.Node]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        return {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}

    fields = get_entries(spec)
    data, columns = get_entries(fields.get("data")), get_entries(fields.get("columns"))
    if isinstance(expect := fields.get("expect"), yaml.MappingNode):
        yield from (key for key, _ in expect.value)
    together = get_entries(columns.get("together")).values()
    names = fields.get("target"), fields.get("by"), data.get("sheet"), data.get("missing")
    for node in (*names, *columns.values(), *together):
        if isinstance(node, yaml.SequenceNode):
            yield from node.value
        elif node is not None and not node.tag.endswith("null"):  # null means unset here
            yield node


def _check_expanded_size(text: str, file: Path) -> None:
    """Count the parser's events before a node is built: aliases can expand exponentially."""
    value_count = character_count = 0
    anchor_sizes: dict[str | None, tuple[int, int]] = {}
    open_nodes: list[tuple[str | None, int, int]] = []  # the anchor, and both counts at the start
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchor_sizes[event.anchor] = 1, len(event.value)
            values, characters = anchor_sizes.get(event.anchor, (0, 0))
            value_count, character_count = value_count + values, character_count + characters
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, value_count, character_count))
            anchor_sizes[event.anchor] = MAX_SPEC_VALUES, 0  # an alias inside it is a cycle
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, characters = open_nodes.pop()
            anchor_sizes[anchor] = value_count - values, character_count - characters
        if value_count > MAX_SPEC_VALUES or character_count > MAX_SPEC_BYTES:
            limits = f"{MAX_SPEC_VALUES:,} values or {MAX_SPEC_BYTES:,} characters"
            raise SpecError(f"The spec {file} is over the limit of {limits}, counting aliases")
        if len(open_nodes) > MAX_SPEC_DEPTH:
            raise SpecError(f"The spec {file} is over the limit of {MAX_SPEC_DEPTH} nested levels")


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_SPEC_BYTES + 1)
        if len(content) > MAX_SPEC_BYTES:
            raise SpecError(f"The spec {file} is over the limit of {MAX_SPEC_BYTES:,} bytes")
        _check_expanded_size(text := content.decode(detect_encoding(content)), file)
        fields = yaml.load(text, _Loader)
    except SpecError:
        raise
    except OSError as error:
        raise SpecError(f"Cannot read the spec {file}: {error.strerror}") from None
    # PyYAML raises built-in errors for a scalar that does not fit its tag, such as `!!bool 2`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise SpecError(f"The spec {file} is not valid YAML: {error!s:.500}") from None
    if not isinstance(fields, dict):
        raise SpecError(f"The spec {file} must be a mapping with keys such as 'data' and 'target'")
    return fields
