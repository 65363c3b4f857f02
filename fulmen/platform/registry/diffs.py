"""How two versions of a feature or model differ, as the lines of a unified diff."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from fulmen.errors import ConfigError
from fulmen.operators.elementwise import UDF
from fulmen.operators.node import in_order
from fulmen.planner.config import load_config
from fulmen.planner.spelling import spell
from fulmen.platform.registry.records import ItemKind
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.source import ModelSpec

_MAX_CHARACTERS = 2_000
_MAX_LINES = 200


class VersionOutline(NamedTuple):
    """A version as text."""

    #: What it computes, as an author would write it.
    definition: Sequence[str] = ()
    #: Every node with all its parameters, for a change that the definition is too short to show.
    nodes: Sequence[str] = ()
    about: Sequence[str] = ()


def feature_outline(text: str) -> VersionOutline:
    try:
        config = load_config(text)
    except ConfigError as error:
        return VersionOutline([f"({error})"])
    nodes = in_order([config.output])
    definition = spell(config.output, _MAX_CHARACTERS, in_lines=True).split("\n")
    for code in sorted({node.params["code"] for node in nodes if node.op is UDF}):
        definition += code.splitlines()
    definition.append(f"type: {config.output.type}{' label' if config.is_label else ''}")
    about = {"description": config.description, "owner": config.owner, "tags": config.tags}
    return VersionOutline(
        definition,
        [f"{node.op.name}: {node.type} {_json(node.params)}" for node in nodes],
        [f"{key}: {_json(value)}" for key, value in about.items() if value],
    )


def model_outline(text: str, columns: Sequence[str], pins: dict[str, str]) -> VersionOutline:
    """`pins` has the config of each pinned column."""
    pinned = {reference: feature_outline(config) for reference, config in pins.items()}
    definition = []
    for column in columns:
        definition.append(f"column {column}")
        definition += [f"    {line}" for line in pinned.get(column, VersionOutline()).definition]
    try:
        options = asdict(ModelSpec.from_json(text))
    except (ValueError, TypeError):
        options = {"config": "damaged"}
    shown = {key: value for key, value in options.items() if key not in ("name", "file", "texts") and value is not None}
    nodes = [line for outline in pinned.values() for line in outline.nodes]
    return VersionOutline(definition, nodes, [f"{key}: {_json(value)}" for key, value in shown.items()])


def stored_outline(registry: RegistryReader, name: str, kind: str, version: int) -> VersionOutline:
    text = registry.configs({name: version})[name]
    if kind == ItemKind.FEATURE:
        return feature_outline(text)
    needs = registry.model_needs(name, version)
    return model_outline(text, needs.columns, needs.pins)


def diff_of(old: VersionOutline, new: VersionOutline) -> str:
    """Each line starts with "-", "+" or a space, and "..." stands between parts that are far apart."""
    before, after = [*old.definition, *old.about], [*new.definition, *new.about]
    lines = _changed(before, after, context=1)
    if old.definition == new.definition:
        lines += _changed(old.nodes, new.nodes, context=0)
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"... and {len(lines) - _MAX_LINES:,} more lines"]
    # Control characters would act on a terminal.
    return "\n".join(line if line.isprintable() else line.encode("unicode_escape").decode() for line in lines)


def _changed(old: Sequence[str], new: Sequence[str], context: int) -> list[str]:
    # The first three lines name the files and the first part.
    lines = list(difflib.unified_diff(old, new, n=context, lineterm=""))[3:]
    return ["..." if line.startswith("@@") else f"{line[0]} {line[1:]}" for line in lines]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
