"""The checks of the real job at its real size: its plan, and its data under its own limits. They need no weights."""

from dataclasses import dataclass
from itertools import chain

from nemo_rl.algorithms.objective import SupervisedObjective
from nemo_rl.config.run import RunConfig
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.encoding import TokenSequence
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Task
from nemo_rl.errors import UserError
from nemo_rl.runtime.evaluation.inputs import read_rows
from nemo_rl.runtime.plan.hints import check_hints_of_examples, check_hints_of_tasks, plan_hints
from nemo_rl.runtime.plan.model import ModelPlan, plan_model
from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan
from nemo_rl.runtime.plan.run_plan import RunPlan
from nemo_rl.runtime.plan.sampling import open_environments, plan_sampling, require_below
from nemo_rl.runtime.rehearsal.changes import with_options
from nemo_rl.runtime.rehearsal.checklist import Checklist
from nemo_rl.runtime.rehearsal.substitutes import check_vllm_arguments, with_substitutes
from nemo_rl.runtime.supervised.launch import prepare_examples

ROWS_READ = 512  # of each source
_LEAST_VAL_FRACTION = 0.05  # a smaller fraction of so few rows might be none
_ROWS_KEPT = 24  # the shrunken job's limit on the length leaves about so many
_TRAINED_TOKENS = 32  # of a supervised row that is truncated


@dataclass(frozen=True)
class Job:
    """A job that a launch would accept. Its models have no weights, and only the first rows of its data are read."""

    config: RunConfig
    model: ModelPlan
    plan: RunPlan


@dataclass(frozen=True)
class Rows:
    """What the shrunken job needs to know of the rows.

    Attributes:
        summary: How many there are, for the checklist.
        short: A limit on the tokens of a prompt, or of a supervised row, that leaves enough of them.
        longest: The tokens of the longest.
        tasks: The training and the validation prompts, if the job samples.
        are_compared: Whether a harness scores a group's episodes against each other, so that no group can shrink.
    """

    summary: str
    short: int
    longest: int
    tasks: tuple[DiskList[Task], ...] = ()
    are_compared: bool = False


def plan_job(config: RunConfig, checklist: Checklist) -> Job:
    """Plan the job as `nemo-rl plan` does, and then make a launch's further checks. Its models must be weightless."""
    if config.algorithm == "eval" and (config.only_generates or not config.eval_parts.responses):
        raise UserError("Only an evaluation that samples and scores responses to your rows can be rehearsed.")
    # A job that does not say how many GPUs it has takes those of its nodes, even if this machine has none.
    on_its_cluster = make_plan(config, ModelConfigs(with_gpus=True)).shapes["policy"].options
    config = with_options(with_substitutes(config, checklist), {"cluster": on_its_cluster} | _fewer_rows(config))
    model = plan_model(config)
    plan = make_plan(config, model)
    if plan.engine and config.algorithm != "eval":
        limit = config.rl.val_generation.max_new_tokens
        require_below(f"{config.algorithm}.val_generation.max_new_tokens", limit, plan.max_seq_len)
    if plan.engine and plan.engine.backend == "vllm" and config.generation.vllm_cfg.engine_kwargs:
        check_vllm_arguments(list(config.generation.vllm_cfg.engine_kwargs))
    return Job(config, model, plan)


def _fewer_rows(config: RunConfig) -> dict[str, object]:
    data = config.data
    options: dict[str, object] = {"data.read_limit": min(data.read_limit or ROWS_READ, ROWS_READ)}
    if isinstance(data.val_fraction, list):
        options["data.val_fraction"] = [max(share, _LEAST_VAL_FRACTION) if share else 0 for share in data.val_fraction]
    elif data.val_fraction:
        share = data.val_fraction if data.val_fraction < 1 else 0  # a number of rows may be more than are read
        options["data.val_fraction"] = max(share, _LEAST_VAL_FRACTION)
    return options


def read_data(job: Job) -> Rows:
    """Read and render the rows as the job would, under its real limits."""
    if isinstance(job.plan.objective, SupervisedObjective):
        return _read_examples(job, job.plan.objective)
    return _read_tasks(job)


def _read_examples(job: Job, objective: SupervisedObjective) -> Rows:
    training, validation, _ = prepare_examples(job.config, job.model, objective)
    if training.hints:
        for examples in (training, validation):
            check_hints_of_examples(training.hints, job.plan, examples.records, examples.sequences)
    is_truncated = job.config.data.tokenization.truncation_side == "right" and objective.target != "score"

    def tokens_needed(row: list[TokenSequence]) -> int:
        """Return the lowest limit under which the row still has something to train on."""
        whole = max(len(sequence.tokens) for sequence in row)
        if not is_truncated:
            return whole
        return min(whole, max(sequence.trained.find(1) for sequence in row) + _TRAINED_TOKENS)

    short = _limit_that_leaves_enough(
        [tokens_needed(row) for row in training.sequences], [tokens_needed(row) for row in validation.sequences]
    )
    longest = max(len(sequence.tokens) for row in training.sequences for sequence in row)
    summary = (
        f"{len(training)} training and {len(validation)} validation rows are usable. The longest has {longest:,} of "
        f"at most {job.plan.sample_length:,} tokens."
    )
    return Rows(summary, short, longest)


def _read_tasks(job: Job) -> Rows:
    config = job.config
    template = job.model.template
    with open_environments(config) as environments:
        sampling = plan_sampling(config, job.model, environments)
        if config.algorithm == "eval":
            tasks = sampling.playable(read_rows(config, template).table, "the evaluation data")
            val_tasks = tasks.select([])
        else:
            training, validation = Loader(config.data, config.data_seed, RowParser.task, template).load()
            tasks = sampling.playable(training.table, "data.dataset_name")
            val_tasks = sampling.playable(validation.table, "the validation data")
        are_compared = environments.cohort_size(chain(tasks, val_tasks)) > 1
    _require_distinct_prompts(tasks, sampling.renderer)
    if hints := plan_hints(config, job.model):
        for own in (tasks, val_tasks):
            check_hints_of_tasks(hints, job.plan, own, sampling.renderer)
    lengths = sampling.renderer.lengths(tasks)
    val_lengths = sampling.renderer.lengths(val_tasks)
    longest = max(lengths + val_lengths)
    summary = f"{len(tasks) + len(val_tasks)} prompts are usable. The longest has {longest:,} tokens."
    return Rows(summary, _limit_that_leaves_enough(lengths, val_lengths), longest, (tasks, val_tasks), are_compared)


def _require_distinct_prompts(tasks: DiskList[Task], renderer: PromptRenderer) -> None:
    """Refuse a template that leaves the question out. A run would go on, and sample answers to nothing."""
    questions = {task.question for task in tasks}
    prompts = {renderer.prompt_of(task) for task in tasks}
    if len(questions) > 1 and len(prompts) == 1:
        text = renderer.template.decode(prompts.pop())
        raise UserError(
            f"policy.chat_template: it writes the same prompt for {len(questions)} questions: {text!r:.200}"
        )


def _limit_that_leaves_enough(training: list[int], validation: list[int]) -> int:
    """Return a length that a few training rows and at least one validation row stay within."""
    shortest = sorted(training)[:_ROWS_KEPT]
    return max(shortest[-1], min(validation, default=0))
