"""What outlasts a run's workers: its folders, its records, the checkpoint to go on from, and restarts after a fault."""

import logging
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.archive import Archive
from nemo_rl.checkpoint.changes import all_changes, refuse_changes
from nemo_rl.checkpoint.store import Checkpoint, CheckpointStore, DamagedCheckpoint, step_of
from nemo_rl.checkpoint.verification import Verifier, verify_models
from nemo_rl.config.training import UpdateConfig
from nemo_rl.distributed.faults import Retries, WorkerFault
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.metrics import Metrics
from nemo_rl.models.copies import current_copies
from nemo_rl.models.export import export
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.lifecycle.best import Best
from nemo_rl.runtime.lifecycle.result import RunResult
from nemo_rl.runtime.lifecycle.resuming import Start, find_start, protected_steps
from nemo_rl.runtime.lifecycle.saving import Saver
from nemo_rl.runtime.lifecycle.schedule import learning_rate, samples_per_replica, total_steps
from nemo_rl.runtime.lifecycle.settings import RunSettings
from nemo_rl.runtime.lifecycle.stopping import Stop, Stopped
from nemo_rl.runtime.lifecycle.timings import Timings
from nemo_rl.runtime.observing.profiler import Profiler
from nemo_rl.runtime.observing.recorder import Recorder
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.rollout_writer import RolloutWriter
from nemo_rl.tracking.run_folder import Resume, RunFolder, exclusive, set_aside

log = logging.getLogger("nemo_rl")


class DamagedStart(Exception):
    """The workers found the checkpoint to go on from damaged, so another must be chosen."""


class Supervisor:
    """One lasts for a whole run. Each set of workers has a `Stepper`, which calls it between the steps."""

    def __init__(
        self,
        settings: RunSettings,
        console: Console,
        stop: Stop,
        archive: Archive,
        timings: Timings,
        recorder: Recorder,
        description: dict[str, Any],
        validation: str,
    ) -> None:
        self.settings = settings
        self.console = console
        self.stop = stop
        self.timings = timings
        self.recorder = recorder
        self.folder = RunFolder(settings.log_dir)
        self.rollout_writer = RolloutWriter(self.folder)
        self.profiler = Profiler(settings.profile, self.folder)
        self.saver = Saver(settings, archive, timings)
        self.total_steps = 0
        self._archive = archive
        self._best = Best(settings, validation)
        self._verifier = Verifier()
        self._copies = current_copies()
        self._description = description
        self._validation = validation
        self._has_begun = False
        self._last_words = ""
        self.choose_start()

    @classmethod
    @contextmanager
    def open(
        cls, settings: RunSettings, console: Console, stop: Stop, description: dict[str, Any], validation: str
    ) -> Iterator["Supervisor"]:
        """Take the run's folders for as long as it lasts.

        `description` is all that decides what the run learns, and `validation` a hash of what it is validated on.
        """
        folders = {settings.export_dir.resolve(): "checkpoint.export_dir"} if settings.checkpoint.export_freq else {}
        folders[settings.save_dir.resolve()] = "checkpoint.save_dir"
        folders[settings.log_dir.resolve()] = "logger.log_dir"
        with ExitStack() as stack:
            for folder, key in folders.items():
                stack.enter_context(exclusive(folder, key))
            timings = Timings(settings, stop)
            on_upload = partial(timings.record, "upload")
            archive = stack.enter_context(Archive.open(settings.save_dir, settings.checkpoint, on_upload))
            recorder = stack.enter_context(Recorder.open(settings, RunFolder(settings.log_dir), console))
            supervisor = cls(settings, console, stop, archive, timings, recorder, description, validation)
            stack.enter_context(supervisor.rollout_writer)  # it ends first, since the report shows its rows
            yield supervisor
        if supervisor._last_words:
            console.say(supervisor._last_words)

    def say_last(self, text: str) -> None:
        """Have this printed once the uploads, the trackers and the report are done."""
        self._last_words = text

    def schedule(self, steps_per_epoch: int, update_size: int) -> None:
        """Settle the run's length, and refuse a checkpoint that does not fit it."""
        options = self.settings.training
        self.total_steps = total_steps(options, steps_per_epoch)
        if options.warmup_steps > self.total_steps:
            key = f"{self.settings.algorithm}.warmup_steps"
            log.warning("%s is %d, and the run ends after %d.", key, options.warmup_steps, self.total_steps)
        self._refuse_another_schedule(update_size)
        self._verify_if_finished()
        if not self.steps:
            self.console.say(
                "This run has finished. Raise its steps to go on, or set checkpoint.resume=never to redo it."
            )
            if self.needs_validation:
                self.console.say(
                    "Its model has not been validated on these rows with these options, so that is done now."
                )

    def has_work(self) -> bool:
        return bool(self.steps) or self.needs_validation

    def _refuse_another_schedule(self, update_size: int) -> None:
        """Compare the values that take effect, whichever options they come from."""
        if not self.resumed or self.settings.checkpoint.allow_changes:
            return
        # Updates after a loop's last step count as one more, which the config never asked for.
        done = min(self.resumed.step, self.resumed.state.get("total_steps", self.resumed.step))
        saved = {"the samples in an update": self.resumed.state["update_size"], "the steps": done}
        current = {"the samples in an update": update_size, "the steps": min(self.total_steps, done)}
        refuse_changes(saved, current, str(self.resumed.folder))

    @property
    def needs_validation(self) -> bool:
        """Whether a run that has no steps left lacks the figures of the validation that it is asked for now."""
        return bool(self._validation) and not self.folder.has_validated(self._id, self._start.step, self._validation)

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint that the workers start from."""
        return self._start.checkpoint

    @property
    def loads_optimizer(self) -> bool:
        return self._start.with_optimizer

    @property
    def steps(self) -> range:
        """The steps that were left to do when the workers started."""
        return range(self._start.step + 1, self.total_steps + 1)

    def learning_rate(self, peak: float, options: UpdateConfig, step: int, first_update: int = 1) -> float:
        """Return a model's rate at a step. Its schedule runs from its first update to the run's last step."""
        before = max(self._start.schedule_start, first_update - 1)
        return learning_rate(peak, options, step - before, self.total_steps - before)

    def copy_models(self) -> None:
        """Keep the local models that the run starts from beside its checkpoints."""
        self._copies.make()

    def with_restarts(self, attempt: Callable[[Timeouts], None]) -> None:
        """Call `attempt`, which starts workers and trains. After a fault, call it again from the last checkpoint."""
        options = self.settings.recovery
        retries = Retries(options.max_restarts)
        timeouts = Timeouts.of(options)
        self.copy_models()
        while self.has_work() and not self.stop.reason:
            try:
                attempt(timeouts)
                break
            except Stopped:
                break
            except DamagedStart:
                pass  # the next choice says so
            except WorkerFault as fault:
                if self.stop.reason:  # a scheduler may have signalled the workers too
                    break
                retries.count_fault(fault, self._done, "Restarting the workers")
                timeouts = Timeouts.of(options, after_a_fault=True)
                if not self._has_begun:  # the choice stands
                    continue
            finally:
                self.saver.settle()
            self.choose_start()
            self._verify_if_finished()
        self.leave_if_stopped()

    @contextmanager
    def on_workers(self, workers: WorkerGroup) -> Iterator[None]:
        """Have new workers verify the checkpoint to go on from. A save that outlasts the block is given up."""
        with self.saver.while_workers_live():
            if not self._is_start_whole(workers):
                raise DamagedStart
            try:
                yield
            except Stopped:
                self.saver.finish()
                raise

    def leave_if_stopped(self) -> None:
        """If a signal or a time limit came before the last step, say so and raise what ends the process."""
        saved = self.saver.latest.step if self.saver.latest else 0
        if self.stop.reason and saved < self.total_steps:
            if self._has_begun:
                self._archive.finish_uploads(self._best.step)
            self.console.say(f"Stopped by {self.stop.reason}. The same command goes on after step {saved}.")
            self.stop.leave()

    def finish(self) -> RunResult:
        """Upload and export the last checkpoint, and return where everything is."""
        latest = self.saver.latest
        model = self.folder.model if self.settings.checkpoint.export_final else None
        assert latest, "the last step is always saved"
        has_own_records = self.folder.owner().get("run_id") == self._id
        if has_own_records and not self._has_begun:  # so that trackers catch up
            self.recorder.begin()
        if self._archive.holds(latest):
            self._archive.finish_uploads(self._best.step)
        self.saver.export_if_due(latest)
        if model and model.exists() and not has_own_records:
            set_aside([model], self.folder.path)
        if model and not model.exists():
            export(latest.folder, model)
        best = self._archive.fetch(step) if (step := self._best.step) and step in self._archive else None
        return RunResult(self.folder.path, latest.folder, model, self.folder.history() if has_own_records else [], best)

    def choose_start(self) -> None:
        """Find the checkpoint to go on from: at first as the options say, and after a fault the run's own newest."""
        check = self._verifier.refuse_if_damaged
        if not self._has_begun:
            self._first = find_start(self.settings.checkpoint, self._archive, self._description, check)
            self._go_on_from(self._first)
            self._id = self.resumed.state["run_id"] if self.resumed else uuid.uuid4().hex
            self._done = self._start.step
        elif newest := self._archive.store.newest(check=check):
            self._go_on_from(Start.at(newest, self._archive, self.settings.checkpoint, self._description))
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
            self.choose_start()
        if not self.steps:
            verify_models(workers=None)

    def _go_on_from(self, start: Start) -> None:
        self._start = start
        self.saver.latest = start.checkpoint
        state = start.checkpoint.state if start.checkpoint and start.is_own else {}
        self._best.load_state_dict(state.get("best", {}), self._archive)
        self._archive.protected = protected_steps(start, self._archive, self.settings.checkpoint, self._best.step)

    def validates_at(self, step: int) -> bool:
        period = self.settings.training.val_period
        return self.settings.has_validation and (step >= self.total_steps or bool(period and step % period == 0))

    def is_save_due(self, step: int) -> bool:
        return self.saver.is_due(step) or step in (self.total_steps, self._best.step)

    def note_progress(self, step: int) -> None:
        """Record that a step is done. Only faults with no progress between them count towards `max_restarts`."""
        self._done = step

    def may_have_to_stop_before(self, step: int) -> bool:
        return bool(self.stop.reason or self._limit_before(step))

    def must_stop_before(self, step: int) -> bool:
        """Decide after a save. The time that it really took may show that there is room for more steps."""
        if not self.stop.reason:
            self.saver.finish()
            self._archive.wait_for_uploads()
            limit = self._limit_before(step)
            self.stop.reason = self.stop.reason or limit  # a signal may have come meanwhile
        return self.stop.reason is not None

    def _limit_before(self, step: int) -> str | None:
        """Name the time limit that might come before this step is done and saved, if one might."""
        needed = self.timings.seconds_needed(
            validates=self.validates_at(step),
            is_saving=self.saver.is_saving,
            uploads_left=self._archive.uploads_left,
        )
        return self.stop.limit_within(needed)

    def begin(self) -> None:
        """Once nothing can refuse the run any more, move an earlier run's files out of the way."""
        self.rollout_writer.finish()  # after a restart, it may still be at a step that is about to be done again
        done = self._start.step
        continues = self._start.is_own
        kept = done if continues else 0  # the last step whose files are this run's
        store = self._archive.store
        later = [folder for folder in store.steps() if not continues or step_of(folder) > done]
        records = self.folder.records()
        if later:
            self._archive.wait_for_uploads()
        set_aside(later, store.folder)
        self._verifier = Verifier()  # what was damaged is out of the way, and its name will be used again
        if self._archive.mirror and not self._has_begun:
            self._archive.mirror.set_aside(after=kept)
        self._archive.update_links(done if continues else None, self._best.step)
        if self.settings.checkpoint.export_freq:
            exports = CheckpointStore(self.settings.export_dir).steps()
            set_aside([path for path in exports if step_of(path) > kept], self.settings.export_dir)
        if not self._has_begun and not (continues and self.folder.owner().get("run_id") == self._id):
            set_aside([*records, *self.folder.trackers()], self.folder.path)
        elif (
            later and self.settings.checkpoint.resume != "auto"
        ):  # going back on purpose, from a history that was whole
            set_aside(records, self.folder.path, copy=True)
            set_aside(self.folder.trackers(), self.folder.path)
        if self.steps and self.folder.model.exists():  # it is of a step that is about to be passed
            set_aside([self.folder.model], self.folder.path)
        last_kept = done if self.resumed else -1
        settings = self.settings
        self.folder.begin(self._id, settings.algorithm, settings.yaml, last_kept, self._validation, self.total_steps)
        if self.resumed and self.steps:
            self._record_resume(self.resumed, goes_back=bool(later) and settings.checkpoint.resume != "auto")
        self.recorder.begin()
        if not self._has_begun:
            self.timings.begin()
        self._has_begun = True
        if self.resumed:
            self.console.say(f"Resuming from {self.resumed.folder}")
            self.saver.export_if_due(self.resumed)
        self.console.begin(done, self.total_steps)

    def _record_resume(self, checkpoint: Checkpoint, *, goes_back: bool) -> None:
        """Note in the run folder that the run goes on from this checkpoint, and what differs from it."""
        resume = Resume(checkpoint.step, "resume", all_changes(checkpoint, self._description, self.settings.shown))
        if self._has_begun:
            resume = resume._replace(reason="fault")
        elif not self._start.is_own:
            resume = resume._replace(reason="load")
        elif goes_back:
            resume = resume._replace(reason="rewind")
        self.folder.add_resume(resume)

    def log(self, step: int, metrics: Metrics) -> None:
        """Take a step's metrics to the run folder, the trackers and the console."""
        self.recorder.record(step, metrics)
        self.console.step(step, self.total_steps, metrics)
        self._best.record(step, metrics)

    def save(
        self, step: int, state: dict[str, Any], models: Mapping[str, Policy], write_files: Callable[[Path], None]
    ) -> None:
        """Save a checkpoint. `state` joins the run's own in the manifest, and `write_files` adds to its folder."""
        own = {
            "run_id": self._id,
            "total_steps": self.total_steps,
            "description": self._description,
            "models": self._copies.state_dict(),
            "best": self._best.state_dict(),
            "protected": sorted(self._archive.protected),
            "samples_per_replica": samples_per_replica(self.settings.training.model_dump()),
        }

        def write_rest(folder: Path) -> None:
            write_files(folder)
            self.rollout_writer.wait()  # a run that resumes from here will not write this step's rollouts again

        self.saver.save(step, state | self._start.state_dict(self.settings.checkpoint) | own, models, write_rest)
