"""The JSON bodies of the HTTP API. They are both its OpenAPI schema and the check on what callers send."""

from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from fulmen.errors import InputError, suggestion
from fulmen.serve.api.refusals import Refusal

_MOST_FAULTS_LISTED = 5
_MOST_CHARACTERS_OF_A_PLACE = 200


class Selection(NamedTuple):
    """Which features a query asks for, as the engine takes them."""

    features: tuple[str, ...] | None
    model: str | None


class Query(BaseModel):
    """Which features to compute, for what and as of when. An optional field that is null or empty is left out."""

    model_config = ConfigDict(strict=True, extra="forbid", json_schema_extra={"examples": [{"request": {}}]})

    request: dict[str, Any] = Field(description="The request's fields, by name.")
    candidates: list[dict[str, Any]] | None = Field(
        default=None, description="Each candidate's fields, by name.", fail_fast=True
    )
    features: list[str] | None = Field(
        default=None, description='Names, globs or versions ("name@3"). By default, every live feature.', fail_fast=True
    )
    model: str | None = Field(default=None, description='The model whose features to compute: "ranker" or "ranker@4".')
    at: str | None = Field(default=None, description="An ISO time, UTC unless it has an offset. By default, now.")
    keep_empty: bool | None = Field(
        default=None, description="If true, an empty list of features or of candidates means none, and is not left out."
    )

    @property
    def selection(self) -> Selection:
        features = self.features if self.keep_empty else self.features or None
        return Selection(None if features is None else tuple(features), self.model or None)


class LargeQuery(Query):
    """One that takes too much memory to be kept once it is answered."""


class Answer(BaseModel):
    plan: str = Field(description="The ID of the plan that computed every value here.")
    at: datetime
    features: dict[str, Any]
    errors: dict[str, str] = Field(description="The cause for each feature that is null because it is not ready.")


class LivePlan(BaseModel):
    plan: str
    release: int
    features: int
    nodes_before_merge: int
    nodes: int
    cost: int = Field(description="An estimate, in nanoseconds, of one request for every feature.")
    steps: list[dict[str, Any]] = Field(description="For people to read: they change as the engine does.")
    labels: list[str] = Field(description="The live labels, which only backfill computes.")
    skipped: dict[str, str] = Field(description="The cause for each live feature whose config could not be loaded.")
    types: dict[str, str] = Field(description="The type of each feature.")
    per_candidate: list[str] = Field(description="The features that vary by candidate.")
    request: dict[str, str] = Field(description="The type of each field that a feature reads.")
    candidate_fields: list[str] = Field(description="Those of the fields that belong to a candidate.")


class BatchReport(BaseModel):
    source: str
    rows: int = Field(description="How many the batch added, at its first arrival.")
    replayed: bool = Field(description="It had arrived before, under the same key, and was not stored again.")
    served: bool = Field(description="False if the rows are durable, but the online store has yet to take them.")
    ignored_columns: list[str] = Field(description="In the batch, but not declared.")
    absent_columns: list[str] = Field(description="Declared, but not in the batch, and so stored as null.")
    repeated_ids: int = Field(description="Rows left out because their id was stored already.")
    differing_ids: int = Field(description="Those among them that differ from the stored row.")


class Token(BaseModel):
    name: str
    scopes: list[str]
    kept_in: str = Field(description='"registry" or "settings".')
    created_at: str | None
    revoked_at: str | None


class Health(BaseModel):
    status: str
    plan: str


class Fault(BaseModel):
    detail: str


def parse_query(body: bytes, kind: type[Query] = Query) -> Query:
    try:
        # Pydantic's own way builds a second tree of the values first.
        return kind.model_validate(from_json(body)) if kind is LargeQuery else kind.model_validate_json(body)
    except ValidationError as error:
        faults = error.errors()
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON: {error}.") from None
    if faults[0]["type"] == "json_invalid":
        raise Refusal(400, f"The body is not JSON: {faults[0]['ctx']['error']}.")
    sentences = []
    for fault in faults[:_MOST_FAULTS_LISTED]:
        place = ".".join(map(str, fault["loc"]))[:_MOST_CHARACTERS_OF_A_PLACE]
        if fault["type"] == "extra_forbidden":
            sentences.append(f'The body has an unknown field "{place}".{suggestion(place, Query.model_fields)}')
        else:
            sentences.append(f"{place or 'The body'}: {fault['msg']}.")
    raise InputError(" ".join(sentences))
