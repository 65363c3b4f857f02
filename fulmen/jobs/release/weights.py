"""Takes a model's ONNX file through a release, so that its weights and its features never disagree.

1. `with_weights` reads the file, and makes its SHA-256 a part of the model's definition.
2. `fit_weights` tries it on the types of the columns, in a child process, and notes which of those change with it.
3. The registry stores the file as the change is queued.
4. New weights and the features that change with them go live in one release or not at all (`groups.py`). The live
   weights do not judge such a change, since they never meet it.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fulmen.errors import DefinitionError, FulmenError
from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.loader import FeatureDefinition
from fulmen.operators.types import DType
from fulmen.planner.config import load_config
from fulmen.planner.references import split_reference
from fulmen.platform.registry.records import LABEL_SUFFIX, Action, Change, ItemKind
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.runtime.process import ChildExitedError, ChildProcess
from fulmen.platform.settings import Settings, require_extra
from fulmen.platform.source import ModelSpec

_SECONDS_TO_START = 120
#: Beside a name that starts with the model's, external data may have these. So no other file gets into a model.
_DATA_SUFFIXES = (".data", ".bin", ".weights")


class OnnxFile(NamedTuple):
    #: With its external data in it.
    content: bytes
    #: The files that it was read from.
    paths: list[Path]


def read_onnx(settings: Settings, spec: ModelSpec) -> OnnxFile:
    """The text of a DefinitionError follows the file's name."""
    assert spec.onnx is not None
    path = settings.root / spec.onnx
    try:
        if not path.is_file():
            raise DefinitionError("is not a file." if path.exists() else "does not exist.")
        _require_size(path.stat().st_size, settings)
        content = path.read_bytes()
        # A tensor that is in another file has an entry of this name.
        if b"location" in content:
            return _with_external_data(content, path, spec.name, settings)
        return OnnxFile(content, [path])
    except (OSError, ValueError) as error:
        raise DefinitionError(f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _require_size(size: int, settings: Settings) -> None:
    if size > (limit := settings.max_model_megabytes) << 20:
        raise DefinitionError(f"has {size / 2**20:,.1f} MB, and the max_model_megabytes setting allows {limit:,}.")


def _with_external_data(content: bytes, path: Path, model: str, settings: Settings) -> OnnxFile:
    require_extra("onnx", "onnx", model, "The ONNX file of the model")
    from onnx import ModelProto, TensorProto, checker, external_data_helper

    from fulmen.platform.scoring import refusing_as_no_model

    with refusing_as_no_model():
        proto = ModelProto.FromString(content)
    external = [tensor for tensor in _tensors_in(proto) if tensor.data_location == TensorProto.EXTERNAL]
    size, paths = len(content), [path]
    for tensor in external:
        info = external_data_helper.ExternalDataInfo(tensor)
        name = info.location
        is_data = name.startswith(path.name) or name.endswith(_DATA_SUFFIXES)
        if not is_data or Path(name).name != name or (path.parent / name).is_symlink():
            raise DefinitionError(
                f"keeps weights in {name!r:.200}. External data has to be a file beside it, and no link, whose name "
                f"starts with {path.name} or ends in {' or '.join(_DATA_SUFFIXES)}."
            )
        if not (path.parent / name).is_file():
            raise DefinitionError(f"keeps weights in {name!r:.200}, which does not exist.")
        size += info.length or (path.parent / name).stat().st_size - (info.offset or 0)
        _require_size(size, settings)
        paths.append(path.parent / name)
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
        except checker.ValidationError as error:
            raise DefinitionError(f"keeps weights in {name!r:.200}, which cannot be read: {error}") from None
    return OnnxFile(proto.SerializeToString(deterministic=True) if external else content, list(dict.fromkeys(paths)))


def _tensors_in(message: Any) -> Iterator[Any]:
    """All of them, wherever they stand. The library's own walk leaves out sparse ones."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(part)


def with_weights(
    selected: dict[str, list[FeatureDefinition]], settings: Settings, checkout: Checkout
) -> dict[str, bytes]:
    """Completes the definitions of the models that have an ONNX file, or gives them a fault. Returns the files."""
    files, paths = {}, {}
    for definitions in selected.values():
        for number, model in enumerate(definitions):
            if model.kind != ItemKind.MODEL or model.fault or (spec := ModelSpec.from_json(model.config)).onnx is None:
                continue
            try:
                content, paths[model.name] = read_onnx(settings, spec)
            except FulmenError as error:
                definitions[number] = model._replace(fault=model.reason(file_fault(spec, error)))
                continue
            sha256 = hashlib.sha256(content).hexdigest()
            spec, files[sha256] = replace(spec, onnx_sha256=sha256), content
            definitions[number] = model._replace(config=spec.to_json(), output_id=spec.output_id, digest=spec.digest)
    checkout.add_weights(paths)
    return files


def file_fault(spec: ModelSpec, error: FulmenError) -> str:
    return f"its ONNX file, {spec.onnx}, {error}" if isinstance(error, DefinitionError) else str(error)


def fit_weights(
    model: Change,
    spec: ModelSpec,
    content: bytes,
    coming: Mapping[str, Change],
    left_out: Mapping[str, str],
    registry: RegistryReader,
    settings: Settings,
) -> Change | str:
    """The model's change with its `trained_on`, or why it cannot ship.

    `coming` has the other changes by name, and `left_out` says of the rest whether they are rejected or held.
    """
    live = registry.live_specs([model.name]).get(model.name)
    is_retrained = live is None or live.onnx_sha256 != spec.onnx_sha256
    queued = {change.name: change for change in registry.queue.open_changes() if change.action == Action.RELEASE}
    history = registry.versions({split_reference(reference)[0] for reference in model.reads.columns})
    types, trained_on, pins = {}, [], model.reads.pins
    for reference in model.reads.columns:
        name, pin = split_reference(reference)
        if reference in pins:
            types[reference] = load_config(pins[reference]).output.type
            continue
        stored = next((v for v in history.get(name, ()) if (v.live if pin is None else v.number == pin)), None)
        if is_retrained and pin is None and name in left_out:
            return f"its new weights come with a change to {name}, which is {left_out[name]}."
        change = None if stored and pin else coming.get(name) or queued.get(name)
        if (known := change or stored) is None or known.kind != ItemKind.FEATURE:
            return f"it lists {reference}, and the feature {name} has no such version."
        if str(known.type).endswith(LABEL_SUFFIX):
            return f"it lists {reference}, which is a label. A model is served, and a label cannot be."
        types[reference] = DType(str(known.type))
        if is_retrained and change and name in coming and change.base is not None:
            trained_on.append(name)
    try:
        _try_in_child(model.name, content, types, settings.load_timeout)
    except FulmenError as error:
        return file_fault(spec, error)
    return model._replace(needs=model.reads._replace(trained_on=tuple(trained_on)).to_json())


def moved_column(model: Change, spec: ModelSpec, content: bytes, registry: RegistryReader) -> str | None:
    """Why the model's live weights would misread its columns, if they take one matrix and a column changes place."""
    live = registry.live_specs([model.name]).get(model.name)
    if live is None or model.base is None or live.onnx_sha256 != spec.onnx_sha256:
        return None
    before = [column.feature for column in registry.model_columns(model.name, model.base)]
    after = [split_reference(reference)[0] for reference in model.reads.columns]
    moved = next((new for old, new in zip(before, after, strict=False) if new != old and new in before), None)
    if moved is None:
        return None
    require_extra("onnx", "onnx", model.name, "The ONNX file of the model")
    from onnx import ModelProto

    graph = ModelProto.FromString(content).graph
    if len({given.name for given in graph.input} - {tensor.name for tensor in graph.initializer}) > 1:
        return None
    return (
        f"its column {moved} changes place, but its ONNX file is the same and reads the columns by position. "
        "Put the order back, or use --accept if the live order was wrong."
    )


def _try_in_child(model: str, content: bytes, types: Mapping[str, DType], timeout: float) -> None:
    """A file can make onnxruntime hang or crash, which must not take the other changes along."""
    require_extra("onnxruntime", "onnx", model, "The ONNX file of the model")
    with ChildProcess("fulmen.platform.scoring:try_weights", model, content, types) as child:
        try:
            child.receive(_SECONDS_TO_START)
            cause = child.receive(timeout)
        except TimeoutError:
            cause = (
                f"is still being tried after {timeout:g} seconds. If it needs longer, raise the load_timeout setting."
            )
        except ChildExitedError as ending:
            cause = f"cannot be run: the process that tried it {ending}."
    if cause:
        raise DefinitionError(cause)


def untrained_reverts(
    registry: RegistryReader, features: Mapping[str, Change], following: Mapping[str, Sequence[str]]
) -> dict[int, str]:
    """The rollbacks that would put a feature back to before the weights that came with it, or later ones."""
    reverts = [change for change in features.values() if change.action == Action.ROLLBACK and change.name in following]
    history = registry.versions({name for change in reverts for name in (change.name, *following[change.name])})
    causes = {}
    for change in reverts:
        # A model shares a release with a feature that it follows only if the two were in one group.
        undone = {v.release for v in history[change.name] if (change.version or 0) < v.number <= (change.base or 0)}
        for model in following[change.name]:
            versions = history.get(model, [])
            live = next((version.number for version in versions if version.live), 0)
            if joint := next((v for v in versions if v.release in undone and v.number <= live), None):
                causes[change.id] = (
                    f"it changed together with the model {model}@{joint.number}, in release {joint.release}. "
                    f"Roll that release back, or first roll {model} back to an earlier version."
                )
    return causes
