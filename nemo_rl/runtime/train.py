"""The entry points of training: `train` runs a loop to its end, and `start` hands the run to a notebook."""

import atexit
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nemo_rl.algorithms.distill import distill
from nemo_rl.algorithms.dpo import dpo
from nemo_rl.algorithms.grpo import grpo
from nemo_rl.algorithms.kto import kto
from nemo_rl.algorithms.ppo import ppo
from nemo_rl.algorithms.rm import rm
from nemo_rl.algorithms.sft import sft
from nemo_rl.checkpoint.verification import workers_verify_models
from nemo_rl.config.masking import masked_errors
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.errors import UserError
from nemo_rl.models.copies import current_copies
from nemo_rl.runtime.arguments import check_callbacks, check_config, check_loop, describe_loop
from nemo_rl.runtime.lifecycle.result import RunResult, summary
from nemo_rl.runtime.lifecycle.stepper import Callback
from nemo_rl.runtime.lifecycle.stopping import Stop, Stopped
from nemo_rl.runtime.lifecycle.supervisor import DamagedStart, Supervisor
from nemo_rl.runtime.plan.first_models import first_models
from nemo_rl.runtime.plan.machine import prepare_machine
from nemo_rl.runtime.rl.launch import RLLaunch
from nemo_rl.runtime.run import Run
from nemo_rl.runtime.supervised.launch import SupervisedLaunch
from nemo_rl.tracking.console import Console

log = logging.getLogger("nemo_rl")

Loop = Callable[[Any], object]  # it takes the kind of `Run` that its algorithm has

LOOPS: dict[str, Loop] = {"sft": sft, "dpo": dpo, "kto": kto, "rm": rm, "grpo": grpo, "ppo": ppo, "distill": distill}
_open_folders: set[Path] = set()  # of the runs that `start` has returned, until they are closed


@masked_errors()
@workers_verify_models
def train(config: RunConfig, *, loop: Loop | None = None, callbacks: Sequence[Callback] = ()) -> RunResult:
    """Train to the config's last step, from the run's newest checkpoint if it has one.

    Args:
        config: What `load_config` returned.
        loop: Your own training loop, in place of the algorithm's. It is called with a `Run`. If a worker fails, it is
            called again, with new workers that have loaded the newest checkpoint.
        callbacks: Each is called as `callback(step, metrics)` after each step. If one returns true, the run validates,
            saves and ends, as at its last step.

    Example:
        def good_enough(step, metrics):
            return metrics["train/reward"] > 0.9

        result = nemo_rl.train(config, callbacks=[good_enough])
    """
    check_config(config, "train")
    check_loop(loop)
    check_callbacks(callbacks)
    with _open_training(config, callbacks, {"the loop": describe_loop(loop)}) as training:
        supervisor = training.supervisor
        if supervisor.has_work():
            training.launch.announce(supervisor)
            supervisor.with_restarts(partial(training.attempt, loop or LOOPS[config.algorithm]))
        if not supervisor.saver.latest:
            raise UserError("The loop returned without taking a step. Write it as `for step in run.steps(): ...`.")
        return training.finish()


@masked_errors()
def start(config: RunConfig, *, callbacks: Sequence[Callback] = ()) -> Any:
    """Start the workers and return the `Run`, for a notebook or a script to drive.

    It logs, validates, saves and resumes as under `train`. But nothing can call your code again, so a worker's failure
    is raised: start again to go on from the newest checkpoint. End it with `run.close()`, or use it in a `with`.

    Args:
        config: What `load_config` returned.
        callbacks: As for `train`. One that returns true ends the `for` over the steps.

    Example:
        with nemo_rl.start(config) as run:
            for step in run.steps():
                run.log(run.policy.train(run.next_batch(), run.loss))
        print(run.result.model)
    """
    check_config(config, "start")
    check_callbacks(callbacks)
    # A notebook may run each cell in a context of its own, and what is set in one context must be reset in the same.
    context = copy_context()
    run, close = context.run(_start, config, callbacks)
    folder = config.log_dir.resolve()

    def close_at_exit() -> None:
        # Python starts no threads once it is exiting, so it is too late to save. The workers are only stopped.
        latest = run._supervisor.saver.latest
        saved = f"after step {latest.step}" if latest else "at all"
        log.warning("run.close() was not called, so nothing is exported, and nothing is saved %s.", saved)
        run._close(SystemExit())

    def close_in_context(error: BaseException | None) -> RunResult | None:
        atexit.unregister(close_at_exit)
        _open_folders.discard(folder)
        with masked_errors():
            return context.run(close, error)

    run._on_close = close_in_context
    atexit.register(close_at_exit)
    _open_folders.add(folder)
    return run


@workers_verify_models
def _start(
    config: RunConfig, callbacks: Sequence[Callback]
) -> tuple[Run, Callable[[BaseException | None], RunResult | None]]:
    """Return a run whose workers are up, and the function that ends it."""
    results: list[RunResult] = []
    with ExitStack() as stack:
        training = stack.enter_context(_open_training(config, callbacks, {}))
        training.launch.announce(training.supervisor)
        run = stack.enter_context(training.without_restarts(results.append))
        opened = stack.pop_all()

    def close(error: BaseException | None) -> RunResult | None:
        opened.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
        return results[0] if results else None

    return run, close


@dataclass(frozen=True)
class _Training:
    """A run that is planned and holds its folders. Its workers may be started several times."""

    launch: RLLaunch | SupervisedLaunch
    supervisor: Supervisor
    callbacks: Sequence[Callback]

    def attempt(self, loop: Loop, timeouts: Timeouts) -> None:
        """Start the workers, and run the loop on them."""
        with ExitStack() as stack:
            run, stepper = stack.enter_context(self.launch.start_workers(self.supervisor, timeouts, self.callbacks))
            stack.callback(run._release)
            stack.enter_context(self.supervisor.stop.deferred())
            stack.enter_context(self.supervisor.on_workers(run.policy.workers))
            with stepper.running(sync_ends_a_step=loop in LOOPS.values()):
                if self.supervisor.steps:  # or else it only lacked its last validation
                    loop(run)

    @contextmanager
    def without_restarts(self, on_result: Callable[[RunResult], None]) -> Iterator[Run]:
        """Start the workers for the caller's block, and finish the run after it."""
        supervisor = self.supervisor
        supervisor.copy_models()
        timeouts = Timeouts.of(supervisor.settings.recovery)
        try:
            with self._whole_start(timeouts) as run:
                yield run
        except Stopped:
            supervisor.leave_if_stopped()
            raise
        finally:
            supervisor.saver.settle()
        if supervisor.saver.latest:
            on_result(self.finish())

    @contextmanager
    def _whole_start(self, timeouts: Timeouts) -> Iterator[Run]:
        while True:
            with self.launch.start_workers(self.supervisor, timeouts, self.callbacks) as (run, stepper):
                try:
                    with self.supervisor.on_workers(run.policy.workers), stepper.running(by_hand=True):
                        yield run
                    return
                except DamagedStart:  # which is raised before the block
                    self.supervisor.choose_start()

    def finish(self) -> RunResult:
        result = self.supervisor.finish()
        details = [*self.launch.last_words(result), *self.supervisor.recorder.summary()]
        can_chat = self.launch.plan.settings.algorithm != "rm"
        self.supervisor.say_last(summary(result, *details, can_chat=can_chat))
        return result


@contextmanager
def _open_training(config: RunConfig, callbacks: Sequence[Callback], contents: dict[str, str]) -> Iterator[_Training]:
    """Plan the run, read its data, take its folders and choose its checkpoint. `contents` join its description."""
    if config.log_dir.resolve() in _open_folders:
        raise UserError(f"The run in {config.log_dir} is still open in this process. Call its `run.close()` first.")
    prepare_machine(config)
    with ExitStack() as stack:
        stack.enter_context(first_models(config))
        stop = stack.enter_context(Stop.listen(config.checkpoint.time_limit_minutes))
        console = stack.enter_context(Console(config.logger).open())
        launch = RLLaunch(config, stack) if isinstance(config.training, RLConfig) else SupervisedLaunch(config)
        description = launch.inputs.description(config, current_copies()) | contents
        supervisor = stack.enter_context(
            Supervisor.open(launch.plan.settings, console, stop, description, launch.inputs.validation)
        )
        launch.schedule(supervisor)
        yield _Training(launch, supervisor, callbacks)
