"""The config of the shrunken job: the real one with small models, batches and lengths, and files of its own."""

import re
from pathlib import Path
from typing import Any

from nemo_rl.config.checkpoint import CheckpointConfig
from nemo_rl.config.generation import RESHAPING, GenerationConfig
from nemo_rl.config.logger import LoggerConfig, is_debugging
from nemo_rl.config.profile import ProfileConfig
from nemo_rl.config.recovery import RecoveryConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.config.section import is_custom
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import shapes_of, skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.model_specs import Role
from nemo_rl.runtime.rehearsal.changes import Changes, trained_models
from nemo_rl.runtime.rehearsal.checklist import Checklist
from nemo_rl.runtime.rehearsal.job import Job, Rows
from nemo_rl.runtime.rehearsal.layouts import SmallLayout
from nemo_rl.runtime.rehearsal.random_model import SmallModel
from nemo_rl.runtime.rehearsal.weightless import with_models
from nemo_rl.tracking.trackers import require_clients

LOOP_STEPS = 2  # of the job's own loop. One more follows, in which the rehearsal takes its measurements

_LEARNING_RATE = 1e-3
_NEW_TOKENS = 24
_SUPERVISED_ROWS = 4  # in a step
_SHORTEST_ROW_LIMIT = 64  # several times the shrunken windows
_ROOM_FOR_TURNS = 4096  # tokens


def small_job(
    job: Job,
    rows: Rows,
    models: dict[str, SmallModel],
    layout: SmallLayout,
    *,
    folder: Path,
    on_gpus: bool,
    checklist: Checklist,
) -> RunConfig:
    """Return the config of one shrunken run. `models` has the shrunken models by the keys that name them."""
    changes = Changes(with_models(job.config, {key: model.folder for key, model in models.items()}), checklist)
    changes.set(layout.options(on_gpus=on_gpus))
    _keep_to_itself(changes, folder)
    _fit_options_to_models(changes, job, models)
    _shrink_backends(changes, on_gpus)
    if job.plan.engine:
        _shrink_sampling(changes, job, rows)
        _shrink_engine(changes, job, on_gpus)
    if job.config.algorithm == "eval":
        _shrink_evaluation(changes, rows)
        return changes.config
    _shrink_schedule(changes)
    if job.plan.engine:
        _shrink_rl_step(changes, job, rows)
    else:
        _shrink_supervised_step(changes, job, rows)
    return changes.config


def _keep_to_itself(changes: Changes, folder: Path) -> None:
    """Have the run write only to `folder`, and tell no tracker or visitor of itself."""
    config = changes.config
    real = config.checkpoint
    checkpoint = CheckpointConfig(
        save_freq=1,
        keep_last=None,
        export_final=True,
        save_in_background=real.save_in_background,
        save_best=real.save_best,
        best_metric=real.best_metric,
        best_mode=real.best_mode,
    )
    changes.set(
        {
            "logger": LoggerConfig(log_dir=str(folder), console=is_debugging(), report=False),
            "checkpoint": checkpoint,
            "recovery": RecoveryConfig(max_restarts=0),  # a fault is a finding, and not something to outlast
            "generation.endpoint.host": "127.0.0.1",
            "generation.endpoint.port": 0,
            "generation.vllm_cfg.download_dir": None,
        }
    )
    changes.give_up("profile", ProfileConfig(), "no profile was taken")
    for name in config.logger.trackers:
        changes.checklist.add_gap(f"logger.{name}: no tracker was started.")
    try:
        require_clients(config.logger)
    except UserError as error:  # like a missing engine, it may be installed where the job runs
        changes.checklist.add_gap(str(error))
    if real.url:
        changes.checklist.add_gap("checkpoint.save_dir: nothing was uploaded to it.")
    if real.load_path or real.resume not in ("auto", "never"):
        changes.checklist.add_gap("The checkpoint that the job starts from was not read.")


def _fit_options_to_models(changes: Changes, job: Job, models: dict[str, SmallModel]) -> None:
    """Change the options that refer to the real models' settings, or to their layers by number."""
    changes.set({"policy.precision": "fp32"})
    for role in job.plan.roles:
        recipe = role.spec.recipe
        if role.name in ("reference", "reward"):
            continue
        # The other overrides are in the shrunken model's files.
        attention = {"attn_implementation": recipe.attention} if recipe.attention else {}
        if recipe.attention == "flash_attention_2":
            changes.checklist.add_gap(f"{recipe.section}.hf_config_overrides: FlashAttention 2. SDPA ran in its place.")
            attention = {"attn_implementation": "sdpa"}
        changes.set({f"{recipe.section}.hf_config_overrides": attention})
        if role.spec.optimizer:
            small = models.get(recipe.key, models["policy.model_name"])
            _train_the_same_kinds_of_weight(
                changes, role, skeleton(Recipe(str(small.folder), head=recipe.head).config())
            )


def _train_the_same_kinds_of_weight(changes: Changes, role: Role, small: Any) -> None:
    """Adapt or train a kind of weight in every layer of the small model, if the job does so in any layer."""
    recipe = role.spec.recipe
    section = recipe.section
    if recipe.lora.rank:
        changes.give_up(f"{section}.lora.init_from", None, "a new adapter took its place")
        changes.set({f"{section}.lora.rank": recipe.lora.rank, f"{section}.lora.alpha": recipe.lora.alpha})
        adapted = set(map(_kind_of, Lora(recipe, skeleton(recipe.config())).targets))
        targets = [name for name, _ in small.named_modules() if _kind_of(name) in adapted]
        changes.set({f"{section}.lora.target_modules": targets, f"{section}.lora.exclude_modules": None})
        changes.give_up(f"{section}.lora.dropout", 0.0, "with it, the gradient would not be transformers'")
    elif role.spec.frozen:
        trained = {_kind_of(name) for name in shapes_of(skeleton(recipe.config())) if role.spec.trains(name, None)}
        changes.set({f"{section}.frozen": [name for name in shapes_of(small) if _kind_of(name) not in trained]})


def _kind_of(name: str) -> str:
    """Return the name of a weight or a module without the number of its layer."""
    return re.sub(r"\.\d+\.", ".*.", name, count=1)


def _shrink_backends(changes: Changes, on_gpus: bool) -> None:
    for key, model in trained_models(changes.config).items():
        if model.gradient_checkpointing is None:  # the memory planner may turn it on for the real job
            changes.set({f"{key}.gradient_checkpointing": True})
        if not (on_gpus or model.megatron_cfg.enabled):
            changes.give_up(f"{key}.dtensor_cfg.liger", False, "Liger's kernels need a GPU")
            changes.give_up(f"{key}.dtensor_cfg.compile", False, "a CPU would compile other kernels than a GPU")


def _shrink_sampling(changes: Changes, job: Job, rows: Rows) -> None:
    """Shorten the responses and the episodes, and keep the shorter of the real prompts, whole."""
    config = changes.config
    env = config.env
    real_length = job.plan.max_seq_len
    real_prompt = config.data.max_prompt_length or real_length - (config.generation.max_new_tokens or 1)
    new_tokens = min(config.generation.max_new_tokens or real_length - 1, _NEW_TOKENS)
    if env.is_multi_turn or env.gives_rewards:  # an environment may add to a row's prompt, and answers a response
        prompt = min(real_prompt, rows.longest + _ROOM_FOR_TURNS)
        length = prompt + _ROOM_FOR_TURNS
    else:
        prompt = rows.short
        length = prompt + new_tokens
    if prompt < real_prompt:
        changes.set({"data.overlong_prompts": "drop"})
    changes.set(
        {
            "data.max_prompt_length": prompt,
            "policy.max_seq_len": min(length, real_length),
            "generation.max_new_tokens": new_tokens,
            f"{config.algorithm}.env.num_workers": 1,
        }
    )
    changes.at_most(f"{config.algorithm}.env.max_turns", 2)
    changes.at_most("generation.min_new_tokens", min(2, new_tokens))
    for name in RESHAPING:
        default = GenerationConfig.model_fields[name].default
        changes.give_up(f"generation.{name}", default, "with it, the engine's log-probs would not be the trainer's")
    if env.is_multi_turn:
        changes.checklist.add_gap("Tool calls and long episodes: a random model writes no call, in at most 2 turns.")


def _shrink_engine(changes: Changes, job: Job, on_gpus: bool) -> None:
    assert job.plan.engine
    backend = job.plan.engine.backend
    if not is_custom(changes.config.generation.backend):
        changes.set({"generation.backend": backend})
    changes.set({"generation.max_num_seqs": 8, "generation.sync_bucket_mib": 0.125})  # so that a sync has several
    if backend != "vllm":
        return
    key = "generation.vllm_cfg"
    changes.give_up(f"{key}.engine_kwargs", {}, "their names were checked, but they were not passed to vLLM")
    changes.set({f"{key}.dtype": "auto", f"{key}.max_model_len": None, f"{key}.max_num_batched_tokens": None})
    if not on_gpus:
        changes.set({f"{key}.{name}": value for name, value in vllm_settings.OPTIONS.items()})


def _shrink_evaluation(changes: Changes, rows: Rows) -> None:
    config = changes.config
    if not rows.are_compared:
        changes.at_most("eval.num_tests_per_prompt", 2)
    changes.give_up("eval.lm_eval.tasks", [], "they were not run")
    changes.give_up("eval.metrics", [name for name in config.eval.metrics if name != "loss"], "no loss was measured")
    changes.set(
        {
            "eval.pass_k": None,
            "eval.max_samples": min(config.eval.max_samples or 4, 4),
            # Greedy decoding has no log-probs to compare.
            "generation.temperature": config.generation.temperature or 1.0,
        }
    )


def _shrink_schedule(changes: Changes) -> None:
    section = changes.config.algorithm
    changes.set(
        {
            f"{section}.max_num_steps": LOOP_STEPS + 1,
            f"{section}.max_num_epochs": None,
            f"{section}.learning_rate": _LEARNING_RATE,
            f"{section}.warmup_counts_from_zero": False,
            f"{section}.gradient_accumulation_steps": None,
            f"{section}.val_at_start": False,
            f"{section}.val_period": None,
            f"{section}.val_batches": 1,
            "data.drop_last": False,
        }
    )
    changes.at_most(f"{section}.warmup_steps", 1)


def _shrink_updates(changes: Changes, section: str, model_section: str, size: int, tokens: int) -> None:
    """Give a model updates of `size` samples, in several micro-batches of the kind that the job has."""
    changes.set({f"{section}.global_batch_size": size})
    changes.at_most(f"{section}.micro_batch_size", 1)
    changes.give_up(f"{section}.optimizer", "adamw", "AdamW ran in its place, because its state shows the gradient")
    changes.set({f"{model_section}.max_tokens_per_micro_batch": tokens})


def _shrink_supervised_step(changes: Changes, job: Job, rows: Rows) -> None:
    length = min(max(rows.short, _SHORTEST_ROW_LIMIT), job.plan.sample_length)
    changes.set({"data.tokenization.max_length": length})
    _shrink_updates(changes, job.config.algorithm, "policy", _SUPERVISED_ROWS, tokens=2 * length)


def _shrink_rl_step(changes: Changes, job: Job, rows: Rows) -> None:
    section = job.config.algorithm
    real = job.config.rl
    group = real.num_generations_per_prompt
    if not rows.are_compared:
        group = min(group, 3)
        changes.at_most(f"{section}.val_generation.num_generations_per_prompt", 2)
    prompts = 2 if group > 1 else 4
    samples = prompts * group
    new_tokens = changes.config.generation.max_new_tokens or _NEW_TOKENS
    tokens = (changes.config.policy.max_seq_len or 0) + new_tokens

    def update_size(real_size: int | None) -> int:
        """Return the size of one update in a step, or of two if the job has several."""
        return samples if real_size in (None, real.samples_per_step) else samples // 2

    changes.set({f"{section}.num_prompts_per_step": prompts, f"{section}.num_generations_per_prompt": group})
    _shrink_updates(changes, section, "policy", update_size(job.plan.update_size), tokens)
    changes.at_most(f"{section}.num_epochs_per_step", 2)
    changes.at_most(f"{section}.max_staleness", 1)
    changes.at_most(f"{section}.val_generation.max_new_tokens", new_tokens)
    if real.reference.refresh:
        changes.set({f"{section}.reference.refresh": 1})
    if section == "ppo":
        _shrink_updates(
            changes, "ppo.critic", "ppo.critic", update_size(job.config.ppo.critic.global_batch_size), tokens
        )
        changes.set({"ppo.value_learning_rate": _LEARNING_RATE})
        changes.at_most("ppo.critic.num_epochs_per_step", 2)
        changes.at_most("ppo.critic.warmup_steps", 1)
        changes.at_most("ppo.critic_warmup", 1)

    # A random model's responses all earn the same. A penalty on their length gives it something to learn.
    if real.env.has_a_reward:
        changes.give_up(f"{section}.shaping.overlong_counts_prompt", False, "the short samples would earn no penalty")
        changes.set({f"{section}.shaping.overlong_buffer": new_tokens})
    changes.give_up(f"{section}.dynamic_sampling.mode", "none", "it would drop all of a random model's groups")
