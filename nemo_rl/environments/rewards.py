"""All of a run's rewards: which of them score a row, and their weighted sum."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from statistics import mean

import numpy as np

from nemo_rl.config.environment import EnvConfig, RewardPartConfig, Scope
from nemo_rl.data.cache import cached
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Exchange, Score
from nemo_rl.environments.reward_model import RewardModel
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.errors import UserError
from nemo_rl.models.policy.policy import Policy

log = logging.getLogger("nemo_rl")


@dataclass(frozen=True)
class _Part:
    """One of a run's rewards. A lone reward has an empty name."""

    name: str
    options: RewardPartConfig
    scorer: RewardPool | RewardModel

    def weighted(self, score: Score) -> Score:
        """Return a score weighted for the sum, with its unweighted value among the metrics."""
        if not score.applies:
            return score
        has_timed_out = score.metrics.get("reward_timeouts")
        score = replace(score, parts={self.name: None if has_timed_out else score.value})
        if not self.name:
            return score
        prefix = f"reward/{self.name}"
        metrics = {key.replace("reward/", f"{prefix}/", 1): value for key, value in score.metrics.items()}
        return replace(score, metrics=metrics | {prefix: score.value}).times(self.options.weight)


class Rewards:
    """The reward functions and the reward model of a run. Make one with `Rewards.open`."""

    def __init__(self, options: EnvConfig, key: str, parts: list[_Part]) -> None:
        self._options = options
        self._key = key
        self._parts = parts

    @classmethod
    @contextmanager
    def open(cls, options: EnvConfig, key: str, plugins: Sequence[str]) -> Iterator["Rewards"]:
        """Start the rewards of the `env` section at the config's `key`, and stop them after the block."""
        with ExitStack() as stack:
            parts = []
            for name, part_options in options.parts.items():
                scorer: RewardModel | RewardPool
                if part_options.model:
                    model_key = f"{key}.rewards.{name}.reward" if name else f"{key}.reward"
                    scorer = RewardModel(part_options.model, model_key)
                else:
                    scorer = stack.enter_context(RewardPool(part_options, plugins))
                parts.append(_Part(name, part_options, scorer))
            yield cls(options, key, parts)

    @property
    def fingerprint(self) -> str:
        """A hash by which a resumed run notices that a reward has changed."""
        by_name = {part.name: part.scorer.fingerprint for part in self._parts}
        return by_name.get("") or sha256(repr(sorted(by_name.items())).encode()).hexdigest()

    @property
    def has_a_model(self) -> bool:
        return bool(self._options.reward_model)

    def has_functions_of(self, scope: Scope) -> bool:
        return bool(self._functions(scope))

    def check(self, *tables: DiskList[Task]) -> set[str]:
        """Raise UserError unless every row can be scored. Return the names of the metrics that trial calls gave."""
        metrics: set[str] = set()
        for part in self._parts:
            tables_of_part = [self._rows_of(part, tasks) for tasks in tables]
            if not any(map(len, tables_of_part)):
                log.warning("%s.rewards.%s has no effect: no row has its data_source.", self._key, part.name)
            for tasks in tables_of_part:
                for trial in part.scorer.check(tasks):
                    metrics.update(part.weighted(replace(trial, applies=True)).metrics)
        self._require_a_reward_for_each_row(tables)
        return metrics

    def check_rows(self, *tables: DiskList[Task]) -> None:
        """Do the part of `check` that goes through all rows, and so fill the cache. No reward is called."""
        for part in self._parts:
            for tasks in tables:
                part.scorer.check_rows(self._rows_of(part, tasks))
        self._require_a_reward_for_each_row(tables)

    def reads_the_answer(self, name: str) -> bool:
        """Whether the reward of this name is given the row's answer."""
        scorer = self._part(name).scorer
        return isinstance(scorer, RewardPool) and scorer.reads_the_answer

    def applies(self, name: str, task: Task) -> bool:
        """Whether the reward of this name scores the task."""
        return self._applies(self._part(name), task)

    def try_out(self, name: str, task: Task, response: str) -> Score:
        """Return the unweighted score that the function of this name gives to a response that no policy wrote."""
        scorer = self._part(name).scorer
        assert isinstance(scorer, RewardPool)
        return scorer.try_out(self._with_data_source(task), response)

    def refuses_nonsense(self, name: str, task: Task, verdict_keys: Sequence[str]) -> bool:
        """Whether the function of this name gives 0 or less to a response that cannot be right."""
        try:
            score = self.try_out(name, task, "I do not know.")
        except UserError:
            return False
        stated = (score.metrics[f"reward/{key}"] for key in verdict_keys if f"reward/{key}" in score.metrics)
        return next(stated, score.value) <= 0 and not score.metrics["reward_timeouts"]

    async def score(self, exchanges: Sequence[Exchange], scope: Scope) -> list[Score]:
        """Return each response's weighted sum over the functions of this scope. Each function is called once."""

        async def call(part: _Part, pool: RewardPool) -> dict[int, Score]:
            by_index = self._exchanges_of(part, exchanges)
            if not by_index:
                return {}
            given = [exchange._replace(task=self._with_data_source(exchange.task)) for exchange in by_index.values()]
            scores = await pool.score_together(given)
            return dict(zip(by_index, map(part.weighted, scores), strict=True))

        by_part = await asyncio.gather(*(call(part, pool) for part, pool in self._functions(scope)))
        sums = _summed(by_part, len(exchanges))
        unscored = [
            index
            for index, exchange in enumerate(exchanges)
            if not sums[index].parts and not self._is_scored_outside(scope, exchange.task)
        ]
        return _with_neutral_scores(sums, unscored, exchanges) if unscored else sums

    def judge(self, model: Policy, exchanges: Sequence[Exchange]) -> list[Score]:
        """Return the reward model's weighted scores. It takes a whole step, since it may need the engines' devices."""
        part, scorer = next((part, part.scorer) for part in self._parts if isinstance(part.scorer, RewardModel))
        by_index = self._exchanges_of(part, exchanges)
        scores = scorer.score(model, list(by_index.values())) if by_index else []
        return _summed([dict(zip(by_index, map(part.weighted, scores), strict=True))], len(exchanges))

    def _part(self, name: str) -> _Part:
        return next(part for part in self._parts if part.name == name)

    def _functions(self, scope: Scope) -> list[tuple[_Part, RewardPool]]:
        pools = [(part, part.scorer) for part in self._parts if isinstance(part.scorer, RewardPool)]
        return [(part, pool) for part, pool in pools if pool.scope == scope]

    def _is_scored_outside(self, scope: Scope, task: Task) -> bool:
        """Whether anything but the functions of this scope gives the task a reward."""
        others = [part for part in self._parts if isinstance(part.scorer, RewardModel) or part.scorer.scope != scope]
        return self._options.gives_rewards or any(self._applies(part, task) for part in others)

    def _require_a_reward_for_each_row(self, tables: Sequence[DiskList[Task]]) -> None:
        if self._options.gives_rewards or not self._parts or not all(part.options.sources for part in self._parts):
            return
        known = [source for part in self._parts for source in part.options.sources]

        def check(tasks: DiskList[Task]) -> None:
            for task in tasks:
                if self._data_source(task) not in known:
                    raise UserError(
                        f"{self._key}.rewards: none is for {task.location}, whose {self._options.data_source_key} is "
                        f"{self._data_source(task)!r}. They are for: {', '.join(known)}."
                    )

        for tasks in tables:
            cached(tasks, "known-sources", [self._options.data_source_key, known], partial(check, tasks))

    def _data_source(self, task: Task) -> str:
        source = task.row.get(self._options.data_source_key)
        return task.dataset if source is None else str(source)

    def _applies(self, part: _Part, task: Task) -> bool:
        return not part.options.sources or self._data_source(task) in part.options.sources

    def _with_data_source(self, task: Task) -> Task:
        """Return the task with the column that `data_source_key` names as its `data_source`, for a reward to read."""
        if self._options.data_source_key == "data_source":
            return task
        return replace(task, row=task.row | {"data_source": self._data_source(task)})

    def _rows_of(self, part: _Part, tasks: DiskList[Task]) -> DiskList[Task]:
        """Return the tasks that a reward scores, as it is given them."""
        column = self._options.data_source_key
        given = tasks
        if column != "data_source":
            given = cached(tasks, "data-sources", [column], lambda: tasks.map(self._with_data_source))
        if not part.options.sources:
            return given

        def find_rows() -> np.ndarray:
            return np.flatnonzero(np.fromiter((self._applies(part, task) for task in tasks), dtype=bool))

        return given.select(cached(tasks, "scored-rows", [column, part.options.sources], find_rows))

    def _exchanges_of(self, part: _Part, exchanges: Sequence[Exchange]) -> dict[int, Exchange]:
        return {index: exchange for index, exchange in enumerate(exchanges) if self._applies(part, exchange.task)}


def _summed(by_part: Sequence[dict[int, Score]], count: int) -> list[Score]:
    """Add up what each part gave to each of `count` responses. A part has scores only for those that it is for."""
    sums = [Score(0.0, {})] * count
    for scores in by_part:
        for index, score in scores.items():
            sums[index] += score
    return sums


def _with_neutral_scores(scores: list[Score], unscored: list[int], exchanges: Sequence[Exchange]) -> list[Score]:
    """Give each response for which every reward returned None the mean of the other responses to its prompt.

    It then has no advantage, as in TRL. A reward of 0 would put it ahead of responses with negative rewards.
    """
    values = defaultdict(list)
    for score, exchange in zip(scores, exchanges, strict=True):
        if score.parts:
            values[exchange.task.dataset, exchange.task.location].append(score.value)
    scores = list(scores)
    for index in unscored:
        task = exchanges[index].task
        scores[index] = replace(scores[index], value=mean(values[task.dataset, task.location] or [0.0]))
    return scores
