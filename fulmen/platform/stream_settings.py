"""The settings of one stream: a `[streams.SOURCE]` table of fulmen.toml.

Any of its texts may hold `${NAME}`. That is replaced by the environment variable only in the process that connects, so
its value is in no `Settings` that is printed or sent to Ray.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from fulmen.errors import InputError, suggestion
from fulmen.masking import HIDDEN, masked, masked_url

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_URL = re.compile(r"kafka://([^/@\s]+)/([\w.-]{1,249})", re.ASCII)
_URL_FORM = "it has to be kafka://HOST:PORT/TOPIC, with commas between brokers, and any password in options"
_SECRET_OPTION = re.compile(r"password|secret|passphrase|\.pem$|\.config$")
#: The options on which it rests that each message counts once, or that the URL gives.
_FIXED_OPTIONS = (
    "bootstrap.servers",
    "metadata.broker.list",
    "auto.offset.reset",
    "enable.auto.commit",
    "enable.partition.eof",
)


class StreamSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)

    url: str
    format: Literal["json", "avro", "debezium"] = "json"
    #: With the format "debezium", it says that the envelopes are in Avro.
    schema_registry_url: str | None = None
    #: librdkafka's.
    options: dict[str, str] = Field(default_factory=dict)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if not (_VARIABLE.search(url) or _URL.fullmatch(url)):
            raise ValueError(_URL_FORM)
        return url

    @field_validator("schema_registry_url")
    @classmethod
    def _require_http(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("http://", "https://", "${")):
            raise ValueError("it has to start with http:// or https://")
        return url

    @field_validator("options", mode="before")
    @classmethod
    def _read_options(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        options = dict(_flattened(given))
        if fixed := [name for name in _FIXED_OPTIONS if name in options]:
            raise ValueError(f"Fulmen sets {fixed[0]} itself")
        return options

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.format == "avro" and self.schema_registry_url is None:
            raise ValueError('the format "avro" needs a schema_registry_url')
        if self.format == "json" and self.schema_registry_url is not None:
            raise ValueError('a schema_registry_url needs the format "avro" or "debezium"')
        return self

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        yield "url", masked_url(self.url)
        yield "format", self.format
        yield "schema_registry_url", self.schema_registry_url and masked_url(self.schema_registry_url)
        yield "options", dict.fromkeys(self.options, HIDDEN)

    def address(self) -> tuple[str, str]:
        """The brokers and the topic."""
        parts = _URL.fullmatch(expanded(self.url))
        if parts is None:
            raise InputError(f"A stream's url cannot be what {masked_url(self.url)} stands for: {_URL_FORM}.")
        return parts[1], parts[2]

    def without_secrets(self, text: str) -> str:
        """For librdkafka's messages, which may quote the value of an option."""
        secrets = [value for name, value in self.options.items() if _SECRET_OPTION.search(name)]
        secrets += [os.environ.get(name, "") for value in self.options.values() for name in _VARIABLE.findall(value)]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return masked(text)


def expanded(text: str) -> str:
    """The text with the value of the environment variable in the place of each `${NAME}`."""
    if unset := [name for name in _VARIABLE.findall(text) if not os.environ.get(name)]:
        raise InputError(f"The settings of a stream name the environment variable {unset[0]}, which is not set.")
    return _VARIABLE.sub(lambda found: os.environ[found[1]], text)


def _flattened(options: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads `security.protocol` without quotes as a table in a table."""
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value) if isinstance(value, int | float) else value


def read_streams(given: object) -> dict[str, StreamSettings]:
    """The setting `streams`, from tables or from JSON text. Raises a ValueError that quotes no value."""
    streams = json.loads(given) if isinstance(given, str) else given
    if not isinstance(streams, dict) or not all(isinstance(table, dict | StreamSettings) for table in streams.values()):
        raise ValueError("it has a table for each source, as in [streams.payments]")
    return {source: _read_stream(source, table) for source, table in streams.items()}


def _read_stream(source: str, table: object) -> StreamSettings:
    try:
        return StreamSettings.model_validate(table)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    place, cause = ".".join(map(str, ["streams", source, *fault["loc"]])), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        cause = f"there is no such setting.{suggestion(str(fault['loc'][0]), StreamSettings.model_fields)}"
    raise ValueError(f"{place}: {cause.rstrip('.')}")
