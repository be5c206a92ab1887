"""A run's rows as they will be trained or prompted, prepared by the run's own code and with no weights loaded."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain

from nemo_rl.algorithms.losses.reference_free import ORPOLoss
from nemo_rl.algorithms.objective import SupervisedObjective
from nemo_rl.config.run import RunConfig
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.display import histogram, marked_text
from nemo_rl.data.hints import HintWriter
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Example, Task
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError
from nemo_rl.runtime.evaluation.inputs import read_prompts, read_replies
from nemo_rl.runtime.plan.first_models import first_models
from nemo_rl.runtime.plan.hints import plan_hints
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.planning import make_objective
from nemo_rl.runtime.plan.sampling import check_length_limits, open_environments, plan_renderer
from nemo_rl.runtime.supervised.examples import Examples
from nemo_rl.runtime.supervised.launch import prepare_examples
from nemo_rl.tracking.console import Console
from nemo_rl.user_code import import_plugins


def preview(config: RunConfig, ranges: Sequence[range], *, validation: bool = False) -> Iterator[str]:
    """Yield the training or the validation rows at these positions, and then the counts and lengths of all."""
    import_plugins(config.plugins)
    with first_models(config, only_looking=True), Console(config.logger).open():
        objective = make_objective(config)
        if isinstance(objective, SupervisedObjective):
            model = plan_model(config)
            training, held_out, _ = prepare_examples(config, model, objective)
            tables = {"Training": training, "Validation": held_out}
            yield from _preview_examples(tables, model.template, _legend(objective), ranges, validation)
        elif config.algorithm != "eval" or config.eval_parts.responses:
            yield from _preview_tasks(config, ranges, validation)
        elif config.eval_parts.loss:
            model = plan_model(config)
            tables = {"Evaluation": read_replies(config, model)}
            yield from _preview_examples(tables, model.template, ["⟦ ⟧ marks what is scored.\n"], ranges, validation)
        else:
            raise UserError("eval.lm_eval.tasks: lm-eval writes its own prompts, so there are no rows to show.")


def _legend(objective: SupervisedObjective) -> list[str]:
    """Return the lines that say which tokens a loss covers."""
    lines = ["⟦ ⟧ marks the token that is scored.\n" if objective.target == "score" else "⟦ ⟧ marks what is trained.\n"]
    if isinstance(objective.loss, ORPOLoss) and objective.loss.orpo_prompt_loss:
        lines.append("ORPO's SFT term also covers the chosen sample's prompt (dpo.orpo_prompt_loss).\n")
    return lines


def _preview_examples(
    tables: dict[str, Examples], template: Template, legend: list[str], ranges: Sequence[range], validation: bool
) -> Iterator[str]:
    """Preview the rows of SFT, DPO, KTO, a reward model or an evaluation's loss. `legend` follows the rows."""
    shown = list(tables.values())[-1 if validation else 0]
    for index in _positions(ranges, len(shown)):
        yield _format_example(shown, index, template)
        if shown.hints:
            yield _format_hint(shown.hints, shown.records[index], template)
    yield from legend
    for name, examples in tables.items():
        lengths = []
        trained = 0
        for sequence in chain.from_iterable(examples.sequences):
            lengths.append(len(sequence.tokens))
            trained += sequence.trained.count(1)
        if lengths:
            counts = f"{_count(len(examples), 'row')} in {_count(len(lengths), 'sample')}"
            yield f"{name}: {counts}, with {sum(lengths):,} tokens, of which the loss covers {trained:,}."
            if examples.mismatch_length:
                yield examples.count_verdicts()
            yield f"Tokens in a sample: {histogram(lengths)}\n"


def _format_example(examples: Examples, index: int, template: Template) -> str:
    record = examples.records[index]
    sequences = examples.sequences[index]
    lines = [f"Row {index + 1} ({record.location})"]
    for side in dict.fromkeys(sequence.side for sequence in sequences):
        samples = [sequence for sequence in sequences if sequence.side == side]
        kind = examples.name_of_side(index, side)
        name = f"{kind}, sample" if kind else "Sample"
        for number, sequence in enumerate(samples, 1):
            lines.append(f"--- {name} {number} of {len(samples)}: {_count(len(sequence.tokens), 'token')}")
            lines.append(marked_text(sequence, template))
    return "\n".join(lines) + "\n"


def _preview_tasks(config: RunConfig, ranges: Sequence[range], validation: bool) -> Iterator[str]:
    """Preview the prompts of RL or of an evaluation."""
    with open_environments(config) as environments:
        model = plan_model(config)
        check_length_limits(config, model.max_seq_len)
        renderer = plan_renderer(config, model)
        titles = ["Evaluation"] if config.algorithm == "eval" else ["Training", "Validation"]
        tables = {
            title: renderer.within_limit(environments.prepare(rows.table), key)
            for title, (key, rows) in zip(titles, read_prompts(config, model.template).items(), strict=True)
        }
    shown = list(tables.values())[-1 if validation else 0]
    hints = plan_hints(config, model)
    for index in _positions(ranges, len(shown)):
        yield _format_task(shown, index, renderer)
        if hints:
            yield _format_hint(hints, shown[index], model.template)
    for name, tasks in tables.items():
        if lengths := renderer.lengths(tasks):
            answered = sum(task.answer is not None for task in tasks)
            yield f"{name}: {_count(len(tasks), 'prompt')}, {answered:,} with an answer."
            yield f"Tokens in a prompt: {histogram(lengths)}\n"


def _format_task(tasks: DiskList[Task], index: int, renderer: PromptRenderer) -> str:
    task = tasks[index]
    prompt = renderer.prompt_of(task)
    answer = "none" if task.answer is None else json.dumps(task.answer, ensure_ascii=False, default=str)
    return (
        f"Row {index + 1} ({task.location})\n--- Prompt: {_count(len(prompt), 'token')}\n"
        f"{renderer.template.decode(prompt)}⟦the sampled response⟧\n--- Answer: {answer}\n"
    )


def _format_hint(hints: HintWriter, record: Task | Example, template: Template) -> str:
    prompt = hints.teacher_prompt(record)
    return f"--- The teacher's prompt: {_count(len(prompt), 'token')}\n{template.decode(prompt)}\n"


def _positions(ranges: Sequence[range], count: int) -> Iterator[int]:
    """Yield the indices that `--rows` asks for, of `count` rows."""
    if not count:
        raise UserError(
            "--validation: this run has no validation rows. Set data.val_fraction or data.val_dataset_name."
        )
    for wanted in ranges:
        if wanted.start >= count:
            raise UserError(f"--rows: there is no row {wanted.start + 1}, only {count}")
        yield from range(wanted.start, min(wanted.stop, count))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
