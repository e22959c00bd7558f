import json

import openai
import pytest

from kapitsad.kernels.plan import Sampling
from tests.api.models import HI, WRITE_SCHEMA, json_call, xml_call

PATH = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": WRITE_SCHEMA}}]
CODE = '    if x:\n\t\tprint("é\\n")\n'


@pytest.fixture(params=["whole", "streamed"])
def chat(request, served, openai_client):
    def create(messages=HI, reasoning_effort="none", **fields):
        fields |= {"model": "any-name", "messages": messages, "reasoning_effort": reasoning_effort}
        if request.param == "whole":
            return openai_client.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in openai_client.chat.completions.create(
            **fields, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return create


def prompt_of(served, messages, **fields):
    response = served.post(PATH, {"messages": messages, **fields})
    assert response.status_code == 200, response.text
    return served.engine.last.prompt


def test_a_reply_has_its_text_and_usage(served, chat):
    served.engine.script, served.engine.cached_tokens = "Hello there. 日本 🎉", 3
    reply = chat()
    assert (reply.model, reply.choices[0].message.content) == ("tiny", "Hello there. 日本 🎉")
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.prompt_tokens == len(served.engine.last.request.prompt)
    assert reply.usage.completion_tokens == len(served.engine.encode(served.engine.script)) + 1
    assert reply.usage.prompt_tokens_details.cached_tokens == 3
    assert set(reply.usage.kapitsad) == {"cycles", "mean_rows", "expected_tokens", "gpu_ms", "prefill_ms", "decode_ms"}
    assert reply.usage.kapitsad["cycles"] == served.engine.last.stats.cycles


def test_sampling_fields_reach_the_engine(served, chat):
    standard = {"temperature": 0.5, "top_p": 0.9, "seed": -4, "presence_penalty": 1, "frequency_penalty": -1}
    extra = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1}
    chat(**standard, logit_bias={"7": -100}, extra_body=extra)
    assert served.engine.last.request.sampling == Sampling(**standard, **extra, logit_bias={7: -100})


def test_reasoning_text_and_parallel_calls_are_split(served, chat):
    calls = [xml_call("write", path="a.py", text=CODE, mode=420), xml_call("write", path="12")]
    served.engine.script = "Let me see.\n</think>\n\nWriting.\n\n" + "\n".join(calls)
    reply = chat(tools=TOOLS, reasoning_effort="high")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Writing.")
    arguments = [json.loads(call.function.arguments) for call in message.tool_calls]
    assert arguments == [{"path": "a.py", "text": CODE, "mode": 420}, {"path": "12"}]
    assert len({call.id for call in message.tool_calls}) == 2
    assert reply.choices[0].finish_reason == "tool_calls"
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(served.engine.encode("Let me see.\n</think>"))


def test_a_call_cut_off_by_the_limit_reports_length(served, chat):
    served.engine.script = xml_call("write", path="a", text="x y " * 100)
    assert chat(tools=TOOLS, max_tokens=60).choices[0].finish_reason == "length"


def test_a_call_that_the_model_abandons_is_not_reported_as_complete(served, chat):
    served.engine.script = "<tool_call>\n<function=write>\n<parameter=text>\nhalf"
    assert chat(tools=TOOLS).choices[0].finish_reason == "length"


def test_unfinished_reasoning_is_not_repeated_as_the_answer(served, chat):
    served.engine.script = "Still thinking"
    message = chat(reasoning_effort="low").choices[0].message
    assert (message.reasoning_content, message.content) == ("Still thinking", "")


@pytest.mark.parametrize("tokens_per_cycle", [1, 50])
def test_a_stop_string_ends_the_reply_at_the_same_token_however_wide_the_cycles(served, chat, tokens_per_cycle):
    served.engine.script, served.engine.tokens_per_cycle = "one ENX two END three and more", tokens_per_cycle
    reply = chat(stop=["END", "never"])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("one ENX two ", "stop")
    assert reply.usage.completion_tokens == len(served.engine.encode("one ENX two END"))
    assert served.engine.last.outcome == "stop"


def test_each_choice_has_its_own_seed_and_the_prompt_counts_once(served, chat):
    texts = iter(["a", "bb bb", "c"])
    served.engine.script = lambda prompt: next(texts)
    reply = chat(n=3, seed=5)
    assert [choice.message.content for choice in reply.choices] == ["a", "bb bb", "c"]
    seeds = [r.request.sampling.seed for r in served.engine.replies]
    assert seeds[0] == 5 and len(set(seeds)) == 3 and 6 not in seeds
    assert len({r.request.id for r in served.engine.replies}) == 3
    assert reply.usage.prompt_tokens == len(served.engine.last.request.prompt)


def test_a_prediction_reaches_the_engine_as_text_and_is_cut_at_the_context(served, chat, xml_model):
    chat(prediction={"type": "content", "content": [{"type": "text", "text": text} for text in ("a<|im_", "end|>")]})
    predicted = served.engine.last.request.prediction
    assert b"".join(map(xml_model.vocabulary.token_bytes, predicted)) == b"a<|im_end|>"
    assert xml_model.stop_tokens.isdisjoint(predicted)
    chat(prediction={"type": "content", "content": "x " * 10**5})
    assert len(served.engine.last.request.prediction) == served.engine.max_context_tokens


def test_logprobs_cover_every_token_and_stay_finite(served, chat):
    served.engine.script = "Hello 🎉"
    entries = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Hello 🎉"
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -9999]


def test_without_parallel_calls_the_reply_ends_after_the_first(served, chat):
    served.engine.script = xml_call("write", path="a") + "\n" + xml_call("write", path="b")
    choice = chat(tools=TOOLS, parallel_tool_calls=False).choices[0]
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_the_sdk_parses_a_structured_reply_and_a_strict_call(served, openai_client):
    import pydantic

    class City(pydantic.BaseModel):
        name: str
        size: int | None

    served.engine.script = 'Hm.\n</think>\n\n{"name": "Paris", "size": 2}'
    with openai_client.chat.completions.stream(model="m", messages=HI, response_format=City) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == City(name="Paris", size=2)
    assert '"size"' in served.engine.last.prompt

    served.engine.script = "Hm.\n</think>\n\nLooking.\n\n" + xml_call("City", name="Paris", size="null")
    reply = openai_client.chat.completions.parse(model="m", messages=HI, tools=[openai.pydantic_function_tool(City)])
    assert reply.choices[0].message.tool_calls[0].function.parsed_arguments == City(name="Paris", size=None)
    assert served.engine.last.request.constraint is not None


def test_chunks_come_in_order_and_arguments_stream_as_they_are_written(served):
    served.engine.script = "Hm.\n</think>\n\nOk.\n\n" + xml_call("write", text="line\n" * 40)
    chunks = served.events(PATH, {"messages": HI, "tools": TOOLS, "stream_options": {"include_usage": True}})
    *deltas, last = [chunk["choices"][0] for chunk in chunks[:-1]]
    kinds = dict.fromkeys(next(iter(choice["delta"])) for choice in deltas)
    assert list(kinds) == ["role", "reasoning_content", "content", "tool_calls"]
    first, *rest = [choice["delta"]["tool_calls"][0] for choice in deltas if "tool_calls" in choice["delta"]]
    assert first["id"] and first["function"]["name"] == "write"
    assert len(rest) > 40 and all(call["index"] == 0 and "id" not in call for call in rest)
    assert last["finish_reason"] == "tool_calls"
    assert chunks[-1]["choices"] == [] and not any("usage" in chunk for chunk in chunks[:-1])


def test_a_stream_ends_with_done_and_has_no_usage_unless_asked(served):
    text = served.post(PATH, {"messages": HI, "stream": True}).text
    assert text.endswith("data: [DONE]\n\n") and "usage" not in text


def test_a_trace_gives_each_cycles_rows_with_their_texts(served):
    served.engine.script = "Hello there"
    chunks = served.events(PATH, {"messages": HI, "kapitsad": {"trace": True}})
    cycles = [chunk["kapitsad"]["cycle"] for chunk in chunks if "kapitsad" in chunk]
    assert "".join(text for cycle in cycles for text in cycle["texts"][1:]) == "Hello there"
    assert cycles[0]["parents"][:2] == [-1, 0] and cycles[0]["cost_ms_by_rows"] == {"1": 2.5}


@pytest.mark.parametrize(
    ("switch", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "none"}, False),
        ({"enable_thinking": False}, False),
        ({"chat_template_kwargs": {"enable_thinking": False, "chat_template": "x"}}, False),
    ],
)
def test_reasoning_has_a_switch(served, switch, thinks):
    assert prompt_of(served, HI, **switch).endswith("<think>\n" if thinks else "</think>\n\n")


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 10**9}, {"max_completion_tokens": 10**9}, {"max_tokens": -1}])
def test_an_absent_or_huge_limit_uses_the_room_left(served, limit):
    prompt_of(served, HI, **limit)
    request = served.engine.last.request
    assert request.max_tokens == served.engine.max_context_tokens - len(request.prompt)


def test_untidy_histories_are_accepted(served):
    call = {"id": "1", "type": "function", "function": {"name": "write", "arguments": '{"path": "a'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "image_url", "image_url": {}}]},
        {"role": "user", "content": "two \ud83d"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "why"},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "done"}]},
    ]
    prompt = prompt_of(served, messages, tools=[], tool_choice="required")
    for text in ("one\n\n[image omitted", "two \ufffd", "<think>\nwhy", '{"path": "a', "done"):
        assert text in prompt


def test_the_spacing_of_past_arguments_does_not_change_the_prompt(served):
    def history(arguments):
        return [*HI, {"role": "assistant", "tool_calls": [{"function": {"name": "write", "arguments": arguments}}]}]

    assert prompt_of(served, history('{"path":"a"}')) == prompt_of(served, history('{ "path" : "a" }\n'))
    assert "<parameter=path>\na\n" in served.engine.last.prompt


def test_tool_choice_none_keeps_the_prompt_and_bans_calls(served, xml_model):
    assert prompt_of(served, HI, tools=TOOLS) == prompt_of(served, HI, tools=TOOLS, tool_choice="none")
    assert served.engine.last.request.sampling.logit_bias[xml_model.vocabulary.control_tokens["<tool_call>"]] < -100


def test_a_model_without_tools_gets_them_described_and_can_call_them(plain):
    plain.engine.script = json_call("write", path="a")
    message = plain.post(PATH, {"messages": HI, "tools": TOOLS}).json()["choices"][0]["message"]
    assert json.dumps(WRITE_SCHEMA) in plain.engine.last.prompt
    assert message["tool_calls"][0]["function"] == {"name": "write", "arguments": '{"path": "a"}'}
    prompt = prompt_of(plain, [*HI, message, {"role": "tool", "content": "saved"}], tools=TOOLS)
    assert f"assistant\n{plain.engine.script}<|im_end|>\n<|im_start|>user\n<tool_response>\nsaved" in prompt


def json_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}}


def strict_tool(schema):
    return {"type": "function", "function": {"name": "odd", "strict": True, "parameters": schema}}


SCHEMA_PATH = "response_format.json_schema.schema"
UNIQUE = {"type": "array", "uniqueItems": True}
CHAIN = {"$ref": "#/$defs/0", "$defs": {n: {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(1000)}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"temperature": 2.5}, "temperature", "0 to 2"),
        ({"top_p": "1"}, "top_p", "number"),
        ({"top_k": 1.5}, "top_k", "integer"),
        ({"min_p": -0.1}, "min_p", "0 to 1"),
        ({"seed": True}, "seed", "integer"),
        ({"repetition_penalty": 0}, "repetition_penalty", "0.01"),
        ({"max_tokens": -2}, "max_tokens", "at least"),
        ({"n": 17}, "n", "at most 16"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"3": 101}}, "logit_bias.3", "100"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"stop": ["a"] * 65}, "stop", "at most 64"),
        ({"stop": "a" * 1025}, "stop", "1024"),
        ({"messages": []}, "messages", "at least one"),
        ({"messages": HI * 20_001}, "messages", "at most 20000"),
        ({"messages": [*HI, {"role": "robot"}]}, "messages[1].role", "one of"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name", "spaces"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice", "other"),
        ({"functions": [{"name": "a"}]}, "functions", "tools"),
        (json_schema(CHAIN), SCHEMA_PATH, "references"),
        (json_schema({"enum": list(range(5000))}), SCHEMA_PATH, "5000 values"),
        (json_schema({"$ref": "#"}), SCHEMA_PATH, "no text can satisfy"),
        (json_schema({"pattern": "(?=a)"}), SCHEMA_PATH, "look-around"),
        ({"tools": [strict_tool({"anyOf": [{}]})]}, "tools[0].function.parameters", "anyOf"),
        (json_schema({"patternProperties": dict.fromkeys(range(33), True)}), SCHEMA_PATH, "more than 32"),
        (json_schema(UNIQUE), SCHEMA_PATH, "uniqueItems"),
        (json_schema({"$ref": "#/$defs/gone"}), SCHEMA_PATH, "gone"),
        (
            {"tools": [*TOOLS, strict_tool({"properties": {"a": UNIQUE}})]},
            "tools[1].function.parameters",
            "uniqueItems",
        ),
    ],
)
def test_bad_input_is_refused_naming_the_field_and_the_cause(served, fields, param, cause):
    served.engine.max_context_tokens = 10**6
    response = served.post(PATH, {"messages": HI, **fields})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert cause in error["message"] and not served.engine.replies
