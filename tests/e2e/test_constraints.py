"""Constrained answers from a model of random weights, which has no wish to write valid ones."""

import ast
import email.utils
import json
import os
import random
import re
import shutil
from pathlib import Path

import grpc
import jsonschema
import pytest
from support import schemas, tokenizer
from support.processes import PATIENCE, wait_until
from support.stubs import LENGTH, STOP, request

# Makes strings, numbers and lists end in time.
BRIEF = {ord(end): 5 for end in '"]}'} | {ord(","): 3, ord("@"): 2, tokenizer.EOS: 4}
ASK = {"seed": 1, "temperature": 1.5, "logit_bias": BRIEF, "max_tokens": 3000}


@pytest.fixture(scope="module")
def server(launch_shared, tiny):
    return launch_shared.serve(tiny())


def texts(server, n, **constraint):
    choices = server.generate("Hi", n=n, constraint=constraint, **ASK).choices
    assert {choice.finish_reason for choice in choices} == {STOP}, constraint
    return [choice.text for choice in choices]


def refusal(server, code=grpc.StatusCode.INVALID_ARGUMENT, **constraint):
    with pytest.raises(grpc.RpcError) as refused:
        server.generate([1], constraint=constraint, max_tokens=20)
    assert refused.value.code() == code, refused.value
    return refused.value.details()


def test_a_thousand_answers_fit_their_schemas(server):
    known = [model.model_json_schema() for model in [*schemas.MODELS, schemas.Link]]
    known += [schemas.ZOD, *schemas.AWKWARD]
    drawn = [schemas.random_schema(random.Random(seed)) for seed in range(100 - len(known))]
    answers = []
    for schema in known + drawn:
        judge = jsonschema.validators.validator_for(schema)
        validator = judge(schema, format_checker=judge.FORMAT_CHECKER)
        for text in texts(server, 10, json_schema=json.dumps(schema)):
            validator.validate(json.loads(text))
            answers.append(text)
    assert len(answers) == 1000
    # Guards against grammars that admit only a trivial value, such as {}, and against choices that
    # all draw alike: either leaves about 100. Enums and optional keys make many honest repeats.
    assert len(set(answers)) > 600


@pytest.mark.parametrize("model", schemas.MODELS)
def test_pydantic_takes_the_answers(server, model):
    for text in texts(server, 20, json_schema=json.dumps(model.model_json_schema())):
        model.model_validate_json(text)


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [("uint8", 0, 255), ("int32", -(2**31), 2**31 - 1), ("int64", -(2**63), 2**63 - 1)],
)
def test_an_integer_keeps_to_its_format(server, name, least, most):
    constraint = {"json_schema": json.dumps({"type": "integer", "format": name})}
    fields = ASK | {"logit_bias": {tokenizer.EOS: -100}, "max_tokens": 40}
    choices = server.generate("Hi", n=20, constraint=constraint, **fields).choices
    numbers = [int(choice.text) for choice in choices]
    assert least <= min(numbers)
    assert most // 100 < max(numbers) <= most


def test_a_name_with_an_address_is_read_as_one(server):
    constraint = {"json_schema": '{"type": "string", "format": "name-email"}'}
    fields = ASK | {"logit_bias": {ord(end): 20 for end in "<@>"} | {ord(" "): 6, ord("."): 4}}
    for choice in server.generate("Hi", n=5, constraint=constraint, **fields).choices:
        name, address = email.utils.parseaddr(json.loads(choice.text))
        assert name
        assert "@" in address


@pytest.mark.parametrize("kind", ["object", "array"])
def test_an_object_or_an_array_with_no_more_said_may_hold_anything(server, kind):
    assert any(map(json.loads, texts(server, 30, json_schema=json.dumps({"type": kind}))))


@pytest.mark.parametrize(
    "regex",
    [
        r"\d{3}-\d{2,4}",
        r"^(yes|no|)$",
        r"\A(?P<sign>[-+])?[]a-c^]{,3}?\.\x41\u00e9\Z",
        r" [^\x00-\x7f]{2}.\n\"",
        r"[\^-a]+{x}",
    ],
)
def test_a_regex_means_what_it_does_to_python(server, regex):
    answers = texts(server, 20, regex=regex)
    assert [text for text in answers if not re.fullmatch(regex, text)] == []
    assert len(set(answers)) > 1


def test_every_choice_and_no_other(server):
    values = ["yes", "yes, and", "(a|b)*", 'é"\n', " 日本"]
    assert set(texts(server, 128, choice={"values": values})) == set(values)


def test_a_grammar_as_a_file_holds_it(server):
    lines = ["\ufeff# Sums", 'root ::= term "+" term', 'term ::= [1-9] | "(" root ")"', ""]
    answers = texts(server, 30, grammar="\r\n".join(lines))
    assert all(ast.parse(text, mode="eval") for text in answers)
    assert len(set(answers)) > 3


def test_limits_on_the_length(server):
    def answer(regex, **fields):
        (choice,) = server.generate("Hi", constraint={"regex": regex}, **(ASK | fields)).choices
        return len(choice.text), choice.finish_reason

    eager = {"logit_bias": {tokenizer.EOS: 100}}
    assert answer("[0-9]{40}", max_tokens=7) == (7, LENGTH)
    assert answer("[0-9]+", **eager) == (1, STOP)
    assert answer("[0-9]+", min_tokens=5, **eager) == (5, STOP)
    assert answer("[0-9]{1,9}", min_tokens=50, **eager) == (9, STOP)
    assert answer("[0-9]{1,9}", ignore_eos=True, **eager) == (9, STOP)
    assert answer("[0-9]{3}", logit_bias={ord("x"): 100}, stop_token_ids=[ord("7")]) == (3, STOP)


def test_white_space_cannot_go_on_for_ever(server):
    schema = {"properties": {"a": {"type": "null"}}, "required": ["a"]}
    fields = ASK | {"logit_bias": {ord("\n"): 100}}
    (choice,) = server.generate(
        "Hi", constraint={"json_schema": json.dumps(schema)}, **fields
    ).choices
    assert json.loads(choice.text) == {"a": None}
    assert 10 < choice.text.count("\n") < 100


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": {"type": "null"}}, "not"),
        ({"if": {}, "then": {}}, "if"),
        ({"type": "string", "minLenght": 3}, "minLenght"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"additionalProperties": False, "required": ["a"]}, "required"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"type": "integer", "minimum": 0, "multipleOf": 5}, "multipleOf"),
        ({"type": "integer", "minimum": "1"}, "minimum"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "string", "format": "email", "maxLength": 9}, "format"),
        ({"type": "string", "format": "date", "pattern": "^2024"}, "format"),
        ({"type": "string", "format": "date", "pattern": "^2024.*$"}, "format"),
        ({"type": "string", "pattern": "(?=a)."}, "pattern"),
        ({"type": "string", "pattern": "(ab)+", "maxLength": 5}, "pattern"),
        ({"type": "text"}, "type"),
        ({"enum": ["a", "bb"], "maxLength": 1}, "maxLength"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"minLength": 1}, {"type": "null"}]}, "oneOf"),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "pattern"),
        ({"allOf": [{"additionalProperties": False}, {"properties": {"a": {}}}]}, "allOf"),
        ({"allOf": [{"unevaluatedProperties": False}, {"properties": {"a": {}}}]}, "allOf"),
        ({"allOf": [{"additionalProperties": False}, {"patternProperties": {"a": {}}}]}, "allOf"),
        ({"allOf": [{"items": {"type": "null"}}, {"prefixItems": [{"const": 1}]}]}, "allOf"),
        ({"$ref": "other.json#/a"}, "$ref"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        (False, "false"),
    ],
    ids=str,
)
def test_a_keyword_that_is_not_enforced_is_refused_by_name(server, schema, keyword):
    said = refusal(server, json_schema=json.dumps({"properties": {"x": schema}}))
    assert f'"{keyword}" at #/properties/x cannot be enforced' in said


def doubling(levels):
    """Merged, it has 2^levels parts."""
    rules = {f"r{i}": {"allOf": [{"$ref": f"#/$defs/r{i + 1}"}] * 2} for i in range(levels)}
    return json.dumps({"$ref": "#/$defs/r0", "$defs": rules | {f"r{levels}": {}}})


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"json_schema": "{"}, "invalid JSON"),
        ({"json_schema": '{"items":' * 70 + "{}" + "}" * 70}, "64 levels"),
        ({"json_schema": json.dumps({"title": "x" * 300_000})}, "the limit is 262144"),
        ({"json_schema": doubling(25)}, "too large"),
        ({"json_schema": '{"$ref": "#", "minimum": 1}'}, "64 levels"),
        ({"json_schema": '{"minimum": 2, "maximum": 1, "type": "number"}'}, "range"),
        ({"regex": "a^b"}, "^ and $"),
        ({"regex": r"(a)\1"}, r"\1 is not supported"),
        ({"regex": "(a"}, "has no )"),
        ({"regex": "(" * 1000}, "32 levels"),
        ({"choice": {"values": []}}, "at least one"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'start ::= "a"'}, "root"),
        ({"grammar": 'root ::= r\nr[max_tokens=3] ::= "a"+'}, "attributes"),
        ({"grammar": "root ::= root"}, "no token can continue"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_constraint_is_explained(server, constraint, words):
    said = refusal(server, **constraint)
    assert words in said
    assert ".cc" not in said


def children(server):
    tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
    return [pid for task in tasks for pid in (task / "children").read_text().split()]


def test_compiling_gives_way_to_decoding(server):
    texts(server, 1, regex="nice")
    niceness = [os.getpriority(os.PRIO_PROCESS, int(pid)) for pid in children(server)]
    assert set(niceness) == {min(os.getpriority(os.PRIO_PROCESS, server.process.pid) + 5, 19)}


def test_a_grammar_that_explodes_harms_no_other_request(launch, tiny):
    server = launch.serve(tiny())
    assert children(server) == []
    slow = "root ::= r{200}\nr ::= " + '"a"? ' * 30_000
    call = server.stub.Generate.future(
        request("Hi", constraint={"grammar": slow}), timeout=PATIENCE
    )
    wait_until(lambda: children(server))
    assert texts(server, 1, regex="new") == ["new"]
    assert not call.done()
    assert "to compile" in call.exception().details()
    # The verdict is remembered.
    before = server.metric("grammar_wait_seconds_sum")
    assert "to compile" in refusal(server, grammar=slow)
    assert server.metric("grammar_wait_seconds_sum") - before < 1

    # This one overflows the stack.
    chain = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(5500)} | {"5500": {}}
    deep = json.dumps({"$ref": "#/$defs/0", "$defs": chain}, separators=(",", ":"))
    assert "too deep" in refusal(server, json_schema=deep)
    assert texts(server, 1, regex="after") == ["after"]

    left = children(server)
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0
    assert left
    assert not any(Path("/proc", pid).exists() for pid in left)


def test_a_worker_with_no_tokenizer_says_so(launch, tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path / "bare")
    (tmp_path / "bare/tokenizer.json").unlink()
    coordinator = launch.coordinator(tiny(), launch.group(tmp_path / "bare"))
    said = refusal(coordinator, grpc.StatusCode.FAILED_PRECONDITION, regex="a")
    assert "needs the model's tokenizer on the worker" in said
