"""Replaying the requests that Prefect answers with 503. test_up.py does it with a busy database."""

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from ctrflow.flows import busy


@pytest.mark.parametrize(("refusals", "status", "attempts"), [(0, 200, 1), (7, 200, 8), (8, 503, 8)])
def test_a_request_is_replayed_with_its_body_until_the_last_attempt(monkeypatch, refusals, status, attempts):
    monkeypatch.setattr(busy, "FIRST_PAUSE", 0)
    bodies = []

    async def answer(request):
        bodies.append(await request.body())
        return Response(status_code=503 if len(bodies) <= refusals else 200)

    app = busy.retrying_when_busy(Starlette(routes=[Route("/", answer, methods=["POST"])]))
    assert TestClient(app).post("/", content=b"a run").status_code == status
    assert bodies == [b"a run"] * attempts
