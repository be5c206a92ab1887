"""Recording the steps that `profile.steps` names."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save

from nemo_rl.batch import Batch
from nemo_rl.config.profile import ProfileConfig
from nemo_rl.distributed.instruments import UNDER_NSYS, Instruments
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.runtime.observing.processes import Workers, remote
from nemo_rl.tracking.run_folder import RunFolder

log = logging.getLogger("nemo_rl")

NSYS = "nsys profile --capture-range=cudaProfilerApi --capture-range-end=repeat"
_WRITING_SECONDS = 600
_WRITING_AFTER_A_FAULT_SECONDS = 60  # other ranks may never leave their collective


def check_profile(options: ProfileConfig, shapes: Sequence[ClusterShape], steps: range) -> None:
    """Refuse a profile that these devices cannot record, and warn of steps that the run does not take."""
    on_gpu = shapes[0].device.type == "cuda"
    if not (options.steps and steps):
        return
    size = max(shape.world_size for shape in shapes)
    if max(options.ranks or [0]) >= size:
        raise UserError(f"profile.ranks: the highest rank in this run is {size - 1}")
    if options.tool == "nsight" and not on_gpu:
        raise UserError("profile.tool: nsight records GPUs, and this run has none. Use torch.")
    if options.tool == "nsight" and not shapes[0].address and UNDER_NSYS not in os.environ:
        raise UserError(f"profile.tool: for nsight, put `{NSYS}` before the command")
    if options.memory and not on_gpu and options.tool != "torch":
        raise UserError("profile.memory: on a CPU, allocations are part of the trace of profile.tool=torch")
    if missed := [str(step) for step in options.steps if step not in steps]:
        log.warning("profile.steps has %s, and this run takes steps %d to %d.", ", ".join(missed), steps[0], steps[-1])


class Profiler:
    """Writes traces and batches of the chosen steps into the run's `profile/` folder."""

    def __init__(self, options: ProfileConfig, folder: RunFolder) -> None:
        self._options = options
        self._folder = folder.profile.absolute()

    @contextmanager
    def recording(self, step: int, here: Instruments, workers: Workers) -> Iterator[None]:
        """Record the block on the driver and the workers, if this step is one of those to profile."""
        options = self._options
        folder = self._step_folder(step)
        start = time.time()
        if step not in options.steps:
            yield
            return
        chosen = [process for process in remote(workers) if options.ranks is None or process.rank in options.ranks]
        started = [process.ask("start", options, folder / f"{process.role}_{process.rank}") for process in chosen]
        with _warn_on_failure("The driver"):
            here.start(options, folder / "driver")
        wait_seconds = _WRITING_AFTER_A_FAULT_SECONDS
        try:
            yield
            wait_seconds = _WRITING_SECONDS
        finally:  # a step that runs out of memory is the one to look at
            stopped = [process.ask("stop") for process in chosen]
            with _warn_on_failure("The driver"):
                here.stop()
            wait(stopped, wait_seconds)
            for process, *calls in zip(chosen, started, stopped, strict=True):
                with _warn_on_failure(f"The {process.role} worker of rank {process.rank}"):
                    for call in calls:
                        call.result(timeout=0)
        if options.ray_timeline and workers["policy"].slots[0].remote:
            from nemo_rl.distributed.ray_timeline import write_timeline

            with _warn_on_failure("Ray's timeline"):
                write_timeline(folder / "ray_timeline.json", start)

    def dump(self, step: int, batch: Batch) -> None:
        """Save a profiled step's batch, with `profile.batches`."""
        if self._options.batches and step in self._options.steps:
            tensors = {"lengths": batch.lengths, **batch.columns, **batch.scalars}
            if batch.kept_tokens is not None:
                tensors["kept_tokens"] = batch.kept_tokens
            with _warn_on_failure("The batch"):
                copies = {name: tensor.clone() for name, tensor in tensors.items()}
                (self._step_folder(step) / "batch.safetensors").write_bytes(save(copies))

    def _step_folder(self, step: int) -> Path:
        return self._folder / f"step_{step}"


@contextmanager
def _warn_on_failure(what: str) -> Iterator[None]:
    """Turn an error in the block into a warning, because a failed profile must not end the run."""
    try:
        yield
    except Exception as error:
        log.warning("%s was not recorded: %s", what, str(error).partition("\n")[0] or type(error).__name__)
