import itertools
import json

import pytest

from tests.api.models import WRITE_SCHEMA, xml_call

PATH = "/v1/responses"
WRITE = {"type": "function", "name": "write", "parameters": WRITE_SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
THOUGHT = "Let me see.\n</think>\n\n"
REPLY = f"{THOUGHT}Writing.\n\n{xml_call('write', path='a', mode=7)}"


@pytest.fixture(params=["whole", "streamed"])
def create(request, served, openai_client):
    def create(input="hi", **fields):
        fields |= {"model": "any-name", "input": input}
        if request.param == "whole":
            return openai_client.responses.create(**fields)
        with openai_client.responses.stream(**fields) as stream:
            return stream.get_final_response()

    return create


def test_input_tokens_include_cached_tokens(served, create):
    served.engine.cached_tokens = 4
    response = create(reasoning={"effort": "none"})
    usage = response.usage
    assert (response.output_text, response.status, usage.input_tokens_details.cached_tokens) == (
        "Hello.",
        "completed",
        4,
    )
    assert usage.input_tokens == len(served.engine.last.request.prompt) == usage.total_tokens - usage.output_tokens


@pytest.mark.parametrize(("reasoning", "field"), [({}, "content"), ({"summary": "auto"}, "summary")])
def test_a_tool_round_trip_keeps_the_reasoning(served, create, reasoning, field):
    served.engine.script = REPLY
    response = create(tools=[WRITE], reasoning=reasoning)
    thought, _, call = response.output
    assert (getattr(thought, field)[0].text, response.output_text) == ("Let me see.", "Writing.")
    assert (call.name, json.loads(call.arguments)) == ("write", {"path": "a", "mode": 7})

    output = [{**item.model_dump(warnings=False), "encrypted_content": None} for item in response.output]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "saved"}
    create([{"role": "user", "content": "hi"}, *output, result], tools=[WRITE])
    turn = f"assistant\n<think>\n{THOUGHT}Writing.{xml_call('write', path='a', mode=7)}<|im_end|>"
    assert f"{turn}\n<|im_start|>tool\nsaved" in served.engine.last.prompt


def test_namespaced_tools_are_offered_flat_and_answered_apart(served, create):
    served.engine.script = THOUGHT + xml_call("mcp__files__write", path="a")
    tools = [{"type": "namespace", "name": "mcp__files__", "description": "", "tools": [WRITE]}, {"type": "web_search"}]
    call = create(tools=tools).output[-1]
    assert (call.namespace, call.name) == ("mcp__files__", "write")
    assert '"mcp__files__write"' in served.engine.last.prompt and "web_search" not in served.engine.last.prompt
    create([{"role": "user", "content": "hi"}, call.model_dump(warnings=False)])
    assert "<function=mcp__files__write>" in served.engine.last.prompt


@pytest.mark.parametrize("key", ["input", "misnamed"])
def test_a_custom_tool_gets_raw_input(served, create, key):
    text = '*** Begin\n+  "é🎉\\u"\x01\n'
    served.engine.script = THOUGHT + xml_call("patch", **{key: text})
    call = create(tools=[PATCH]).output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    assert "start: X" in served.engine.last.prompt


def test_custom_input_is_streamed_as_it_is_written(served):
    served.engine.script = THOUGHT + xml_call("patch", input="+ x\n" * 30)
    events = served.events(PATH, {"input": "hi", "tools": [PATCH]})
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 30 and "".join(deltas) == "+ x\n" * 30


def test_the_sdk_parses_a_structured_reply(served, openai_client):
    import pydantic

    class City(pydantic.BaseModel):
        name: str

    served.engine.script = THOUGHT + '{"name": "Paris"}'
    assert openai_client.responses.parse(model="m", input="hi", text_format=City).output_parsed == City(name="Paris")
    assert served.engine.last.request.constraint is not None


def test_events_come_in_order_and_are_numbered(served):
    served.engine.script = REPLY
    events = served.events(PATH, {"input": "hi", "tools": [WRITE]})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(name, part=True):
        inner = [f"{name}.delta", f"{name}.done"]
        return ["output_item.added", *(["content_part.added", *inner, "content_part.done"] if part else inner)]

    kinds = [kind.removeprefix("response.") for kind, _ in itertools.groupby(event["type"] for event in events)]
    assert kinds == [
        *("created", "in_progress"),
        *(*item("reasoning_text"), "output_item.done"),
        *(*item("output_text"), "output_item.done"),
        *(*item("function_call_arguments", part=False), "output_item.done"),
        "completed",
    ]


def test_a_call_cut_off_by_the_limit_is_never_announced_as_done(served):
    served.engine.script = xml_call("write", path="a", text="x y " * 100)
    body = {"input": "hi", "tools": [WRITE], "max_output_tokens": 60, "reasoning": {"effort": "none"}}
    events = served.events(PATH, body)
    assert events[-1]["type"] == "response.incomplete" and not any(e["type"].endswith(".done") for e in events)
    for response in (events[-1]["response"], served.post(PATH, body).json()):
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert response["status"] == response["output"][0]["status"] == "incomplete"


def test_leading_developer_messages_merge_and_unknown_items_are_skipped(served):
    items = [
        *({"type": "message", "role": "developer", "content": [{"type": "input_text", "text": t}]} for t in "AB"),
        {"type": "web_search_call", "id": "1"},
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]},
    ]
    extras = {"store": False, "include": ["reasoning.encrypted_content"], "client_metadata": {}, "tools": []}
    assert served.post(PATH, {"input": items, "tool_choice": "auto", **extras}).status_code == 200
    assert served.engine.last.prompt.startswith("<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\n[image")


@pytest.mark.parametrize("fields", [{"conversation": "conv_1"}, {"background": True}])
def test_state_that_is_not_kept_is_refused_and_not_forgotten(served, fields):
    response = served.post(PATH, {"input": "hi", **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)
