import json

import openai
import pytest

from kapitsad.api.protocols import responses_stored
from kapitsad.api.store import Item, ResponseStore, Stored
from tests.api.models import HI, WRITE_SCHEMA, xml_call
from tests.api.scripted import Failed, Pause

PATH = "/v1/responses"
WRITE = {"type": "function", "name": "write", "parameters": WRITE_SCHEMA}
REPLY = f"Let me see.\n</think>\n\nWriting.\n\n{xml_call('write', path='a')}"


@pytest.fixture
def responses(served, openai_client):
    served.engine.script = REPLY
    return openai_client.responses


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_and_references_give_the_prompt_of_the_whole_history(served, responses, stream):
    fields = {"model": "m", "tools": [WRITE]}
    first = responses.create(input="hi", instructions="Only for the first turn.", stream=stream, **fields)
    first = list(first)[-1].response if stream else first
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "saved"}
    responses.create(input=[*HI, *(item.model_dump(warnings=False) for item in first.output), result], **fields)
    responses.create(input=[*HI, *({"type": "item_reference", "id": i.id} for i in first.output), result], **fields)
    responses.create(input=[*HI, *({"id": item.id} for item in first.output), result], **fields)
    second = responses.create(input=[result], previous_response_id=first.id, **fields)
    whole, *others = (reply.prompt for reply in served.engine.replies[1:])
    assert others == [whole] * 3 and "Let me see." in whole and "first turn" not in whole
    assert second.previous_response_id == first.id

    responses.delete(first.id)
    responses.create(input="more", previous_response_id=second.id, **fields)
    assert served.engine.last.prompt.startswith(whole)
    counted = responses.input_tokens.count(input="more", previous_response_id=second.id, **fields)
    assert counted.input_tokens == len(served.engine.last.request.prompt)


def test_a_response_can_be_fetched_listed_and_deleted(served, responses):
    inputs = [{"role": "user", "content": text} for text in "abab"]
    created = responses.create(model="m", input=inputs, tools=[WRITE], metadata={"k": "é"})
    assert responses.retrieve(created.id) == created
    for order, expected in (("asc", "abab"), ("desc", "baba")):
        listed = responses.input_items.list(created.id, limit=3, order=order)
        assert "".join(item.content[0].text for item in listed) == expected
    assert served.http.delete(f"{PATH}/{created.id}").json() == {
        "id": created.id,
        "object": "response",
        "deleted": True,
    }
    for call in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match=f"Response with id '{created.id}' not found"):
            call(created.id)


def test_an_id_that_is_not_stored_gets_openais_error(served, responses):
    unstored = responses.create(model="m", input="hi", store=False)
    assert unstored.store is False
    response = served.post(PATH, {"input": "hi", "previous_response_id": unstored.id})
    assert response.status_code == 400
    assert response.json()["error"] == {
        "message": f"Previous response with id '{unstored.id}' not found.",
        "type": "invalid_request_error",
        "param": "previous_response_id",
        "code": "previous_response_not_found",
    }
    with pytest.raises(openai.BadRequestError, match=f"Item with id '{unstored.output[0].id}' not found"):
        responses.create(model="m", input=[{"type": "item_reference", "id": unstored.output[0].id}])


def test_a_history_too_large_to_store_says_so_and_references_cannot_multiply_one(served, responses, monkeypatch):
    item_id = responses.create(model="m", input="hi").output[0].id
    monkeypatch.setattr(responses_stored, "MAX_STORED_HISTORY_BYTES", 1000)
    assert responses.create(model="m", input="a" * 1001).store is False
    with pytest.raises(openai.BadRequestError, match="stored ones"):
        responses.create(model="m", input=[{"id": item_id}] * 100)


def test_the_store_keeps_shared_items_once_and_drops_what_was_used_longest_ago():
    def stored(name):
        return Stored(b"{}", Item("settings", b"{}"), [Item("shared", bytes(50_000))], [Item(name, bytes(10_000))])

    store = ResponseStore(90_000)
    for name in "abc":
        store.put(name, stored(name))
    store.get("a")
    store.put("d", stored("d"))
    assert [name for name in "abcd" if store.get(name)] == [name for name in "abcd" if store.item(name)] == [*"acd"]
    assert 80_000 < store.size_bytes <= 90_000
    assert all(map(store.delete, "acd")) and (store.size_bytes, store.item("shared")) == (0, None)


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (REPLY, {"tools": [WRITE], "reasoning": {"effort": "low", "summary": "auto"}, "instructions": "i"}),
        (REPLY, {"tools": [WRITE], "reasoning": {"summary": "auto"}, "max_output_tokens": 4, "truncation": "auto"}),
        (
            xml_call("write", path="a"),
            {
                "tools": [WRITE],
                "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "write"}]},
            },
        ),
        ("{}", {"text": {"format": {"type": "json_object"}}}),
        (["Half", Pause(0), Failed("out of memory")], {}),
    ],
)
def test_replies_and_events_fit_the_open_responses_specification(served, script, fields):
    types = pytest.importorskip("openresponses_types.types")
    by_type = {
        member.value: model
        for name, model in vars(types).items()
        if name.endswith("StreamingEvent")
        for member in model.model_fields["type"].annotation
    }
    served.engine.script, body = script, {"input": "hi", "reasoning": {"effort": "none"}, **fields}
    events = served.events(PATH, body)
    for event in events:
        by_type[event["type"]].model_validate_json(json.dumps(event))
    if events[-1]["type"] != "response.failed":
        types.ResponseResource.model_validate_json(served.post(PATH, body).text)
