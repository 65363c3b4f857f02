"""POST /v1/features. `Front` calls it directly: FastAPI's layers would cost as much as computing the features."""

import time
from functools import partial
from typing import TYPE_CHECKING

from starlette.responses import Response

from fulmen.serve.api.bodies import Query
from fulmen.serve.api.call import Call
from fulmen.serve.api.dense import ARROW_STREAM, LAYOUT_HEADER
from fulmen.serve.api.limits import read_query, weigh_query
from fulmen.serve.service import Service

if TYPE_CHECKING:
    from fulmen.serve.replica import Replica

_BYTES_PARSED_ON_THE_LOOP = 256 << 10
_ARROW = ARROW_STREAM.encode()
_LAYOUT = LAYOUT_HEADER.lower().encode()


async def answer_features(replica: "Replica", call: Call) -> Response:
    body, service = call.body or b"", replica.service
    if len(body) <= _BYTES_PARSED_ON_THE_LOOP:
        if weight := weigh_query(body, service.settings):
            service.admission.bodies.hold(call, weight)
        query = _parse(body, weight, service)
    else:
        weight = await service.in_thread(partial(weigh_query, body, service.settings), is_large=True)
        service.admission.bodies.hold(call, weight)
        query = await service.in_thread(partial(_parse, body, weight, service), is_large=True)
    accept, layout = call.headers.get(b"accept", b""), call.headers.get(_LAYOUT)
    dense = accept == _ARROW or _prefers_arrow(accept.decode("latin-1"))
    return await replica.answer(query, dense=dense, known_layout=None if layout is None else layout.decode("latin-1"))


def _parse(body: bytes, weight: int, service: Service) -> Query:
    start = time.perf_counter()
    query = read_query(body, weight, service.settings)
    service.metrics.parse.observe(time.perf_counter() - start)
    return query


def _prefers_arrow(accept: str) -> bool:
    weights = {}
    for offer in accept.lower().replace(" ", "").split(","):
        media_type, _, weight = offer.partition(";q=")
        try:
            weights[media_type] = float(weight or 1)
        except ValueError:
            continue
    arrow = weights.get(ARROW_STREAM, 0)
    return arrow > 0 and arrow >= weights.get("application/json", 0)
