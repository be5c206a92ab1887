"""Whole runs with each way of sampling, shaping and scoring, checked through what they write."""

import time
from collections import Counter
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch

from nemo_rl import RunError, UserError, load_config, train
from nemo_rl.models.policy.policy import Policy
from tests.support.models import load_plain
from tests.support.runs import RECIPES, assert_same_run, read_rows, toy_overrides, write_rows

REWARDS = """
import time
def digits(response):
    return sum(character.isdigit() for character in response) / 6
def odd_prompts(response, answer):
    varied = sum(map(ord, response)) % 97 / 97
    return {"score": varied * (answer % 2), "always": varied, "never": 1}
def slow(response):
    varied = sum(map(ord, response)) % 97 / 97
    if len(response) < 20 and varied < 0.3:
        time.sleep(60)
    return {"score": 0, "gain": -1 - varied, "cost": 1 + varied}
def by_token(response_tokens):
    return [float(token.isdigit()) for token in response_tokens]
def rank(responses, prompts):
    assert len(set(prompts)) == 1
    return [sorted(responses).index(response) for response in responses]
def size(solution_strs, answer):
    return [{"score": len(solution_strs), "answers": len(set(answer))}] * len(solution_strs)
def clock():
    return {"score": 0, "time": time.time()}
def too_few(responses):
    return [1]
def three():
    return [1, 2, 3]
"""


@pytest.fixture
def run(toy, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda *own: train(
        toy("data.val_dataset_name=null", *(o.replace("@", f"{tmp_path}/rewards.py:") for o in own))
    )


@pytest.fixture
def updates(monkeypatch):
    """The batch of each update."""
    seen, original = [], Policy.train
    monkeypatch.setattr(Policy, "train", lambda self, batch, *rest: seen.append(batch) or original(self, batch, *rest))
    return seen


def rows_of(result, step=1):
    return read_rows(result.log_dir / f"rollouts/step_{step}.jsonl")


def groups_of(result, step=1):
    rows = rows_of(result, step)
    return [[row for row in rows if row["group"] == group] for group in sorted({row["group"] for row in rows})]


def digits(row):
    return sum(character.isdigit() for character in row["response"]) / 6


def answer(group):
    return group[0]["answer"]


@pytest.mark.parametrize("staleness", [0, 2])
def test_dynamic_sampling_fills_each_step_in_the_order_of_the_prompts(run, staleness):
    options = ["grpo.env.reward=@odd_prompts", "data.shuffle=false", "grpo.dynamic_sampling.mode=filter"]
    options += ["grpo.dynamic_sampling.prompts_per_round=2", "grpo.num_prompts_per_step=2", "grpo.max_num_steps=4"]
    options += ["grpo.fire.enabled=true", "grpo.shaping.overlong_buffer=3", "grpo.advantage.name=remax"]
    result = run(*options, f"grpo.max_staleness={staleness}")
    # The rounds are (0, 1), (2, 3), (4, 5) and (6), and only odd prompts have a signal before the length penalty.
    assert [list(map(answer, groups_of(result, step))) for step in range(1, 5)] == [[1, 3], [5, 1], [3, 5], [1, 3]]
    assert [row["train/sampling_rounds"] for row in result.metrics] == [2, 3, 2, 3]
    assert result.metrics[1]["train/filtered_groups"] == 3 / 5
    assert max(row["train/staleness_max"] for row in result.metrics) <= staleness


def test_dynamic_sampling_by_a_part_with_replacement_and_at_its_bound(run, capsys):
    options = ["grpo.env.reward=@odd_prompts", "data.shuffle=false", "grpo.max_num_steps=1", "checkpoint.resume=never"]
    by_part = run(*options, "grpo.dynamic_sampling={mode: filter, metric: always}")
    assert list(map(answer, groups_of(by_part))) == [0, 1, 2]
    assert list(map(answer, groups_of(run(*options, "grpo.dynamic_sampling.mode=replace")))) == [1, 1, 1]
    assert list(map(answer, groups_of(run(*options, "grpo.dynamic_sampling={mode: filter, max_rounds: 1}")))) == [
        1,
        0,
        2,
    ]
    assert "found 1 of 3 groups" in capsys.readouterr().out
    with pytest.raises(RunError, match="all had the same never"):
        run(*options, "grpo.dynamic_sampling={mode: filter, metric: never, max_rounds: 2}")
    with pytest.raises(UserError, match=r"no part 'right'\. It has: reward, always, never"):
        run(*options, "grpo.dynamic_sampling={mode: filter, metric: right}")


@pytest.mark.parametrize("lora", [0, 2])
def test_a_stopped_run_with_all_that_has_state_equals_an_unbroken_one(run, tmp_path, lora):
    options = ["grpo.env.reward=@odd_prompts", "grpo.dynamic_sampling.mode=filter", "grpo.resampling.method=pow"]
    options += ["grpo={kl_coeff: 0.5, kl_estimator: full, global_batch_size: 6, reference: {refresh: 2}}"]
    options += ["grpo.loss={name: clip_cov, cov_fraction: 0.1, cov_min: 0}", f"policy.lora.rank={lora}"]
    options += ["grpo.kl_reward={coeff: 0.5, estimator: k2, target: 0.1, horizon: 12}", "grpo.learning_rate=1e-2"]
    unbroken = run(*options, "grpo.max_num_steps=4", f"logger.log_dir={tmp_path}/whole")
    run(*options, "grpo.max_num_steps=3")
    assert_same_run(run(*options, "grpo.max_num_steps=4"), unbroken)
    # At a step's start the policy is the reference: at first, and after a refresh.
    assert [row["train/reward_kl"] > 1e-9 for row in unbroken.metrics] == [False, True, False, True]
    assert all(row["train/cov_fraction"] for row in unbroken.metrics)


def test_shaping_in_its_order_and_masks_outside_the_normaliser(run, updates):
    shaping = "{zero_truncated: true, max: 0.3, scale: 2, shift: -1, overlong_buffer: 4, overlong_penalty: 0.5}"
    stops = "generation.stop_strings=[a, b, c, '1', '2']"
    result = run(f"grpo.shaping={shaping}", "grpo.shaping.mask_truncated=true", stops, "grpo.max_num_steps=1")
    rows, counts = rows_of(result), updates[0].sum_per_sample((updates[0]["sampler_logprobs"] != 0).long())
    in_order = updates[0].scalars["episode"].argsort()
    assert {row["stop_reason"] for row in rows} == {"stop", "length"}
    for row, length, trained in zip(rows, counts[in_order], updates[0].trained_only().lengths[in_order], strict=True):
        earned = min(digits(row), 0.3) * (row["stop_reason"] == "stop")
        assert row["reward"] == pytest.approx(2 * earned - 1 - 0.5 * max(0, length.item() - 2) / 4)
        assert trained == length * (row["stop_reason"] == "stop")
    assert result.metrics[0]["train/raw_reward"] == pytest.approx(fmean(map(digits, rows)))


def test_groups_of_equal_rewards_are_masked_even_if_all_are(run, updates):
    options = ["grpo.shaping.mask_equal_groups=true", "grpo.kl_coeff=0.1", "data.shuffle=false"]
    result = run(*options, "grpo.env.reward=@odd_prompts", "grpo.max_num_steps=3")
    assert [row["train/masked_samples"] for row in result.metrics] == [2 / 3, 1 / 3, 1]
    assert [int(batch.trained_only().lengths.count_nonzero()) for batch in updates] == [4, 8, 0]
    assert result.metrics[2]["train/grad_norm"] == 0


def test_remax_subtracts_the_reward_of_the_greedy_response(toy, tmp_path):
    (tmp_path / "reward.py").write_text("def reward(response):\n    return sum(map(ord, response)) % 97")
    result = train(toy("grpo.advantage.name=remax", f"data.val_dataset_name={tmp_path}/train.jsonl"))
    greedy = {row["prompt"]: row["reward"] for row in read_rows(result.log_dir / "validation/step_0.jsonl")}
    assert len(rows := rows_of(result)) == 12
    assert [row["advantage"] for row in rows] == [row["reward"] - greedy[row["prompt"]] for row in rows]


def test_fire_draws_only_the_first_token_hot_and_raises_no_alarm(run, updates, tiny_model):
    options = [
        "grpo.fire={enabled: true, top_k: 4}",
        "generation.temperature=1e-3",
        "grpo.num_generations_per_prompt=40",
    ]
    result = run(
        *options, "grpo.num_prompts_per_step=1", "grpo.max_num_steps=1", "grpo.importance_sampling.level=token"
    )
    start, model = int(updates[0]["trained"].nonzero()[0]), load_plain(tiny_model())
    samples = Counter(tuple(tokens.tolist()) for tokens in updates[0].split("tokens"))
    likeliest = model(updates[0]["tokens"][None, :start]).logits[0, -1].topk(4).indices
    assert sorted({tokens[start] for tokens in samples}) == sorted(likeliest.tolist())
    assert len(samples) < 12 and max(map(len, samples)) == start + 6
    assert result.metrics[0]["train/logprob_error"] < 1e-2


def test_gdpo_compares_each_part_of_the_reward_and_refuses_one_that_it_lacks(run):
    options = ["grpo.env.reward=@odd_prompts", "grpo.max_num_steps=1", "grpo.advantage={name: gdpo, whiten: false}"]
    with pytest.raises(UserError, match=r"advantage\.parts: the reward has no part 'often'\. It has: always, never"):
        run(*options, "grpo.advantage.parts={often: 1}")
    for group in groups_of(run(*options, "grpo.advantage.parts={always: 2, never: 5}")):
        scores = [sum(map(ord, row["response"])) % 97 / 97 for row in group]
        expected = [2 * (score - fmean(scores)) / (stdev(scores) + 1e-6) for score in scores]
        assert [row["advantage"] for row in group] == pytest.approx(expected, abs=1e-4)


def test_gdpo_never_pays_for_a_reward_that_timed_out(run):
    options = ["grpo.env={reward: '@slow', reward_timeout: 0.3}", "grpo.max_num_steps=1"]
    groups = groups_of(run(*options, "grpo.advantage={name: gdpo, whiten: false, parts: {gain: 1, cost: -1}}"))
    mixed = [group for group in groups if len({bool(row.get("timed_out")) for row in group}) == 2]
    assert mixed
    for group in mixed:
        worst = min(row["advantage"] for row in group)
        assert worst < 0 and all(row["advantage"] == worst for row in group if row.get("timed_out"))


def test_otb_gets_the_sum_of_squared_probabilities(run, updates, tiny_model):
    run("grpo.advantage.name=otb", "grpo.max_num_steps=1", "generation.temperature=0.1", "grpo.env.reward=@digits")
    sample = updates[0].select([0])
    logits = load_plain(tiny_model())(sample["tokens"][None, :-1]).logits[0]
    expected = (logits / 0.1).softmax(-1).square().sum(-1)[sample["trained"][1:]]
    torch.testing.assert_close(sample["squared_probs"][sample["trained"]], expected, rtol=1e-3, atol=0)


def test_later_updates_reject_what_has_moved_and_weights_are_normalised_over_the_step(run, updates):
    options = ["grpo.max_num_steps=1", "grpo.num_epochs_per_step=2", "grpo.learning_rate=0.1"]
    options += [
        "grpo.env.reward=@odd_prompts",
        "data.shuffle=false",
        "grpo.importance_sampling={level: token, normalize: true}",
    ]
    result = run(*options, "grpo.rejection={geometric_ratio: [0.9999, 1.0001], numerator: current, drops: batch}")
    assert result.metrics[0]["train/rejected"] == pytest.approx(0.5)  # none in the first update, and all in the second
    assert float(updates[0].trained_only()["importance_weight"].mean()) == pytest.approx(1)


def test_weighted_rewards_of_each_scope_for_their_own_rows(run, tmp_path):
    rows = [{"prompt": f"say {i}", "answer": i, "data_source": "ab"[i % 2]} for i in range(3)]
    parts = {
        "digits": "{reward: '@digits', weight: 0.5, num_workers: 1}",
        "rank": "{reward: '@rank', reward_scope: group, data_source: a, num_workers: 1}",
        "size": "{reward: '@size', reward_scope: batch, data_source: [a], weight: -1, num_workers: 1}",
    }
    data = f"data.dataset_name={write_rows(tmp_path / 'mixed.jsonl', rows)}"
    options = [data, "grpo.env.reward=null", *(f"grpo.env.rewards.{name}={own}" for name, own in parts.items())]
    result = run(*options, "grpo.max_num_steps=1")
    for group in groups_of(result):
        ranks = [sorted(row["response"] for row in group).index(row["response"]) for row in group]
        expected = [digits(row) / 2 + (answer(group) != 1) * (rank - 8) for row, rank in zip(group, ranks, strict=True)]
        assert [row["reward"] for row in group] == pytest.approx(expected)
    assert result.metrics[0]["train/reward/digits"] == pytest.approx(fmean(map(digits, rows_of(result))))
    assert (result.metrics[0]["train/reward/size"], result.metrics[0]["train/reward/size/answers"]) == (8, 2)
    with pytest.raises(UserError, match=r"none is for .*mixed.jsonl, line 2, whose data_source is 'b'"):
        run(*options, "grpo.env.rewards.digits.data_source=a")


def test_a_token_s_reward_reaches_only_the_tokens_up_to_it(run, updates, tiny_model):
    from transformers import AutoTokenizer

    run("grpo.env.reward=@by_token", "grpo.advantage={name: reinforce++, whiten: false}", "grpo.shaping.scale=2")
    batch, tokenizer = updates[0].trained_only(), AutoTokenizer.from_pretrained(tiny_model())
    for tokens, advantages in zip(batch.split("tokens"), batch.split("advantages"), strict=True):
        earned = torch.tensor([2.0 * tokenizer.decode([token]).isdigit() for token in tokens])
        assert advantages.tolist() == earned.flip(0).cumsum(0).flip(0).tolist()
    assert stdev(batch["advantages"].tolist())


def test_calls_keep_to_their_rate_over_all_workers(run):
    start = time.time()
    result = run("grpo.env={reward: '@clock', num_workers: 2, max_calls_per_minute: 600}", "grpo.max_num_steps=1")
    moments = sorted(row["reward/time"] for row in rows_of(result))
    assert moments[-1] - start > 1.2 and moments[-1] - moments[0] > 0.8


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("reward: '@rank'", "set reward_scope to group or batch"),
        ("reward: '@too_few', reward_scope: group", "a result for each of its 2 responses"),
        ("reward: '@three'", "a reward for each of a sampled response's tokens"),
    ],
)
def test_a_reward_of_the_wrong_shape_is_refused_before_a_model_loads(run, env, message, monkeypatch):
    monkeypatch.delattr(Policy, "__init__")
    with pytest.raises(UserError, match=message):
        run(f"grpo.env={{{env}}}")


@pytest.mark.slow
def test_a_reference_on_devices_of_its_own_is_refreshed(run):
    options = ["grpo.kl_reward={coeff: 0.5, estimator: abs}", "grpo.reference.refresh=epoch", "grpo.max_num_steps=5"]
    result = run(*options, "grpo.reference.cluster.workers_per_node=2")
    assert [row["train/reward_kl"] > 1e-5 for row in result.metrics] == [False, True, True, False, True]


@pytest.mark.slow
def test_rewards_of_every_kind_and_shaping_in_an_asynchronous_run(run):
    parts = "a: {reward: '@by_token'}, b: {reward: '@rank', reward_scope: group}"
    parts = "{" + parts + ", c: {reward: '@size', reward_scope: batch}}"
    options = [f"grpo.env={{reward: null, rewards: {parts}}}", "grpo.dynamic_sampling={mode: replace, metric: b}"]
    options += ["grpo.shaping={scale: 2, mask_equal_groups: true}", "grpo.max_staleness=1", "grpo.max_num_steps=3"]
    result = run(*options, "grpo.env.rewards.c.max_calls_per_minute=600")
    for step, sampled_together in [(2, 12), (3, 4)]:  # the epoch's last step has one of the 7 prompts
        rows = rows_of(result, step)
        assert len(rows) == 12
        assert all(row["reward"] == 2 * (row["reward/a"] + row["reward/b"] + sampled_together) for row in rows)
    assert result.metrics[-1]["train/staleness_max"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_raises_the_reward_of_a_tiny_model(recipe, tmp_path, tiny_model):
    sizes = ("grpo.num_prompts_per_step", "grpo.num_generations_per_prompt")
    overrides = [each for each in toy_overrides(tmp_path, tiny_model()) if not each.startswith(sizes)]
    write_rows(tmp_path / "train.jsonl", [{"prompt": f"{i} + {i * i}?"} for i in range(128)])
    overrides += ["grpo.max_num_steps=15", "grpo.learning_rate=3e-3", "data.val_dataset_key=null"]
    if recipe == "dapo":  # its length penalty first teaches a random model to stop, which costs digits
        overrides += ["grpo.shaping.overlong_buffer=1", "grpo.max_num_steps=40"]  # about a fifth of the limit
    steps = train(load_config("grpo", Path(__file__).parents[2] / f"examples/configs/{recipe}.yaml", overrides)).metrics
    rewards = [row.get("train/raw_reward", row["train/reward"]) for row in steps[1:]]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3
