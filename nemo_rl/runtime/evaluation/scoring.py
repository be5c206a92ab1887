"""The metrics of an evaluation, for each response and over all of them."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from statistics import fmean
from typing import NamedTuple

from nemo_rl.config.environment import RewardConfig
from nemo_rl.config.evaluation import EvalConfig
from nemo_rl.data.task import Task
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.environments import text_match
from nemo_rl.environments.interface import Score
from nemo_rl.environments.math_reward import voting
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.errors import UserError
from nemo_rl.metrics import Metrics, combine, is_count, prefixed, subsets
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.failures import timeout_share
from nemo_rl.runtime.evaluation.accuracy import Verdict, accuracy_of
from nemo_rl.runtime.evaluation.results import Results, RowScores, Terms
from nemo_rl.runtime.evaluation.statistics import confidence_interval, majority_vote, pass_at


class Scored(NamedTuple):
    """One response with everything that its scoring found."""

    episode: Episode
    metrics: Metrics  # its own
    verdict: Verdict | None
    vote: int | None


@dataclass(frozen=True)
class Scoring:
    """Computes the metrics that `eval.metrics` and `eval.custom_metrics` ask for."""

    options: EvalConfig
    functions: dict[str, RewardPool]  # the custom metrics that are code

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse tasks that lack an answer or a column which a metric needs, before anything is sampled."""
        comparing: list[str] = [name for name in self.options.metrics if name not in ("accuracy", "loss")]
        comparing += [name for name in self.options.custom_metrics if name not in self.functions]
        if comparing and (task := next((task for task in tasks if task.answer in (None, [])), None)):
            raise UserError(
                f"{task.location} has no answer for {comparing[0]} to compare with. "
                f"Its columns are {list(task.row)}; data.answer_key names the answer's."
            )
        for pool in self.functions.values():
            pool.check(tasks)

    def per_response(self, episodes: list[Episode]) -> list[Metrics]:
        """Return each response's own metrics."""
        scores = [self._compare(episode.content, episode.task.answer) for episode in episodes]
        for name, pool in self.functions.items():
            with EventLoop() as loop:
                results = loop.run(_call(pool, episodes))
            for metrics, score in zip(scores, results, strict=True):
                metrics[name] = score.value
                metrics[f"{name}/timed_out"] = score.metrics["reward_timeouts"]
        return scores

    def overall(
        self, episodes: list[Episode], scores: list[Metrics], verdicts: list[Verdict | None], ids: list[str]
    ) -> Results:
        """Return the metrics over all prompts, and over each data set's.

        A prompt's episodes are consecutive, and `ids` has the id of each prompt's row.
        """
        size = self.options.num_tests_per_prompt
        votes = self._votes(episodes) if any(verdicts) else repeat(None)
        scored = list(map(Scored, episodes, scores, verdicts, votes))
        groups = [scored[start : start + size] for start in range(0, len(scored), size)]
        of_each_prompt = [self._figures([group]) for group in groups]
        results = Results()
        for prefix, indices in subsets([group[0].episode.task.dataset for group in groups]).items():
            own = [groups[index] for index in indices]
            figures = self._figures(own) | self._figures_of_the_whole(own)
            rows = RowScores([ids[index] for index in indices])
            for name in figures:
                values = [of_each_prompt[index].get(name) for index in indices]
                present = [value for value in values if value is not None]
                is_their_mean = present and math.isclose(fmean(present), figures[name], abs_tol=1e-9)
                if is_their_mean and not is_count(name):
                    totals = [value or 0.0 for value in values]
                    rows.metrics[f"{prefix}/{name}"] = Terms(totals, [float(value is not None) for value in values])
            results.add(prefixed(prefix, figures), rows)
        return results

    def _votes(self, episodes: list[Episode]) -> list[int | None]:
        """Return each response's vote: a number that it shares with its prompt's responses of the same answer."""
        size = self.options.num_tests_per_prompt
        env = self.options.env
        if size == 1 or "accuracy" not in self.options.metrics:
            return [None] * len(episodes)
        contents = [episode.content for episode in episodes]
        groups = [contents[start : start + size] for start in range(0, len(contents), size)]
        config = RewardConfig(reward="math", reward_timeout=env.reward_timeout, num_workers=env.num_workers)
        with RewardPool(config) as pool, EventLoop() as loop:
            return loop.run(_vote(pool, groups))

    def _compare(self, response: str, answer: object) -> Metrics:
        """Return the metrics that compare a response's text with the answer."""
        options = self.options
        scores = Metrics()
        if "exact_match" in options.metrics:
            scores["exact_match"] = float(text_match.matches(response, answer))
        if "rouge" in options.metrics:
            scores |= text_match.rouge(response, answer)
        for name, metric in options.custom_metrics.items():
            if metric.compares_text:
                part = metric.type == "contains"
                scores[name] = float(text_match.matches(response, answer, part=part, normalize=metric.normalize))
        return scores

    def _figures(self, groups: list[list[Scored]]) -> Metrics:
        """Return the metrics that a single prompt has too."""
        scored = [response for group in groups for response in group]
        episodes = [response.episode for response in scored]
        figures = combine(response.episode.metrics | response.metrics for response in scored) | timeout_share(episodes)
        if "accuracy" not in self.options.metrics:
            del figures["reward"]
        elif accuracy := accuracy_of([response.verdict for response in scored]):
            figures = accuracy | self._statistics(groups) | figures
        return figures

    def _figures_of_the_whole(self, groups: list[list[Scored]]) -> Metrics:
        """Return the metrics that only all prompts together have."""
        options = self.options
        scored = [response for group in groups for response in group]
        figures = Metrics()
        if "accuracy" in options.metrics and all(response.verdict for response in scored):
            shares = [fmean(right) for right in _are_right(groups)]
            figures["accuracy_low"], figures["accuracy_high"] = confidence_interval(
                shares, options.num_tests_per_prompt
            )
        if "bleu" in options.metrics:
            episodes = [response.episode for response in scored]
            figures["bleu"] = text_match.bleu([e.content for e in episodes], [e.task.answer for e in episodes])
        return figures | {"count": len(groups)}

    def _statistics(self, groups: list[list[Scored]]) -> Metrics:
        size = self.options.num_tests_per_prompt
        right = _are_right(groups)
        figures = Metrics()
        powers_of_two = [2**exponent for exponent in range(size.bit_length())]
        for k in self.options.pass_k or sorted({size, *powers_of_two}):
            figures[f"pass@{k}"] = fmean(pass_at(k, group) for group in right)
        if size > 1:
            votes = [[response.vote for response in group] for group in groups]
            figures[f"majority@{size}"] = fmean(map(majority_vote, votes, right))
        return figures


def _are_right(groups: list[list[Scored]]) -> list[list[bool]]:
    return [[bool(response.verdict and response.verdict.is_right) for response in group] for group in groups]


async def _call(pool: RewardPool, episodes: list[Episode]) -> list[Score]:
    return await asyncio.gather(*(pool.score(episode.task, episode.message) for episode in episodes))


async def _vote(pool: RewardPool, groups: list[list[str]]) -> list[int | None]:
    by_group = await asyncio.gather(*(voting.votes(pool, contents) for contents in groups))
    return [vote for votes in by_group for vote in votes]
