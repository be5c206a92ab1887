"""An imported config has the learning rates that the library's own scheduler gives, and decays the same weights."""

import pytest
import torch
import yaml
from torch.optim import lr_scheduler
from transformers.optimization import get_scheduler

from nemo_rl.runtime.lifecycle.schedule import learning_rate
from tests.support.importing import assert_options, imported, write

PEAK, STEPS = 1e-3, 12
OPTIM = "actor_rollout_ref.actor.optim"
VERL = """python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4 \\
  data.train_files=t.parquet actor_rollout_ref.model.path=m "$@" """
VERL_SFT = 'torchrun -m verl.trainer.fsdp_sft_trainer data.train_files=t.parquet model.path=m "$@"'
SKYRL = 'python -m skyrl.train.entrypoints.main_base data.train_data="[t.parquet]" "$@"'
SKYRL_SFT = 'python -m skyrl.train.main_sft dataset_name=t.jsonl model.path=m "$@"'
SCRIPTS = {"verl": VERL, "verl's SFT": VERL_SFT, "skyrl": SKYRL, "skyrl's SFT": SKYRL_SFT}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_script(name, overrides, release=None):
    release = release or ("verl-0.9.1" if name.startswith("verl") else "skyrl-0.3")
    return imported(write("run.sh", SCRIPTS[name]), f"--from={release}", *overrides.split())


def from_nemo_rl(**policy):
    recipe = {
        "sft": {"max_num_steps": STEPS},
        "policy": {"model_name": "m", "max_total_sequence_length": 64, **policy},
        "data": {"train": {"dataset_name": "squad"}},
    }
    return imported(write("recipe.yaml", yaml.safe_dump(recipe)))


def our_rates(config):
    updates = getattr(config, config.algorithm)
    return [learning_rate(PEAK, updates, step, STEPS) for step in range(1, STEPS + 1)]


def their_rates(make_scheduler, ticks=STEPS, **tick):
    """Every one of these libraries advances its scheduler after an update."""
    optimizer = torch.optim.SGD([torch.zeros(1)], PEAK)
    scheduler = make_scheduler(optimizer)
    rates = []
    for _ in range(ticks):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(**tick)
    return rates


@pytest.mark.parametrize(
    ("script", "overrides", "scheduler", "warmup"),
    [
        ("verl", f"{OPTIM}.lr_warmup_steps=4 {OPTIM}.lr_warmup_steps_ratio=0.5", "constant_with_warmup", 4),
        ("verl", f"{OPTIM}.lr_warmup_steps=4 {OPTIM}.zero_indexed_step=false", "constant_with_warmup", 4),
        ("verl", f"{OPTIM}.lr_warmup_steps_ratio=0.3 {OPTIM}.lr_scheduler_type=cosine", "cosine", 3),
        ("verl", f"{OPTIM}.lr_warmup_steps_ratio=0.05", "constant_with_warmup", 0),
        ("verl", f"model_engine=veomni {OPTIM}.lr_warmup_steps=9 {OPTIM}.lr_warmup_steps_ratio=0.3", "cosine", 3),
        ("verl's SFT", "", "cosine", 1),
        ("verl's SFT", "optim.warmup_steps_ratio=0", "cosine", 0),
        ("skyrl's SFT", "strategy=fsdp optimizer_config.num_warmup_steps=4", "constant_with_warmup", 4),
        *(
            ("skyrl's SFT", f"strategy=fsdp optimizer_config.num_warmup_steps=4 optimizer.scheduler={name}", name, 4)
            for name in ("constant", "linear")
        ),
    ],
)
def test_the_rates_of_verl_and_skyrl(script, overrides, scheduler, warmup):
    """SkyRL calls transformers' schedulers, and verl has copies of them. It rounds a share of the steps down."""
    expected = their_rates(lambda optimizer: get_scheduler(scheduler, optimizer, warmup, STEPS))
    assert our_rates(from_script(script, overrides)) == pytest.approx(expected)


def test_a_step_has_the_rate_of_skyrls_first_update_in_it():
    sizes = "trainer.train_batch_size=64 trainer.policy_mini_batch_size=16"
    config = from_script("skyrl", f"{sizes} trainer.policy.optimizer_config.num_warmup_steps=20")
    expected = their_rates(lambda optimizer: get_scheduler("constant_with_warmup", optimizer, 20), ticks=4 * STEPS)
    assert our_rates(config) == pytest.approx(expected[::4])


@pytest.mark.parametrize(
    ("release", "option", "shares"),
    [
        ("verl-0.5", "min_lr_ratio=0.2", [0.2, 0.4, 0.6, 0.8]),
        ("verl-0.6", "min_lr_ratio=0.2", [0, 0.25, 0.5, 0.75]),
        ("verl-0.9", "zero_indexed_step=false", [0.25, 0.5, 0.75, 1]),
    ],
)
def test_where_the_warm_up_of_verls_cosine_begins(release, option, shares):
    config = from_script("verl", f"{OPTIM}.warmup_style=cosine {OPTIM}.lr_warmup_steps=4 {OPTIM}.{option}", release)
    assert our_rates(config)[:4] == pytest.approx([share * PEAK for share in shares])


@pytest.mark.parametrize(
    "then",
    [
        ("ConstantLR", {"factor": 1.0, "total_iters": 1000}),
        ("CosineAnnealingLR", {"T_max": 20, "eta_min": 1e-4}),
        ("LinearLR", {"start_factor": 1.0, "end_factor": 0.2, "total_iters": 8}),
    ],
)
def test_the_rates_of_nemo_rls_torch_schedulers(then):
    parts = [("LinearLR", {"start_factor": 0.1, "end_factor": 1.0, "total_iters": 4}), then]
    config = from_nemo_rl(
        optimizer={"name": "torch.optim.AdamW", "kwargs": {"lr": PEAK}},
        scheduler=[
            *({"name": f"torch.optim.lr_scheduler.{name}", "kwargs": kwargs} for name, kwargs in parts),
            {"milestones": [4]},
        ],
    )

    def chain(optimizer):
        schedulers = [getattr(lr_scheduler, name)(optimizer, **kwargs) for name, kwargs in parts]
        return lr_scheduler.SequentialLR(optimizer, schedulers, [4])

    assert our_rates(config) == pytest.approx(their_rates(chain))
    assert config.sft.decay_norms_and_biases


@pytest.mark.slow
@pytest.mark.megatron
@pytest.mark.parametrize("style", ["constant", "linear", "cosine"])
def test_the_rates_of_megatrons_scheduler(style):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    def megatrons(optimizer):
        constant_decay = dict(start_wd=0, end_wd=0, wd_incr_steps=1, wd_incr_style="constant")
        return OptimizerParamScheduler(optimizer, 1e-5, PEAK, 1e-4, 4, 20, style, **constant_decay)

    expected = pytest.approx(their_rates(megatrons, increment=1))
    schedule = {"lr_decay_style": style, "lr_warmup_iters": 4, "lr_warmup_init": 1e-5, "lr_decay_iters": 20}
    megatron_cfg = {"enabled": True, "optimizer": {"lr": PEAK, "min_lr": 1e-4}, "scheduler": schedule}
    assert our_rates(from_nemo_rl(megatron_cfg=megatron_cfg)) == expected
    options = f"lr={PEAK} min_lr=1e-4 lr_warmup_init=1e-5 lr_warmup_steps=4 lr_decay_steps=20 lr_decay_style={style}"
    overrides = " ".join(f"{OPTIM}.{option}" for option in options.split())
    assert our_rates(from_script("verl", f"model_engine=megatron {overrides}")) == expected


@pytest.mark.parametrize(
    ("script", "overrides", "expected"),
    [
        ("verl", "", "grpo.decay_norms_and_biases=true"),
        ("verl", "model_engine=megatron", "grpo.decay_norms_and_biases=false"),
        ("verl", f"model_engine=megatron {OPTIM}.weight_decay=0", "grpo.decay_norms_and_biases=true"),
        (
            "verl",
            "model_engine=megatron algorithm.adv_estimator=gae critic.optim.lr_warmup_steps=2",
            "ppo.critic.decay_norms_and_biases=false ppo.critic.warmup_counts_from_zero=true",
        ),
        ("skyrl", "", "grpo.decay_norms_and_biases=true"),
        ("skyrl", "trainer.strategy=megatron", "grpo.decay_norms_and_biases=false"),
        ("skyrl's SFT", "", "sft.decay_norms_and_biases=false"),
    ],
)
def test_only_megatron_keeps_norms_and_biases_from_decay(script, overrides, expected):
    assert_options(from_script(script, overrides), expected)
