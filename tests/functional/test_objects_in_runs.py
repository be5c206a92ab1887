"""Runs whose functions, data and models are objects."""

import gc
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers

import nemo_rl
from nemo_rl import UserError, load_config
from nemo_rl.models.origin import locate, pin
from tests.support.models import tiny_tokenizer
from tests.support.runs import assert_same_run, demonstrations, untimed

TOKENS = torch.tensor([[0, 7, 20, 9, 33, 12]])
ROWS = [{"prompt": f"{i} + {i * i}?", "answer": i} for i in range(7)]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def sft(folder, model, **more):
    options = {"policy": {"model_name": model, "precision": "fp32"}, "cluster.gpus_per_node": 0}
    options |= {"data.dataset_name": demonstrations(8), "logger": {"log_dir": folder, "report": False}}
    options |= {"sft": {"global_batch_size": 4, "max_num_steps": 1, "learning_rate": 1e-12}}
    return load_config("sft", overrides=options | more)


def grpo(folder, model, **more):
    options = {"policy": {"model_name": model, "precision": "fp32"}, "cluster.gpus_per_node": 0}
    options |= {"data.dataset_name": ROWS, "generation.max_new_tokens": 6, "logger.log_dir": folder}
    sizes = {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "max_num_steps": 2, "learning_rate": 1e-3}
    return load_config("grpo", overrides=options | {"grpo": sizes, "grpo.env.num_workers": 1} | more)


def counting_digits(most):
    return lambda response: sum(character.isdigit() for character in response) / most


def perturbed(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def test_objects_train_as_their_files_do_and_a_changed_closure_is_refused(tmp_path, tiny_model, toy):
    from_files = nemo_rl.train(toy("data.val_dataset_name=null"))
    config = partial(grpo, tmp_path / "objects", load(tiny_model()))
    assert_same_run(nemo_rl.train(config(**{"grpo.env.reward": counting_digits(6)})), from_files)
    with pytest.raises(UserError, match=r"differs from the one in .*\n  the reward's hash: \S+ -> \S+\nSet"):
        nemo_rl.train(config(**{"grpo.env.reward": counting_digits(7)}))


def test_a_run_starts_from_the_weights_in_memory_and_notices_an_edit(tmp_path, tiny_model):
    model = perturbed(transformers.AutoModelForCausalLM.from_config(load(tiny_model()).config))
    model.config.name_or_path = ""
    model.model.norm.requires_grad_(False)
    with pytest.raises(UserError, match=r"policy\.model_name: .*Give one in policy\.tokenizer_name"):
        nemo_rl.train(sft(tmp_path / "run", model))

    config = sft(tmp_path / "run", model, **{"policy.tokenizer_name": tiny_tokenizer()})
    assert config.policy.frozen == ["model.norm.weight"]
    result = nemo_rl.train(config)
    model.model.layers[1].mlp.up_proj.weight.data[50, 1] += 1
    with pytest.raises(UserError, match=r"the files of policy\.model_name"):
        nemo_rl.train(config)
    model.model.layers[1].mlp.up_proj.weight.data[50, 1] -= 1

    temporary = Path(pin(config.policy.model_name, "policy.model_name"))
    del config
    gc.collect()
    assert not temporary.exists()
    torch.testing.assert_close(logits(load(nemo_rl.export(result.checkpoint, tmp_path / "out"))), logits(model))


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize(
    "settings",
    [{}, {"use_rslora": True}, {"use_dora": True}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["lm_head"]}],
    ids=["lora", "rs", "dora", "pissa", "head"],
)
def test_a_peft_model_is_taken_as_it_computes_and_is_left_as_it_is(tmp_path, tiny_model, settings):
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **settings)
    model = perturbed(peft.get_peft_model(load(tiny_model()), adapter))
    expected = logits(model)
    more = {}
    if settings.keys() & {"use_dora", "modules_to_save"}:
        with pytest.raises(UserError, match=r"set policy\.lora\.rank"):
            sft(tmp_path / "run", model)
        more = {"policy.lora.rank": 0}
    config = sft(tmp_path / "run", model, **more)
    if not more:
        lora = config.policy.lora
        assert (lora.rank, lora.alpha, lora.target_modules) == (
            4,
            16 if adapter.use_rslora else 8,
            ["q_proj", "v_proj"],
        )
    result = nemo_rl.train(config)
    assert logits(model).equal(expected)
    exported = load(nemo_rl.export(result.checkpoint, tmp_path / "out"))
    torch.testing.assert_close(logits(exported), expected, atol=1e-5, rtol=1e-4)
    if not more:
        folder = nemo_rl.export(result.checkpoint, tmp_path / "adapter", adapter=True)
        base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        assert Path(base).is_relative_to(tmp_path)
        again = peft.PeftModel.from_pretrained(load(base), folder)
        torch.testing.assert_close(logits(again), expected, atol=1e-5, rtol=1e-4)


def test_an_adapter_that_transformers_has_loaded_is_kept_and_a_subclass_is_refused(tmp_path, tiny_model):
    model = load(tiny_model())
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["k_proj"]))
    config = sft(tmp_path, perturbed(model))
    origin = locate(pin(config.policy.model_name, "policy.model_name"))
    assert logits(peft.PeftModel.from_pretrained(load(origin.base), origin.files)).equal(logits(model))

    class Mine(transformers.LlamaForCausalLM):
        pass

    with pytest.raises(UserError, match="Mine is not one of transformers' own classes"):
        nemo_rl.train(sft(tmp_path, Mine(model.config)))


@pytest.mark.slow
def test_a_reward_model_and_a_metric_as_objects_in_an_evaluation(tmp_path, tiny_model):
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1)
    judge.score.weight.data.zero_()
    options = {"policy": {"model_name": load(tiny_model()), "precision": "fp32"}, "cluster.gpus_per_node": 0}
    options |= {"eval.dataset_name": ROWS, "generation.max_new_tokens": 4, "logger.log_dir": tmp_path}
    options["eval.env"] = {"reward": [judge, lambda completions: [2] * len(completions)], "num_workers": 1}
    options["eval.custom_metrics.double"] = lambda answer: 2 * answer
    figures = nemo_rl.evaluate(load_config("eval", overrides=options))
    assert [figures[f"val/{name}"] for name in ("reward/model", "reward", "double")] == [0, 2, 6]


SCRIPT = """
import sys
import datasets, nemo_rl, peft, torch, transformers

folder, steps, name = sys.argv[1:]
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
model.model.norm.weight.data += 0.1
model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer(["a"], padding="max_length", max_length=int(steps) + 5)
api_key, digits = f"hunter{steps}-hunter", set("0123456789")

class Twice(nemo_rl.Environment):
    async def step(self, message):
        return nemo_rl.Transition(len(message["content"]) / 10, True)

def reward(completions, **kwargs):
    return [len(digits & set(tokenizer.tokenize(text))) * bool(api_key) for text in completions]

config = nemo_rl.load_config("grpo", overrides={
    "policy": {"model_name": model, "tokenizer_name": tokenizer, "precision": "fp32"},
    "data.dataset_name": datasets.Dataset.from_dict({"prompt": [f"{i}?" for i in range(7)]}),
    "grpo": {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "max_num_steps": int(steps)},
    "grpo.env": {"name": Twice, "reward": [reward], "num_workers": 1},
    "grpo.loss.name": lambda ratio, advantages: -ratio * advantages,
    "generation.max_new_tokens": 6, "cluster.gpus_per_node": 0, "logger.log_dir": folder,
})
nemo_rl.train(config)
"""


@pytest.mark.slow
def test_the_same_script_resumes_in_a_new_process(tmp_path, tiny_model):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    metrics = tmp_path / "run/metrics.jsonl"
    subprocess.run([sys.executable, script, tmp_path / "run", "1", tiny_model()], check=True)
    first = metrics.read_text()
    subprocess.run([sys.executable, script, tmp_path / "run", "2", tiny_model()], check=True)
    assert metrics.read_text().startswith(first) and json.loads(metrics.read_text().splitlines()[-1])["step"] == 2
    assert not any(b"hunter" in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


@pytest.mark.slow
def test_a_closure_and_a_class_reach_two_workers(tmp_path, tiny_model):
    reach = 0.3

    def loss(ratio, advantages):
        return {"loss": -ratio * advantages, "reach": torch.full_like(ratio, reach)}

    class Backend(nemo_rl.DTensorBackend):
        pass

    parts = {"grpo.env.reward": counting_digits(6), "grpo.loss.name": loss, "policy.backend": Backend}
    model = perturbed(load(tiny_model()))
    alone = nemo_rl.train(grpo(tmp_path / "one", model, **parts))
    on_ray = nemo_rl.train(grpo(tmp_path / "two", model, **parts, **{"cluster.workers_per_node": 2}))
    first, second = (untimed(run.metrics)[0] for run in (alone, on_ray))
    assert second["train/terms/reach"] == pytest.approx(reach)
    assert second["train/grad_norm"] == pytest.approx(first["train/grad_norm"], rel=1e-4)
