"""Faults in the form of a reply, and what shaping makes of them."""

import pytest
import torch

from nemo_rl import load_config
from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.objective import RLObjective
from nemo_rl.config.objective import AdvantageConfig
from nemo_rl.config.rollouts import ShapingConfig
from nemo_rl.data.chat.faults import faults_of
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.environments.interface import Score
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import batch_from_episodes
from nemo_rl.rollouts.shaping import Shaping
from tests.support.scripted import byte_template, call, task, theatre

PLAIN, OPENED, CLOSED = "assistant\n", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
TOOLS = [{"type": "function", "function": {"name": "add"}}]
STRAY, MALFORMED = "stray_reasoning_mark", "malformed_call"


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (PLAIN, "4", []),
        (PLAIN, "\n<think>Hm.</think>4", []),
        (OPENED, "Hm.</think>4", []),
        (CLOSED, "4", []),
        (OPENED, "Hm.</think>Close it with `</think>`.", []),
        (OPENED, f"Perhaps {call('add')}</think>4", []),
        (OPENED, f"Hm.</think>{call('add')}", []),
        (OPENED, "Hm.</think>4</think>4", [STRAY]),
        (OPENED, "<think>Hm.</think>4", [STRAY]),
        (CLOSED, "Hm.</think>4", [STRAY]),
        (CLOSED, "<think>Hm.</think>4", [STRAY]),
        (PLAIN, "Well <think>Hm.</think>4", [STRAY]),
        (OPENED, "Hm.", ["no_answer", "unfinished_reasoning"]),
        (OPENED, "Hm.</think> ", ["no_answer"]),
        (OPENED, "It is 4.\n</think>\n\nIt is 4.", ["repeated_reasoning"]),
        (PLAIN, '<tool_call>\n{"name": add}\n</tool_call>', [MALFORMED]),
        (PLAIN, "<function_call>add</function_call>", [MALFORMED]),
        (OPENED, call("add"), [MALFORMED, "no_answer", "unfinished_reasoning"]),
    ],
)
def test_the_faults_of_a_reply(prompt, text, expected):
    template = byte_template("qwen3")
    message = ReplyReader(template).read(text, prompt, TOOLS) | {"response": text}
    assert faults_of(message, prompt, template.form) == set(expected)


def played(*scripts, question="Go.", rewards=None):
    with theatre("qwen3", tools=["calculator"], reward=None, turn_format="appended") as play:
        play.actor.lines = [iter([line for script in scripts for line in script])]
        (prepared,) = play.prepare(task(question))
        episodes = [play.actor.loop.run(play.runner.play(prepared, play.sampling, "", 0, 0)) for _ in scripts]
    return [episode.rewarded(Score(reward, {})) for episode, reward in zip(episodes, rewards, strict=True)]


def test_only_a_faulty_reply_gets_the_fixed_advantage_and_it_is_clipped():
    broken = "<tool_call>\n{oops\n</tool_call>"
    good = call("calculator", expression="1+1")
    group = played([good, broken, "2"], ["a</think>b</think>c"], ["3"], rewards=[1, 1, -2])
    options = ShapingConfig(advantage_if={MALFORMED: -5, STRAY: -2})
    shaped = Shaping(options, 100, 1000)(group)
    estimator = Estimator.from_config(AdvantageConfig(normalize=False, min=-4))
    batch = estimator(batch_from_episodes(shaped))
    expected = [1] * (len(good) + 1) + [-4] * (len(broken) + 1) + [1] * 2 + [-2] * 20 + [-2] * 2
    assert torch.equal(batch["advantages"][batch["trained"]], torch.tensor(expected, dtype=torch.float32))
    assert [episode.reward for episode in shaped] == [1, 1, -2]
    assert [episode.metrics[f"faults/{MALFORMED}"] for episode in shaped] == [1, 0, 0]


def test_a_fixed_advantage_also_replaces_a_teacher_s_term():
    shaped = Shaping(ShapingConfig(advantage_if={STRAY: -2}), 100, 1000)(played(["</think>"], ["3"], rewards=[0, 0]))
    overrides = {"policy.model_name": "m", "data.dataset_name": "d", "distill.teacher.model_name": "t"}
    objective = RLObjective.from_config(load_config("distill", overrides=overrides).rl, "distill", 100)
    batch = objective.estimator(batch_from_episodes(shaped)).trained_only()
    logprobs = torch.full([batch.num_tokens], -1.0, requires_grad=True)
    batch = batch.with_columns(teacher_logprobs=torch.full([batch.num_tokens], -0.5))
    objective.loss.terms(batch, {"logprobs": logprobs})["loss"].sum().backward()
    assert logprobs.grad.tolist() == [2] * 9 + [-0.5] * 2


def test_a_fault_or_a_token_zeroes_the_reward():
    good = call("calculator", expression="1+1")
    group = played([good, "2"], [good, "<think>2</think>"], ["2!"], ["<think>2</think>2"], rewards=[1] * 4)
    mark = byte_template("qwen3").encode(["!"])[0]
    shaping = Shaping(ShapingConfig(zero_if=["no_answer"], zero_if_tokens=mark, shift=1), 100, 1000)
    assert [episode.reward for episode in shaping(group)] == [2, 1, 1, 2]


def test_brevity_counts_only_where_the_prompt_asks_for_it():
    shaping = Shaping(
        ShapingConfig(brevity={"marker": "Be brief", "length": 10, "weight": 0.5, "penalty": 3}), 100, 1000
    )
    scripts, rewards = (["x" * 3], ["x" * 3], ["x" * 29]), [2, 0, 2]
    asked = shaping(played(*scripts, question="Go. Be brief.", rewards=rewards))
    assert [episode.reward for episode in asked] == pytest.approx([2 * 1.3, 0, 2 - 3])
    assert [episode.reward for episode in shaping(played(*scripts, rewards=rewards))] == rewards


def test_gdpo_weights_unnamed_parts_in_the_order_of_their_names():
    batch = batch_from_episodes(played(["1"], ["2"], rewards=[0, 0]))
    batch = batch.with_scalars(**{"reward/b": torch.tensor([1.0, 0.0]), "reward/a": torch.tensor([0.0, 4.0])})

    def advantages(parts):
        options = AdvantageConfig(name="gdpo", parts=parts, normalize=False, whiten=False)
        return Estimator.from_config(options)(batch)["advantages"][batch["trained"]].tolist()

    assert advantages({}) == [-1.5, -1.5, 1.5, 1.5]
    assert advantages([0.5, 10]) == advantages({"b": 10, "a": 0.5}) == [4, 4, -4, -4]
    with pytest.raises(UserError, match="has 3 weights"):
        advantages([1, 1, 1])
