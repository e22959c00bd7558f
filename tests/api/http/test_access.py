import pytest
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from kapitsad.api.config import ApiConfig
from tests.api.models import BODIES
from tests.api.scripted import serve

KEY = {"x-api-key": "sesame"}


@pytest.fixture(scope="module")
def guarded(xml_model):
    config = ApiConfig("sesame", allowed_hosts=("Studio.test:80",), allowed_origins=("https://app.test/",))
    routes = [Route(path, lambda request: PlainTextResponse("")) for path in ("/", "/page/a.js", "/metrics")]
    with serve(xml_model, config, routes) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"authorization": "bearer sesame"}, 200),
        ({"authorization": "Bearer stale", **KEY}, 200),
        ({}, 401),
        ({"authorization": "Basic sesame"}, 401),
        ({"authorization": "Bearer sesam"}, 401),
        ({"x-api-key": "sésame".encode()}, 401),
    ],
)
def test_the_key_is_taken_from_either_header(guarded, headers, status):
    for path, body in BODIES.items():
        response = guarded.post(path, body, headers=headers)
        assert response.status_code == status
        assert status == 200 or response.json()["error"]["type"] == "authentication_error"


def test_only_health_and_the_page_need_no_key(guarded):
    statuses = {"/health": 200, "/": 200, "/page/a.js": 200, "/metrics": 401, "/v1/models": 401, "/other": 401}
    assert {path: guarded.http.get(path).status_code for path in statuses} == statuses


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST.", "127.0.0.1", "[::1]:8000", "studio.test:8000"])
def test_addresses_and_allowed_names_are_hosts(guarded, host):
    assert guarded.http.get("/health", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("host", ["other.test", "localhost.other.test", "127.0.0.1.other.test", "[", ""])
def test_a_foreign_host_is_refused_even_with_the_key(guarded, host):
    response = guarded.http.get("/health", headers={"host": host, **KEY})
    assert response.status_code == 403 and "allowed hosts" in response.json()["error"]["message"]


@pytest.mark.parametrize("origin", ["https://other.test", "null", "http://127.0.0.1:1", "http://app.test"])
def test_a_foreign_origin_is_refused_before_anything_runs(served, origin):
    response = served.post("/v1/completions", {"prompt": "a"}, headers={"origin": origin})
    assert response.status_code == 403 and not served.engine.replies
    assert "access-control-allow-origin" not in response.headers


def test_the_servers_own_page_may_call_it(served):
    assert served.post("/v1/completions", {"prompt": "a"}, headers={"origin": served.url}).status_code == 200


def test_an_allowed_origin_gets_cors_on_preflights_and_refusals(guarded):
    origin = {"origin": "https://app.test"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = guarded.http.options("/v1/completions", headers=origin | asks)
    refusal = guarded.post("/v1/completions", {}, headers=origin)
    assert (preflight.status_code, refusal.status_code) == (200, 401)
    assert {r.headers["access-control-allow-origin"] for r in (preflight, refusal)} == {"https://app.test"}


def test_a_star_allows_any_host_and_origin(plain_model):
    with serve(plain_model, ApiConfig(allowed_hosts=("*",), allowed_origins=("*",))) as served:
        response = served.http.get("/health", headers={"host": "a.test", "origin": "https://b.test"})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")
