"""--reward json_schema."""

import json
import random
import runpy
import socket
from pathlib import Path

import pytest

import trierl
from tests.helpers import CUSTOM, QUIET, ROOT, run_script

jsonschema_rs = pytest.importorskip("jsonschema_rs")

PROPERTIES = {"name": {"type": "string"}, "age": {"type": "integer"}}
PERSON = {"type": "object", "properties": PROPERTIES, "required": ["name", "age"]}
LAX = {"type": "object", "properties": {**PROPERTIES, "type": {"type": "string"}}}
DRAFT_7 = "https://json-schema.org/draft-07/schema#"
ANA = '{"name": "Ana", "age": 3}'


def task_of(**options):
    return trierl.custom_task(reward=["json_schema"], **options)


def pay(schema, completion, **columns):
    return task_of().score([{"prompt": "Who?", "schema": schema, **columns}], [completion]).item()


def read(rows, **options):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return trierl.load_splits(task_of(**options), "rows.jsonl", quiet=True)


@pytest.mark.parametrize(
    "reply",
    [
        ANA,
        f"\n{ANA}\n",
        f"```json\n{ANA}\n```",
        *(f"```json {ANA}```", f"```{ANA}```", f"```JSON{ANA}\n```", f"```js\r\n{ANA}\r\n```"),
        f"<think>{{}}</think>{ANA}",
        f"<think>a</think><answer>{ANA}</answer>",
        f"<answer>\n```json\n{ANA}\n```\n</answer>",
        ANA.replace("Ana", "<think>"),
    ],
)
@pytest.mark.parametrize("schema", [PERSON, json.dumps(PERSON), LAX])
def test_valid_json_is_paid(schema, reply):
    assert pay(schema, reply) == 1


@pytest.mark.parametrize(
    "reply",
    [
        *("", ANA[:-1], ANA.replace('"', "'"), f"Sure! {ANA}", ANA + ANA, f"<think>{ANA}"),
        *(f"```\n{ANA}\n```\nHope it helps", f"```\n{ANA}\n```\n```\n{ANA}\n```"),
        *(f"```json {ANA}``` Done", f"```json {ANA}``` ```json {ANA}```", f"```Sure {ANA}```"),
        *('{"name": "Ana"}', '{"name": "Ana", "age": "3"}', '{"name": "Ana", "age": true}'),
        '{"name": 1, "name": "Ana", "age": 3}',
        *(f'{ANA[:-1]}, "x": {number}}}' for number in ("NaN", "-Infinity", "1e999")),
        f"<answer>{ANA}</answer><answer>{ANA.replace('3', '4')}</answer>",
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_anything_else_is_not(reply):
    assert pay(PERSON, reply) == 0


@pytest.mark.parametrize(
    "value",
    [{}, {"name": " "}, {"other": 1}, {"x": {"name": "Ana"}}, LAX, {**LAX, "properties": {}}],
)
def test_a_lax_schema_pays_no_empty_answer_and_no_copy_of_itself(value):
    jsonschema_rs.validate(value, LAX)
    assert pay(LAX, json.dumps(value)) == 0


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "object"}, {"a": 0}, {"a": [{}]}),
        ({"type": "array", "items": LAX}, [{"age": 0}], []),
        ({"properties": PROPERTIES}, {"age": 0}, "text"),
        ({"additionalProperties": PERSON}, {"a": json.loads(ANA)}, {"a": {"age": 1}}),
        ({"$ref": "#/$defs/a", "$defs": {"a": PERSON}}, json.loads(ANA), {"age": 1}),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"type": "boolean"}, False, None),
        ({"const": []}, [], {}),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"pattern": r"^\p{L}+$"}, "Évora", "A1"),
        ({"pattern": "^[A-Z]{3}$"}, "QRS", "QRS\n"),
        ({"pattern": r"^(\w+\s?)*$"}, "two words", "a" * 80 + "!"),
        ({"minLength": 1}, "a", "\ud800"),
        ({"format": "email"}, "ana@example.com", "@"),
        ({"format": "date-time"}, "2024-02-29T10:00:00Z", "2024-02-29"),
        ({"format": "uri"}, "https://example.com/a", "no address"),
        ({"$schema": DRAFT_7, "format": "duration"}, "P3D", "3 days"),
        ({"$schema": DRAFT_7, "dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"properties": {"people": {"type": "array"}}}, {"people": []}, {"others": []}),
        ({"properties": PROPERTIES}, {"age": 0}, [{"age": 0}]),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"required": ["age"]}}}, {"age": 0}, [{"age": 0}]),
        ({"items": PERSON}, [json.loads(ANA)], json.loads(ANA)),
        ({"anyOf": [PERSON, {"type": "string"}]}, "Ana", 3),
        (
            {
                "$schema": "http://json-schema.org/draft-04/schema#",
                **{"minimum": 1, "exclusiveMinimum": True},
            },
            2,
            1,
        ),
    ],
)
def test_other_kinds_of_schema(schema, right, wrong):
    assert (pay(schema, json.dumps(right)), pay(schema, json.dumps(wrong))) == (1, 0)


def test_every_price_is_a_multiple_of_a_cent():
    rows = [{"prompt": "How much?", "schema": {"multipleOf": 0.01}}] * 2000
    assert task_of().score(rows, [f"{cents / 100:.2f}" for cents in range(2000)]).all()


@pytest.mark.parametrize(
    ("schema", "answer", "right", "wrong"),
    [
        (PERSON, ANA, '{"age": 3.0, "name": "Ana"}', ANA.replace("3", "4")),
        (PERSON, json.loads(ANA), ANA, ANA.replace("Ana", "Bo")),
        (PERSON, f"```json\n{ANA}\n```", ANA, ANA.replace("Ana", "Bo")),
        ({"type": "array"}, "[]", "[]", "[1]"),
        ({"type": "array"}, ["a", "b"], '["a", "b"]', '["a"]'),
        ({"type": "array"}, [{"a": 1}], '[{"a": 1}]', '[{"a": true}]'),
        ({"type": "string"}, "Ana", '"Ana"', '"Bo"'),
        (PERSON, "Ana", ANA, '{"name": "Ana"}'),  # this answer is for another reward
    ],
)
def test_the_value_must_be_the_rows_answer(schema, answer, right, wrong):
    assert (pay(schema, right, answer=answer), pay(schema, wrong, answer=answer)) == (1, 0)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({}, "needs a schema column"),
        ({"schema": "{'type': 'object'}"}, "is not JSON"),
        ({"schema": [PERSON]}, "not a JSON Schema object"),
        ({"schema": {"type": "text"}}, r"not valid at \$\.type"),
        ({"schema": {"properties": {"a": None}}}, "store it as JSON text"),
        ({"schema": {"name": "string"}}, "would accept anything"),
        ({"schema": {"name": "person", "schema": PERSON}}, "would accept anything"),
        ({"schema": {"items": {"$ref": "#/$defs/gone"}}}, "not inside it"),
        ({"schema": {"$ref": "#/parts/a", "parts": {"a": {"$ref": "#/gone"}}}}, "not inside it"),
        ({"schema": {"$schema": "https://example.com/mine", **PERSON}}, "draft 4 or later"),
    ],
)
def test_a_bad_schema_is_refused_with_its_line(row, problem):
    with pytest.raises(trierl.UserError, match=rf"rows\.jsonl.*2.*{problem}"):
        read([{"prompt": "a", "schema": PERSON}, {"prompt": "b", **row}])


def test_no_reference_is_fetched():
    Path("person.json").write_text(json.dumps(PERSON))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        port = server.getsockname()[1]
        for address in (f"http://127.0.0.1:{port}/a", Path("person.json").resolve().as_uri()):
            hidden = {"$ref": "#/components/a", "components": {"a": {"$ref": address}}}
            for schema in ({"items": {"$ref": address}}, hidden, {"$schema": address, **PERSON}):
                with pytest.raises(trierl.UserError, match="nothing is fetched"):
                    read([{"prompt": "a", "schema": schema}])
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_prompt_shows_the_schema_once():
    def prompt(row, **options):
        return task_of(**options).shape.prompt({**row, "schema": PERSON}).messages

    (message,) = prompt({"prompt": "Who?"})
    assert message["content"] == (
        f"Schema: {json.dumps(PERSON)}\n\nWho?\n\n"
        'Reply with only a JSON object with the keys "name", "age".'
    )
    asked = {"role": "user", "content": "Who?"}
    assert prompt({"messages": [asked]}) == [message]
    system = {"role": "system", "content": json.dumps(PERSON, indent=2)}
    assert prompt({"messages": [system, asked]}) == [system, asked]
    assert prompt({"messages": [system, asked]}, system_prompt="Hi")[1] == message
    assert prompt({"prompt": "Who?"}, prompt_template="{prompt}") == [asked]


def test_one_request_with_many_schemas_is_split():
    splits = read([{"prompt": "Any", "schema": {"const": x}} for x in range(20)])
    assert [len(part) for part in (splits.train, splits.dev, splits.test)] == [16, 2, 2]


def test_the_examples_test_schemas_are_unseen_and_its_credit_ranks_answers():
    make_row = runpy.run_path(str(ROOT / "examples/make_schemas.py"))["make_row"]
    rng = random.Random(0)
    train, test = (
        {name for _ in range(200) for name in make_row(rng, split)["schema"]["required"]}
        for split in ("train", "test")
    )
    assert train and test and train.isdisjoint(test)
    fields = runpy.run_path(str(ROOT / "examples/schema_credit.py"))["fields"]
    row = {"prompt": "Its name is Ana. Its age is 3.", "schema": PERSON}
    replies = [ANA, ANA.replace("Ana", "Bo"), '{"name": "Ana"', json.dumps(PERSON), "{}"]
    assert [fields(row, reply) for reply in replies] == [1, 0.8, 0.5, 0, 0]


@pytest.mark.slow
def test_a_run_trains_on_a_csv_and_eval_scores_it_in_the_same_way(capsys):
    lines = [f'Row {x},"{{""const"": {x}}}"' for x in range(20)]
    Path("rows.csv").write_text("\n".join(["prompt,schema", *lines]))
    flags = "--data rows.csv --reward json_schema --model_name gpt-nano --max_steps 1"
    run_script(CUSTOM, flags, QUIET, "--batch_size 2 --max_new_tokens 2 --output_dir run")
    assert '{"const": 0}' in json.loads(Path("run/preflight.json").read_text())["rendered_prompt"]
    capsys.readouterr()
    run_script("eval.py", "run --device cpu --limit 2")
    assert "Reply with only JSON" in capsys.readouterr().out
