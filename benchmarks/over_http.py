"""The dense Arrow form over HTTP on Ray Serve, against a handler that does nothing on the same set-up."""

from contextlib import ExitStack, closing
from http.client import HTTPConnection

import orjson
from fastapi import FastAPI, Response

from benchmarks.measure import post, show, show_target, show_times, side_by_side
from benchmarks.workload import request
from fulmen.serve.encoding import decode_dense, dense_headers
from fulmen.serve.server import serving

ROUNDS, CALLS = 10, 300
DENSE, EMPTY, SAME_SIZE = "p50, dense Arrow", "p50, empty handler", "p50, empty handler that sends 160 KB"


class Empty:
    def __init__(self, settings, name):
        self.app = FastAPI()
        payload = bytes(160_000)

        @self.app.post("/empty")
        async def empty():
            return Response()

        @self.app.post("/same-size")
        async def same_size():
            return Response(payload)

        @self.app.get("/healthz")
        async def health():
            return Response()

    def close(self):
        """It holds nothing."""


def _body(number):
    fields, at = request(number)
    return orjson.dumps({"request": fields, "at": at})


def run(workload):
    settings = workload.project.settings.model_copy(update={"port": 0, "replicas": 1})
    bodies = [_body(number) for number in range(ROUNDS * CALLS)]
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(settings)), stack.enter_context(serving(settings, f"{__name__}:Empty"))]
        real, empty = (stack.enter_context(closing(HTTPConnection(s.url.removeprefix("http://")))) for s in servers)
        layout = decode_dense(post(real, "/v1/features", bodies[0], dense_headers())).layout
        headers = dense_headers(layout)
        contenders = {
            DENSE: lambda number: post(real, "/v1/features", bodies[number], headers),
            EMPTY: lambda number: post(empty, "/empty", bodies[number], headers),
            SAME_SIZE: lambda number: post(empty, "/same-size", bodies[number], headers),
        }
        seconds = side_by_side(contenders, ROUNDS, CALLS)
        for number in range(0, len(bodies), CALLS):
            values = decode_dense(contenders[DENSE](number), layout).to_dict()
            workload.check(number, values, list(values.values()))
        seconds |= side_by_side({"p50, JSON": lambda number: post(real, "/v1/features", bodies[number], {})}, 1, CALLS)
    show_times(seconds)
    show_target("dense against the empty handler", seconds[DENSE] / seconds[EMPTY], at_most=3)
    show("dense against the one that sends as much", f"{seconds[DENSE] / seconds[SAME_SIZE]:.2f}x")
