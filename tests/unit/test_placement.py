"""Where roles go, and what the options of sampling do to a run."""

import pytest
import torch

from nemo_rl import UserError, evaluate, load_config, train
from nemo_rl.distributed.buckets import Entry, plan_buckets
from nemo_rl.models.generation.vllm import settings
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.placement import place, policy_shape
from nemo_rl.runtime.plan.planning import make_plan
from tests.support.runs import read_rows

VLLM = ["generation.backend=vllm", "generation.vllm_cfg.engine_kwargs.worker_cls=unused"]
CFG = "generation.vllm_cfg"


def placed(config):
    return {role: str(shape) for role, shape in place(config, policy_shape(config)).items()}


def engine_of(config):
    return make_plan(config, plan_model(config)).engine


def test_the_policy_takes_the_gpus_that_are_left_and_none_is_given_twice(stage, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    options = ["cluster.gpus_per_node=null", "ppo.kl_coeff=0.1", "generation.cluster.gpus_per_node=2"]
    options += ["ppo.reference.cluster.gpus_per_node=1", "ppo.critic.cluster.gpus_per_node=2"]
    expected = {"policy": "3 x cuda", "generation": "2 x cuda", "reference": "1 x cuda", "critic": "2 x cuda"}
    assert placed(stage("ppo", *options)) == expected
    with pytest.raises(UserError, match=r"ppo\.critic\.cluster\.gpus_per_node: asked for 2 GPUs, and 1 are available"):
        placed(stage("ppo", *options, "cluster.gpus_per_node=4"))
    assert placed(stage("grpo", "cluster.gpus_per_node=8", "grpo.max_staleness=1")) == {"policy": "8 x cuda"}
    assert placed(stage("grpo", "grpo.max_staleness=1")) == {"policy": "1 x cpu", "generation": "1 x cpu"}


def test_buckets_are_bounded_and_their_tensors_do_not_overlap():
    sizes = [(3,), (100, 2), (), (1000,), (60,), (0, 4), (64,)]
    entries = [Entry(str(i), shape, (torch.float32, torch.bfloat16)[i % 2]) for i, shape in enumerate(sizes)]
    buckets = plan_buckets(entries, 1024)
    assert [len(bucket.entries) for bucket in buckets] == [3, 1, 3]
    for bucket in buckets:
        buffer = bucket.allocate(torch.device("cpu"))
        assert buffer.nbytes <= 1024 or len(bucket.entries) == 1
        for name, view in bucket.views(buffer).items():
            view.fill_(int(name))
        assert all(
            (view == int(name)).all() and view.shape == sizes[int(name)] for name, view in bucket.views(buffer).items()
        )


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([f"{CFG}.tensor_parallel_size=2"], "a replica takes 2 workers .* the 1 of cluster"),
        ([f"{CFG}.tensor_parallel_size=3", "cluster.workers_per_node=3"], "3 workers cannot share"),
        ([f"{CFG}.pipeline_parallel_size=3", "cluster.workers_per_node=3"], "only 2 layers"),
        ([f"{CFG}={{tensor_parallel_size: 2, expert_parallel_size: 2}}"], "expert_parallel_size: .*experts"),
        ([f"{CFG}.max_model_len=20"], "must reach policy.max_seq_len"),
        ([f"{CFG}.seed=1", f"{CFG}.engine_kwargs.seed=2"], "are one option"),
        ([f"{CFG}.engine_kwargs.tensor_parallel_size=2"], f"set {CFG}.tensor_parallel_size instead"),
        ([f"{CFG}.load_format=auto", "policy.special_tokens=[<x>]"], "load_format must be dummy"),
        (["generation.stop_token_ids=[64]"], "stop_token_ids: the model has only 64"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_before_it_starts(toy, options, message):
    with pytest.raises(UserError, match=message):
        engine_of(toy(*VLLM, *options))


@pytest.mark.vllm
def test_every_option_of_vllm_reaches_it(toy):
    own = {"enable_prefix_caching": False, "enable_chunked_prefill": True, "max_num_batched_tokens": 64, "seed": 3}
    own |= {"gpu_memory_utilization": 0.3, "enforce_eager": True, "load_format": "auto", "download_dir": "there"}
    own |= {"max_model_len": 200, "disable_log_stats": False}
    options = [f"{CFG}.{name}={value}" for name, value in own.items()]
    spec = engine_of(toy(*VLLM, *options, f"{CFG}.dtype=float16", f"{CFG}.engine_kwargs.block_size=32"))
    assert (own | {"block_size": 32}).items() <= settings.arguments(spec).items()
    assert spec.precision == "fp16"


def test_stops_and_limits_reach_the_samples(toy, tmp_path):
    def sampled(*options):
        options = ["grpo.max_num_steps=1", "generation.max_new_tokens=30", "checkpoint.resume=never", *options]
        result = train(toy("data.val_dataset_name=null", *options))
        return result.metrics[0], read_rows(result.log_dir / "rollouts/step_1.jsonl")

    every = f"[{','.join(map(str, range(40)))}]"
    assert sampled(f"generation.eos_token_id={every}", "generation.ignore_eos=true")[0]["train/response_length"] == 30
    metrics, _ = sampled(f"generation.stop_token_ids={every}", "generation.min_new_tokens=9")
    assert 10 <= metrics["train/response_length"] < 13
    metrics, rows = sampled("generation.stop_strings=['1', '2', '3', '4']", "generation.ignore_eos=true")
    assert metrics["train/logprob_error"] < 1e-5
    assert {row["response"][-1] in "1234" for row in rows if row["stop_reason"] == "stop"} == {True}
    assert not any(set("1234") & set(row["response"][:-1]) for row in rows)


def test_idle_options_of_sampling_get_a_notice(toy, caplog):
    keys = {"generation.length_penalty": 2, "generation.model_name": "other", "generation.endpoint.port": 1}
    keys |= {f"{CFG}.seed": 1, "grpo.reference.cluster.workers_per_node": 1, "grpo.env.cluster.workers_per_node": 1}
    keys |= {"grpo.importance_sampling.max": 3, "generation.cuda_graphs": False}
    train(toy("grpo.max_num_steps=1", *(f"{key}={value}" for key, value in keys.items())))
    named = [message.split()[0] for message in caplog.messages if "has no effect" in message]
    assert sorted(next(key for key in keys if key.startswith(name)) for name in named) == sorted(keys)


def test_in_eval_the_engine_s_model_is_the_policy(stage, tiny_model, caplog):
    config = stage("eval")
    given = [f"generation.model_name={tiny_model()}", f"eval.dataset_name={config.eval.dataset_name}"]
    given += [f"logger.log_dir={config.log_dir}", "generation.max_new_tokens=2", "cluster.gpus_per_node=0"]
    assert evaluate(load_config("eval", None, given))["val/count"] == 5
    assert "generation.model_name" not in caplog.text
    with pytest.raises(UserError, match="are one option"):
        load_config("eval", None, [*given, "policy.model_name=other"])
