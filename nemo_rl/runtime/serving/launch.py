"""From a config to engines that hold a model's weights."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from nemo_rl.config.evaluation import EvalConfig
from nemo_rl.config.logger import LoggerConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.config.serving import without_unread_sections
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.rollouts.endpoint.service import CompletionService, RequestSession
from nemo_rl.rollouts.episode_builder import RolloutContext
from nemo_rl.runtime.inference import InferenceLaunch, launched
from nemo_rl.runtime.plan.notices import facts_of, warn_of_unused_options
from nemo_rl.tracking.console import Console

log = logging.getLogger("nemo_rl")


class ServedModel:
    """A model on its engines. They sample only while the caller waits on `loop`."""

    def __init__(self, name: str, stage: RolloutContext, sampling: Sampling, sync: WeightSync) -> None:
        self.name = name
        self.stage = stage
        self._sampling = sampling
        self._sync = sync
        generation = stage.generation
        replicas = len(generation.workers) // generation.spec.workers_per_replica
        self._seats = asyncio.Semaphore(replicas * generation.spec.options.replica_capacity)

    @property
    def loop(self) -> EventLoop:
        return self.stage.generation.loop

    @property
    def is_ready(self) -> bool:
        """Whether the engines have their weights, and have not failed since."""
        return self.stage.generation.awake

    def make_ready(self) -> None:
        """Give the engines their weights if they lack them, and replace them first if they have failed."""
        if not self.is_ready:
            self._sync.publish(0)

    def new_session(self) -> RequestSession:
        return RequestSession(self.stage, self._sampling, self._seats, weights_change=False)

    def service(self, session: Callable[[], RequestSession]) -> CompletionService:
        """Return what answers each request with the session that `session` returns."""
        return CompletionService(self.stage, self.name, session)


@contextmanager
def open_model(config: RunConfig, say: Callable[[str], None]) -> Iterator[ServedModel]:
    """Start the engines of a config from `load_serving_config`, and load the model. `say` shows a line of progress."""
    with Console(LoggerConfig(level="WARNING", file=False)).open():  # at that level it has no progress bar
        config, unread = without_unread_sections(config)
        for section in unread:
            log.warning("%s has no effect: `nemo-rl %s` does not read it.", section, config.command)
        with launched(config, say, _start) as model:
            yield model


def _start(launch: InferenceLaunch) -> ServedModel:
    """Return the model once the engines have its weights."""
    config = launch.config
    plan = launch.plan
    # What is left of `eval` says how calls are read. It is in use, since any request may bring tools.
    warn_of_unused_options(config.model_copy(update={"eval": EvalConfig()}), facts_of(plan, launch.model))
    launch.say(f"Loading {plan.model_name}")
    requests_at_a_time = 1 if config.command == "chat" else None
    roles, policy = launch.stack.enter_context(launch.open_engines(requests_at_a_time))
    # An engine in this process holds up the event loop while it samples, so it must return after each token.
    defaults = replace(launch.sampling.sampling, streamed=plan.is_in_process)
    served = ServedModel(plan.model_name, roles.runner.stage, defaults, roles.weight_sync(policy))
    served.make_ready()
    return served
