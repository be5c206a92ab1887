"""What a harness is asked to do, and what it reports."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from nemo_rl.data.task import Task
from nemo_rl.models.generation.interface import Sampling


@dataclass(frozen=True)
class Endpoint:
    """The arguments with which an OpenAI client reaches the policy."""

    base_url: str
    api_key: str
    model: str


@dataclass(frozen=True)
class Assignment:
    """One episode to play.

    Attributes:
        task: The row.
        endpoint: Every reply that it gives is a turn of this episode.
        sampling: How those replies are sampled.
        group: A value that is equal for the episodes which are compared with each other.
    """

    task: Task
    endpoint: Endpoint
    sampling: Sampling
    group: Hashable


@dataclass(frozen=True)
class Outcome:
    """How a harness has scored an episode.

    Attributes:
        reward: The whole reward.
        metrics: Numbers that are logged as `env/NAME`.
        parts: The reward's components, which are logged as `reward/NAME`.
        masked: Whether the episode is to be left out of the policy's loss.
    """

    reward: float
    metrics: dict[str, float]
    parts: dict[str, float] = field(default_factory=dict)
    masked: bool = False


class Harness(ABC):
    """Another library's program that conducts an episode's chat and scores it."""

    key: str  # of its section in the config, for messages
    fingerprint: object = None  # of the code that the config does not show, by which a resumed run notices a change

    @abstractmethod
    def check(self, task: Task) -> None:
        """Raise UserError if a row cannot be played. This is called for every row before the run starts."""

    def begin(self, untrained: Endpoint, template_options: Collection[str]) -> None:  # noqa: B027 (it is optional)
        """Get ready to play.

        Args:
            untrained: The policy for any other purpose than an episode's turns, such as judging.
            template_options: The names that a request may have in `chat_template_kwargs`.
        """

    @abstractmethod
    async def play(self, assignment: Assignment) -> Outcome:
        """Play an episode. Raise ServiceError if it has no score."""
