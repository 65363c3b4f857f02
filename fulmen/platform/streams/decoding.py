"""Turns the bytes of a message into a document: what its JSON or Avro holds, as Python objects.

Each message is decoded alone. Joined into one text, two broken messages could pass for two good ones.
"""

import io
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import httpx
import orjson
from cachetools import LRUCache

from fulmen.errors import InputError, UnavailableError
from fulmen.masking import masked_url
from fulmen.platform.settings import require_extra
from fulmen.platform.stream_settings import StreamSettings, expanded
from fulmen.platform.streams import debezium

#: A registry's serializers start each message with a zero byte and the ID of its schema.
_HEADER_BYTES = 5
_REGISTRY_SECONDS = 5
_SCHEMAS_KEPT = 1024
#: The registry's own code for an ID that it does not know. A 404 without it comes from a wrong URL.
_SCHEMA_NOT_FOUND = 40403


class Undecodable(NamedTuple):
    """Stands in the place of a document."""

    cause: str


class Decoder:
    """A message with no value gives None."""

    def __init__(self, stream: StreamSettings) -> None:
        self._is_debezium = stream.format == "debezium"
        self._registry = None if stream.schema_registry_url is None else SchemaRegistry(stream.schema_registry_url)

    def decode(self, values: Sequence[Any]) -> list[Any]:
        """Raises UnavailableError while the schema registry cannot be reached, which is no message's fault."""
        if self._registry is not None:
            self._registry.forget_failures()
            return _each(self._from_avro, values)
        try:
            documents = list(map(orjson.loads, values))
        except orjson.JSONDecodeError:
            documents = _each(_from_json, values)
        return _each(debezium.unwrapped, documents) if self._is_debezium else documents

    def _from_avro(self, value: bytes) -> object:
        import fastavro

        assert self._registry is not None
        if len(value) < _HEADER_BYTES or value[0]:
            raise ValueError("it does not start with a zero byte and a schema's ID, as Avro from a registry does")
        number = int.from_bytes(value[1:_HEADER_BYTES])
        schema, content = self._registry.schema(number), io.BytesIO(value[_HEADER_BYTES:])
        try:
            document = fastavro.schemaless_reader(content, schema.parsed, None)
        except Exception as error:
            raise ValueError(f"it is not Avro of schema {number}: {error!r}") from None
        if content.read(1):
            raise ValueError(f"it is not Avro of schema {number}: bytes are left over")
        return debezium.with_logical_types(document, schema.logical_types) if self._is_debezium else document


def _each(decode: Callable[[Any], object], values: Sequence[Any]) -> list[Any]:
    documents = []
    for value in values:
        try:
            documents.append(value if value is None or isinstance(value, Undecodable) else decode(value))
        except ValueError as error:
            documents.append(Undecodable(str(error)))
    return documents


def _from_json(value: bytes) -> object:
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError as error:
        cause = f"it is not valid JSON: {error.msg} at character {error.pos + 1}"
    has_header = value[:1] == b"\0"
    try:
        # Python's own parser also takes a byte-order mark, and the NaN that it writes.
        return json.loads(value[_HEADER_BYTES * has_header :].decode("utf-8-sig"))
    except (ValueError, RecursionError):
        raise ValueError(cause + ". If it is Avro, the stream needs a schema_registry_url" * has_header) from None


class _AvroSchema(NamedTuple):
    parsed: Any
    logical_types: debezium.LogicalTypes


class SchemaRegistry:
    """A client of the HTTP API that Confluent's registry has, and others after it."""

    def __init__(self, url: str) -> None:
        require_extra("fastavro", "kafka", "schema_registry_url")
        self._shown = masked_url(url)
        # A password is taken out here, since it may hold a slash, and since the client's errors quote the URL.
        scheme, _, rest = expanded(url).partition("://")
        login, _, place = rest.rpartition("@")
        user, _, password = login.partition(":")
        self._url = f"{scheme}://{place.rstrip('/')}"
        self._login = (unquote(user), unquote(password)) if login else None
        self._schemas: LRUCache[int, _AvroSchema] = LRUCache(_SCHEMAS_KEPT)
        self._failures: dict[int, str] = {}

    def schema(self, number: int) -> _AvroSchema:
        """Raises ValueError if the registry has no Avro schema with this ID."""
        if number in self._schemas:
            return self._schemas[number]
        if number not in self._failures:
            try:
                self._schemas[number] = schema = self._fetch(number)
                return schema
            except ValueError as error:
                self._failures[number] = f"its schema {number} {error}"
        raise ValueError(self._failures[number])

    def forget_failures(self) -> None:
        self._failures.clear()

    def _fetch(self, number: int) -> _AvroSchema:
        import fastavro

        entry = self._get(f"schemas/ids/{number}")
        if entry.get("schemaType", "AVRO") != "AVRO":
            raise ValueError(f"is {entry['schemaType']}, and not Avro")
        named: dict[str, Any] = {}
        entries = self._with_references(entry, {})
        try:
            schemas = [json.loads(entry["schema"]) for entry in entries]
            parsed = [fastavro.parse_schema(schema, named) for schema in schemas][-1]
            return _AvroSchema(parsed, debezium.avro_logical_types(schemas))
        except Exception as error:
            raise ValueError(f"is not valid Avro: {error!r}") from None

    def _with_references(self, entry: dict[str, Any], seen: dict[str, None]) -> list[dict[str, Any]]:
        """The entry, after all those that it refers to."""
        entries = []
        for reference in entry.get("references") or ():
            path = f"subjects/{quote(reference['subject'], safe='')}/versions/{int(reference['version'])}"
            if path not in seen:
                seen[path] = None
                entries += self._with_references(self._get(path), seen)
        return [*entries, entry]

    def _get(self, path: str) -> dict[str, Any]:
        try:
            response = httpx.get(f"{self._url}/{path}", auth=self._login, timeout=_REGISTRY_SECONDS)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol):
            raise InputError(f"The schema_registry_url {self._shown} is not an http:// or https:// URL.") from None
        except httpx.HTTPError as error:
            raise UnavailableError(f"Waiting for the schema registry at {self._shown}: {error!r}.") from None
        try:
            answer = dict(response.json())
        except (ValueError, TypeError):
            answer = {}
        if response.is_success and "schema" in answer:
            return answer
        if answer.get("error_code") == _SCHEMA_NOT_FOUND:
            raise ValueError("is not in the schema registry")
        cause = f"it answers {path} with the status {response.status_code} and no schema"
        if response.is_server_error or response.status_code in (408, 429):
            raise UnavailableError(f"Waiting for the schema registry at {self._shown}: {cause}.")
        raise InputError(f"The schema registry at {self._shown} cannot be used: {cause}. Check its URL and password.")
