"""The part of an evaluation that samples responses to the user's prompts, saves them and scores them."""

import logging
from dataclasses import dataclass

from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.own_columns import without_own_media
from nemo_rl.data.task import Task
from nemo_rl.environments.rewards import Rewards
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.runtime.evaluation.accuracy import verdicts
from nemo_rl.runtime.evaluation.loss import row_id
from nemo_rl.runtime.evaluation.response_rows import evaluated_row, verdict_columns
from nemo_rl.runtime.evaluation.results import Results
from nemo_rl.runtime.evaluation.scoring import Scoring
from nemo_rl.runtime.plan.sampling import SamplingPlan
from nemo_rl.tracking.run_folder import RunFolder

log = logging.getLogger("nemo_rl")

OCCASION = "validation"  # from which the responses' seeds derive


@dataclass(frozen=True)
class Prompts:
    """The tasks to sample responses to."""

    as_read: DiskList[Task]  # with the images and videos of their own columns
    tasks: DiskList[Task]
    verdicts: frozenset[str]  # the columns that judge an older reply

    @classmethod
    def prepare(cls, rows: DiskList[Task], name: str, sampling: SamplingPlan, rewards: Rewards) -> "Prompts":
        """Keep the rows that can be played, and check them against the rewards. `name` is for messages."""
        as_read = sampling.playable(rows, name)
        tasks = as_read.map(without_own_media) if sampling.renderer.template.processor else as_read
        rewards.check(tasks)
        return cls(as_read, tasks, verdict_columns(tasks))


@dataclass(frozen=True)
class Responses:
    """Samples, saves and scores the responses of an evaluation."""

    prompts: Prompts
    sampling: SamplingPlan
    scoring: Scoring

    def sample(self, rollouts: Rollouts) -> list[Episode]:
        size = self.scoring.options.num_tests_per_prompt
        return rollouts.play(self.prompts.tasks, self.sampling.sampling, size, OCCASION)

    def score(self, episodes: list[Episode], rollouts: Rollouts, folder: RunFolder) -> Results:
        """Write the episodes to the folder, and return their metrics."""
        options = self.scoring.options
        template = self.sampling.renderer.template
        has_accuracy = "accuracy" in options.metrics
        rows = []
        for episode in episodes:
            record = rollouts.record(episode) | {"dataset": episode.task.dataset}
            if not has_accuracy:
                record["reward"] = None
            task = self.prompts.as_read[episode.group]
            rows.append(evaluated_row(episode, task, template, record, self.prompts.verdicts))
        folder.write_rows("validation", 0, rows)  # before scoring too, in case a metric fails
        scores = self.scoring.per_response(episodes)
        folder.write_rows("validation", 0, (row | {"metrics": own} for row, own in zip(rows, scores, strict=True)))

        ids = [row_id(task.row) for task in self.prompts.tasks]
        results = self.scoring.overall(episodes, scores, verdicts(episodes, rollouts.rewards, options.env), ids)
        if has_accuracy and "val/accuracy" not in results.figures:
            log.warning(
                "There is no accuracy, because no single reward says of every response if it is right or wrong."
            )
        return results
