"""Python objects in a config: what takes them, how they are read, and how a change in one is noticed."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest

from nemo_rl import UserError, load_config
from nemo_rl.config.objects import PythonObject
from nemo_rl.config.schema import flatten, options
from nemo_rl.config.section import is_custom
from nemo_rl.data.sources import open_source
from nemo_rl.environments.interface import as_reply
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.user_code import UserCode, fingerprint_of, pickling
from tests.support.scripted import call, observations, task, theatre

BASE = {"policy.model_name": "org/model", "data.dataset_name": "rows.jsonl"}
ROWS = [{"prompt": "a", "tags": [1, 2], "level": 3}, {"prompt": "b", "tags": [], "level": None}]


def grpo(overrides, path=None):
    return load_config("grpo", path, BASE | overrides)


def length(response):
    return len(response)


def test_a_dict_means_what_the_command_line_does():
    texts = ["policy.model_name=org/model", "data.dataset_name=rows.jsonl", "grpo.learning_rate=0.5", "seed=3"]
    texts += ["grpo.env.reward_timeout=4", "grpo.env.reward_kwargs={a.b: [1, 2]}", "name=run-${seed}"]
    given = {
        "data.dataset_name": Path("rows.jsonl"),
        "grpo": {"learning_rate": np.float32(0.5), "env.reward_timeout": 4},
        "grpo.env": {"reward_kwargs": {"a.b": (1, 2)}},
        "seed": np.int64(3),
        "name": "run-${seed}",
    }
    assert grpo(given).as_saved() == load_config("grpo", None, texts).as_saved()


@pytest.mark.parametrize("key", [key for key, field in options() if "PATH.py:NAME" in (field.description or "")])
def test_every_key_that_takes_a_file_takes_a_function(key):
    value = [length] if key.endswith(".tools") else {"mine": length} if key.endswith(("metrics", "classes")) else length
    config = grpo({key: value})
    saved = [str(text) for name, text in flatten(config.as_saved()).items() if name.startswith(key)]
    assert any("<python function length>" in text for text in saved)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grpo.learning_rate": length}, "grpo.learning_rate: this key takes a plain value.*type function"),
        ({"grpo.loss": length}, "section of keys.*goes in grpo.loss.name"),
        ({"grpo.env.reward": object()}, "grpo.env.reward: give a function"),
        ({"grpo.env.tools": length}, "give a list of tools"),
        ({"grpo.env.reward_kwargs": {"lock": threading.Lock()}}, "reward_kwargs.lock: .*functools.partial"),
        ({"data.dataset_name": {"prompt": ["a"]}}, "data.dataset_name: .*a list of dicts, not a value of type dict"),
        ({"data.dataset_name": iter(ROWS)}, "data.dataset_name: .*list_iterator"),
        ({"policy.model_name": length}, "policy.model_name: .*transformers or peft model"),
        ({"train_dataset": pandas.DataFrame(ROWS)}, "train_dataset: unknown key. The data goes in data.dataset_name"),
        ({"grpo.env.reward": []}, "the list of rewards is empty"),
        ({"grpo.env.reward": [length], "grpo.env.rewards.lenght.weight": 2}, "lenght is not in the list.*length"),
        ({3: 1}, "a key is text"),
    ],
)
def test_a_wrong_type_is_explained(overrides, message):
    with pytest.raises(UserError, match=message):
        grpo(overrides)


@pytest.mark.parametrize("arguments", [("grpo", BASE), ("grpo", None, "seed=1"), ("grpo", None, [length]), (BASE,)])
def test_wrong_arguments_are_explained(arguments):
    with pytest.raises(UserError, match="load_config: "):
        load_config(*arguments)


def test_a_list_of_rewards_is_named_and_saved_and_asks_for_its_objects_again(tmp_path):
    api_key = "hunter2-hunter2"
    rewards = [length, partial(lambda response, key: 1, key=api_key), lambda: api_key, "math"]
    config = grpo({"grpo.env": {"rewards": rewards, "reward_timeout": 3}, "grpo.env.rewards.length.weight": 2})
    parts = config.env.parts
    assert list(parts) == ["length", "lambda", "lambda_2", "math"]
    assert [(part.weight, part.reward_timeout) for part in parts.values()] == [(2, 3), (1, 3), (1, 3), (1, 3)]
    assert is_custom(parts["length"].reward) and UserCode.read(parts["length"].reward, "").load() is length

    (saved := tmp_path / "config.yaml").write_text(config.to_yaml())
    assert api_key not in saved.read_text()
    with pytest.raises(UserError, match=r"(?s)rewards.length.reward: <python function length>.*lambda_2.*overrides="):
        load_config("grpo", saved)
    assert grpo({"grpo.env.reward": rewards}, saved).as_compared() == config.as_compared()


def test_an_object_lives_as_long_as_a_config_that_has_it():
    frame = pandas.DataFrame(ROWS)
    alive = weakref.ref(frame)
    config = grpo({"data.dataset_name": frame}).model_copy(deep=True)
    del frame
    assert len(list(open_source(config.data.dataset_name).rows)) == 2
    del config
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: [row | {"tags": np.array(row["tags"])} for row in ROWS],
        lambda: datasets.Dataset.from_list(ROWS).with_format("numpy", columns=["tags"]),
        lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
        lambda: datasets.Dataset.from_list(ROWS).to_pandas().set_index("prompt"),
        lambda: pandas.DataFrame(ROWS).astype({"level": "Int64"}),
    ],
)
def test_data_in_memory_gives_plain_rows(make):
    config = grpo({"data.dataset_name": ["rows.jsonl", make()]})
    rows = [row.values for row in open_source(config.data.dataset_name[1]).rows]
    assert rows == ROWS and [type(tag) for tag in rows[0]["tags"]] == [int, int]


def test_a_dataset_dict_has_splits_and_a_bad_row_is_named():
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[1:]))
    config = grpo({"data.dataset_name": splits, "data.val_dataset_name": [ROWS[0], {"check": length}]})
    assert [row.values for row in open_source(config.data.dataset_name).splits["test"]] == ROWS[1:]
    with pytest.raises(UserError, match="row 2: the column 'check' holds a value of type function"):
        list(open_source(config.data.val_dataset_name).rows)


SCRIPT = """
import dataclasses, enum, functools, logging, random, re, threading
import helpers

WORDS = {"alpha", "beta", "gamma", "delta"}
TABLE = {word: len(word) for word in WORDS}
PATTERN = re.compile("a+")
api_key = "first-key"
lock, generator, log, seen = threading.Lock(), random.Random(), logging.getLogger("mine"), []

class Mode(enum.Enum):
    STRICT = 1

@dataclasses.dataclass
class Scorer:
    bonus: float
    offset = 10

    def __call__(self, response):
        return self.bonus + self.offset + self.twice(len(response))

    @staticmethod
    @functools.cache
    def twice(number):
        return 2 * number

def make(limit):
    scorer = Scorer(0.5)
    def reward(response, scale=7, power=1):
        seen.append(response)
        log.info("%s %s %s %s", api_key, lock, generator, Mode.STRICT)
        known = sum(TABLE.get(word, 0) for word in response.split() if word not in {"x", "y", "z"})
        return scale * min(known, limit) + scorer(response) + bool(PATTERN.match(response)) + helpers.add()
    return functools.partial(reward, power=3)

reward = make(100)
"""


@pytest.fixture
def fingerprint(tmp_path, monkeypatch):
    """From a script's text to the fingerprint of its `reward`."""
    (tmp_path / "helpers.py").write_text("EXTRA = 1\ndef add():\n    return EXTRA\n")
    monkeypatch.syspath_prepend(tmp_path)

    def of(text):
        exec(text, namespace := {"__name__": "__main__"})
        return fingerprint_of(namespace["reward"])

    yield of
    sys.modules.pop("helpers", None)


def test_the_same_code_has_the_same_fingerprint_in_another_process(fingerprint, tmp_path):
    moved = "# A comment\n\n" + SCRIPT.replace("first-key", "renewed") + "seen.append(1)\n"
    (tmp_path / "script.py").write_text(moved + "from nemo_rl.user_code import *\nprint(fingerprint_of(reward))")
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True)
    assert printed.strip() == fingerprint(SCRIPT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("make(100)", "make(101)"),
        ("scale=7", "scale=8"),
        ("power=3", "power=2"),
        ("min(", "max("),
        ('"delta"', '"omega"'),
        ('"z"', '"w"'),
        ("a+", "b+"),
        ("Scorer(0.5)", "Scorer(0.6)"),
        ("offset = 10", "offset = 11"),
        ("2 * number", "3 * number"),
        ("STRICT = 1", "STRICT = 2"),
        ("import helpers", "import helpers; helpers.EXTRA = 2"),
    ],
)
def test_a_change_alters_the_fingerprint(fingerprint, old, new):
    assert fingerprint(SCRIPT) != fingerprint(SCRIPT.replace(old, new))


def test_the_fingerprint_covers_arrays_and_ignores_the_config():
    def reading(value):
        return lambda: value

    first, second = np.zeros(5000), np.zeros(5000)
    assert fingerprint_of(reading(first)) == fingerprint_of(reading(second))
    second[2500] = 1
    assert fingerprint_of(reading(first)) != fingerprint_of(reading(second))
    assert fingerprint_of(reading(pandas.DataFrame(first))) != fingerprint_of(reading(pandas.DataFrame(second)))
    assert fingerprint_of(reading(grpo({}))) == fingerprint_of(reading(grpo({"grpo.max_num_steps": 9})))


def test_a_partial_reaches_a_reward_process_and_keeps_what_it_has_bound():
    def reward(response, level, scale: "float", **columns):
        return length(response) * level * scale

    options = {"reward": partial(reward, level=10), "reward_kwargs.scale": "0.5", "num_workers": 1}
    config = grpo({"grpo.env": options})
    with RewardPool(config.env) as pool:
        assert asyncio.run(pool.score(task(level=3), as_reply("four"))).value == 20


def test_another_process_gets_the_values_in_your_modules_or_imports_them(fingerprint, tmp_path):
    (tmp_path / "service.py").write_text("import threading\nlock = threading.Lock()\ndef ask(): return lock.locked()")
    script = (
        "import functools, helpers, service\nhelpers.EXTRA = 5\n@functools.cache\ndef edited(): return helpers.add()"
    )
    exec(script, namespace := {"__name__": "__main__"})
    pickled = [pickling.dumps(function, "") for function in (namespace["edited"], namespace["service"].ask)]
    del sys.modules["service"]
    receiver = f"from nemo_rl.user_code.pickling import loads; print([loads(each)() for each in {pickled}])"
    assert subprocess.check_output([sys.executable, "-"], input=receiver, text=True) == "[5, False]\n"


def test_a_variable_that_cannot_be_sent_is_named():
    client = threading.Lock()
    config = grpo({"grpo.env.reward": lambda response: client.locked()})
    with pytest.raises(UserError, match=r"`lambda` in .*test_objects.py .*its variable `client` cannot be sent"):
        RewardPool(config.env)


def test_partials_and_instances_are_tools_and_run_in_this_process():
    def look_up(key: str, table: dict) -> str:
        """Look a key up."""
        return table[key]

    class Counter:
        """Add to the count."""

        total = 0

        async def __call__(self, amount: int) -> int:
            self.total += amount
            return self.total

    counter = Counter()
    config = grpo({"grpo.env.tools": [partial(look_up, table={"a": "found"}), counter]})
    with theatre(tools=config.env.tools) as play:
        episode = play.play(call("look_up", key="a"), call("Counter", amount="2"), "done")
    assert observations(episode) == ["found", "2"] and counter.total == 2
    offered = [tool["function"] for tool in episode.task.tools]
    assert [tool["description"] for tool in offered] == ["Look a key up.", "Add to the count."]
    assert [list(tool["parameters"]["properties"]) for tool in offered] == [["key"], ["amount"]]

    nameless = PythonObject(lambda: 1, "function")
    with pytest.raises(UserError, match="a lambda has none"), theatre(tools=[nameless.reference]):
        pass
