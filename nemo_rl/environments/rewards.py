"""All of a run's rewards: which of them score a row, and their weighted sum."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256

from nemo_rl.config.environment import EnvConfig, RewardPartConfig, Scope
from nemo_rl.data.table import Table
from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Exchange, Score
from nemo_rl.environments.reward_model import RewardModel
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.errors import UserError
from nemo_rl.models.policy.policy import Policy

log = logging.getLogger("nemo_rl")


@dataclass(frozen=True)
class _Part:
    name: str
    options: RewardPartConfig
    scorer: RewardPool | RewardModel

    def named(self, score: Score) -> Score:
        """Weighted for the sum, and logged as it was."""
        score = replace(score, parts={self.name: None if score.metrics.get("reward_timeouts") else score.value})
        if not self.name:
            return score
        own = f"reward/{self.name}"
        metrics = {key.replace("reward/", f"{own}/", 1): value for key, value in score.metrics.items()}
        return replace(score, metrics=metrics | {own: score.value}).times(self.options.weight)


class Rewards:
    def __init__(self, options: EnvConfig, key: str, parts: list[_Part]) -> None:
        self._options, self._key, self._parts = options, key, parts

    @classmethod
    @contextmanager
    def open(cls, options: EnvConfig, key: str, plugins: Sequence[str]) -> Iterator["Rewards"]:
        """`key` is that of the options' section."""
        with ExitStack() as stack:
            parts = []
            for name, own in options.parts.items():
                where = f"{key}.rewards.{name}.reward" if name else f"{key}.reward"
                scorer = RewardModel(own.model, where) if own.model else stack.enter_context(RewardPool(own, plugins))
                parts.append(_Part(name, own, scorer))
            yield cls(options, key, parts)

    @property
    def fingerprint(self) -> str:
        prints = {part.name: part.scorer.fingerprint for part in self._parts}
        return prints.get("") or sha256(repr(sorted(prints.items())).encode()).hexdigest()

    def check(self, *tables: Table[Task]) -> set[str]:
        """Raise UserError unless every row can be scored. Return the metrics that trial calls gave."""
        metrics: set[str] = set()
        for part in self._parts:
            own = [self._rows_of(part, tasks) for tasks in tables]
            if not any(map(len, own)):
                log.warning("%s.rewards.%s has no effect: no row has its data_source.", self._key, part.name)
            metrics.update(*(part.named(trial).metrics for tasks in own for trial in part.scorer.check(tasks)))
        if not self._options.gives_rewards and self._parts and all(p.options.sources for p in self._parts):
            known = [source for part in self._parts for source in part.options.sources]
            if task := next((t for tasks in tables for t in tasks if self._source(t) not in known), None):
                raise UserError(
                    f"{self._key}.rewards: none is for {task.location}, whose {self._options.data_source_key} is "
                    f"{self._source(task)!r}. They are for: {', '.join(known)}."
                )
        return metrics

    def reads_the_answer(self, name: str) -> bool:
        """Whether the reward of this name is given the row's answer."""
        scorer = self._part(name).scorer
        return isinstance(scorer, RewardPool) and scorer.reads_the_answer

    def refuses_nonsense(self, name: str, task: Task, verdict_keys: Sequence[str]) -> bool:
        """Whether the function of this name gives 0 or less to a response that cannot be right."""
        scorer = self._part(name).scorer
        assert isinstance(scorer, RewardPool)
        try:
            score = scorer.try_out(self._labelled(task), "I do not know.")
        except UserError:
            return False
        stated = (score.metrics[f"reward/{key}"] for key in verdict_keys if f"reward/{key}" in score.metrics)
        return next(stated, score.value) <= 0 and not score.metrics["reward_timeouts"]

    def _part(self, name: str) -> _Part:
        return next(part for part in self._parts if part.name == name)

    @property
    def has_a_model(self) -> bool:
        return bool(self._options.reward_model)

    def has_functions_of(self, scope: Scope) -> bool:
        return bool(self._functions(scope))

    async def score(self, exchanges: Sequence[Exchange], scope: Scope) -> list[Score]:
        """By the functions that take these exchanges in one call."""

        async def call(part: _Part, pool: RewardPool) -> dict[int, Score]:
            own = self._exchanges_of(part, exchanges)
            labelled = [each._replace(task=self._labelled(each.task)) for each in own.values()]
            scores = await pool.score_together(labelled) if own else []
            return dict(zip(own, map(part.named, scores), strict=True))

        return _summed(await asyncio.gather(*(call(*each) for each in self._functions(scope))), len(exchanges))

    def judge(self, model: Policy, exchanges: Sequence[Exchange]) -> list[Score]:
        """By the reward model, all at once, as it may need the engines' devices."""
        part, scorer = next((p, p.scorer) for p in self._parts if isinstance(p.scorer, RewardModel))
        own = self._exchanges_of(part, exchanges)
        scores = scorer.score(model, list(own.values())) if own else []
        return _summed([dict(zip(own, map(part.named, scores), strict=True))], len(exchanges))

    def _functions(self, scope: Scope) -> list[tuple[_Part, RewardPool]]:
        parts = (part for part in self._parts if part.options.reward_scope == scope)
        return [(part, part.scorer) for part in parts if isinstance(part.scorer, RewardPool)]

    def _source(self, task: Task) -> str:
        source = task.row.get(self._options.data_source_key)
        return task.dataset if source is None else str(source)

    def _applies(self, part: _Part, task: Task) -> bool:
        return not part.options.sources or self._source(task) in part.options.sources

    def _labelled(self, task: Task) -> Task:
        """A reward's parameter `data_source` gets the column that `data_source_key` names."""
        is_usual = self._options.data_source_key == "data_source"
        return task if is_usual else replace(task, row=task.row | {"data_source": self._source(task)})

    def _rows_of(self, part: _Part, tasks: Table[Task]) -> Table[Task]:
        if self._options.data_source_key != "data_source":
            tasks = Table(map(self._labelled, tasks))
        if not part.options.sources:
            return tasks
        return tasks.select([index for index, task in enumerate(tasks) if self._applies(part, task)])

    def _exchanges_of(self, part: _Part, exchanges: Sequence[Exchange]) -> dict[int, Exchange]:
        return {index: each for index, each in enumerate(exchanges) if self._applies(part, each.task)}


def _summed(by_part: Sequence[dict[int, Score]], count: int) -> list[Score]:
    return [sum((scores[index] for scores in by_part if index in scores), Score(0.0, {})) for index in range(count)]
