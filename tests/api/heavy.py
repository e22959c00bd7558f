"""Requests that are as much work as their size allows, for the soak and the benchmark of the bounds."""

from tests.api.models import HI
from tests.api.schemas import record

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def _saying(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def _answering(schema, **fields):
    return {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, **fields}


def _levels(count, link):
    levels = {f"l{n}": record(**dict.fromkeys("abcdef", link(f"#/$defs/l{n + 1}"))) for n in range(count)}
    return {"$ref": "#/$defs/l0", "$defs": levels | {f"l{count}": record()}}


def by_size(size_bytes):
    """By name, the path and the body of each."""
    prose = "the quick brown fox " * (size_bytes // 20)
    # One character beyond the basic plane makes Python keep four bytes for each of the others.
    wide, values = f"🎉{prose}", min(size_bytes // 9, 900_000)
    turns = min(size_bytes // 100, 19_000)
    piece = "x " * (size_bytes // turns // 2 - 20)
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": [{"b": 1}] * (values // 2)}}
    tools = [{"name": f"t{n}", "description": prose[: size_bytes // 1100], "input_schema": {}} for n in range(1000)]
    found = [{"type": "tool_reference", "tool_name": "t"}] * min(size_bytes // 100, 100_000)
    deferred = {"name": "t", "description": prose[: size_bytes // 2], "defer_loading": True}
    return {
        "prose": (CHAT, _saying(prose)),
        "wide prose": (CHAT, _saying(wide)),
        "one word": ("/v1/completions", {"prompt": "a" * size_bytes}),
        "spaces": (CHAT, _saying(" " * size_bytes + "a")),
        "control tokens": ("/infill", {"input_prefix": "<|im_end|>" * (size_bytes // 10)}),
        "token ids": ("/v1/completions", {"prompt": [7] * min(size_bytes // 3, 1_900_000)}),
        "counting": (f"{MESSAGES}/count_tokens", _saying(wide)),
        "reasoning": (CHAT, {"messages": [*HI, {"role": "assistant", "reasoning_content": wide}, *HI]}),
        "many turns": (RESPONSES, {"input": [{"role": "assistant", "content": piece}] * turns}),
        "many parts": (CHAT, _saying([{}] * values)),
        "many values": (CHAT, _saying("hi", metadata=[{"a": 1}] * values)),
        "arguments": (MESSAGES, {"messages": [*HI, {"role": "assistant", "content": [call]}, *HI]}),
        "many tools": (MESSAGES, _saying("hi", tools=tools)),
        "found again": (MESSAGES, _saying(found, tools=[tools[0], deferred])),
        "repeated back": (RESPONSES, {"input": "hi", "metadata": {"a": wide}, "stream": True}),
        "an image": (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": prose}]}]},
        ),
        "a long constant": ("/v1/completions", {"prompt": "hi", "json_schema": {"const": prose}}),
        "a long key": (
            "/v1/completions",
            {"prompt": "hi", "json_schema": record(**{prose[::2]: _levels(30, lambda to: {})})},
        ),
        "brackets": ("/v1/completions", {"prompt": "hi", "json_schema": {"pattern": "[" * size_bytes}}),
        "blank lines": ("/v1/completions", {"prompt": "hi", "grammar": "\n" * min(size_bytes, 2**20)}),
        "a prediction": (CHAT, _saying("hi", prediction={"type": "content", "content": wide})),
    }


SMALL = {
    "references with siblings": (CHAT, _answering(_levels(8, lambda to: {"$ref": to, "type": "object"}))),
    "products of unions": (
        CHAT,
        _answering({"allOf": [{"anyOf": [{"required": [f"{n}{k}"]} for k in "abcd"]} for n in range(14)]}),
    ),
    "an exploding pattern": (CHAT, _answering({"type": "string", "pattern": "^(?:(?:[ab]*a[ab]{99}){99}){99}$"})),
    "a large multiple": (CHAT, _answering({"type": "integer", "multipleOf": 999_999_937, "minimum": 1})),
    "2,000 optional properties": (
        "/v1/completions",
        {"prompt": "hi", "n": 16, "json_schema": {"type": "object", "properties": dict.fromkeys(range(2000), True)}},
    ),
    "unions in a cycle": (
        CHAT,
        _answering(
            {
                "type": "object",
                "anyOf": [{"$ref": "#/$defs/a"}],
                "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}] * 40}},
            }
        ),
    ),
    "an exploding grammar": (CHAT, _saying("hi", grammar='root ::= (("a"{999}){999}){999}')),
    "a backtracking stop": (CHAT, _saying("hi", stop_regex=r"(?s)(.|..)+\1\x00\x01", n=16)),
}
"""Short, and hard on the grammar."""
MANY_LOGPROBS = CHAT, _saying("hi", n=16, max_tokens=1000, ignore_eos=True, logprobs=True, top_logprobs=20)
