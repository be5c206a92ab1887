"""What is said about a layout before any worker starts."""

import pytest

from nemo_rl import UserError, train
from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.lifecycle.schedule import learning_rate
from nemo_rl.runtime.plan.model_specs import model_specs
from nemo_rl.runtime.plan.notices import run_facts, warn_of_unused_options

D, M = "policy.dtensor_cfg", "policy.megatron_cfg"
ON = f"{M}.enabled=true"


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.setattr("nemo_rl.distributed.ray_runtime.connect", lambda shapes: pytest.fail("workers were started"))


@pytest.mark.parametrize(
    ("family", "workers", "options", "message"),
    [
        ("llama", 8, [f"{D}.tensor_parallel_size=8"], f"4 attention heads do not.*{D}.tensor_parallel_size=4$"),
        ("llama", 4, [ON, f"{M}.tensor_model_parallel_size=4"], "2 key-value heads do not divide by 4.*size=2$"),
        ("qwen3_next", 4, [f"{D}.tensor_parallel_size=4"], "heads in its recurrent layers do not divide by 4"),
        ("llama", 4, [f"{D}.tensor_parallel_size=3"], f"takes 3 workers.*{D}.tensor_parallel_size=4$"),
        ("llama", 1, [f"{D}.context_parallel_size=2"], f"takes 2 workers.*{D}.context_parallel_size=1$"),
        ("llama", 4, [f"{D}.pipeline_parallel_size=4"], f"2 layers do not fill 4.*{D}.pipeline_parallel_size=2$"),
        ("llama", 2, [f"{D}.pipeline_parallel_size=2", f"{D}.layers_per_stage=[1,2]"], r"as in \[1, 1\]"),
        ("llama", 3, [f"{D}.context_parallel_size=3", f"{D}.context_parallel_method=ulysses"], "unlike ring"),
        ("llama", 4, [f"{D}.fsdp_size=3"], "fsdp_size: 3 does not divide 4 workers. The nearest that does is 4"),
        ("llama", 4, [f"{D}.reshard_after_forward=3"], "reshard_after_forward.*divisor of the 4"),
        ("llama", 4, [f"{D}.tensor_parallel_size=2", f"{D}.data_parallel_size=4"], "Set it to 2 or null"),
        ("gpt2", 2, [f"{D}.tensor_parallel_size=2"], "gpt2 model cannot be split by head"),
        ("gpt2", 2, [f"{D}.pipeline_parallel_size=2"], "gpt2 model cannot be cut into stages"),
        ("gpt2", 1, [f"{D}.liger=true"], "liger: this is for Llama"),
        ("qwen3_next", 4, [f"{D}.context_parallel_size=4"], r"heads in the recurrent layers \(2\) must be a multiple"),
        ("mamba", 2, [f"{D}.context_parallel_size=2"], "needs packed samples"),
        ("llama", 1, [ON, f"{D}.enabled=true"], "are both true"),
        ("llama", 1, [f"{D}.enabled=false"], "are both false"),
        ("gpt2", 1, [ON], "Megatron trains Llama, Mistral, .* models, not gpt2. The DTensor backend"),
        ("llama", 2, [ON, f"{M}.expert_model_parallel_size=2"], f"no experts.*{M}.expert_model_parallel_size=1$"),
        ("qwen3_moe", 3, [ON, f"{M}.expert_model_parallel_size=3"], "4 experts do not divide by 3"),
        ("qwen3_moe", 2, [ON, f"{M}.expert_model_parallel_size=4"], f"{M}.expert_model_parallel_size=2$"),
        (
            "qwen3_moe",
            2,
            [ON, f"{M}.tensor_model_parallel_size=2", f"{M}.sequence_parallel=false"],
            "need sequence_par",
        ),
        ("llama", 1, [ON, f"{M}.transformer_config_kwargs.recompute_granularty=full"], "mean recompute_granularity"),
        ("llama", 1, [ON, f"{M}.transformer_config_kwargs.hidden_size=8"], "hidden_size: this cannot be set"),
        pytest.param("llama", 1, [ON], "needs GPUs", marks=pytest.mark.megatron),
        ("llama", 1, ["policy.hf_config_overrides.rope_thetta=5"], "did you mean rope_theta"),
        ("llama", 1, ["policy.hf_config_overrides.intermediate_size=32"], "no weights that fit"),
        ("llama", 1, ["policy.hf_config_overrides.rms_norm_eps=small"], "hf_config_overrides.rms_norm_eps"),
        ("llama", 1, ["policy.hf_config_overrides.rope_scaling={rope_type: yarm}"], "rope_type is one of"),
        ("llama", 1, ["policy.hf_config_overrides.rope_scaling={rope_type: linear}"], "rope_scaling.*factor"),
        ("llama", 1, ["policy.hf_config_overrides.attn_implementation=fast"], "attn_implementation"),
        ("llama", 1, ["policy.hf_config_overrides.attention_dropout=0.1"], "always off"),
        ("llama", 1, ["policy.hf_config_overrides.num_hidden_layers=1"], "would lose its model.layers.1"),
        ("qwen2", 1, ["policy.hf_config_overrides.num_hidden_layers=1"], "(?s)hf_config_overrides.*num_hidden_layers"),
        ("qwen2", 1, ["policy.hf_config_overrides.tie_word_embeddings=true"], "would lose its lm_head"),
        ("qwen2", 1, ["policy.hf_config_overrides.sliding_window=4"], "no layer would have a window"),
        ("llama", 8, [f"{D}.tensor_parallel_size=2", f"{D}.reshard_after_forward=2"], "give true or false"),
        ("llama", 4, [f"{D}.pipeline_parallel_size=3", f"{D}.layers_per_stage=[1,1,1]"], "layers_per_stage=null$"),
        ("llama", 1, ["plugins=[no_such_module]"], "plugins: importing no_such_module failed"),
    ],
)
def test_refusals(stage, tiny_model, family, workers, options, message):
    with pytest.raises(UserError, match=message):
        train(stage("sft", f"policy.model_name={tiny_model(family)}", f"cluster.workers_per_node={workers}", *options))


def test_a_critic_has_the_policy_s_layout_unless_that_does_not_fit(stage, tiny_model):
    options = [
        "cluster.workers_per_node=2",
        f"{D}.tensor_parallel_size=2",
        f"ppo.critic.model_name={tiny_model('gpt2')}",
    ]
    with pytest.raises(UserError, match="layout does not fit the critic"):
        train(stage("ppo", *options))
    with pytest.raises(UserError, match=r"ppo\.critic\.dtensor_cfg\.pipeline_parallel_size=1"):
        train(stage("ppo", *options, "ppo.critic.dtensor_cfg.pipeline_parallel_size=2"))


@pytest.mark.parametrize(
    ("family", "options", "follows"),
    [
        ("qwen3", [ON, f"{M}.tensor_model_parallel_size=2"], True),
        ("qwen3", [f"{D}.pipeline_parallel_size=2"], True),
        ("gpt2", [ON], False),
        ("qwen3", [ON, f"{M}.expert_model_parallel_size=2"], False),
        ("gpt2", [f"{D}.liger=true"], False),
    ],
)
def test_a_reward_model_has_the_policy_s_layout_if_that_fits(stage, tiny_model, family, options, follows):
    config = stage("grpo", "cluster.workers_per_node=2", *options)
    shape = ClusterShape.from_config(config.cluster)
    recipes = {"reward": Recipe(tiny_model(family), "grpo.env.reward", head="scalar")}
    layout = model_specs(config, {"policy": shape}, recipes, None)["reward"].spec.layout
    assert layout == (config.policy.layout if follows else DTensorConfig())
    on_its_own = model_specs(config, {"policy": shape, "reward": shape}, recipes, None)["reward"].spec.layout
    assert on_its_own == DTensorConfig()


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ([f"{M}.tensor_model_parallel_size=2"], f"{M}.tensor_model_parallel_size"),
        ([ON, f"{D}.enabled=false", f"{D}.compile=true"], f"{D}.compile"),
        ([f"{D}.sequence_parallel=true"], f"{D}.sequence_parallel"),
        ([f"{D}.context_parallel_method=ring"], f"{D}.context_parallel_method"),
        ([f"{D}.reshard_after_forward=false"], f"{D}.reshard_after_forward"),
        (["policy.offload.optimizer=true"], "policy.offload"),
        (["sft.lr_total_steps=9"], "sft.lr_total_steps"),
    ],
)
def test_notices(stage, caplog, options, key):
    config = stage("sft", *options)
    warn_of_unused_options(config, run_facts(config, {"policy": ClusterShape.from_config(config.cluster)}))
    assert [message.split()[0] for message in caplog.messages] == [key]


def test_megatron_s_optimizer_and_scheduler_are_the_algorithm_s(stage):
    spelt = [
        f"{M}.optimizer={{type: adamw, weight_decay: 0.5}}",
        f"{M}.scheduler={{type: linear, warmup_steps: 1, total_steps: 5}}",
    ]
    options = stage("sft", *spelt).sft
    rates = [learning_rate(1.0, options, step, 100) for step in range(1, 8)]
    assert (options.weight_decay, rates) == (0.5, [1, 1, 0.75, 0.5, 0.25, 0.25, 0.25])
    assert stage("dpo", f"{M}.optimizer.lr=1e-3").dpo.learning_rate == 1e-3
    with pytest.raises(UserError, match="are one option"):
        stage("sft", f"{M}.optimizer.lr=0.5")
