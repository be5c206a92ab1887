"""Which library and release a recipe is taken for, and what SkyRL's keys mean in each."""

from pathlib import Path

import pytest

from tests.support.importing import assert_options, attempt, imported, write

ALGORITHM = "trainer.algorithm"
CORRECTION = f"{ALGORITHM}.off_policy_correction"
SKYRL = 'python -m skyrl.train.entrypoints.main_base data.train_data="[t.parquet]" "$@"'
VERL = """python -m verl.trainer.main_ppo data.train_files=t.parquet actor_rollout_ref.model.path=m \\
  critic.model.path=m "$@"
"""
CONFIG_CLASSES = """
open("ran", "w")

@dataclass
class Optimizer:
    lr: float = 1e-6
    weight_decay: float = 0.3

@dataclass
class Policy:
    optimizer_config: Optimizer = field(default_factory=lambda: Optimizer(lr=7e-6))

@dataclass
class Algorithm:
    policy_loss_type: str = "cispo"
    of_tomorrow: bool = False
    on_tomorrow: bool = True

@dataclass
class Trainer:
    policy: Policy = field(default_factory=Policy)
    algorithm: Algorithm = field(default_factory=Algorithm)
    ckpt_path: str = field(default_factory=lambda: os.path.expanduser("~/ckpts"))

@dataclass
class SkyRLTrainConfig:
    trainer: Trainer = field(default_factory=Trainer)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A repository of its own, so that nothing above it counts."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


def package(folder, version):
    write(f"{folder}/__init__.py", f'open("ran", "w")\n__version__ = "{version}"\n')


def test_a_release_that_matters_is_asked_for(capsys):
    script = write("run.sh", SKYRL)
    assert attempt(script) == attempt(script, "--from", "skyrl") == 2
    error = capsys.readouterr().err
    assert "grpo.kl_coeff" in error and "skyrl-0.1, skyrl-0.2, skyrl-0.3, skyrl-0.4, skyrl-0.5." in error
    assert not Path("imported.yaml").exists()


def test_a_release_that_does_not_matter_is_not():
    stated = ["policy_loss_type=gspo", "loss_reduction=sequence_mean", "grpo_norm_by_std=true", "use_kl_loss=false"]
    config = imported(write("run.sh", SKYRL), *(f"{ALGORITHM}.{setting}" for setting in stated))
    assert_options(config, "grpo.loss.name=gspo grpo.loss.aggregation=sequence_mean")


@pytest.mark.parametrize(
    ("sign", "version", "ours"),
    [
        ("flag", "0.1.0", "grpo.loss.name=ppo_clip grpo.loss.aggregation=sequence_mean grpo.kl_coeff=0"),
        ("flag", "0.2.0", "grpo.kl_coeff=0.001"),
        (
            "checkout",
            "0.3.0",
            "grpo.loss.name=ppo_clip grpo.loss.aggregation=auto grpo.loss.penalty_aggregation=sequence_mean",
        ),
        ("path", "0.4.0", "grpo.loss.name=ppo_clip grpo.advantage.normalize=true"),
        ("pin", "0.5.1", "grpo.loss.name=dppo grpo.loss.aggregation=prompt_mean grpo.advantage.normalize=false"),
        ("environment", "0.12.0", "grpo.loss.name=dppo"),
    ],
)
def test_the_version_decides_the_defaults(sign, version, ours, monkeypatch, capsys):
    if sign == "checkout":
        package("skyrl", version)
    elif sign == "pin":
        write("pyproject.toml", f'dependencies = ["skyrl-gym==9.9", "skyrl[fsdp] == {version}"]')
    elif sign != "flag":
        packages = ".venv/lib/python3.12/site-packages" if sign == "environment" else "elsewhere"
        package(f"{packages}/skyrl", "9.9")
        Path(f"{packages}/skyrl-{version}.dist-info").mkdir()
        monkeypatch.syspath_prepend(Path("elsewhere").absolute())
    flags = ["--from", f"skyrl-{version}"] if sign == "flag" else []
    assert_options(imported(write("examples/mine/run.sh", SKYRL), *flags), ours)
    assert f"a recipe of SkyRL {version}" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_the_recipes_checkout_comes_before_the_working_folders():
    package("skyrl", "0.5.0")
    package("old/skyrl", "0.3.0")
    assert imported(write("old/examples/run.sh", SKYRL)).grpo.loss.name == "ppo_clip"


def test_a_checkouts_own_defaults_win_over_its_number(capsys):
    package("skyrl", "0.3.0")
    write("skyrl/train/config/config.py", CONFIG_CLASSES)
    script = write("run.sh", SKYRL)
    config = imported(script, f"{ALGORITHM}.of_tomorrow=false")
    assert_options(config, "grpo.loss.name=cispo grpo.weight_decay=0.3 grpo.learning_rate=7.0e-6")
    for setting in ("of_tomorrow=true", "on_tomorrow=false"):
        assert attempt(script, f"{ALGORITHM}.{setting}") == 2
        assert "the key is unknown" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_a_copy_that_cannot_run_the_script_does_not_count():
    package("skyrl", "0.5.0")
    script = write("run.sh", SKYRL.replace("skyrl.train", "skyrl_train"))
    assert attempt(script) == 2
    assert_options(imported(script, "--from", "skyrl-0.3"), "grpo.loss.name=ppo_clip cluster.gpus_per_node=4")


def test_verl_has_lost_its_entropy_bonus_and_its_kl_penalty(capsys):
    script = write("run.sh", VERL)
    assert attempt(script) == 2
    assert "verl-0.3, verl-0.9" in capsys.readouterr().err
    newer = "ppo.entropy_coeff=0 ppo.kl_reward.coeff=0 ppo.loss.name=dual_clip"
    assert_options(imported(script, "algorithm.use_kl_in_reward=false"), newer)

    write("verl/__init__.py", "open('ran', 'w')")
    write("verl/version/version", "0.2.0.dev")
    assert_options(imported(script), "ppo.entropy_coeff=0.001 ppo.kl_reward.coeff=0.001 ppo.loss.name=ppo_clip")
    assert_options(imported(script, "actor_rollout_ref.actor.use_kl_loss=true"), "ppo.kl_reward.coeff=0")

    write("verl/version/version", "0.11.0.dev")
    write("verl/trainer/config/_generated_ppo_trainer.yaml", "algorithm: {new: null}\ntrainer: {total_epochs: 7}")
    assert_options(imported(script, "algorithm.new=null"), f"{newer} ppo.max_num_epochs=7")


def test_a_config_of_trl_is_not_taken_for_skyrls():
    text = "model_name_or_path: my/qwen\ndataset_name: d\nmax_length: 256\nseed: 3\npacking: false"
    assert_options(imported(write("config.yaml", text), "--from", "trl-1.20"), "algorithm=sft policy.max_seq_len=256")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            f"{ALGORITHM}.policy_loss_type=rollout_is {ALGORITHM}.eps_clip_high=4",
            "grpo.loss.name=masked_ratio grpo.loss.anchor=sampler grpo.loss.min_ratio=0.8 grpo.loss.max_ratio=5",
        ),
        (
            f"{CORRECTION}.sequence_mask_metric=geometric {CORRECTION}.geo_mask_high=1.05",
            "grpo.rejection.geometric_ratio=[0.99,1.05] grpo.rejection.sequence_ratio=null",
        ),
        (
            f"{CORRECTION}.token_mask_is_threshold_low=0.5 {CORRECTION}.outlier_token_is_threshold_high=9",
            "grpo.rejection.token_ratio=null grpo.rejection.every_token_ratio=[0,9]",
        ),
        (
            f"{ALGORITHM}.policy_loss_type=kl_cov {CORRECTION}.tis_ratio_type=token",
            "grpo.corrects_for_the_sampler=false",
        ),
        (
            f"{ALGORITHM}.use_entropy_loss=true {ALGORITHM}.use_kl_loss=false "
            f"{ALGORITHM}.loss_reduction=seq_mean_token_sum_norm trainer.micro_train_batch_size_per_gpu=4",
            "grpo.entropy_coeff=0.01 grpo.loss.aggregation=constant grpo.loss.penalty_aggregation=token_mean",
        ),
        ("generator.sampling_params.repetition_penalty=1.1", "generation.repetition_penalty=1"),
        (
            "trainer.mtp.enabled=true generator.inference_engine.engine_init_kwargs.quantization=fp8",
            "generation.vllm_cfg.engine_kwargs={}",
        ),
        (
            "entry_point=examples.train.main_on_policy_distill trainer.ref.model.path=big "
            f"{ALGORITHM}.advantage_estimator=no_op {ALGORITHM}.use_kl_in_reward=true {ALGORITHM}.use_kl_loss=false",
            "distill.teacher.model_name=big distill.kl_reward.coeff=0 distill.env.name=single_turn",
        ),
        (
            "entry_point=skyrl.train.main_generate data.val_data=v generator.sampling_params.temperature=0.5",
            "eval.dataset_name=v generation.temperature=0 generation.max_new_tokens=1024",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_skyrls_meanings(theirs, ours):
    assert_options(imported(write("run.sh", SKYRL), *theirs.split(), "--from", "skyrl-0.3"), ours)


def test_brackets_in_a_variables_default():
    defaults = """N=3 ROOT=/d
    : "${SIZE:=$(( 64 * (N + 1) ))}"
    FILES="${FILES:-['$ROOT/v']}"
    """
    script = write("run.sh", f'{defaults}{SKYRL} trainer.train_batch_size=$SIZE data.val_data="$FILES"')
    assert_options(imported(script, "--from=skyrl-0.3"), "grpo.num_prompts_per_step=256 data.val_dataset_name=[/d/v]")


def test_skyrls_sft_takes_the_first_rows_and_mixes_by_shares():
    script = write("run.sh", 'python -m skyrl.train.main_sft strategy=fsdp "$@"')
    assert_options(
        imported(script, "dataset_name=d", "dataset_split=train[:100]"),
        "data.dataset_key=train[:100] data.dataset_cfg.max_samples=null",
    )
    assert_options(imported(script, "train_datasets=[a,b]"), "data.dataset_shares=[1,1]")
    assert_options(imported(script, "train_datasets=[a,b]", "train_dataset_weights=[4,1]"), "data.dataset_shares=[4,1]")
    assert_options(imported(script, "train_datasets=[a,b]", "sampler=sequential"), "data.dataset_shares=null")
