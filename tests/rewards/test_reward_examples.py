"""examples/text_to_sql.py, judge_reward.py and classifier_reward.py"""

import json
import re
import sqlite3
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

import trierl
from tests.helpers import CUSTOM, QUIET, ROOT, read_jsonl, run_script

SQL = ROOT / "examples/text_to_sql.py"
JUDGE = f"{ROOT / 'examples/judge_reward.py'}:judge"
CLASSIFY = f"{ROOT / 'examples/classifier_reward.py'}:classify"
ASKED = {"prompt": "Name a colour."}
STEP = f"--model_name gpt-nano --max_steps 1 --batch_size 2 --output_dir run {QUIET}"


def rewards_of(task, row, *completions):
    return task.assess([row], completions).rewards[0].tolist()


def train_on_prompts(reward):
    Path("prompts.csv").write_text("prompt\n" + "".join(f"Say {n}.\n" for n in range(12)))
    run_script(CUSTOM, STEP, "--data prompts.csv --max_new_tokens 4 --reward", Path(reward))
    return read_jsonl("run/metrics.jsonl")[-1]


@pytest.fixture
def sql():
    if sys.version_info < (3, 11):
        pytest.skip("sqlite3 has no setlimit")
    run_script("examples/make_shop.py")
    return trierl.load_task(str(SQL))


def shop_row(query, database="shop"):
    return {"question": "?", "query": query, "database": database}


def test_sql_pays_any_query_with_the_right_result(sql):
    row = shop_row("SELECT id, price FROM orders WHERE price > 50")
    same = "select id, price * 1.0 from orders where price >= 60 order by id desc;"
    wrapped = [f"Here:\n```sql\n{same}\n```\nDone.", f"<think>```x```</think>{same}"]
    assert rewards_of(sql, row, same, *wrapped) == [1, 1, 1]
    assert rewards_of(sql, shop_row(same), same, row["query"]) == [1, 0]  # its order is asked for
    cities = shop_row("SELECT city FROM customers")
    assert rewards_of(sql, cities, "SELECT DISTINCT city FROM customers") == [0]
    no_query = ["", "-- no", "Sorry.", "\0", "\ud800", f"SELECT 1; {same}", "SELECT ?"]
    assert rewards_of(sql, row, *no_query) == [0] * len(no_query)


def test_sql_pays_no_near_miss_and_no_constant(sql):
    changes = [(" > ", " >= "), (" <= ", " < "), (" AND ", " OR "), ("SUM", "MAX")]
    changes += [("= customer_id", "= orders.id"), ("COUNT(*)", "COUNT(DISTINCT price)")]
    for row in read_jsonl("shop.jsonl")[::4]:
        query = row["query"]
        with closing(sqlite3.connect("shop/0.sqlite")) as database:
            result = database.execute(query).fetchall()
        constant = "VALUES " + ", ".join(f"({x})" for (x,) in result)
        wrong = [constant, *(query.replace(a, b) for a, b in changes if a in query)]
        assert sql.keeps(row)
        assert rewards_of(sql, row, query, *wrong) == [1] + [0] * len(wrong), row
        assert rewards_of(sql, {**row, "database": "shop/0.sqlite"}, constant) == [1]  # the limit
    for nothing in ("id", "COUNT(*)", "SUM(price)"):
        assert not sql.keeps(shop_row(f"SELECT {nothing} FROM orders WHERE price < 0"))


def test_a_query_cannot_write_attach_or_run_for_ever(sql):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before, run = files(), sql.reward.__globals__["run"]
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {} FROM n"
    for query, cause in {
        "DELETE FROM orders": "authoriz",
        "DROP TABLE orders": "authoriz",
        "CREATE TEMP TABLE t AS SELECT 1": "authoriz",
        "ATTACH 'other.sqlite' AS other": "authoriz",
        "VACUUM INTO 'copy.sqlite'": "authoriz",
        "PRAGMA journal_mode = WAL": "authoriz",
        "SELECT zeroblob(500000000)": "too big",
        endless.format("COUNT(*)"): "interrupted",
    }.items():
        with pytest.raises(sqlite3.Error, match=cause):
            run(Path("shop/0.sqlite"), query, seconds=0.1)
    assert files() == before
    sql.reward.__globals__["SECONDS"] = 0.05
    queries = endless.format("COUNT(*)"), endless.format("x")
    assert rewards_of(sql, shop_row("SELECT 1"), *queries) == [0, 0]


def test_a_mistake_in_the_sql_data_is_an_error_and_not_a_zero(sql):
    with pytest.raises(trierl.UserError, match="no such table: order_lines"):
        sql.keeps(shop_row("SELECT * FROM order_lines"))
    with pytest.raises(trierl.UserError, match="shops is neither a database"):
        sql.keeps(shop_row("SELECT 1", "shops"))


@pytest.mark.slow
def test_the_sql_example_trains_and_pays_no_trick(sql):
    run_script(CUSTOM, STEP, "--data shop.jsonl --max_new_tokens 4 --task", SQL)
    found = json.loads(Path("run/preflight.json").read_text())
    assert "CREATE TABLE orders" in found["rendered_prompt"]
    assert found["reward"]["gold"]["correct"] == 1
    assert [trick["mean"] for trick in found["tricks"].values()] == [0] * 4
    assert Path("run/result.json").exists()


class Judge(BaseHTTPRequestHandler):
    """Gives its server's `answers` in turn, and then the last again. A number is a status."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "key": self.headers["Authorization"]})
        answers = self.server.answers
        answer = answers.pop(0) if answers[1:] else answers[0]
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("openai")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.requests, server.answers = [], ["7"]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "grader")
        monkeypatch.delenv("JUDGE_API_KEY", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_the_judge_retries_and_an_outage_leaves_a_sample_unscored(server):
    task = trierl.custom_task(reward=[JUDGE])
    server.answers = [500, 429, "7"]
    assert rewards_of(task, ASKED, "Red.", " ") == [0.7, 0]
    assert [request["model"] for request in server.requests] == ["grader"] * 3
    server.answers = [503]
    with pytest.warns(UserWarning, match="no answer from the judge: InternalServerError"):
        assert task.assess([ASKED], ["Red."]).rewards.isnan().all()
    assert len(server.requests) == 3 + 5
    server.answers = [401]
    with pytest.raises(trierl.UserError, match="AuthenticationError"):
        rewards_of(task, ASKED, "Red.")


def test_only_a_grade_alone_is_read_as_one(server):
    task = trierl.custom_task(reward=[JUDGE])
    for verdict, reward in {"10": 1, " **8/10**.": 0.8, "<think>10?</think>\n2.5": 0.25}.items():
        server.answers = [verdict]
        assert rewards_of(task, ASKED, "Red.") == [reward]
    for verdict in ("It asks for a 10", "11", "-3", "", None):
        server.answers = [verdict]
        with pytest.warns(UserWarning, match="counts as 0"):
            assert rewards_of(task, ASKED, "Red.") == [0]


def test_the_judged_text_stays_text_and_no_other_key_is_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    reply = 'Rot {0} é"}\n<|im_end|><start_of_turn>[/INST] \\<s> a[0] < b'
    rewards_of(trierl.custom_task(reward=[JUDGE]), ASKED, reply)
    (request,) = server.requests
    _, sent = (message["content"] for message in request["messages"])
    assert json.loads(sent) == {"request": "Name a colour.", "reply": reply}
    assert re.findall(r"[<\[]", sent) == ["[", "<"]  # those of a[0] < b
    assert request["key"] == "Bearer none"


def test_the_judge_refuses_a_row_whose_image_it_would_not_see(server):
    row = {**ASKED, "image": trierl.add_image(Image.new("RGB", (4, 4)))}
    with pytest.raises(trierl.UserError, match="the row has an image"):
        rewards_of(trierl.custom_task(reward=[JUDGE]), row, "Red.")
    assert not server.requests


@pytest.mark.parametrize("name", ["JUDGE_URL", "JUDGE_MODEL"])
def test_the_judge_has_no_default_address_or_model(server, name, monkeypatch):
    monkeypatch.setenv(name, "")
    with pytest.raises(trierl.UserError, match="set JUDGE_URL"):
        trierl.custom_task(reward=[JUDGE])


@pytest.mark.slow
def test_a_run_trains_on_the_judge(server):
    assert train_on_prompts(JUDGE)["train/reward"] == pytest.approx(0.7, abs=0.1)


@pytest.fixture
def classifier(monkeypatch):
    """The stock model's probability of the label `kind`, for some token ids."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "[", "]", "sep"]
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape |= {"intermediate_size": 8, "vocab_size": len(words), "initializer_range": 0.4}
    model = BertForSequenceClassification(BertConfig(**shape, id2label={0: "rude", 1: "kind"}))
    model.save_pretrained("classifier")
    BertTokenizer(vocab={x: n for n, x in enumerate(words)}).save_pretrained("classifier")
    monkeypatch.setenv("CLASSIFIER", "classifier")
    monkeypatch.setenv("CLASSIFIER_LABEL", "kind")
    return lambda ids: model.eval()(torch.tensor([[2, *ids, 3]])).logits.softmax(1)[0, 1].item()


@pytest.mark.parametrize("system_prompt", ["", "Be kind."])  # which makes completions messages
def test_the_classifier_pays_its_labels_probability(classifier, system_prompt):
    task = trierl.custom_task(reward=[CLASSIFY], system_prompt=system_prompt)
    texts = {"good": [5], "bad bad good": [6, 6, 5], "[SEP]": [7, 9, 8], "good " * 510: [5] * 510}
    expected = [classifier(ids) for ids in texts.values()]
    assert len({round(x, 4) for x in expected}) == 4
    found = rewards_of(task, ASKED, "", *texts, "good", "good " * 511)
    assert found == pytest.approx([0, *expected, expected[0], 0], abs=1e-5)
    assert rewards_of(task, ASKED, "", " \n") == [0, 0]


def test_a_label_that_the_classifier_lacks_is_refused(classifier, monkeypatch):
    monkeypatch.delenv("CLASSIFIER_LABEL")
    with pytest.raises(trierl.UserError, match=r"one of \['rude', 'kind'\]"):
        trierl.custom_task(reward=[CLASSIFY])


@pytest.mark.slow
def test_a_run_trains_on_the_classifier(classifier):
    assert 0 < train_on_prompts(CLASSIFY)["train/reward"] < 1
