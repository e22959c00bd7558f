from structlog.testing import capture_logs

from kapitsad.api.config import ApiConfig
from kapitsad.api.errors import ApiError
from kapitsad.api.http.refusals import RequestLog
from tests.api.models import make_model
from tests.api.scripted import serve

SECRET = "the user's secret"


def test_each_refusal_is_logged_with_its_cause_and_without_the_prompt(tmp_path):
    template = (
        "{% for m in messages %}{% if m.content|length > 12 %}{{ raise_exception(m.content) }}{% endif %}{% endfor %}"
    )
    body = {"messages": [{"role": "user", "content": SECRET}]}
    with serve(make_model(tmp_path, template), ApiConfig(api_key="right")) as served, capture_logs() as logs:
        served.post("/v1/messages", body, headers={"x-api-key": "mistaken"})
        served.http.headers["x-api-key"] = "right"
        served.post("/chat/completions?key=mistaken", body)
        served.post("/v1/chat/completions", {**body, "top_p": 2})
        served.post("/v1/messages", body, headers={"origin": "http://elsewhere"})
        assert SECRET in served.post("/v1/messages", body).text
    assert [(entry["status"], entry["route"]) for entry in logs] == [
        (401, "POST /v1/messages"),
        (404, "POST /chat/completions"),
        (400, "POST /v1/chat/completions"),
        (403, "POST /v1/messages"),
        (400, "POST /v1/messages"),
    ]
    causes = ["API key", "Not Found", "top_p", "elsewhere", "template"]
    assert all(cause in entry["cause"] for cause, entry in zip(causes, logs, strict=True))
    assert SECRET not in str(logs) and "mistaken" not in str(logs)


def test_a_flood_of_refusals_is_logged_at_a_bounded_rate_and_counted():
    clock_s = [0.0]
    log, scope = RequestLog(lambda: clock_s[0]), {"method": "GET", "path": "/" + "x" * 9999}
    with capture_logs() as logs:
        statuses = {log.refuse(scope, ApiError(404, "No.")).status_code for _ in range(1000)}
        clock_s[0] += 1
        log.refuse(scope, ApiError(404, "No."))
    assert (statuses, len(logs), logs[-1]["skipped_lines"]) == ({404}, 31, 970)
    assert len(logs[0]["route"]) <= 300
