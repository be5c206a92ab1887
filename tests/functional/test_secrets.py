"""What a config hides when it is saved, printed, refused or compared with a checkpoint's."""

import json
import logging
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import yaml

from nemo_rl import UserError, load_config
from nemo_rl.checkpoint.changes import describe, refuse_changes
from nemo_rl.cli import main
from nemo_rl.config import masking
from nemo_rl.config.credentials import without_credentials
from nemo_rl.config.logger import LoggerConfig
from nemo_rl.config.masking import mask, mask_record
from nemo_rl.config.run import ALGORITHMS
from nemo_rl.config.schema import nested
from nemo_rl.tracking.console import Console
from tests.support.planted_secrets import MARK, keys_of, plant, text_keys

CASE = Path(__file__).parents[1] / "cases/runs/secrets.yaml"
REQUIRED = ["policy.model_name=m", "data.dataset_name=d"]
KWARGS = "grpo.env.reward_kwargs"


@pytest.fixture(autouse=True)
def no_masks_yet(monkeypatch, tmp_path):
    monkeypatch.setattr(masking, "_masks", {})
    monkeypatch.chdir(tmp_path)


def load(*overrides, path=None):
    return load_config("grpo", path, [*REQUIRED, *overrides])


def with_kwargs(**kwargs):
    Path("run.yaml").write_text(yaml.safe_dump({"grpo": {"env": {"reward_kwargs": kwargs}}}))
    return load(path="run.yaml")


def saved_kwargs(config):
    return yaml.safe_load(config.to_yaml())["grpo"]["env"]["reward_kwargs"]


def loaded_again(config):
    Path("saved.yaml").write_text(config.to_yaml())
    return load_config(config.algorithm, "saved.yaml")


def stored(config):
    return json.loads(json.dumps(describe(config, {})))


def differences(saved, config):
    try:
        refuse_changes(saved, describe(config, {}), "step_1")
    except UserError as error:
        return [line.strip() for line in str(error).splitlines()[1:-1]]
    return []


def test_the_case_is_saved_as_written_and_resumes_with_every_credential_rotated(monkeypatch):
    for number in range(16):
        monkeypatch.setenv(f"S{number}", f"{MARK}{number}")
    config = load(path=CASE)
    description = stored(config)
    assert saved_kwargs(config) == yaml.safe_load(CASE.read_text())["grpo"]["env"]["reward_kwargs"]
    assert loaded_again(config) == config
    assert MARK not in f"{config.to_yaml()} {config} {config!r} {description}"
    for number in range(16):
        monkeypatch.setenv(f"S{number}", f"rotated{number}")
    assert differences(description, load(path=CASE)) == []


def test_no_option_shows_a_planted_value_whether_it_is_refused_or_taken(monkeypatch, capsys):
    """Every key gets a value. Those that are refused are taken out until the rest is printed."""
    keys = list(dict.fromkeys(key for algorithm in ALGORITHMS for key in keys_of(algorithm)))
    planted = {key: plant(monkeypatch, key) for key in keys}
    for _ in range(5):
        Path("run.yaml").write_text(json.dumps(nested(planted)))
        status = main(["config", "grpo", "--config", "run.yaml"])
        printed = capsys.readouterr()
        assert MARK not in printed.out + printed.err
        if status == 0:
            break
        for line in printed.err.removeprefix("error: ").splitlines():
            place, _, problem = line.partition(": ")
            for key in list(planted):
                is_named = key.startswith(f"{place}.") and key.rpartition(".")[2] in problem
                if is_named or f"{place}.".startswith(f"{key}."):
                    del planted[key]
    assert status == 0, printed.err
    assert len(planted.keys() & set(text_keys("grpo"))) > 80
    assert printed.out.count("${oc.env:") == len(planted)


def test_a_variable_is_followed_through_files_references_lists_and_decoding(monkeypatch):
    monkeypatch.setenv("WORD", "abc")
    monkeypatch.setenv("HEADERS", "{first: abc, second: [1, abc]}")
    Path("base.yaml").write_text("name: ${oc.env:WORD}\nseed: 3\ngrpo: {env: {reward_scale: '${oc.env:UNSET,2}'}}")
    written = {
        "reference": "of ${name}",
        "relative": "${.reference}!",
        "selected": "${oc.select:nowhere,${name}}",
        "listed": ["plain", {"a.b": "${oc.env:WORD}"}],
        "copied": "${.listed}",
        "decoded": "${oc.decode:${oc.env:HEADERS}}",
        "literal": "\\${not_a_key}",
    }
    tree = {"defaults": "base.yaml", "grpo": {"env": {"reward_kwargs": written | {"seed": "${seed}"}}}}
    Path("run.yaml").write_text(yaml.safe_dump(tree))
    config = load("data.system_prompt=Say ${name}", path="run.yaml")
    assert config.env.reward_kwargs["relative"] == "of abc!"
    assert saved_kwargs(config) == written | {"seed": 3}
    assert config.as_saved()["grpo"]["shaping"]["scale"] == "${oc.env:UNSET,2}"
    assert not re.search(r"\babc\b", config.to_yaml() + json.dumps(stored(config)))  # a digest may have those digits
    assert loaded_again(config) == config


@pytest.mark.parametrize(
    ("name", "value", "saved"),
    [
        ("db", "postgresql://me:hun/t@r2@db.example/x", "postgresql://me:<hidden>@db.example/x"),
        ("cache", "redis://:hunter2@db.example", "redis://:<hidden>@db.example"),
        ("repo", "git+https://hunter2@git.example/x", "git+https://<hidden>@git.example/x"),
        ("url", "https://a.example/?v=1&key=hunter2&sig=x#top", "https://a.example/?v=1&key=<hidden>&sig=<hidden>#top"),
        ("dsn", "user=me password='hunter 2' port=1", "user=me password=<hidden> port=1"),
        ("odbc", "UID=me;PWD={hunter;2};Encrypt=yes", "UID=me;PWD=<hidden>;Encrypt=yes"),
        ("azure", "AccountName=me;AccountKey=aHVudGVyMg==", "AccountName=me;AccountKey=<hidden>"),
        ("headers", ["X-Api-Key: hunter2", "Accept: */*"], ["X-Api-Key: <hidden>", "Accept: */*"]),
        ("headers", {"X-Mine": "Bearer hunter2", "Cookie": "a=b"}, {"X-Mine": "Bearer <hidden>", "Cookie": "<hidden>"}),
        ("auth", ["me", "hunter2"], ["me", "<hidden>"]),
        ("credentials", {"user": "me", "code": 1234}, {"user": "me", "code": "<hidden>"}),
        ("judge", "sk-" + "a1" * 20, "<hidden>"),
        ("db", "mysql://me:hunter2@${oc.env:UNSET,db}/x", "mysql://me:<hidden>@${oc.env:UNSET,db}/x"),
        ("api_key", "${oc.env:UNSET,hunter2}", "${oc.env:UNSET,'<hidden>'}"),
        ("db", "${oc.env:UNSET,'mysql://me:hunter2@db/x'}", "${oc.env:UNSET,'<hidden>'}"),
    ],
)
def test_a_credential_that_is_written_out_is_hidden_and_asked_for_again(name, value, saved):
    config = with_kwargs(**{name: value})
    assert saved_kwargs(config) == {name: saved}
    with pytest.raises(UserError, match=f"{name} was hidden"):
        loaded_again(config)


def test_a_reference_to_a_written_secret_is_saved_as_the_reference():
    config = with_kwargs(api_key="hunter2", path="/v1/${.api_key}/score")
    assert saved_kwargs(config) == {"api_key": "<hidden>", "path": "/v1/${.api_key}/score"}


def test_what_only_resembles_a_secret_is_saved_as_it_is():
    kwargs = {
        "answer_key": "gold",
        "max_tokens": 5,
        "use_auth_token": True,
        "api_key": None,
        "password_file": "/run/db",
        "storage": "abfs://container@account.example/x",
        "model": "http://host:80/org/model@main?revision=2",
        "level": "Basic algebra",
        "prompt": "Think in <hidden> tags. Answer: key=value",
    }
    config = with_kwargs(**kwargs)
    assert saved_kwargs(config) == kwargs
    tool = load("grpo.env.tools=[{function: 'a.py:f', parameters: {properties: {password: {description: Yours}}}}]")
    assert loaded_again(tool) == tool


@pytest.mark.parametrize("piece", ["a", "://a:", "a=", "password='", "pwd={", "https://a", "://a:b@"])
def test_a_megabyte_of_near_misses_is_read(piece):
    assert without_credentials(piece * (100_000 // len(piece)) + " " + "b" * 900_000).endswith(("b", "<hidden>"))


@pytest.mark.parametrize(
    "override",
    ["seed=${oc.env:SHORT}", "grpo.loss.name=${oc.env:SHORT}", "seed=${oc.decode:${oc.env:BROKEN}}"],
)
def test_a_refusal_does_not_show_even_a_short_value(override, monkeypatch):
    monkeypatch.setenv("SHORT", "zqx")
    monkeypatch.setenv("BROKEN", "[zqx")
    with pytest.raises(UserError, match=override.partition("=")[0]) as refusal:
        load(override)
    assert "zqx" not in "".join(traceback.format_exception(refusal.value))


def test_a_missing_variable_is_named():
    with pytest.raises(UserError, match="api_key: the environment variable UNSET is not set"):
        load(KWARGS + ".api_key=${oc.env:UNSET}")


def test_a_hidden_value_that_is_no_credential_is_compared_without_being_stored(monkeypatch):
    monkeypatch.setenv("RATE", "0.00123")
    monkeypatch.setenv("HOST", "one.example")
    same = ["grpo.learning_rate=${oc.env:RATE}", KWARGS + ".db=mysql://me:pw@${oc.env:HOST}"]
    description = stored(load(*same, f"{KWARGS}.target_key=gold"))
    assert not any(value in json.dumps(description) for value in ("0.00123", "one.example", "gold"))
    assert description != stored(load(*same, f"{KWARGS}.target_key=gold")), "each has its own salt"
    assert differences(description, load(*same, f"{KWARGS}.target_key=gold", "grpo.learning_rate=1.23e-3")) == []

    monkeypatch.setenv("HOST", "two.example")
    assert differences(description, load(*same, f"{KWARGS}.target_key=silver", "grpo.learning_rate=0.5")) == [
        "grpo.learning_rate: ${oc.env:RATE} -> 0.5",
        KWARGS + ".db: mysql://me:<hidden>@${oc.env:HOST} has another value than it had",
        KWARGS + ".target_key: <hidden> has another value than it had",
    ]


def test_a_key_under_an_unclear_name_is_known_by_its_variable_or_its_form(monkeypatch):
    def config(version):
        monkeypatch.setenv("OPENAI_API_KEY", version)
        return with_kwargs(judge="${oc.env:OPENAI_API_KEY}", search_key=f"{version}4f9c2b7e1d8a3c60")

    assert differences(stored(config("old")), config("new")) == []


def test_a_description_of_the_first_release_is_compared_and_not_quoted(monkeypatch):
    monkeypatch.setenv("MODE", "strict")
    kwargs = {"target_key": "a", "credentials": {"user": "me"}, "accessToken": "new", "at": "http://a/?key=new"}
    old = {"target_key": "<hidden>", "credentials": "<hidden>", "accessToken": "old", "at": "http://a/?key=old"}
    description = stored(load()) | {f"{KWARGS}.{name}": value for name, value in (old | {"mode": "strict"}).items()}
    assert differences(description, with_kwargs(**kwargs, mode="${oc.env:MODE}")) == []
    monkeypatch.setenv("MODE", "lax")
    assert differences(description, with_kwargs(**kwargs, mode="${oc.env:MODE}")) == [
        KWARGS + ".mode: ${oc.env:MODE} has another value than it had"
    ]


def test_text_is_masked_only_for_values_that_cannot_be_there_by_chance(monkeypatch):
    common = {"ONE": "1", "WHO": "christopher", "RATE": "0.00001", "SPLIT": "validation"}
    for name, value in (common | {"SHORT": "run_17", "LONG": "a/b c'd\\e-12345", "PW": "swordfish"}).items():
        monkeypatch.setenv(name, value)
    with_kwargs(all=[f"${{oc.env:{name}}}" for name in (*common, "SHORT", "LONG")], password="${oc.env:PW}")
    untouched = "step 1 of /home/christopher, validation 0.00001, run_170"
    assert mask(untouched) == untouched
    assert mask("/run_17/ swordfish") == "/${oc.env:SHORT}/ ${oc.env:PW}"
    assert mask(f"{os.environ['LONG']!r} a%2Fb%20c%27d%5Ce-12345") == '"${oc.env:LONG}" ${oc.env:LONG}'
    turns = [{"role": "tool", "content": "run_17"}, {"role": "assistant", "content": "run_17"}]
    assert mask_record({"prompt": "run_17", "response": "run_17", "transcript": turns}) == {
        "prompt": "${oc.env:SHORT}",
        "response": "run_17",
        "transcript": [{"role": "tool", "content": "${oc.env:SHORT}"}, turns[1]],
    }


def test_a_program_gets_masked_log_records_and_errors(tmp_path, caplog):
    key = f"{MARK}-key"
    with_kwargs(api_key=key)
    with pytest.raises(RuntimeError) as failure, Console(LoggerConfig()).open() as console:
        console.write_to(tmp_path)
        logging.getLogger("nemo_rl").warning("Retrying with %s.", key)
        raise RuntimeError(f"refused {key}") from OSError(2, "No such file", key)
    shown = caplog.text + (tmp_path / "training.log").read_text() + "".join(traceback.format_exception(failure.value))
    assert "Retrying with <hidden>." in caplog.text
    assert MARK not in shown


def test_the_traceback_of_an_unexpected_error_is_masked():
    script = (
        "import sys; from nemo_rl import cli, RunConfig\n"
        "RunConfig.to_yaml = lambda self: {}[self.name]\n"
        "cli.main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, "config", "grpo", *REQUIRED, "name=${oc.env:NAME}"]
    done = subprocess.run(command, env=os.environ | {"NAME": f"{MARK}-name"}, capture_output=True, text=True)
    assert done.stderr.endswith("KeyError: '${oc.env:NAME}'\n")
