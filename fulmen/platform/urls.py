"""What every URL of a server has to satisfy before a driver, whose errors may quote parts of it, reads it."""

from collections.abc import Sequence

from fulmen.errors import InputError
from fulmen.masking import masked_url


def check_url(url: str, setting: str, schemes: Sequence[str]) -> None:
    scheme, _, rest = url.partition("://")
    if scheme not in schemes:
        starts = ", ".join(f"{name}://" for name in schemes)
        raise bad_url(url, setting, f"it has to start with one of {starts}")
    # A driver would take the rest of such a password for the host, and print it.
    if any(mark in rest.rpartition("@")[0] for mark in "@/?#"):
        raise bad_url(url, setting, "write @ / ? # in a user name or password as %40 %2F %3F %23")


def bad_url(url: str, setting: str, cause: str) -> InputError:
    return InputError(f"The setting {setting} cannot be {masked_url(url)} ({cause}).")
