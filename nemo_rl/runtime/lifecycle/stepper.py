"""What happens between a loop's steps: logging, validation, callbacks, saving and stopping."""

import inspect
import logging
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl.distributed.faults import WorkerFault
from nemo_rl.errors import RunError, UserError
from nemo_rl.metrics import Metrics, combine, timed
from nemo_rl.runtime.lifecycle.loop_state import StateSnapshot, load_state
from nemo_rl.runtime.lifecycle.stopping import Stopped
from nemo_rl.runtime.lifecycle.workload import Workload
from nemo_rl.runtime.observing.meter import Meter
from nemo_rl.runtime.observing.processes import in_the_driver

log = logging.getLogger("nemo_rl")

Callback = Callable[[int, Metrics], object]


class _WholeStep(NamedTuple):
    """The last moment at which the weights were those of a whole step. It can be saved until they change."""

    step: int
    state: dict[str, Any]  # the workload's
    loop_state: StateSnapshot
    updates: list[int]  # that each model had had


class Stepper:
    """Counts the steps on one set of workers. After a fault, the new workers get a new stepper."""

    def __init__(self, workload: Workload, callbacks: Sequence[Callback]) -> None:
        self.state: dict[str, Any] = {}  # the loop's own
        self.sync_ends_a_step = False  # whether `run.sync_weights()` is known to be the last thing in a step
        self._workload = workload
        self._supervisor = workload.supervisor
        self._settings = workload.supervisor.settings
        self._callbacks = callbacks
        self._instruments = in_the_driver(workload.workers)
        self._meter = Meter(workload.policy, self._instruments, workload.devices, self._settings.logger.peak_tflops)
        self._done = self._supervisor.steps.start - 1
        self._whole: _WholeStep | None = None
        self._updates_before = self._updates()  # the step in progress
        self._state_before: dict[str, Any] = {}  # the workload's, before that step
        self._began_at = time.perf_counter()
        self._save_time = Metrics()  # which is logged with the next step
        self._is_save_requested = False
        self._has_save_failed = False
        self._is_validated = False  # the last step that was done
        self._is_ended = False  # by a callback
        self._is_driven_by_hand = False
        # Weak, because a loop's `break` closes the generator only if nothing else holds it.
        self._iterator: Callable[[], Generator[int, None, None] | None] = lambda: None
        workload.on_updated = self._note_updated

    @contextmanager
    def running(self, *, by_hand: bool = False, sync_ends_a_step: bool = False) -> Iterator[None]:
        """Load the checkpoint to go on from before the block, and save the last step after it.

        A run that is driven `by_hand`, as in a notebook, may go on after a callback has ended its `for`.
        `sync_ends_a_step` is true of the built-in loops. A user's loop may train again after a sync.
        """
        self.sync_ends_a_step = sync_ends_a_step
        self._is_driven_by_hand = by_hand
        initial = self._workload.state_dict()
        try:
            self._start()
            with self._saving_on_error():
                try:
                    yield
                finally:
                    self._close_iterator()
                self._finish()
        except WorkerFault:
            self._workload.load_state_dict(initial)  # the order of the data outlives the workers
            raise

    def steps(self, count: int | None) -> Iterator[int]:
        """Yield the steps that are left, or the next `count` of them."""
        self._close_iterator()
        iterator = self._iterate(count)
        self._iterator = weakref.ref(iterator)
        return self._unless_replaced(iterator)

    @property
    def is_in_a_step(self) -> bool:
        """Whether the caller is inside the `for` over the steps."""
        iterator = self._iterator()
        return iterator is not None and inspect.getgeneratorstate(iterator) in (
            inspect.GEN_SUSPENDED,
            inspect.GEN_RUNNING,
        )

    def save(self) -> None:
        """Save the last step, or from inside a step have that one saved as it ends."""
        if self.is_in_a_step:
            self._is_save_requested = True
            return
        if self._has_updates:
            self._end_step()
        self._save_whole_step()
        self._supervisor.saver.finish()

    def _start(self) -> None:
        supervisor = self._supervisor
        if resumed := supervisor.resumed:
            self._workload.load_state_dict(resumed.state)
            self.state.update(load_state(resumed.folder))
            for role, model in self._workload.models.items():
                folder = resumed.folder / role
                if role != "reference" or folder.exists():  # the run may only now have begun to refresh it
                    model.load(folder, optimizer=supervisor.loads_optimizer, strict=self._settings.checkpoint.strict)
        lacks_last_validation = not supervisor.steps and supervisor.needs_validation
        supervisor.begin()
        if lacks_last_validation:
            self._validate_late()
        elif self._settings.has_validation and self._settings.training.val_at_start and not resumed:
            supervisor.log(0, self._validate(0))
        self._begin_step()

    def _unless_replaced(self, iterator: Iterator[int]) -> Iterator[int]:
        """Raise where an outer `for` would otherwise end early without a word."""
        try:
            yield from iterator
        finally:  # what follows the `for` may read the rollouts
            self._supervisor.rollout_writer.wait()
        if self._iterator() is not iterator:
            raise UserError(
                "run.steps was called again while this `for` over the steps was not over. A run has one at a time. "
                "For several updates in a step, use `range` or `run.minibatches` inside it."
            )

    def _iterate(self, count: int | None) -> Generator[int, None, None]:
        if self._is_ended and not self._is_driven_by_hand:
            return
        supervisor = self._supervisor
        supervisor.stop.forget_ctrl_c()
        with supervisor.stop.deferred():
            if not self._has_updates:
                self._take_back_step()
            elif self._end_step():  # they were made outside a `for`, or in one that was left
                return
            remaining = range(self._done + 1, supervisor.total_steps + 1)
            for step in remaining[:count]:
                self._begin_step()
                with supervisor.profiler.recording(step, self._instruments, self._workload.workers):
                    self._began_at = time.perf_counter()
                    yield step
                    metrics = self._measure_step()
                if self._record_step(metrics):
                    return
                self._stop_if_asked()

    def _close_iterator(self) -> None:
        if iterator := self._iterator():
            iterator.close()

    def _begin_step(self) -> None:
        self._workload.begin_step(self._done + 1)
        self._updates_before = self._updates()
        self._state_before = self._workload.state_dict()
        self._began_at = time.perf_counter()

    def _take_back_step(self) -> None:
        """Put back the rows that were taken without an update: to look at them, or in a step that failed."""
        self._warn_of_lost_metrics()
        if self._workload.state_dict() != self._state_before:
            self._workload.load_state_dict(self._state_before)
        self._begin_step()

    def _warn_of_lost_metrics(self) -> None:
        if names := ", ".join(combine(self._workload.metrics.logged)):
            log.warning("run.log: %s is not recorded, as it was logged outside any step that counts.", names)

    def _end_step(self, *, is_last: bool = False) -> bool:
        return self._record_step(self._measure_step(), is_last=is_last)

    def _measure_step(self) -> Metrics:
        metrics = self._save_time | self._workload.end_step()
        self._save_time = Metrics()
        return metrics | {"time/step": time.perf_counter() - self._began_at}

    def _record_step(self, metrics: Metrics, *, is_last: bool = False) -> bool:
        """Validate, log and save the step, each if it is due. Return whether a callback has ended the run."""
        supervisor = self._supervisor
        step = self._done + 1
        self._note_whole_step()
        metrics |= self._meter.read(self._workload.workers, metrics)
        supervisor.timings.record("step", metrics["time/step"])
        try:
            self._validate_and_log(step, metrics, is_last=is_last)
            if is_last or self._is_ended or self._is_save_requested or supervisor.is_save_due(step):
                self._save_whole_step()
        finally:  # the step is logged, so a notebook that goes on after an error must not end it again
            self._done = step
            self._begin_step()
        self._is_save_requested = False
        supervisor.note_progress(step)  # only now, so that a save which keeps failing is no progress
        return self._is_ended

    def _validate_and_log(self, step: int, metrics: Metrics, *, is_last: bool) -> None:
        """Validate if that is due, and call the callbacks. The step is logged even if one of those fails."""
        self._is_validated = False
        try:
            if self._settings.has_validation and (is_last or self._supervisor.validates_at(step)):
                metrics |= self._validate(step)
            self._is_ended = self._call_back(step, metrics)
            if self._settings.has_validation and self._is_ended and not self._is_validated:
                metrics |= self._validate(step)
        finally:
            self._supervisor.log(step, metrics)

    def _call_back(self, step: int, metrics: Metrics) -> bool:
        if self._callbacks:  # they may read the step's rollouts
            self._supervisor.rollout_writer.wait()
        # A list, so that each is called whatever the others say.
        answers = [callback(step, dict(metrics)) for callback in self._callbacks]
        return any(answers)

    def _stop_if_asked(self) -> None:
        """After a signal, or before a time limit, save the step and leave the loop."""
        supervisor = self._supervisor
        step = self._done + 1
        if step <= supervisor.total_steps and supervisor.may_have_to_stop_before(step):
            self._save_whole_step()
            if supervisor.must_stop_before(step):
                raise Stopped(f"Stopped by {supervisor.stop.reason}. Step {self._done} is saved.")

    def _finish(self) -> None:
        """End the run where the loop has left it, which after a `break` is short of the last step."""
        if self._has_updates:
            self._end_step(is_last=True)
        else:
            self._warn_of_lost_metrics()
            if self._whole and self._settings.has_validation and not self._is_validated:
                self._validate_late()
            self._save_whole_step()
        self._supervisor.saver.finish()
        self._supervisor.rollout_writer.finish()

    def _validate(self, step: int) -> Metrics:
        metrics = Metrics()
        with timed(metrics, "validation"):
            metrics |= self._workload.validate(step)
        self._supervisor.timings.record("validation", metrics["time/validation"])
        self._is_validated = True
        return metrics

    def _validate_late(self) -> None:
        """Add validation to the line of the last step, which is logged already."""
        metrics = self._supervisor.folder.take_back(self._done)
        try:
            metrics |= self._validate(self._done)
        finally:
            self._supervisor.log(self._done, metrics)

    def _updates(self) -> list[int]:
        return [model.updates for model in self._workload.models.values()]

    @property
    def _has_updates(self) -> bool:
        """Whether the step in progress has changed any weights."""
        return self._updates() != self._updates_before

    def _note_whole_step(self) -> None:
        state = self._workload.state_dict()
        self._whole = _WholeStep(self._done + 1, state, StateSnapshot(self.state), self._updates())

    def _note_updated(self) -> None:
        if self._has_updates:  # without an update there may be no step at all
            self._note_whole_step()

    def _save_whole_step(self) -> None:
        """Save the last whole step, unless there is none or it is saved."""
        whole = self._whole
        if whole is None or self._supervisor.saver.has_saved(whole.step):
            return

        def write_files(folder: Path) -> None:
            self._workload.save(folder)
            whole.loop_state.save(folder)

        self._has_save_failed = True  # until it has returned
        with timed(self._save_time, "save"):
            self._supervisor.save(whole.step, whole.state, self._workload.models, write_files)
        self._has_save_failed = False

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Before an error ends the run, save the last whole step, unless the weights have changed since."""
        try:
            yield
        except WorkerFault:  # the workers cannot be asked
            raise
        except Exception:
            if self._whole and self._whole.updates == self._updates() and not self._has_save_failed:
                self._save_before_failing(self._whole.step)
            raise

    def _save_before_failing(self, step: int) -> None:
        try:
            self._supervisor.saver.finish()
            self._save_whole_step()
            self._supervisor.saver.finish()
        except (RunError, UserError) as error:  # the first error is the one to raise
            log.error("Step %d could not be saved: %s", step, error)
        else:
            self._supervisor.console.say(f"Step {step} is saved in {self._settings.save_dir}.")
