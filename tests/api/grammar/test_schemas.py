"""Whatever a grammar lets a model finish must fit the client's own schema, as jsonschema reads it."""

import contextlib
import copy
import json
import os

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsad.api.errors import ApiError
from kapitsad.api.prompt.answers import AnswerGrammar, AnswerSchema
from kapitsad.api.prompt.conversation import Tool, ToolChoice
from kapitsad.api.remarks import Remarks
from kapitsad.api.reply.pieces import Arguments, Text
from tests.api.grammar.emitted import BOOLEAN, ENFORCEABLE, TEXT, UNENFORCEABLE
from tests.api.grammar.walking import accepts, job_for, parse, walk
from tests.api.models import xml_call
from tests.api.schemas import record

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "50"))
as_answer_and_as_call = pytest.mark.parametrize("use", ["answer", "call"])


def plan(model, use, schema, *, strict, remarks=None, choices=2):
    if use == "answer":
        return job_for(model, choices, remarks, answer=AnswerSchema(schema, "schema", strict))
    tool, choice = Tool("t", "", schema, strict, "schema"), ToolChoice("required", parallel=False)
    return job_for(model, choices, remarks, tools=[tool], tool_choice=choice)


def values(model, job):
    """Of the replies that end by themselves."""
    rng = np.random.default_rng(0)
    replies = [
        parse(model, job, tokens) for request in job.requests if (tokens := walk(model, request.constraint, rng))
    ]
    return [json.loads(piece.text) for pieces in replies for piece in pieces if isinstance(piece, Text | Arguments)]


def validate(value, schema):
    is_old = '"additionalItems"' in json.dumps(schema)
    (jsonschema.Draft201909Validator if is_old else jsonschema.Draft202012Validator)(schema).validate(value)


@as_answer_and_as_call
@pytest.mark.parametrize("schema", ENFORCEABLE)
def test_what_ordinary_libraries_emit_is_enforced_when_strict(xml_model, use, schema):
    written = values(xml_model, plan(xml_model, use, schema, strict=True))
    assert written
    for value in written:
        validate(value, schema)


@as_answer_and_as_call
@pytest.mark.parametrize(("schema", "keyword", "path"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_when_strict_and_otherwise_dropped_and_named(
    xml_model, use, schema, keyword, path
):
    with pytest.raises(ApiError) as refusal:
        plan(xml_model, use, schema, strict=True)
    assert (refusal.value.status, refusal.value.param) == (400, "schema")
    assert f"{keyword} at {path} " in refusal.value.message and "backtrace" not in refusal.value.message

    job = plan(xml_model, use, schema, strict=False, remarks=(remarks := Remarks()))
    assert remarks.summary() == {"unenforced": [f"schema: {keyword} at {path}"]}
    written = values(xml_model, job)
    assert written
    for value in written:
        validate(value, without(schema, [(keyword, path)]))


def without(schema, sites):
    schema = copy.deepcopy(schema)
    holders = []
    for keyword, path in sites:
        holder = schema
        for key in path.split("/")[1:]:
            holder = holder[int(key) if isinstance(holder, list) else key]
        holders.append((holder, keyword))
    for holder, keyword in holders:
        holder.pop(keyword, None)
    return schema


def test_the_rest_of_a_pattern_is_enforced_without_its_lookaround(xml_model):
    job = plan(xml_model, "answer", {**TEXT, "pattern": r"^a(?!b)[a-c]$"}, strict=False)
    assert accepts(xml_model, job, '"ac"') and not accepts(xml_model, job, '"ad"')


def test_a_leading_lookahead_is_enforced_exactly(xml_model):
    job = plan(xml_model, "answer", {**TEXT, "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}, strict=True)
    assert [accepts(xml_model, job, f'"{name}@c.d"') for name in ("a.b", ".a", "a..b")] == [True, False, False]


def test_an_optional_way_into_an_endless_value_is_closed(xml_model):
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": record(a={"$ref": "#/$defs/a"})}}
    job = plan(xml_model, "answer", schema | {"type": "object", "additionalProperties": False}, strict=True)
    assert accepts(xml_model, job, "{}")
    assert not job.requests[0].constraint.allows(xml_model.vocabulary.encode('{"a', 99).ids)


@pytest.mark.parametrize("beside", [{"type": "object"}, {"required": ["p0"]}])
def test_references_with_siblings_do_not_multiply(xml_model, beside):
    def level(inner):
        return {"type": "object", "properties": {f"p{n}": inner for n in range(6)}, "additionalProperties": False}

    levels = {f"l{n}": level({"$ref": f"#/$defs/l{n + 1}", **beside}) for n in range(8)} | {"l8": level(BOOLEAN)}
    job = plan(xml_model, "answer", {"$ref": "#/$defs/l0", "$defs": levels}, strict=True)
    assert accepts(xml_model, job, '{"p0": ' * 9 + "true" + "}" * 9)
    assert not accepts(xml_model, job, '{"p0": ' * 9 + "1" + "}" * 9)


@as_answer_and_as_call
@pytest.mark.parametrize("kind", ["levels", "items", "pattern"])
def test_a_long_dictated_text_is_enforced_without_being_worked_out_ahead(json_model, use, kind):
    levels = {f"l{n}": record(**{p: {"$ref": f"#/$defs/l{n + 1}"} for p in "abcdef"}) for n in range(5)}
    inner, start = {
        "levels": ({"$ref": "#/$defs/l0"}, '{"a": {"a"'),
        "items": ({"type": "array", "items": {"type": "null"}, "minItems": 9000}, "[null, nu"),
        "pattern": ({**TEXT, "pattern": "^(a{200}){200}$"}, '"aaa'),
    }[kind]
    schema = record(a=BOOLEAN, b=inner) | {"$defs": levels | {"l5": record()}}
    constraint = plan(json_model, use, schema, strict=True).requests[0].constraint
    head = '<tool_call>\n{"name": "t", "arguments": ' if use == "call" else ""
    constraint.advance(json_model.vocabulary.encode(f'{head}{{"a": true, "b": {start}', 999).ids)
    assert constraint.forced_tokens() == [] and not constraint.allows(json_model.vocabulary.encode("}", 9).ids)


def test_a_clients_own_grammar_is_not_worked_out_ahead(xml_model):
    job = job_for(xml_model, answer=AnswerGrammar("regex", ["(a{999}){999}"], "regex"))
    assert job.requests[0].constraint.forced_tokens() == []


def test_a_json_value_in_an_xml_call_may_hold_the_calls_own_tags(xml_model):
    value = ["a</parameter><parameter=b>", "</parameter></function>"]
    job = plan(xml_model, "call", record(a={"type": "array", "items": TEXT}), strict=True)
    text = xml_call("t", a=json.dumps(value))
    assert accepts(xml_model, job, text)
    assert json.loads(parse(xml_model, job, xml_model.vocabulary.encode(text, 999).ids)[1].text) == {"a": value}


names, counts, bounds = st.sampled_from("abc"), st.integers(0, 3), st.integers(-5, 5)
leaves = (
    st.booleans()
    | st.fixed_dictionaries(
        {},
        optional={
            "type": st.sampled_from(["null", "boolean", "integer", "string", "object", "array", ["integer", "null"]]),
        },
    )
    | st.sampled_from([{"$ref": "#"}, {"$ref": "#/$defs/d"}, {"const": "a"}, {"const": 1}, {"enum": ["a", "b", None]}])
)


def nested(inner):
    listed = st.lists(inner, min_size=1, max_size=3)
    rules = {
        **dict.fromkeys(("items", "additionalProperties", "not", "contains", "unevaluatedProperties"), inner),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), listed),
        **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength", "maxProperties"), counts),
        **dict.fromkeys(("minimum", "exclusiveMaximum"), bounds),
        "multipleOf": st.integers(1, 3),
        "pattern": st.sampled_from(["^a+$", "b", "^(?!a)[ab]$", "(?<=a)b"]),
        "propertyNames": st.sampled_from([TEXT, {"enum": ["a", "b"]}, {"pattern": "^[ab]$"}, {"maxLength": 1}]),
        "patternProperties": st.dictionaries(st.sampled_from(["^a", "^b", "b"]), inner, max_size=2),
        "required": st.lists(names, unique=True, max_size=2),
    }
    rule = st.one_of([value.map(lambda value, name=name: {name: value}) for name, value in rules.items()])
    members = st.dictionaries(names, inner, max_size=3).map(lambda members: {"properties": members})
    parts = st.lists(rule | members | leaves.filter(lambda leaf: isinstance(leaf, dict)), min_size=1, max_size=3)
    return parts.map(lambda parts: {name: value for part in parts for name, value in part.items()})


schemas = st.recursive(leaves, nested, max_leaves=6)


@as_answer_and_as_call
@given(value=schemas, definition=schemas)
@settings(max_examples=EXAMPLES, derandomize=True, deadline=None)
def test_any_schema_is_served_and_its_replies_fit_all_that_was_enforced(xml_model, use, value, definition):
    schema = json.loads(json.dumps({**record(a=value), "$defs": {"d": definition}}))
    job = plan(xml_model, use, schema, strict=False, remarks=(remarks := Remarks()))
    dropped = [line.removeprefix("schema: ").split(" at ") for line in remarks.summary().get("unenforced", ())]
    try:
        plan(xml_model, use, schema, strict=True)
    except ApiError as refusal:
        assert dropped and refusal.status == 400
    else:
        assert not dropped
    for written in values(xml_model, job):
        # Without a keyword inside it, a branch of a oneOf may come to overlap another.
        if not (dropped and '"oneOf"' in json.dumps(schema)):
            with contextlib.suppress(RecursionError):  # jsonschema follows a reference to itself for ever
                validate(written, without(schema, dropped))
