"""The standard environments and the adapters, on real databases, sandboxes, servers and packages."""

import base64
import json
import os
import pickle
import sqlite3
import zlib
from contextlib import closing

import pytest

from nemo_rl import UserError
from nemo_rl.data.sources import open_source
from tests.support.runs import write_rows
from tests.support.scripted import call, json_server, observations, task, theatre

sandbox, agents = pytest.mark.sandbox, pytest.mark.agents


def rewards(play, on, *answers):
    return [episode.reward for episode in play.play_all([on] * len(answers), [[answer] for answer in answers])]


@sandbox
def test_math_with_both_tools():
    with theatre(name="math", tools=["calculator", "python"]) as play:
        lines = call("calculator", expression="17 * 3"), call("python", code="print(51 / 2)"), r"\boxed{\frac{51}{2}}"
        episode = play.play(*lines, on=task(answer="25.5"))
        assert (observations(episode), episode.reward, play.play("26", on=task(answer="25.5")).reward) == (
            ["51", "25.5"],
            1,
            0,
        )
        with pytest.raises(UserError, match="line 1: the environment math needs an answer"):
            play.prepare(task())


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


PIPED = [{"input": "2\n", "output": "4\n"}, {"input": "3\n", "output": "6\n"}]
STDIO, FUNCTION = "print(int(input()) {} 2, '')", "def f(x):\n    return x {} 2"
METHOD = "class Solution:\n    def f(self, x: Optional[int]):\n        return x {} 2"
LCB = {"public_test_cases": json.dumps(PIPED[:1]), "private_test_cases": packed(json.dumps(PIPED[1:]))}


@sandbox
@pytest.mark.parametrize(
    ("row", "program"),
    [
        (LCB | {"metadata": "{}"}, STDIO),
        (LCB | {"metadata": '{"func_name": "f"}'}, METHOD),
        ({"input_output": json.dumps({"inputs": ["2", "3"], "outputs": ["4.0", "6"]})}, STDIO),
        ({"input_output": {"fn_name": "f", "inputs": [[2], [3]], "outputs": [[4], [6]]}}, FUNCTION),
        ({"test_list": ["assert f(2) == 4", "assert f(3) == 6"]}, FUNCTION),
        ({"tests": "def test_f():\n    assert f(3) == 6"}, "f = lambda x: min(inf, x {} 2)"),
        ({"prompt": "def six(): return 6", "entry_point": "f", "test": "def check(f): assert f(3) == six()"}, FUNCTION),
    ],
)
def test_code_passes_only_if_every_test_does(row, program):
    programs = program.format("*"), program.format("+"), "import os; os._exit(0)"
    with theatre(name="code") as play:
        assert rewards(play, task(**row), *(f"So:\n```python\n{p}\n```" for p in programs), "No.") == [1, 0, 0, 0]


@sandbox
def test_code_with_partial_credit_and_rows_that_cannot_be_played():
    with theatre(name="code", code={"partial_credit": True}) as play:
        assert rewards(play, task(tests=PIPED), f"```\n{STDIO.format('+')}\n```") == [0.5]
        for row, message in [
            ({}, "needs a column `tests`"),
            ({"tests": ["f(1) == 2"]}, "no assert"),
            ({"private_test_cases": packed(os.getpid)}, "than text"),
        ]:
            with pytest.raises(UserError, match=f"line 1: .*{message}"):
                play.prepare(task(**row))


@pytest.fixture
def database(tmp_path):
    (file := tmp_path / "spider/database/zoo/zoo.sqlite").parent.mkdir(parents=True)
    with closing(sqlite3.connect(file)) as db:
        db.executescript("CREATE TABLE pets (name, age); INSERT INTO pets VALUES ('a', 3), ('b', 1), ('c', NULL)")
    return file


def test_sql_is_right_if_its_rows_are(database, tmp_path):
    queries = ["SELECT name FROM pets WHERE age < 9 ORDER BY age", "SELECT name FROM pets WHERE age", "SELECT 1", "No."]
    answers = [f"```sql\n{query};\n```" for query in queries]
    with theatre(name="sql", sql={"db_path": str(tmp_path)}) as play:
        assert rewards(play, task(db_id="zoo", query="SELECT name FROM pets WHERE age > 0"), *answers) == [1, 1, 0, 0]
        assert rewards(play, task(db_id="zoo", SQL=queries[0]), *answers) == [1, 0, 0, 0]
        assert "CREATE TABLE pets" in play.actor.seen[0]
        for row, message in [({"db_id": "farm"}, "0 databases"), ({"db_id": "zoo"}, "no such table: cows")]:
            with pytest.raises(UserError, match=message):
                play.prepare(task(answer="SELECT * FROM cows", **row))


def test_the_schema_can_be_left_out(database, tmp_path):
    with theatre(name="sql", sql={"db_path": str(tmp_path), "show_schema": False}) as play:
        assert "CREATE" not in play.prepare(task(db_id="zoo", query="SELECT 1"))[0].question


def test_a_query_can_only_read_and_only_for_so_long(database, tmp_path):
    before, other = database.read_bytes(), tmp_path / "other.db"
    shown = {
        "SELECT * FROM pets ORDER BY name DESC": "name | age\nc | NULL\nb | 1\n(more rows)",
        "SELECT value FROM json_each('[7]')": "value\n7",
        "DELETE FROM pets": "Error: only SELECT is allowed",
        f"ATTACH '{other}' AS other": "Error: only SELECT is allowed",
        f"VACUUM INTO '{other}'": "Error: only SELECT is allowed",
        "SELECT randomblob(1e9)": "Error: string or blob too big",
        "WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n": (
            "Error: the query took more than 0.2 seconds"
        ),
    }
    with theatre(name="sql", sql={"db_path": str(database), "timeout": 0.2, "max_rows_shown": 2}) as play:
        episode = play.play(*(call("run_sql", query=query) for query in shown), "SELECT 1", on=task(answer="SELECT 1"))
    assert observations(episode) == list(shown.values())
    assert database.read_bytes() == before and not other.exists()


@sandbox
def test_search_in_a_local_index_with_code(tmp_path):
    documents = [{"title": "Zorn", "text": "The river is 41 km long."}, {"contents": "The Orm is a long hill."}]
    corpus = write_rows(tmp_path / "corpus.jsonl", [*documents, {"text": "Cats purr."}])
    with theatre(name="search_code", search={"corpus": str(corpus), "top_k": 2}) as play:
        lines = [call("search", query=query) for query in ("How long is ZORN?", "unheard", "?")]
        episode = play.play(
            *lines, call("python", code="print(41 * 2)"), "<answer>82 KM.</answer>", on=task(answer=["82 km"])
        )
    found = "[1] Zorn\nThe river is 41 km long.\n\n[2] The Orm is a long hill."
    assert (observations(episode), episode.reward) == ([found, *["Nothing was found."] * 2, "82"], 1)


def retriever(path, body, headers):
    return {"result": [[{"document": {"contents": f"{body['query']} is Oslo"}, "score": 1.0}] * body["topk"]]}


def test_search_at_a_server():
    with json_server(retriever) as url, theatre(name="search", search={"url": url, "top_k": 1}) as play:
        episode = play.play(call("search", query="It"), "<answer>Bergen</answer>", on=task(answer={"target": ["Oslo"]}))
    assert (observations(episode), episode.reward) == (["[1] It is Oslo"], 0)


@agents
def test_skyrl_gym_s_environments_run_unchanged(database, tmp_path):
    def row(name, truth, **more):
        return task(env_class=name, reward_spec={"ground_truth": truth}, **more)

    with json_server(retriever) as url:
        configs = {
            "search": dict(search_url=url, topk=1, timeout=9, log_requests=False),
            "text2sql": {"db_path": str(tmp_path)},
        }
        with theatre(name="skyrl_gym", skyrl_gym={"configs": configs}) as play:
            assert rewards(play, row("gsm8k", "7"), "#### 7", "#### 8") == [1, 0]
            found = play.play("<search>It</search>", "<answer>Oslo</answer>", on=row("search", {"target": ["Oslo"]}))
            assert found.reward == 1 and "It is Oslo" in observations(found)[0]
            query = "SELECT max(age) FROM pets"
            lines = f"<think>a</think><sql>{query}</sql>", f"<think>b</think><solution>{query}</solution>"
            asked = play.play(*lines, on=row("text2sql", query, db_id="zoo", data="spider"))
            assert asked.reward == 1 and "3" in observations(asked)[0]
            for name, message in [("lcb", "backend=unprotected"), ("gsm9k", "`gsm9k` fails on rows.jsonl, line 1")]:
                with pytest.raises(UserError, match=message):
                    play.prepare(row(name, "[]"))


@agents
@sandbox
@pytest.mark.parametrize("name", ["chain_sum?min_terms=3&max_terms=3", "spiral_matrix"])
def test_reasoning_gym_s_tasks_keep_their_scorers_and_run_no_answer_outside_the_sandbox(name, tmp_path):
    row = next(iter(open_source(f"generated:reasoning-gym/{name}").splits["train"])).values
    planting = f"open({str(tmp_path / 'planted')!r}, 'w')"
    with theatre(name="reasoning_gym", sandbox={"timeout": 60}) as play:
        on = task(row["question"], row["answer"])
        on.row.update(row)
        right, wrong = rewards(play, on, f"So <answer>{row['answer']}</answer>", planting)
    assert right == 1 and wrong < 0.1 and not (tmp_path / "planted").exists()
