"""Whole runs with the options that other libraries' recipes call for."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import peft
import pytest
import torch
from transformers import AutoTokenizer

import nemo_rl
from nemo_rl import UserError, start, train
from nemo_rl.cpu_kernels import vllm_settings
from tests.support.importing import imported, write
from tests.support.models import load_plain
from tests.support.policies import MEGATRON_ON_CPU
from tests.support.runs import read_rows, write_rows

GAME = """
from skyrl_gym.envs.base_text_env import BaseTextEnv

class Game(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()
        self.points = env_config.factor * extras["answer"]

    def step(self, action):
        return {"observations": [], "reward": self.points, "done": True, "metadata": {}}
"""


def save_adapter(model, folder, **options):
    torch.manual_seed(0)
    options = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options
    )
    adapted = peft.get_peft_model(load_plain(model), options)
    adapted.save_pretrained(folder)
    return adapted


def test_an_adapter_is_trained_further_as_in_peft(stage, tiny_model, tmp_path):
    theirs = save_adapter(tiny_model(), tmp_path / "first", use_rslora=True)
    options = [f"policy.lora.init_from={tmp_path}/first", "sft={max_num_steps: 1, adam_eps: 1e-3, max_grad_norm: null}"]
    with start(stage("sft", *options, "sft={lr_schedule: constant, weight_decay: 0}")) as run:
        for _ in run.steps():
            batch = run.next_batch()
            run.policy.train(batch, run.loss)
    loss = 0
    lengths = batch.lengths.tolist()
    for tokens, trained in zip(batch["tokens"].split(lengths), batch["trained"].split(lengths), strict=True):
        logits = theirs(tokens[None]).logits[0, :-1]
        loss += torch.nn.functional.cross_entropy(logits[trained[1:]], tokens[1:][trained[1:]], reduction="sum")
    (loss / batch["trained"].sum()).backward()
    torch.optim.Adam([weight for weight in theirs.parameters() if weight.requires_grad], lr=1e-3, eps=1e-3).step()

    nemo_rl.export(tmp_path / "sft", tmp_path / "second", adapter=True)
    ours = peft.PeftModel.from_pretrained(load_plain(tiny_model()), tmp_path / "second")
    assert ours.peft_config["default"].r == 4
    before = peft.PeftModel.from_pretrained(load_plain(tiny_model()), tmp_path / "first")
    with torch.no_grad():
        found, expected, untrained = (model(tokens[None]).logits for model in (ours, theirs, before))
    assert (found - expected).abs().max() < 0.01 * (untrained - expected).abs().max()


def test_the_sampler_has_that_adapter_and_the_reference_lacks_it(toy, tiny_model, tmp_path):
    save_adapter(tiny_model(), tmp_path / "first")
    options = [f"policy.lora.init_from={tmp_path}/first", "grpo.kl_coeff=0.1", "data.val_dataset_name=null"]
    (row,) = train(toy(*options, "grpo.max_num_steps=1")).metrics
    assert row["train/logprob_error"] < 1e-5 and row["train/kl"] > 1e-4
    save_adapter(tiny_model(), tmp_path / "first", use_rslora=True)
    with pytest.raises(UserError, match="the initial adapter"):
        train(toy(*options))


def logprobs_of(model, batch):
    """Return transformers' log-probs of a batch's trained tokens."""
    logprobs = []
    with torch.no_grad():
        for tokens, trained in zip(batch.rows("tokens"), batch.rows("trained"), strict=True):
            logits = model(tokens[None].long()).logits[0, :-1]
            logprobs.append(torch.distributions.Categorical(logits=logits).log_prob(tokens[1:])[trained[1:]])
    return torch.cat(logprobs)


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.megatron
def test_megatron_and_vllm_start_from_that_adapter(toy, tiny_model, tmp_path, monkeypatch):
    for name, value in vllm_settings.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    adapted = save_adapter(tiny_model(), tmp_path / "first", use_rslora=True)
    options = [f"policy.lora.init_from={tmp_path}/first", "data.val_dataset_name=null", "cluster.workers_per_node=2"]
    options += ["policy.megatron_cfg={enabled: true, tensor_model_parallel_size: 2}", f"plugins=[{MEGATRON_ON_CPU}]"]
    options += ["generation.backend=vllm", f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}"]
    with start(toy(*options)) as run:
        for _ in run.steps(1):
            batch = run.sample()
            trainer_logprobs = run.policy.forward(batch, "logprobs")["logprobs"]
    expected = logprobs_of(adapted, batch)
    assert (expected - logprobs_of(load_plain(tiny_model()), batch)).abs().max() > 0.01
    for logprobs in (trainer_logprobs, batch["sampler_logprobs"]):
        assert torch.allclose(logprobs[batch["trained"]], expected, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["dpo", "grpo"])
def test_every_kind_of_reference_is_the_base_without_that_adapter(stage, tiny_model, tmp_path, algorithm):
    save_adapter(tiny_model(), tmp_path / "first")
    own = ["grpo={kl_coeff: 0.1, reference: {refresh: 5}}"] if algorithm == "grpo" else []
    with start(stage(algorithm, f"policy.lora.init_from={tmp_path}/first", *own)) as run:
        for _ in run.steps(1):
            batch = run.add_logprobs(run.sample() if own else run.next_batch(), run.loss)
    expected = logprobs_of(load_plain(tiny_model()), batch)
    assert torch.allclose(batch["reference_logprobs"][batch["trained"]], expected, atol=1e-5)


def test_a_model_that_teaches_itself_has_that_adapter(stage, tiny_model, tmp_path):
    adapted = save_adapter(tiny_model(), tmp_path / "first")
    options = [f"policy.lora.init_from={tmp_path}/first", "distill.teacher={hint: '{prompt}', estimator: k1}"]
    with start(stage("distill", *options)) as run:
        for _ in run.steps(1):
            batch = run.add_logprobs(run.sample(), run.loss)
    assert torch.allclose(batch["teacher_logprobs"][batch["trained"]], logprobs_of(adapted, batch), atol=1e-5)


def test_a_resume_notices_that_there_is_no_such_adapter_now(stage, tiny_model, tmp_path):
    save_adapter(tiny_model(), tmp_path / "first")
    options = ["policy.lora.rank=4", "sft.max_num_steps=1"]
    train(stage("sft", *options, f"policy.lora.init_from={tmp_path}/first"))
    with pytest.raises(UserError, match="the initial adapter"):
        train(stage("sft", *options))


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"use_dora": True}, {}, "sets use_dora"),
        ({"modules_to_save": ["norm"]}, {}, "only plain LoRA"),
        ({}, {"r": 8}, "does not fit the model"),
        ({}, {"r": None}, "needs an `r`"),
    ],
)
def test_an_adapter_that_cannot_be_trained_further_is_refused(stage, tiny_model, tmp_path, options, changes, message):
    save_adapter(tiny_model(), tmp_path, **options)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(UserError, match=f"policy.lora.init_from: .*{message}"):
        train(stage("sft", f"policy.lora.init_from={tmp_path}"))


@pytest.mark.slow
def test_a_share_of_the_next_step_is_begun_early(toy, tmp_path):
    write(tmp_path / "size.py", "def size(responses):\n    return [len(responses)] * len(responses)")
    options = ["grpo={max_staleness: 0.5, num_prompts_per_step: 4, num_generations_per_prompt: 2, max_num_steps: 5}"]
    options += [f"grpo.env={{reward: '{tmp_path}/size.py:size', reward_scope: batch}}", "data.drop_last=true"]
    # It stops while half of step 4 is still held back.
    result = train(toy(*options, "data.val_dataset_name=null"), callbacks=[lambda step, metrics: step == 3])
    steps = [read_rows(result.log_dir / f"rollouts/step_{step}.jsonl") for step in (1, 2, 3)]
    early = [1] * 4 + [0] * 4
    assert [[row["staleness"] for row in rows] for rows in steps] == [[0] * 8, early, early]
    assert {row["reward"] for rows in steps for row in rows} == {8}  # the reward has seen the whole step


def test_a_penalty_that_counts_the_prompt_and_the_batchs_baseline(toy, tiny_model):
    options = ["grpo.shaping={overlong_buffer: 100, overlong_counts_prompt: true}", "policy.max_seq_len=100"]
    options += ["grpo.advantage.name=pkg://nemo_rl/compat/skyrl/estimators.py:batch_baseline"]
    result = train(toy(*options, "generation.ignore_eos=true", "grpo.max_num_steps=1", "data.val_dataset_name=null"))
    rows = read_rows(result.log_dir / "rollouts/step_1.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    lengths = [len(tokenizer.encode(row["prompt"], add_special_tokens=False)) + 6 for row in rows]
    assert result.metrics[0]["train/length_penalty"] == pytest.approx(fmean(lengths) / 100)
    mean = fmean(row["reward"] for row in rows)
    assert [row["advantage"] for row in rows] == pytest.approx([row["reward"] - mean for row in rows], abs=1e-6)


def test_sources_get_their_shares_whatever_their_sizes(stage, tmp_path):
    files = [
        write_rows(
            tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {i}?", "response": "ok " * size} for i in range(count)]
        )
        for name, size, count in [("few", 1, 10), ("many", 9, 390)]
    ]
    options = [f"data.dataset_name=[{files[0]},{files[1]}]", "data.dataset_shares=[3,1]", "data.val_dataset_name=null"]
    with start(stage("sft", *options, "sft={global_batch_size: 400, max_num_steps: 2}")) as run:
        lengths = [run.next_batch().trained_only().lengths.tolist() for _ in run.steps()]
    assert lengths[0] != lengths[1]
    for epoch in lengths:
        assert Counter(epoch)[min(epoch)] == pytest.approx(300, abs=30)  # the standard deviation is 8.7


@pytest.mark.agents
def test_a_skyrl_gym_environment_in_a_file(toy, tmp_path):
    write(tmp_path / "game.py", GAME)
    gym = f"{{id: game, classes: {{game: '{tmp_path}/game.py:Game'}}, configs: {{game: {{factor: 2}}}}}}"
    options = [f"grpo.env={{name: skyrl_gym, reward: null, skyrl_gym: {gym}}}", "data.val_dataset_name=null"]
    rows = read_rows(train(toy(*options, "grpo.max_num_steps=1")).log_dir / "rollouts/step_1.jsonl")
    assert [row["reward"] for row in rows] == [2 * row["answer"] for row in rows]
    write(tmp_path / "game.py", GAME.replace("factor *", "factor +"))
    with pytest.raises(UserError, match="the environment's hash"):
        train(toy(*options))


def test_verls_generation_recipe_answers_each_row(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("rows.jsonl"), [{"prompt": [{"role": "user", "content": f"{i}?"}], "id": i} for i in range(2)])
    script = f"""python -m verl.trainer.main_generation_server data.train_files=rows.jsonl \\
      actor_rollout_ref.model.path={tiny_model()} trainer.device=cpu data.max_prompt_length=50 \\
      actor_rollout_ref.rollout={{name:hf,n:3,response_length:6}}"""
    rows = list(nemo_rl.generate(imported(write("run.sh", script), "--from=verl-0.9.1")))
    assert [row["id"] for row in rows] == [0, 0, 0, 1, 1, 1]
    assert len({row["response"] for row in rows}) > 2
