"""Loading lm-eval's tasks, running them, and reading their results. `lm_eval_model` answers their requests."""

import importlib.util
import logging
import math
import random
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl.config.evaluation import LmEvalConfig
from nemo_rl.config.masking import mask_record
from nemo_rl.config.suggestions import similar_name
from nemo_rl.data.own_columns import as_json
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.runtime.evaluation.results import Results, RowScores, Terms
from nemo_rl.runtime.evaluation.statistics import standard_error
from nemo_rl.tracking.run_folder import write_lines

log = logging.getLogger("nemo_rl")

_KEY = "eval.lm_eval"
# lm-eval's own defaults, so that tasks shuffle their choices and draw their solved examples as they do there.
_PYTHON_SEED = 0
_OTHER_SEED = 1234


class Benchmarks:
    """The tasks of `eval.lm_eval`, with their data. Making this downloads what the tasks name."""

    def __init__(self, options: LmEvalConfig) -> None:
        if not importlib.util.find_spec("lm_eval"):
            raise UserError(f"{_KEY}.tasks: lm-eval is not installed. {how_to_install('lm-eval')}")
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # in case it was imported before this library
        self._options = options
        random.seed(_PYTHON_SEED)
        np.random.seed(_OTHER_SEED)
        self._loaded = _load(options)
        self._random_states = random.getstate(), np.random.get_state()
        self.tasks: dict[str, Any] = self._loaded["tasks"]
        for name, task in self.tasks.items():
            self._configure(name, task)
        if options.gen_kwargs and not self.generation_kwargs:
            log.warning("%s.gen_kwargs has no effect: none of the tasks samples.", _KEY)

    @property
    def generation_kwargs(self) -> dict[str, dict[str, Any]]:
        """How each task that needs an engine samples."""
        return {
            name: task.get_config("generation_kwargs") or {}
            for name, task in self.tasks.items()
            if task.OUTPUT_TYPE == "generate_until"
        }

    @property
    def documents(self) -> int:
        """The number of documents in all tasks."""
        sizes = [len(task.eval_docs) for task in self.tasks.values()]
        return sum(min(size, self._options.limit or size) for size in sizes)

    def run(self, model: Any) -> dict[str, Any]:
        """Have a model of lm-eval's answer the tasks, and return lm-eval's results."""
        from lm_eval.evaluator import evaluate

        options = self._options
        random.setstate(self._random_states[0])
        np.random.set_state(self._random_states[1])
        try:
            return evaluate(
                lm=model,
                task_dict=self._loaded,
                limit=options.limit,
                bootstrap_iters=0,  # it would fork this process for each core, and the errors follow from the scores
                system_instruction=options.system_instruction,
                apply_chat_template=options.apply_chat_template,
                fewshot_as_multiturn=True,
                confirm_run_unsafe_code=options.confirm_run_unsafe_code,
            )
        except Exception as error:  # a task is a program, and can raise anything
            modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
            if type(model).__module__ in modules:
                raise
            raise UserError(f"{_KEY}: lm-eval has failed on a task: {type(error).__name__}: {error}") from error

    def score(self, found: dict[str, Any], file: Path) -> Results:
        """Save each document's requests, responses and metrics, and return the figures of the tasks and the groups."""
        samples = found["samples"]
        write_lines(file, (mask_record(as_json({"task": name} | own)) for name in samples for own in samples[name]))
        scores = {name: _task_scores(task, samples[name]) for name, task in self.tasks.items()}
        scores |= {name: _group_scores(group, scores) for name, group in self._loaded["groups"].items()}
        results = Results()
        for name, figures in found["results"].items():
            _add_figures(results, name, figures, scores[name])
        results.add({"val/count": self.documents})
        return results

    def _configure(self, name: str, task: Any) -> None:
        """Apply the options to a task as lm-eval's command does, and refuse one that cannot run."""
        options = self._options
        if getattr(task, "UNSAFE_CODE", False) and not options.confirm_run_unsafe_code:
            raise UserError(
                f"{_KEY}.tasks: {name} runs the model's code on this machine, outside any sandbox. "
                f"To allow that, set {_KEY}.confirm_run_unsafe_code=true."
            )
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"{_KEY}.tasks: {name} has images or sound, and only tasks of text can be run")
        if options.gen_kwargs and task.OUTPUT_TYPE == "generate_until":
            task.set_config(key="generation_kwargs", value=dict(options.gen_kwargs), update=True)
        own_shots = task.get_config("num_fewshot")
        if own_shots == 0 and options.num_fewshot:
            log.warning("%s.num_fewshot has no effect on %s, which sets it to 0.", _KEY, name)
        elif options.num_fewshot is not None or own_shots is None:
            task.set_config(key="num_fewshot", value=options.num_fewshot or 0)
        task.set_fewshot_seed(seed=_OTHER_SEED)


def _load(options: LmEvalConfig) -> dict[str, Any]:
    """Return lm-eval's `tasks` and `groups` by their names."""
    from lm_eval.tasks import TaskManager

    folder = Path(options.include_path).expanduser() if options.include_path else None
    if folder and not folder.is_dir():
        raise UserError(f"{_KEY}.include_path: {folder} is not a folder")
    manager = TaskManager(include_path=folder, include_defaults=False)
    if _needs_built_in_tasks(options.tasks, manager):  # listing them reads over ten thousand files
        manager = TaskManager(include_path=folder)
    names: list[str] = []
    for name in options.tasks:
        matches = [name] if Path(name).expanduser().is_file() else manager.match_tasks([name])
        if not matches:
            similar = similar_name(name, manager.all_tasks)
            advice = f"Did you mean {similar}?" if similar else "`lm-eval ls tasks` lists them."
            raise UserError(f"{_KEY}.tasks: lm-eval has no task {name!r}, and there is no such file. {advice}")
        names += matches
    try:
        return manager.load(list(dict.fromkeys(names)))
    except Exception as error:  # a task is a program, which also downloads its data
        raise UserError(f"{_KEY}.tasks: lm-eval cannot load them: {type(error).__name__}: {error}") from error


def _needs_built_in_tasks(names: list[Any], own: Any) -> bool:
    """Whether any of these, or any member of a group among them, is not a task of the user's."""
    for name in names:
        if not isinstance(name, str):  # a group's member with options, which may be one of lm-eval's
            return True
        if name in own.all_groups:
            if _needs_built_in_tasks(own.task_index[name].cfg["task"], own):
                return True
        elif name not in own.all_tasks:
            file = Path(name).expanduser()
            if not file.is_file() or re.search(rb"(?m)^group:", file.read_bytes()):
                return True
    return False


# The scores of a task or a group, by lm-eval's key of each figure, which is `METRIC,FILTER`.
_Scores = dict[str, tuple[list[str], Terms]]


def _task_scores(task: Any, samples: list[dict[str, Any]]) -> _Scores:
    """Return the documents' ids and terms for each of a task's figures that is a sum over them."""
    ids: dict[tuple[str, str], list[str]] = {}
    values: dict[tuple[str, str], list[Any]] = {}
    for sample in samples:
        for metric in sample["metrics"]:
            key = metric, sample["filter"]
            document = f"{task.task_name} {sample['doc_id']} {sample['doc_hash'][:12]}{sample['target_hash'][:4]}"
            ids.setdefault(key, []).append(document)
            values.setdefault(key, []).append(sample[metric])
    aggregations = task.aggregation()
    scores = {}
    for key, own in values.items():
        if terms := _terms(aggregations.get(key[0]), own):
            scores[",".join(key)] = ids[key], terms
    return scores


def _terms(aggregation: Any, values: list[Any]) -> Terms | None:
    """Write one of lm-eval's aggregations as terms. Return None for any other, such as BLEU or F1."""
    from lm_eval.api import metrics

    ones = [1.0] * len(values)
    if aggregation in (metrics.mean, None):
        return Terms([float(value) for value in values], ones)
    if aggregation is metrics.perplexity:
        return Terms([-value for value in values], ones, is_exponential=True)
    if aggregation is metrics.weighted_perplexity:
        return Terms([-logprob for logprob, _ in values], [size for _, size in values], is_exponential=True)
    if aggregation is metrics.bits_per_byte:
        return Terms([-logprob / math.log(2) for logprob, _ in values], [size for _, size in values])
    return None


def _group_scores(group: Any, of_tasks: dict[str, _Scores]) -> _Scores:
    """Return the scores of a group's figures, which are means over its tasks' documents or over its tasks."""
    members = [of_tasks[task.task_name] for task in group.get_all_tasks()]
    scores = {}
    for aggregate in group.aggregate_metric_list or ():
        for key in dict.fromkeys(key for own in members for key in own if key.partition(",")[0] == aggregate.metric):
            ids = []
            totals = []
            weights = []
            for own_ids, terms in (own[key] for own in members if key in own):
                scale = 1 if aggregate.weight_by_size else 1 / len(own_ids)
                ids += own_ids
                totals += [scale * total for total in terms.totals]
                weights += [scale * weight for weight in terms.weights]
            scores[key] = ids, Terms(totals, weights)
    return scores


def _add_figures(results: Results, name: str, figures: dict[str, Any], scores: _Scores) -> None:
    """Add the figures of one task or group, each with its standard error where the scores give one."""
    prefix = f"val/lm_eval/{_as_metric_name(name)}"
    for key, metric, value in _numbers(figures):
        full_name = f"{prefix}/{metric}"
        results.add({full_name: value})
        ids, terms = scores.get(key, ([], None))
        # A group's mean of perplexities, for one, is no sum over documents.
        if terms and math.isclose(terms.value, value, rel_tol=1e-6, abs_tol=1e-9):
            error = {f"{full_name}_stderr": standard_error(terms.influences())} if len(ids) > 1 else {}
            results.add(error, RowScores(ids, {full_name: terms}))
    if "sample_len" in figures:
        results.add({f"{prefix}/count": figures["sample_len"]})


def _numbers(figures: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    """Yield lm-eval's key, our name and the value of each figure."""
    for key, value in figures.items():
        metric, comma, filter_name = key.partition(",")
        if comma and isinstance(value, int | float | np.number):
            parts = [metric] if filter_name == "none" else [metric, filter_name]
            yield key, "/".join(map(_as_metric_name, parts)), float(value)


def _as_metric_name(name: str) -> str:
    """Replace the characters that a tracker may refuse."""
    return re.sub(r"[^\w.@-]", "_", name)
