"""Deferred tools: found by a search, then called, while the prompt only grows at its end."""

import json

import pytest

from tests.api.models import HI, WRITE_SCHEMA, xml_call
from tests.api.schemas import record

SEARCH = {"name": "ToolSearch", "input_schema": record(query={"type": "string"})}
WRITE = {"name": "write", "description": "Save a file.", "input_schema": WRITE_SCHEMA, "defer_loading": True}
OTHER = {**WRITE, "name": "other", "description": "Never found."}


def shares_its_history(earlier, later):
    end = earlier.request.boundaries[-1]
    return earlier.request.prompt[:end] == later.request.prompt[:end]


@pytest.mark.parametrize("at_first", [[], [WRITE, OTHER]], ids=["joins later", "sent from the start"])
def test_a_tool_that_claude_code_finds_is_defined_in_the_result_and_can_be_called(served, anthropic_client, at_first):
    def create(messages, tools):
        return anthropic_client.messages.create(model="m", max_tokens=999, messages=messages, tools=[SEARCH, *tools])

    served.engine.script = xml_call("ToolSearch", query="select:write")
    (search,) = create(HI, at_first).content
    assert "Save a file." not in served.engine.last.prompt

    found = {
        "type": "tool_result",
        "tool_use_id": search.id,
        "content": [{"type": "tool_reference", "tool_name": "write"}],
    }
    history = [*HI, {"role": "assistant", "content": [search]}, {"role": "user", "content": [found]}]
    served.engine.script = xml_call("write", path="12", mode=7)
    (call,) = create(history, [WRITE, OTHER]).content
    assert (call.name, call.input) == ("write", {"path": "12", "mode": 7})
    before, _, result = served.engine.last.prompt.partition("<|im_start|>tool\n")
    assert json.dumps(WRITE_SCHEMA) in result and "Save a file." not in before and "Never found." not in before + result
    assert shares_its_history(*served.engine.replies)


def test_a_tool_that_is_found_again_is_not_defined_again(served):
    references = [{"type": "tool_reference", "tool_name": name} for name in ("write", "write", "gone")]
    messages = [{"role": "user", "content": [{"type": "tool_result", "content": references}]}]
    served.post("/v1/messages", {"messages": messages, "tools": [SEARCH, WRITE]})
    assert served.engine.last.prompt.count("Save a file.") == 1 and "gone is not available" in served.engine.last.prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [WRITE]},
        {"tools": [SEARCH, WRITE, {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}]},
        {"tools": [SEARCH, WRITE], "tool_choice": {"type": "tool", "name": "write"}},
    ],
    ids=["no other tool", "a hosted search", "forced"],
)
def test_a_deferred_tool_that_the_model_could_not_find_is_shown_from_the_start(served, fields):
    served.engine.script = xml_call("write", path="a")
    assert served.post("/v1/messages", {"messages": HI, **fields}).json()["stop_reason"] == "tool_use"
    assert "Save a file." in served.engine.last.prompt.partition("<|im_end|>")[0]


def test_the_history_can_add_and_withdraw_tools(served):
    def allows(name, **arguments):
        return served.engine.last.request.constraint.allows(served.engine.encode(xml_call(name, **arguments)))

    served.post("/v1/messages", {"messages": HI, "tools": [SEARCH]})
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WRITE}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ToolSearch"}},
    ]
    served.post("/v1/messages", {"messages": [*HI, {"role": "system", "content": changes}], "tools": [SEARCH]})
    assert shares_its_history(*served.engine.replies) and "Save a file." in served.engine.last.prompt
    assert allows("write", path="a") and not allows("ToolSearch", query="a")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_that_codex_finds_can_be_called(served, openai_client, stream):
    def create(items):
        search = {"type": "tool_search", "execution": "client", "parameters": SEARCH["input_schema"]}
        fields = {"model": "m", "input": items, "tools": [search], "reasoning": {"effort": "none"}}
        if not stream:
            return openai_client.responses.create(**fields).output
        with openai_client.responses.stream(**fields) as events:
            return events.get_final_response().output

    served.engine.script = xml_call("tool_search", query="files")
    (search,) = create(HI)
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "files"})

    write = {"type": "function", "name": "write", "parameters": WRITE_SCHEMA, "defer_loading": True}
    found = {
        "type": "tool_search_output",
        "call_id": search.call_id,
        "tools": [{"type": "namespace", "name": "files", "tools": [write]}],
    }
    served.engine.script = xml_call("files__write", path="12")
    (call,) = create([*HI, search.model_dump(), found])
    assert (call.namespace, call.name, call.arguments) == ("files", "write", '{"path": "12"}')
    assert "<function=tool_search>" in served.engine.last.prompt and shares_its_history(*served.engine.replies)
