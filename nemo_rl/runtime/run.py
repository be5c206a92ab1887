"""What a training loop is given. `rl/run.py` and `supervised/run.py` add the methods of each kind of algorithm."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self, SupportsFloat

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.metrics import timed
from nemo_rl.models.export import export
from nemo_rl.models.policy.interface import Loss
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.lifecycle.result import RunResult
from nemo_rl.runtime.lifecycle.stepper import Stepper
from nemo_rl.runtime.lifecycle.workload import Workload
from nemo_rl.runtime.rows import RowReader
from nemo_rl.seeds import derive_seed


class Run:
    """A run whose workers are up, with the weights of its newest checkpoint if it has one.

    `nemo_rl.train(config, loop=f)` passes one to `f`, and `nemo_rl.start(config)` returns one. It is an `RLRun` for
    GRPO and distillation, a `PPORun` for PPO, and a `SupervisedRun` for SFT, DPO, KTO and reward models.
    """

    def __init__(self, workload: Workload, stepper: Stepper, reader: RowReader) -> None:
        self._open: tuple[Workload, Stepper] | None = (workload, stepper)
        self._state = stepper.state
        self._reader = reader
        self._supervisor = workload.supervisor
        self._on_close: Callable[[BaseException | None], RunResult | None] | None = None
        self._result: RunResult | None = None

    @property
    def policy(self) -> Policy:
        """The model that is trained."""
        return self._workload.policy

    @property
    def tokenizer(self) -> Any:
        """The policy's tokenizer, from transformers."""
        return self._reader.model.template.tokenizer

    @property
    def state(self) -> dict[str, Any]:
        """A dict for whatever your loop carries from step to step. It is saved in checkpoints and restored from them.

        It holds numbers, text, tensors and batches, and plain dicts, lists, tuples and sets of those.
        """
        return self._state

    @property
    def seed(self) -> int:
        """A seed for your own random choices in this step. It is the same in any layout and after a resume."""
        return derive_seed(self._supervisor.settings.seed, "loop", self._workload.step)

    @property
    def total_steps(self) -> int:
        """The number of the last step, from the config's `max_num_steps` or `max_num_epochs`."""
        return self._supervisor.total_steps

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl` so far."""
        return self._supervisor.folder.history()

    @property
    def result(self) -> RunResult | None:
        """Where the files are, once a run from `nemo_rl.start` has been closed after at least one step."""
        return self._result

    def steps(self, count: int | None = None) -> Iterator[int]:
        """Yield the number of each step that is left. They count from 1, and go on after the newest checkpoint.

        Between two steps the run logs the metrics, and it validates, saves or stops if that is due. `break` ends the
        run at this step, as if it were the last.

        Args:
            count: Take at most so many steps. A later call goes on after them.
        """
        if count is not None and not (isinstance(count, int) and count >= 0):
            raise UserError(f"run.steps: `count` must be a whole number of at least 0, not {count!r}.")
        return self._stepper.steps(count)

    def log(self, metrics: Mapping[str, SupportsFloat], *, prefix: str = "") -> None:
        """Add metrics to this step's, as `train/NAME`. A name that is logged several times in a step is averaged.

        Args:
            metrics: Numbers, or tensors of one element, by name.
            prefix: Text to put before each name.
        """
        if not isinstance(metrics, Mapping):
            raise UserError(f"run.log takes a dict of names and numbers, not a {type(metrics).__name__}.")
        self._workload.metrics.logged.append({f"{prefix}{name}": _number(name, own) for name, own in metrics.items()})

    def batch_from_rows(self, rows: Iterable[Mapping[str, Any]], *, pairs: bool = False) -> Batch:
        """Tokenise rows of your own with the run's chat template, and mark the assistant's tokens as trained.

        Args:
            rows: Dicts in any form that SFT reads, such as `{"prompt": ..., "response": ...}` or `{"messages": ...}`.
            pairs: Read them as DPO does, with `chosen` and `rejected`, and return a batch for a pair loss.
        """
        return self._reader.batch(rows, pairs=pairs)

    def add_logprobs(self, batch: Batch, loss: Loss) -> Batch:
        """Add the columns `reference_logprobs` and `teacher_logprobs`, each only if the loss compares with that model.

        The reference is the model that the run began with. It is loaded when it is first needed. With LoRA it is the
        policy with its adapter off.
        """
        workload = self._workload
        if "reference" in loss.compares_with:
            batch = workload.with_reference_logprobs(batch, loss)
        if "teacher" in loss.compares_with:
            if not workload.teacher:
                raise UserError("The loss compares with a teacher, and this config has none.")
            with timed(workload.metrics.times, "logprobs"):
                batch = batch.with_columns(teacher_logprobs=workload.teacher.forward(batch, "logprobs")["logprobs"])
        return batch

    def save(self) -> None:
        """Save a checkpoint now. Inside the `for` over the steps, it is saved when the step ends."""
        self._stepper.save()

    def export(self, folder: str | PathLike[str]) -> Path:
        """Save a checkpoint, write the policy to `folder` for transformers and vLLM, and return that path."""
        if self._open:  # or else closing has saved it
            if self._stepper.is_in_a_step:
                raise UserError(
                    "run.export cannot be called inside a step. Call it after the `for`, or set export_freq."
                )
            self.save()
        if not (checkpoint := self._supervisor.saver.latest):
            raise UserError("run.export: the run has not taken a step yet.")
        export(checkpoint.folder, Path(folder))
        return Path(folder)

    def close(self) -> RunResult | None:
        """End a run from `nemo_rl.start`: validate, save and export its last step, and stop the workers.

        It returns `result`. Leaving a `with` block does the same.
        """
        self._close(None)
        return self._result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def _close(self, error: BaseException | None) -> None:
        if not self._open:
            return
        if not self._on_close:
            raise UserError("nemo_rl.train closes its run itself. To end it early, `break` or `return`.")
        try:
            self._result = self._on_close(error)
        finally:
            self._release()
            gc.collect()  # a model's modules are in reference cycles, and the next run may need their memory at once

    def _release(self) -> None:
        """Let go of the workers. With one worker the models are in this process, and would last as long as the run."""
        self._open = None
        self._on_close = None

    @property
    def _workload(self) -> Workload:
        return self._require_open()[0]

    @property
    def _stepper(self) -> Stepper:
        return self._require_open()[1]

    def _require_open(self) -> tuple[Workload, Stepper]:
        if not self._open:
            raise UserError("This run is closed. `nemo_rl.start(config)` opens it again, at its newest checkpoint.")
        return self._open


def _number(name: str, value: Any) -> float:
    if type(value) is int:
        return value
    try:
        return value.__float__()  # which, unlike `float`, reads no text
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UserError(f"run.log: `{name}` must be one number, and is a {type(value).__name__}.") from None
