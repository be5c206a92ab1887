"""A rehearsal from start to end: check the real job, shrink it, and run the shrunken copy in each of its layouts."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.gpu_check import gpu_problem
from nemo_rl.distributed.slurm_job import FOLDER_VARIABLE
from nemo_rl.models.families import family_of
from nemo_rl.runtime.rehearsal.changes import with_options
from nemo_rl.runtime.rehearsal.checklist import Abandoned, Checklist
from nemo_rl.runtime.rehearsal.evaluation import rehearse_evaluation
from nemo_rl.runtime.rehearsal.job import Job, Rows, plan_job, read_data
from nemo_rl.runtime.rehearsal.layouts import SmallLayout, plan_layouts, room_for_processes
from nemo_rl.runtime.rehearsal.processes import shrunken_processes
from nemo_rl.runtime.rehearsal.random_model import Ending, SmallModel, write_small_model
from nemo_rl.runtime.rehearsal.reward_trial import try_rewards
from nemo_rl.runtime.rehearsal.small_job import small_job
from nemo_rl.runtime.rehearsal.training import rehearse_training
from nemo_rl.runtime.rehearsal.weightless import without_weights
from nemo_rl.runtime.train import LOOPS, Loop
from nemo_rl.seeds import derive_seed
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.run_folder import RunFolder
from nemo_rl.user_code import import_plugins


def rehearse(config: RunConfig, loop: Loop | None, say: Callable[[str], None]) -> Checklist:
    """Rehearse a job on this machine, and return what was found. `say` is told of each stage as it begins."""
    checklist = Checklist()
    with tempfile.TemporaryDirectory(prefix="nemo_rl_rehearsal_") as scratch, _apart_from_any_cluster():
        try:
            _rehearse(config, loop, Path(scratch).resolve(), checklist, say)
        except Abandoned:
            _note_what_was_skipped(checklist)
    return checklist


def _rehearse(
    config: RunConfig, loop: Loop | None, scratch: Path, checklist: Checklist, say: Callable[[str], None]
) -> None:
    say("Checking the job at its real size")
    with Console(config.logger).open():  # it shows the notices that a launch would, and is given no file
        job, rows = _check_real_job(config, scratch, checklist)

    layouts, gaps = plan_layouts(job.plan, room_for_processes())
    # All runs are on one kind of device, because Megatron's plugin for CPUs changes this process for good.
    on_gpus = all(_fits_the_gpus(job, layout) for layout in layouts)
    with checklist.required("models"):
        ranks = max(layout.head_ranks for layout in layouts)
        models = _write_models(job, scratch / "small", ranks, on_gpus, checklist)
    for gap in gaps:
        checklist.add_gap(gap)

    with checklist.required("steps"), shrunken_processes(job, layouts, on_gpus=on_gpus):
        for number, layout in enumerate(layouts, 1):
            workers = sum(layout.workers.values())
            say(f"Run {number} of {len(layouts)}, on {workers} x {'cuda' if on_gpus else 'cpu'}: {layout}")
            label = f" (run {number})" if len(layouts) > 1 else ""
            folder = scratch / f"run_{number}" / "run"
            with checklist.required("models"):
                small = small_job(job, rows, models, layout, folder=folder, on_gpus=on_gpus, checklist=checklist)
            try:
                if config.algorithm == "eval":
                    rehearse_evaluation(small, models["policy.model_name"], checklist, label)
                else:
                    rehearse_training(small, loop or LOOPS[config.algorithm], models, checklist, label)
            except Abandoned:  # a failure in one layout says nothing of the others
                _note_what_was_skipped(checklist)
            shutil.rmtree(folder.parent, ignore_errors=True)

    if job.plan.shapes["policy"].gpus_per_node and not on_gpus:
        checklist.add_gap("The GPUs: their kernels, NCCL, CUDA graphs and offloading. `nemo-rl doctor` checks a node.")
    checklist.add_gap("The real weights, half precision, several nodes, and memory (see `nemo-rl plan --gpu`).")


def _note_what_was_skipped(checklist: Checklist) -> None:
    checklist.add_gap(f"The checks that follow `{checklist.failed[-1].check}`, which failed.")


def _check_real_job(config: RunConfig, scratch: Path, checklist: Checklist) -> tuple[Job, Rows]:
    with checklist.required("plan"):
        import_plugins(config.plugins)
        RunFolder(config.log_dir).require_free_or_ours()
        weightless = without_weights(config, scratch / "real", checklist)
        job = plan_job(with_options(weightless, {"data.cache_dir": str(scratch / "cache")}), checklist)
    devices = ", ".join(f"{shape} for the {role}" for role, shape in job.plan.shapes.items())
    checklist.add_pass("plan", f"a launch would accept the job at its real size, with {devices}.")

    with checklist.required("data and chat template"):
        rows = read_data(job)
    checklist.add_pass("data and chat template", rows.summary)
    checklist.add_gap(f"Rows after the first {job.config.data.read_limit} of a source. `nemo-rl data` reads them all.")

    if config.generates:
        with checklist.required("reward"):
            finding = try_rewards(job, rows, checklist)
        if finding:
            checklist.add_pass("reward", finding)
    return job, rows


def _write_models(job: Job, folder: Path, ranks: int, on_gpus: bool, checklist: Checklist) -> dict[str, SmallModel]:
    """Write a shrunken model for each role that has one of its own, and return them by the keys that name them."""
    policy = job.plan.roles[0].spec.recipe
    models = {}
    summaries = []
    for role in job.plan.roles:
        recipe = role.spec.recipe
        starts_as_the_policy = recipe.name == policy.name and recipe.overrides == policy.overrides
        if role.name != "policy" and starts_as_the_policy:
            continue
        models[recipe.key] = write_small_model(
            recipe,
            folder / role.name,
            ranks=ranks,
            on_gpus=on_gpus,
            seed=derive_seed(job.config.seed, "rehearsal", role.name),
            ending=_ending(job) if role.name == "policy" else None,
            checklist=checklist,
        )
        summaries.append(f"the {role.name} is a random {models[recipe.key].summary}")
    checklist.add_pass("models", f"{'; '.join(summaries)}.")
    return models


def _ending(job: Job) -> Ending | None:
    """Return how the policy's responses can end, if the job samples. A new token has no row to give weights to."""
    if not job.plan.engine:
        return None
    model = job.model
    rows = model.config.get_text_config().vocab_size
    tokens = [token for token in model.generation_config.eos_token_id if token < rows]
    tokens = [token for token in tokens if token not in model.recipe.new_tokens]
    if not tokens:
        return None
    token = next((token for token in tokens if token == model.template.stop_token), tokens[0])
    return Ending(token, job.config.generation.temperature or 1.0)


def _fits_the_gpus(job: Job, layout: SmallLayout) -> bool:
    """Return whether the job is for GPUs, and this machine has a working one for each of the layout's workers."""
    if not job.plan.shapes["policy"].gpus_per_node:
        return False
    engine = job.plan.engine
    if engine and engine.backend == "vllm" and family_of(job.model.config).recurrent_layer:
        return False  # some of vLLM's GPU kernels for recurrences take only half precision
    return sum(layout.workers.values()) <= torch.cuda.device_count() and not gpu_problem()


@contextmanager
def _apart_from_any_cluster() -> Iterator[None]:
    """Hide the Ray cluster and the Slurm job that this process may be in, so that the runs start a Ray of their own."""
    with patch.dict(os.environ):
        for name in ("RAY_ADDRESS", FOLDER_VARIABLE, "SLURM_JOB_ID"):
            os.environ.pop(name, None)
        yield
