"""`nemo-rl import` on main programs other than a library's trainer, and on variables that a script never sets."""

from pathlib import Path

import pytest

from nemo_rl.compat.skyrl import programs
from tests.support.importing import assert_options, attempt, imported, write

MAIN = '''"""Train on a game."""
import sys
from toolkit import register, run

def main():
    register(id="game", entry_point="mine.game:Game")
    run(sys.argv, patience=3)
'''
SKYRL = 'python -m mine.main_game data.train_data="[t.parquet]" environment.env_class=game "$@"'
VERL = """python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4 \\
  data.train_files=t.parquet actor_rollout_ref.model.path=m"""
MODEL, ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.rollout"
JUDGE = "environment.skyrl_gym.llm_as_a_judge"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def known(monkeypatch):
    """Make `MAIN` a known program that adds something, and return the arguments that import its script."""

    def know(adds):
        monkeypatch.setitem(programs.KNOWN, programs.read_program(MAIN)[0], adds)
        write("mine/main_game.py", MAIN)
        write("mine/game.py", 'open("ran", "w")')
        return write("run.sh", SKYRL), "--from=skyrl-0.3"

    return know


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ('"""Train on a game."""', "# Mine", True),
        ("import sys\nfrom toolkit import register, run", "from toolkit import (register, run)\nimport sys", True),
        ("    run(", '    register(id="other", entry_point="mine.game:Other")\n    run(', True),
        ("patience=3", "patience=4", False),
        ("import sys", "import sys\nimport my_patches", False),
        ('Game")', 'Game", kwargs={"level": 2})', False),
        ("    register(", "    if sys.flags: register(", False),
        ("def main():", "def main(:", False),
    ],
)
def test_a_program_is_known_only_while_its_code_is_unchanged(known, old, new, is_known, capsys):
    arguments = known("nothing")
    write("mine/main_game.py", MAIN.replace(old, new))
    if is_known:
        assert imported(*arguments).grpo.env.skyrl_gym.classes["game"] == "mine/game.py:Game"
    else:
        assert attempt(*arguments) == 2
        assert "--accept=entry_point" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_an_environment_that_needs_skyrl_or_is_not_here_is_refused(known, capsys):
    arguments = known("nothing")
    write("mine/game.py", "import skyrl.train")
    assert attempt(*arguments) == 2
    assert "mine/game.py imports skyrl.train" in capsys.readouterr().err
    Path("mine/game.py").unlink()
    assert attempt(*arguments) == 2
    assert "mine.game:Game, whose file is not here" in capsys.readouterr().err


@pytest.mark.parametrize(("overrides", "model"), [([], "gpt-4o-mini"), ([f"{JUDGE}.model=mine"], "mine")])
def test_the_examples_judge_is_its_own_class_with_skyrls_defaults(known, overrides, model):
    arguments = known("nothing")
    write("mine/main_game.py", MAIN.replace('id="game"', 'id="llm_as_a_judge"'))
    env = imported(*arguments, "environment.env_class=llm_as_a_judge", *overrides).grpo.env
    assert env.name == "skyrl_gym"
    assert env.skyrl_gym.classes == {"llm_as_a_judge": "mine/game.py:Game"}
    assert env.skyrl_gym.configs == {"llm_as_a_judge": {"model": model, "base_url": None}}


def test_an_estimator_exists_only_in_the_program_that_registers_it(known):
    choice = "trainer.algorithm.advantage_estimator=simple_baseline"
    assert attempt(*known("nothing"), choice) == 2
    assert imported(*known("the batch's baseline"), choice).grpo.advantage.name.endswith(":batch_baseline")


@pytest.mark.parametrize(
    ("release", "code", "counts"),
    [("train-0.3", None, True), ("train-0.4", None, False), ("0.3", "max_context_length", True)],
)
def test_dapos_penalty_counts_the_prompt_where_the_example_does(release, code, counts):
    if code:
        write("examples/dapo/main_dapo.py", code)
    script = write("run.sh", SKYRL.replace("mine.main_game", "examples.dapo.main_dapo"))
    # Validation's longer responses raise `max_seq_len`, and the penalty must still begin 512 tokens before 512 + 1024.
    config = imported(script, f"--from=skyrl-{release}", "generator.eval_sampling_params.max_generate_length=1536")
    buffer, penalty = (1024, 2) if counts else (512, 1)
    assert config.grpo.shaping.overlong_counts_prompt == counts
    assert_options(
        config, f"policy.max_seq_len=2048 grpo.shaping.overlong_buffer={buffer} grpo.shaping.overlong_penalty={penalty}"
    )


def test_verls_generation_reads_only_what_that_program_reads():
    script = write("run.sh", VERL.replace("main_ppo", "main_generation_server") + ' +data.output_path=o.parquet "$@"')
    unread = ["data.filter_overlong_prompts=True", f"{ROLLOUT}.val_kwargs.top_p=0.5", "trainer.experiment_name=x"]
    config = imported(script, f"{ROLLOUT}.top_k=9", *unread, "--from=verl-0.9.1")
    assert config.only_generates and not config.eval.env.has_a_reward
    assert_options(
        config, "eval.num_tests_per_prompt=4 generation.top_k=9 generation.top_p=1 data.overlong_prompts=error"
    )
    config = imported(script, f"{ROLLOUT}.top_k=9", f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.n=1", "--from=verl-0.9.1")
    assert_options(config, "generation.top_k=null generation.temperature=1")


def test_verls_adapter_brings_its_own_sizes():
    arguments = write("run.sh", f"{VERL} {MODEL}.lora_adapter_path=mine {MODEL}.lora_rank=8"), "--from=verl-0.9.1"
    assert_options(imported(*arguments), "policy.lora.init_from=mine policy.lora.rank=0")
    assert attempt(*arguments, "trainer.val_only=True", "data.val_files=v.parquet") == 2


def test_an_unset_variable_is_empty_only_in_a_name_or_an_offload(capsys):
    harmless = "trainer.experiment_name=run_${NOPE}_1 actor_rollout_ref.actor.fsdp_config.param_offload=${True}"
    config = imported(write("run.sh", f"{VERL} {harmless}"), "--from=verl-0.9.1")
    assert_options(config, "name=run__1 policy.offload.parameters=null")
    for setting in (
        "trainer.default_local_dir=$NOPE/x",
        "actor_rollout_ref.actor.optim.lr=1$NOPE",
        "trainer.experiment_name=$(whoami)",
    ):
        assert attempt(write("run.sh", f"{VERL} {setting}"), "--from=verl-0.9.1") == 2
        assert f"{setting.partition('=')[0]} needs" in capsys.readouterr().err
