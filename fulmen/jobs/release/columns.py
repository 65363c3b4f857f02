"""Turning a model's list of features into its columns, once and for all."""

from collections.abc import Collection

from fulmen.errors import suggestion
from fulmen.planner.references import is_glob, matching, split_reference
from fulmen.platform.models import ModelSpec


def columns_of(
    spec: ModelSpec, known: Collection[str], broken: Collection[str], training_labels: Collection[str]
) -> list[str] | str:
    """The columns, or why there are none. `known` features are live or on their way, and `broken` were rejected."""
    names = sorted(name for name in known if name not in training_labels)
    references: list[str] = []
    for pattern in spec.features:
        name, pin = split_reference(pattern)
        # A glob that froze without a feature that was meant for it would lack the column for ever.
        if missing := matching(name, sorted(broken)) if pin is None else None:
            return f"it lists {missing[0]}, which is rejected."
        if name in training_labels:
            return f'it lists "{name}", which is a label. A model is served, and a label cannot be.'
        if is_glob(pattern):
            if not (matches := matching(pattern, names)):
                return f'no feature that is live or in this release matches "{pattern}".'
            references += matches
        elif pin is None and name not in known:
            return f'it lists "{name}", which is neither live nor in this release.{suggestion(name, names)}'
        else:
            references.append(pattern)
    return list(dict.fromkeys(references))
