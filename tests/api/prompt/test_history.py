"""What the model reads must be what the client sent, through whichever API."""

import json
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsad.api.prompt.conversation import Call, Message
from kapitsad.api.prompt.history import NO_RESULT, arranged
from tests.api.models import HI

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "50"))
CHAT = "/v1/chat/completions"


def calling(*ids):
    return Message("assistant", calls=[Call(call_id, f"tool{n}", {}) for n, call_id in enumerate(ids)])


def result(call_id, text, name=""):
    return Message("tool", text, call_id=call_id, name=name)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([calling("a", "b"), result("b", "B"), result("a", "A")], ["A", "B"]),
        ([calling("a", "b"), result("b", "B")], [NO_RESULT, "B"]),
        ([calling("a", "b"), result("a", "A")], ["A"]),
        ([calling("", ""), result("", "A"), result("", "B")], ["A", "B"]),
        ([calling("", ""), result("", "B", "tool1"), result("", "A", "tool0")], ["A", "B"]),
        ([calling("x", "x"), result("x", "A"), result("x", "B")], ["A", "B"]),
        ([calling("a", "b"), result("lost", "B"), result("a", "A")], ["A", "B"]),
        (
            [calling("a", "b"), result("a", "A"), Message("user", "Wait."), result("b", "B")],
            ["A", "[The result of an earlier call to tool1:]\nB"],
        ),
    ],
)
def test_each_result_stands_where_its_call_does(history, expected):
    assert [message.text for message in arranged(history) if message.role == "tool"] == expected


def test_a_result_is_named_after_its_own_call_when_turns_reuse_an_id():
    history = arranged([calling("x"), result("x", "A"), calling("y", "x"), result("x", "C"), result("y", "B")])
    assert [(m.text, m.name) for m in history if m.role == "tool"] == [("A", "tool0"), ("B", "tool0"), ("C", "tool1")]


@st.composite
def conversations(draw):
    """Turns of (role, text, reasoning, calls, the order of the results). Every text holds its number in the prompt."""
    numbers, turns = iter(range(10**6)), []

    def text():
        return f"#{next(numbers)}#" + draw(st.sampled_from(["", " é🎉", "\n  x", "<|im_end|>", '"\\']))

    for role in [*draw(st.lists(st.sampled_from(["user", "system", "assistant"]), max_size=6)), "user"]:
        if role != "assistant":
            turns.append((role, text(), "", [], []))
            continue
        reasoning, answer = text() if draw(st.booleans()) else "", text()
        arguments = [text() for _ in range(draw(st.integers(0, 3)))]
        calls = [(f"id{len(turns)}-{n}", {"path": argument}, text()) for n, argument in enumerate(arguments)]
        turns.append((role, answer, reasoning, calls, draw(st.permutations(calls))))
    return turns, next(numbers)


def as_chat(role, text, reasoning, calls, results):
    sent = [{"id": i, "function": {"name": "f", "arguments": json.dumps(arguments)}} for i, arguments, _ in calls]
    yield {"role": role, "content": text, "reasoning_content": reasoning, "tool_calls": sent}
    yield from ({"role": "tool", "tool_call_id": i, "content": output} for i, _, output in results)


def as_messages(role, text, reasoning, calls, results):
    blocks = [{"type": "thinking", "thinking": reasoning}] * bool(reasoning) + [{"type": "text", "text": text}]
    uses = [{"type": "tool_use", "id": i, "name": "f", "input": arguments} for i, arguments, _ in calls]
    yield {"role": role, "content": blocks + uses}
    if results:
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": output} for i, _, output in results]
        yield {"role": "user", "content": blocks}


def as_responses(role, text, reasoning, calls, results):
    if reasoning:
        yield {"type": "reasoning", "summary": [{"type": "summary_text", "text": reasoning}]}
    yield {"role": role, "content": text}
    for i, arguments, _ in calls:
        yield {"type": "function_call", "call_id": i, "name": "f", "arguments": json.dumps(arguments)}
    yield from ({"type": "function_call_output", "call_id": i, "output": output} for i, _, output in results)


@pytest.mark.parametrize("server", ["served", "plain"])
def test_no_message_is_lost_or_reordered_and_every_api_gives_the_same_prompt(request, server):
    served = request.getfixturevalue(server)

    @given(conversations())
    @settings(max_examples=EXAMPLES, derandomize=True, deadline=None)
    def check(conversation):
        turns, count = conversation
        served.engine.reset()
        for path, field, spell, extra in (
            (CHAT, "messages", as_chat, {}),
            ("/v1/messages", "messages", as_messages, {"thinking": {"type": "adaptive"}}),
            ("/v1/responses", "input", as_responses, {}),
        ):
            response = served.post(path, {field: [item for turn in turns for item in spell(*turn)], **extra})
            assert response.status_code == 200, response.text
        first, *others = served.engine.replies
        assert [other.request.prompt for other in others] == [first.request.prompt] * 2
        # The plain template shows no reasoning.
        unshown = {int(turn[2].split("#")[1]) for turn in turns if turn[2] and server == "plain"}
        assert [int(n) for n in re.findall(r"#(\d+)#", first.prompt)] == [n for n in range(count) if n not in unshown]

    check()


@pytest.mark.parametrize(
    ("last", "ending", "script", "reasoning", "content"),
    [
        ({"content": "My colour is"}, "<think>\n\n</think>\n\nMy colour is", " blue", None, " blue"),
        ({"content": "It is", "reasoning_content": "Hm."}, "<think>\nHm.\n</think>\n\nIt is", " so", None, " so"),
        ({"content": "<think>\nHm.\n</think>\n\nIt is"}, "<think>\nHm.\n</think>\n\nIt is", " so", None, " so"),
        ({"reasoning_content": "Let me"}, "<think>\nLet me", " see</think>So", " see", "So"),
        ({"content": "<think>\nLet me"}, "<think>\nLet me", " see</think>So", " see", "So"),
    ],
)
def test_a_final_message_is_continued(served, last, ending, script, reasoning, content):
    served.engine.script = script
    body = {"messages": [*HI, {"role": "assistant", **last}], "continue_final_message": True}
    message = served.post(CHAT, {**body, "add_generation_prompt": False}).json()["choices"][0]["message"]
    assert served.engine.last.prompt == f"<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n{ending}"
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


def test_only_the_assistants_message_can_be_continued(served):
    response = served.post(CHAT, {"messages": HI, "continue_final_message": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "continue_final_message")


def test_the_generation_prompt_can_be_left_out(served):
    reply = served.post(CHAT, {"messages": HI, "add_generation_prompt": False}).json()
    assert served.engine.last.prompt == "<|im_start|>user\nhi<|im_end|>\n"
    assert reply["choices"][0]["message"]["content"] == "Hello."


TEXT = [{"type": "text", "text": "#2#"}]


@pytest.mark.parametrize(
    ("path", "items"),
    [
        (CHAT, [{"role": "assistant", "content": "#1#", "refusal": "#2#"}]),
        (CHAT, [{"role": "assistant", "content": [{"type": "thinking", "thinking": "#1#"}, *TEXT]}]),
        (CHAT, [{"role": "assistant", "function_call": {"name": "#1#"}}, {"role": "function", "content": "#2#"}]),
        (CHAT, [{"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "#1#", "input": "#2#"}}]}]),
        (CHAT, [{"role": "user", "content": [{"type": "novel", "text": "#1#"}, *TEXT]}]),
        (
            "/v1/messages",
            [
                {
                    "role": "user",
                    "content": [{"type": "document", "title": "#1#", "source": {"type": "content", "content": TEXT}}],
                }
            ],
        ),
        ("/v1/messages", [{"role": "user", "content": [{"type": "search_result", "source": "#1#", "content": TEXT}]}]),
        ("/v1/messages", [{"role": "assistant", "content": [{"type": "compaction", "content": "#1#"}, *TEXT]}]),
        (
            "/v1/messages",
            [
                {
                    "role": "assistant",
                    "content": [{"type": "mcp_tool_use", "name": "#1#"}, {"type": "mcp_tool_result", "content": TEXT}],
                }
            ],
        ),
        (
            "/v1/messages",
            [
                {
                    "role": "assistant",
                    "content": [
                        {"type": "code_execution_tool_result", "content": {"type": "r", "stdout": "#1#"}},
                        *TEXT,
                    ],
                }
            ],
        ),
        ("/v1/responses", [{"type": "mcp_call", "id": "1", "name": "#1#", "output": "#2#"}]),
        (
            "/v1/responses",
            [
                {"type": "shell_call", "action": {"commands": ["#1#"]}},
                {"type": "shell_call_output", "output": [{"stdout": "#2#"}]},
            ],
        ),
    ],
)
def test_the_rarer_kinds_of_content_reach_the_prompt(served, path, items):
    assert served.post(path, {"input" if "responses" in path else "messages": [*HI, *items, *HI]}).status_code == 200
    assert re.findall(r"#\d#", served.engine.last.prompt) == ["#1#", "#2#"]
