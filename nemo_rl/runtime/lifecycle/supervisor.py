"""What surrounds any training loop: its folders, its log, validation, saving, stopping and starting again."""

import logging
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from nemo_rl.checkpoint.archive import Archive
from nemo_rl.checkpoint.changes import refuse_changes
from nemo_rl.checkpoint.store import Checkpoint, CheckpointStore, DamagedCheckpoint, step_of
from nemo_rl.checkpoint.verification import Verifier, verify_models
from nemo_rl.config.run import RunConfig
from nemo_rl.config.training import UpdateConfig
from nemo_rl.distributed.faults import Retries, WorkerFault
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.errors import RunError, UserError
from nemo_rl.metrics import Metrics, timed
from nemo_rl.models.copies import current_copies
from nemo_rl.models.export import export
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.lifecycle.best import Best
from nemo_rl.runtime.lifecycle.inputs import Inputs
from nemo_rl.runtime.lifecycle.result import RunResult
from nemo_rl.runtime.lifecycle.resuming import Start, find_start, protected_steps
from nemo_rl.runtime.lifecycle.saving import Saver
from nemo_rl.runtime.lifecycle.schedule import learning_rate, samples_per_replica, total_steps
from nemo_rl.runtime.lifecycle.stopping import Stop
from nemo_rl.runtime.lifecycle.timings import Timings
from nemo_rl.runtime.observing.meter import Meter
from nemo_rl.runtime.observing.processes import Workers, in_the_driver
from nemo_rl.runtime.observing.profiler import Profiler
from nemo_rl.runtime.observing.recorder import Recorder
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.run_folder import RunFolder, exclusive, set_aside

log = logging.getLogger("nemo_rl")


class Loop(Protocol):
    @property
    def models(self) -> Mapping[str, Policy]:
        """Those whose weights change, by role."""

    @property
    def workers(self) -> Workers: ...

    @property
    def devices(self) -> int:
        """Of all roles."""

    def step(self, step: int) -> Metrics: ...

    def validate(self, step: int) -> Metrics: ...

    def state_dict(self) -> dict[str, Any]:
        """What is small enough for the checkpoint's manifest."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def save(self, folder: Path) -> None:
        """What is in neither the state nor a model."""


class _Sound(NamedTuple):
    """The last moment at which the weights were those of a whole step."""

    step: int
    state: dict[str, Any]  # the loop's
    updates: list[int]  # of each model


class Run:
    def __init__(
        self,
        config: RunConfig,
        console: Console,
        stop: Stop,
        archive: Archive,
        timings: Timings,
        recorder: Recorder,
        inputs: Inputs,
    ) -> None:
        self.config, self.console, self._stop, self._archive = config, console, stop, archive
        self.total_steps = 0
        self.folder = RunFolder(config.log_dir)
        self.recorder, self.profiler = recorder, Profiler(config, self.folder)
        self._timings = timings
        self._best, self._saver = Best(config, inputs.validation), Saver(config, archive, timings)
        self._verifier = Verifier()
        self._copies = current_copies()
        self._description = inputs.description(config, self._copies)
        self._validation = inputs.validation
        self._sound: _Sound | None = None
        self._has_begun = False
        self._choose_start()

    @classmethod
    @contextmanager
    def open(cls, config: RunConfig, console: Console, stop: Stop, inputs: Inputs) -> Iterator["Run"]:
        """Take the run's folders for as long as it lasts."""
        with ExitStack() as locks:
            folders = {config.export_dir.resolve(): "checkpoint.export_dir"} if config.checkpoint.export_freq else {}
            folders |= {config.save_dir.resolve(): "checkpoint.save_dir", config.log_dir.resolve(): "logger.log_dir"}
            for folder, key in folders.items():
                locks.enter_context(exclusive(folder, key))
            records = RunFolder(config.log_dir)
            timings = Timings(config, stop)
            archive = locks.enter_context(Archive.open(config, on_upload=partial(timings.note, "upload")))
            recorder = locks.enter_context(Recorder.open(config, records, console))
            yield cls(config, console, stop, archive, timings, recorder, inputs)

    def schedule(self, steps_per_epoch: int, update_size: int) -> bool:
        """Settle the run's length, and return whether anything is left to do."""
        options = self.config.training
        self.total_steps = total_steps(options, steps_per_epoch)
        if options.warmup_steps > self.total_steps:
            key = f"{self.config.algorithm}.warmup_steps"
            log.warning("%s is %d, and the run ends after %d.", key, options.warmup_steps, self.total_steps)
        self._refuse_another_schedule(update_size)
        self._verify_if_finished()
        if self.steps:
            return True
        self.console.say("This run has finished. Raise its steps to go on, or set checkpoint.resume=never to redo it.")
        if self._needs_validation:
            self.console.say("Its model has not been validated on these rows with these options, so that is done now.")
        return self._needs_validation

    def _refuse_another_schedule(self, update_size: int) -> None:
        """Compare the values that take effect, whichever options they come from."""
        if not self.resumed or self.config.checkpoint.allow_changes:
            return
        saved = {"the samples in an update": self.resumed.state["update_size"], "the steps": self.resumed.step}
        current = {"the samples in an update": update_size, "the steps": min(self.total_steps, self.resumed.step)}
        refuse_changes(saved, current, str(self.resumed.folder))

    @property
    def _needs_validation(self) -> bool:
        """Whether a run that has no steps left lacks the figures of the validation that it is asked for now."""
        return bool(self._validation) and not self.folder.has_validated(self._id, self._start.step, self._validation)

    @property
    def resumed(self) -> Checkpoint | None:
        return self._start.checkpoint

    @property
    def steps(self) -> range:
        """Those that were left to do when the workers started."""
        return range(self._start.step + 1, self.total_steps + 1)

    def learning_rate(self, peak: float, options: UpdateConfig, step: int, first_update: int = 1) -> float:
        before = max(self._start.schedule_start, first_update - 1)
        return learning_rate(peak, options, step - before, self.total_steps - before)

    def train(self, open_loop: Callable[[Timeouts], AbstractContextManager[Loop]]) -> None:
        """`open_loop` starts the workers. After a fault it is called again, and the run goes on from its last save."""
        options = self.config.recovery
        retries, timeouts = Retries(options.max_restarts), Timeouts.of(options)
        self._copies.make()
        while (self.steps or self._needs_validation) and not self._stop.reason:
            try:
                with open_loop(timeouts) as loop, self._stop.deferred(), self._saver.while_workers_live():
                    if self._is_start_whole(loop.models["policy"].workers):
                        self._attempt(loop)
                        break
            except WorkerFault as fault:
                if self._stop.reason:  # a scheduler may have signalled the workers too
                    break
                retries.allow(fault, self._done, "Restarting the workers")
                timeouts = Timeouts.of(options, after_a_fault=True)
                if not self._has_begun:  # the choice stands
                    continue
            finally:
                self._saver.settle()
            self._choose_start()
            self._verify_if_finished()
        if self._stop.reason and (saved := self._saver.latest.step if self._saver.latest else 0) < self.total_steps:
            if self._has_begun:
                self._archive.finish_uploads(self._best.step)
            self.console.say(f"Stopped by {self._stop.reason}. The same command goes on after step {saved}.")
            self._stop.leave()

    def finish(self) -> RunResult:
        latest, model = self._saver.latest, self.folder.model if self.config.checkpoint.export_final else None
        assert latest, "the last step is always saved"
        has_own_records = self.folder.owner().get("run_id") == self._id
        if has_own_records and not self._has_begun:  # so that trackers catch up
            self.recorder.begin()
        if self._archive.holds(latest):
            self._archive.finish_uploads(self._best.step)
        self._saver.export_if_due(latest)
        if model and model.exists() and not has_own_records:
            set_aside([model], self.folder.path)
        if model and not model.exists():
            export(latest.folder, model)
        best = self._archive.fetch(step) if (step := self._best.step) and step in self._archive else None
        return RunResult(self.folder.path, latest.folder, model, self.folder.history() if has_own_records else [], best)

    def _choose_start(self) -> None:
        """Find the checkpoint to go on from: at first as the options say, and after a fault the run's own newest."""
        check = self._verifier.refuse_if_damaged
        if not self._has_begun:
            self._first = find_start(self.config, self._archive, self._description, check)
            self._go_on_from(self._first)
            self._id = self.resumed.state["run_id"] if self.resumed else uuid.uuid4().hex
            self._done = self._start.step
        elif newest := self._archive.store.newest(check=check):
            self._go_on_from(Start.at(newest, self._archive, self.config.checkpoint))
        elif self._first.checkpoint and not self._first.is_own:
            check(self._first.checkpoint)
            self._go_on_from(self._first)
        else:
            self._go_on_from(Start())

    def _is_start_whole(self, workers: WorkerGroup | None) -> bool:
        """Verify the shards of the checkpoint to go on from. If it is damaged, the next choice says so."""
        try:
            if self.resumed:
                self._verifier.verify(self.resumed, workers)
        except DamagedCheckpoint:
            return False
        return True

    def _verify_if_finished(self) -> None:
        """A run that has no steps left starts no workers, so the driver verifies what it hands back and exports."""
        while not self.steps and not self._is_start_whole(workers=None):
            self._choose_start()
        if not self.steps:
            verify_models(workers=None)

    def _go_on_from(self, start: Start) -> None:
        self._start, self._saver.latest = start, start.checkpoint
        state = start.checkpoint.state if start.checkpoint and start.is_own else {}
        self._best.load_state_dict(state.get("best", {}), self._archive)
        self._archive.protected = protected_steps(start, self._archive, self.config.checkpoint, self._best.step)

    def _attempt(self, loop: Loop) -> None:
        initial = loop.state_dict()
        try:
            if self.resumed:
                loop.load_state_dict(self.resumed.state)
                for role, model in loop.models.items():
                    folder, strict = self.resumed.folder / role, self.config.checkpoint.strict
                    if role != "reference" or folder.exists():  # the run may only now have begun to refresh it
                        model.load(folder, optimizer=self._start.with_optimizer, strict=strict)
            self._begin()
            if self.steps:
                with self._saving_on_error(loop):
                    self._take_steps(loop)
            else:
                self._finish_step(loop, self._start.step, self.folder.take_back(self._start.step))
            self._saver.finish()
        except WorkerFault:
            loop.load_state_dict(initial)  # the order of the data outlives the workers
            raise

    def _take_steps(self, loop: Loop) -> None:
        options, validates = self.config.training, self.config.data.validates
        if validates and options.val_at_start and not self.resumed:
            self._log(0, self._validate(loop, 0))
        here, saving = in_the_driver(loop.workers), Metrics()
        meter = Meter(loop.models["policy"], here, loop.devices, self.config.logger.peak_tflops)
        for step in self.steps:
            metrics, saving, is_last = saving, Metrics(), step == self.total_steps
            with self.profiler.recording(step, here, loop.workers), timed(metrics, "step"):
                metrics |= loop.step(step)
            self.note_sound(loop, step)
            metrics |= meter.read(loop.workers, metrics)
            self._timings.note("step", metrics["time/step"])
            self._finish_step(loop, step, metrics)
            is_saved = self._saver.is_due(step) or is_last or self._best.step == step
            if is_saved:
                with timed(saving, "save"):
                    self._save(loop, step)
            self._done = step  # only now, so that a save which keeps failing is no progress
            if not is_last and (self._stop.reason or self._limit_before(step + 1)):
                if not is_saved:
                    with timed(saving, "save"):
                        self._save(loop, step)
                if self._must_stop_before(step + 1):
                    return

    def _finish_step(self, loop: Loop, step: int, metrics: Metrics) -> None:
        """Validate if that is due, and log the step even if that fails."""
        try:
            if self._validates_at(step):
                metrics = metrics | self._validate(loop, step)
        finally:
            self._log(step, metrics)

    def _validates_at(self, step: int) -> bool:
        period = self.config.training.val_period
        return self.config.data.validates and (step >= self.total_steps or bool(period and step % period == 0))

    def _limit_before(self, step: int) -> str | None:
        """Name the time limit that might come before this step is done and saved, if one might."""
        needed = self._timings.seconds_needed(
            validates=self._validates_at(step), is_saving=self._saver.is_saving, uploads_left=self._archive.uploads_left
        )
        return self._stop.limit_within(needed)

    def _must_stop_before(self, step: int) -> bool:
        """Decide after a save. The time that it really took may show that there is room for more steps."""
        if not self._stop.reason:
            self._saver.finish()
            self._archive.wait_for_uploads()
            limit = self._limit_before(step)
            self._stop.reason = self._stop.reason or limit  # a signal may have come meanwhile
        return self._stop.reason is not None

    def note_sound(self, loop: Loop, step: int) -> None:
        """Say that the models have had all of this step's updates, so that they can be saved if anything fails."""
        self._sound = _Sound(step, loop.state_dict(), [model.updates for model in loop.models.values()])

    @contextmanager
    def _saving_on_error(self, loop: Loop) -> Iterator[None]:
        """Before an error ends the run, save the last whole step, unless the weights have changed since."""
        self._sound = None
        try:
            yield
        except WorkerFault:  # the workers cannot be asked
            raise
        except Exception:
            sound = self._sound
            if sound and sound.updates == [model.updates for model in loop.models.values()]:
                self._save_before_failing(loop, sound)
            raise

    def _save_before_failing(self, loop: Loop, sound: _Sound) -> None:
        try:
            self._saver.finish()
            if not (self._saver.latest and self._saver.latest.step == sound.step):
                self._save(loop, sound.step, sound.state)
                self._saver.finish()
        except (RunError, UserError) as error:  # the first error is the one to raise
            log.error("Step %d could not be saved: %s", sound.step, error)
        else:
            self.console.say(f"Step {sound.step} is saved in {self.config.save_dir}.")

    def _begin(self) -> None:
        """Once nothing can refuse the run any more, move an earlier run's files out of the way."""
        done, continues, store = self._start.step, self._start.is_own, self._archive.store
        later = [folder for folder in store.steps() if not continues or step_of(folder) > done]
        records = self.folder.records()
        if later:
            self._archive.wait_for_uploads()
        set_aside(later, store.folder)
        self._verifier = Verifier()  # what was damaged is out of the way, and its name will be used again
        if self._archive.mirror and not self._has_begun:
            self._archive.mirror.set_aside(after=done * continues)
        self._archive.point_at(done if continues else None, self._best.step)
        if self.config.checkpoint.export_freq:
            exports = CheckpointStore(self.config.export_dir).steps()
            set_aside([path for path in exports if step_of(path) > done * continues], self.config.export_dir)
        if not self._has_begun and not (continues and self.folder.owner().get("run_id") == self._id):
            set_aside([*records, *self.folder.trackers()], self.folder.path)
        elif later and self.config.checkpoint.resume != "auto":  # going back on purpose, from a history that was whole
            set_aside(records, self.folder.path, copy=True)
            set_aside(self.folder.trackers(), self.folder.path)
        if self.steps and self.folder.model.exists():  # it is of a step that is about to be passed
            set_aside([self.folder.model], self.folder.path)
        last_kept = done if self.resumed else -1
        self.folder.begin(self._id, self.config.algorithm, self.config.to_yaml(), last_kept, self._validation)
        self.recorder.begin()
        if not self._has_begun:
            self._timings.begin()
        self._has_begun = True
        if self.resumed:
            self.console.say(f"Resuming from {self.resumed.folder}")
            self._saver.export_if_due(self.resumed)
        self.console.begin(done, self.total_steps)

    def _validate(self, loop: Loop, step: int) -> Metrics:
        metrics = Metrics()
        with timed(metrics, "validation"):
            metrics |= loop.validate(step)
        self._timings.note("validation", metrics["time/validation"])
        return metrics

    def _log(self, step: int, metrics: Metrics) -> None:
        self.recorder.record(step, metrics)
        self.console.step(step, self.total_steps, metrics)
        self._best.note(step, metrics)

    def _save(self, loop: Loop, step: int, loop_state: dict[str, Any] | None = None) -> None:
        sound, self._sound = self._sound, None  # a save that fails is not tried again
        own = {
            "run_id": self._id,
            "description": self._description,
            "models": self._copies.state_dict(),
            "best": self._best.state_dict(),
            "protected": sorted(self._archive.protected),
            "samples_per_replica": samples_per_replica(self.config.training.model_dump()),
        }
        state = (loop_state or loop.state_dict()) | self._start.state_dict(self.config.checkpoint) | own
        self._saver.save(step, state, loop.models, loop.save)
        self._sound = sound
