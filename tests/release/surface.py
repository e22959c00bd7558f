"""What a user sees of kapitsad, as sets of lines. The same code observes the release and the present checkout."""

import argparse
import hashlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kapitsad import cli

FIXTURES = Path(__file__).resolve().with_name("fixtures")
KEY = "sesame"
WEIGHTS_MTIME_S = 1_700_000_000
"""A local model's fingerprint covers the time of its weights, which git does not keep."""

_CHAT = [{"role": "user", "content": "ab " * 12}]
_POSTS = {
    "/v1/chat/completions": {"messages": _CHAT, "max_tokens": 12, "stream_options": {"include_usage": True}},
    "/v1/completions": {"prompt": "ab " * 12, "max_tokens": 12, "stream_options": {"include_usage": True}},
    "/v1/responses": {"input": _CHAT, "max_output_tokens": 16},
    "/v1/messages": {"messages": _CHAT, "max_tokens": 12},
    "/v1/messages/count_tokens": {"messages": _CHAT},
    "/infill": {"input_prefix": "ab " * 12, "input_suffix": "ab", "n_predict": 12},
}
_GETS = ("/", "/health", "/metrics", "/v1/models", "/v1/models/any")
_USAGE_WORDS = ("usage", "timings", "tokens")
_FIXED_LABELS = ("mode", "phase", "outcome", "use", "kind", "api")


def parser_of(command):
    """The parser that `kapitsad COMMAND` builds."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            cli.main([command])
        except SystemExit:
            return parse.call_args.args[0]


def copy_models(folder):
    shutil.copytree(FIXTURES / "models", folder)
    for weights in folder.glob("*/*.safetensors"):
        os.utime(weights, (WEIGHTS_MTIME_S, WEIGHTS_MTIME_S))
    return folder


def stored_names(model, fingerprints, backend):
    """The release's names for a model's budget file and cache folder, which depend on the machine."""
    computation = [fingerprints, None, "float32", None, backend.kind]
    budget, cache = (
        hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:16]
        for keys in ([computation, "auto", backend.chip, backend.mlx_version], [computation])
    )
    return f"budgets/{model}-{budget}.json", f"cache/{model}-{cache}"


def client_of(url):
    return httpx.Client(base_url=url, headers={"x-api-key": KEY}, timeout=120)


def chat(client, messages):
    body = {"messages": messages, "max_tokens": 12, "temperature": 0, "logprobs": True}
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    scored = reply["choices"][0]["logprobs"]["content"]
    return {
        "tokens": [one["bytes"] for one in scored],
        "logprobs": [one["logprob"] for one in scored],
        "cached_tokens": reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    }


def routes(client):
    """Each route's status and media type, the fields of what is fetched, and the usage fields of what is generated."""
    lines = set()
    for path, body in _POSTS.items():
        for stream in (False, True):
            response = client.post(path, json={**body, "model": "any", "temperature": 0, "stream": stream})
            fields = (field for field in _fields_of(response) if any(word in field for word in _USAGE_WORDS))
            lines |= {f"POST {path}{' streamed' * stream}: {fact}" for fact in (_outcome(response), *fields)}
    for path in _GETS:
        response = client.get(path)
        lines |= {f"GET {path}: {fact}" for fact in (_outcome(response), *_fields_of(response))}
    return lines


def metrics(client):
    """Each metric's name and type, its labels, and the values of the labels that dashboards select by."""
    lines = set()
    for family in text_string_to_metric_families(client.get("/metrics").text):
        lines.add(f"{family.name} is a {family.type}")
        for sample in family.samples:
            for label, value in sample.labels.items():
                lines.add(f"{sample.name} has {label}" + (f"={value}" if label in _FIXED_LABELS else ""))
    return lines


def calibration(client):
    return {
        " ".join([sample.name, *(sample.labels[label] for label in ("source", "acceptance", "depth"))]): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        if family.name.startswith("kapitsad_kflash_calibration_")
        for sample in family.samples
    }


def _outcome(response):
    return f"{response.status_code} {response.headers['content-type'].partition(';')[0]}"


def _fields_of(response):
    if "json" in response.headers["content-type"]:
        return set(_fields(response.json()))
    events = (json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data: {"))
    return {field for event in events for field in _fields(event)}


def _fields(value, path=""):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _fields(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, f"{path}[]")
    elif value is not None:
        yield f"{path} is a {'number' if type(value) in (int, float) else type(value).__name__}"
