"""What the engine's result and the client's have to agree on. It loads no kernels."""

from fulmen.errors import InputError
from fulmen.operators.types import DType

#: In the dense form, starts the name of a list of features that vary by candidate.
CANDIDATES_PREFIX = "candidates."


def not_a_number(name: str, dtype: DType) -> InputError:
    what, fix = ("text", ".hash_bucket(n)") if dtype is DType.STR else (dtype, ".len() or .get(...)")
    return InputError(
        f'to_numpy() holds only numbers, and "{name}" is {what}: use to_dict() or to_arrow(), '
        f"leave it out with features=, or define it with {fix}"
    )
