"""The rehearsal of a training job in one layout: an unbroken run, its comparisons, and a resumed run."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.config.run import RunConfig
from nemo_rl.config.training import UpdateConfig
from nemo_rl.data.template import Template
from nemo_rl.models.experts.balancing import router_biases
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.policy.update_rules.adamw import MOMENTS
from nemo_rl.models.tokenizer import load_tokenizer
from nemo_rl.runtime.rehearsal.changes import with_options
from nemo_rl.runtime.rehearsal.checklist import Checklist, Mismatch
from nemo_rl.runtime.rehearsal.comparing import OUTPUT_TOLERANCE, compare_outputs, compare_tensors
from nemo_rl.runtime.rehearsal.measuring import Measurements, measure_run, resume_run
from nemo_rl.runtime.rehearsal.plain import PlainModel, trained_shapes
from nemo_rl.runtime.rehearsal.random_model import SmallModel
from nemo_rl.runtime.rehearsal.small_job import LOOP_STEPS
from nemo_rl.runtime.train import Loop

_LEAST_CHANGE = 20 * OUTPUT_TOLERANCE  # of the log-probs by an update, for a sync to be judged


def rehearse_training(
    config: RunConfig, loop: Loop, models: dict[str, SmallModel], checklist: Checklist, label: str
) -> None:
    """Run the shrunken job and check it. `label` follows the name of each check."""
    with checklist.required(f"steps{label}"):
        measured = measure_run(config, loop)
    checks = _Checks(config, models, measured, checklist)
    checklist.verify(f"steps{label}", checks.steps)
    checklist.verify(f"loading{label}", checks.loading)
    for role in measured.probes:
        checklist.verify(f"{role}'s outputs{label}", checks.outputs, role)
        checklist.verify(f"{role}'s gradient{label}", checks.gradient, role)
        checklist.verify(f"{role}'s router bias{label}", checks.router_bias, role)
    checklist.verify(f"reference{label}", checks.reference)
    checklist.verify(f"teacher{label}", checks.teacher)
    checklist.verify(f"weight sync{label}", checks.weight_sync)
    checklist.verify(f"export{label}", checks.export)
    checklist.verify(f"resume{label}", checks.resume, loop)  # last, because it takes the run back


@dataclass(frozen=True)
class _Checks:
    """Each public method returns what it found, or None if it does not apply, or raises a `Mismatch`."""

    config: RunConfig
    models: dict[str, SmallModel]
    measured: Measurements
    checklist: Checklist

    def steps(self) -> str:
        rows = [row for row in self.measured.metrics if 1 <= row["step"] <= LOOP_STEPS]
        if len(rows) < LOOP_STEPS:
            raise Mismatch(f"the loop ended after {len(rows)} of its {LOOP_STEPS} steps")
        for row in rows:
            for name in ("train/loss", "train/grad_norm", "train/value_loss", "train/value_grad_norm"):
                if name in row and (row[name] is None or not math.isfinite(row[name])):
                    raise Mismatch(f"{name} is not finite in step {row['step']}")
        if not any(row.get("train/grad_norm") for row in rows):
            self.checklist.add_gap("The gradient of the job's own loss: it was 0 on a random model's samples.")
        validated = "validated and saved" if self.config.data.has_validation else "saved"
        return f"the job's loop took {LOOP_STEPS} steps, and {validated}."

    def loading(self) -> str | None:
        batch = self.measured.initial
        if batch is None:
            return None
        expected = self._initial_policy().outputs(batch, ["logprobs"])["logprobs"]
        difference = "before any update, the trainer's log-probs differ from those of transformers on the same files"
        error = self._compare(batch.trained_only()["logprobs"], expected, difference)
        return f"before any update, the log-probs are within {error:.0e} of transformers' on the same files."

    def outputs(self, role: str) -> str:
        probe = self.measured.probes[role]
        expected = self._after_the_loop(role).outputs(probe.batch, probe.loss.needs)
        errors = [
            self._compare(probe.before[name], expected[name], f"the {role}'s {name} differ from transformers'")
            for name in expected
        ]
        names = " and ".join(sorted(expected)).replace("logprobs", "log-probs")
        return f"after {LOOP_STEPS} steps, its {names} are within {max(errors):.0e} of transformers'."

    def gradient(self, role: str) -> str:
        probe = self.measured.probes[role]
        actual = self._applied_gradient(role)
        expected = self._after_the_loop(role).gradients(probe.batch, probe.loss)
        error = compare_tensors(actual, expected, f"the {role}'s gradient differs from transformers'")
        norm = math.hypot(*(float(expected[name].norm()) for name in actual))
        if not norm:
            raise Mismatch(f"none of the {role}'s trained weights has a gradient")
        if not math.isclose(probe.grad_norm, norm, rel_tol=1e-3):
            raise Mismatch(f"the {role}'s gradient is clipped by a norm of {probe.grad_norm:.4g}, and has {norm:.4g}")
        return f"all {len(actual)} trained tensors match transformers', to a relative {error:.0e}."

    def router_bias(self, role: str) -> str | None:
        probe = self.measured.probes[role]
        spec = probe.spec
        if not spec.router_bias_update_rate:
            return None
        loads = self._after_the_loop(role).expert_loads(probe.batch, probe.loss.needs)
        before = self._read(self._folder(LOOP_STEPS, role), role, "weights")
        after = self._read(self._folder(LOOP_STEPS + 1, role), role, "weights")
        actual = {}
        expected = {}
        for name, layer in router_biases(skeleton(probe.recipe.config())).items():
            if layer is not None and spec.trains(name, None):
                load = loads[layer].double()
                moved = before[name] + spec.router_bias_update_rate * (load.mean() - load).sign().float()
                actual[name] = after[name] - before[name]
                expected[name] = moved - before[name]
        compare_tensors(actual, expected, f"the {role}'s router biases do not follow the loads in transformers")
        return f"an update moved the biases of {len(actual)} router(s) as the experts' loads in transformers say."

    def reference(self) -> str | None:
        batch = self.measured.probes["policy"].batch
        if "reference_logprobs" not in batch.columns:
            return None
        is_refreshed = self.config.generates and self.config.rl.reference.refresh
        plain = self._after_the_loop("policy") if is_refreshed else self._initial_policy()
        model = "refreshed" if is_refreshed else "initial"
        expected = plain.outputs(batch, ["logprobs"])["logprobs"]
        difference = f"the reference's log-probs differ from the {model} model's in transformers"
        error = self._compare(batch.trained_only()["reference_logprobs"], expected, difference)
        return f"its log-probs are within {error:.0e} of the {model} model's in transformers."

    def teacher(self) -> str | None:
        if self.measured.teacher is None:
            return None
        recipe, batch = self.measured.teacher
        small = self.models.get(recipe.key, self.models["policy.model_name"])  # which may teach itself
        plain = PlainModel.before_training(small.unquantized, recipe, self._temperature)
        expected = plain.outputs(batch, ["logprobs"])["logprobs"]
        difference = "the teacher's log-probs differ from transformers'"
        error = self._compare(batch.trained_only()["logprobs"], expected, difference)
        return f"its log-probs are within {error:.0e} of transformers'."

    def weight_sync(self) -> str | None:
        if self.measured.synced is None:
            return None
        probe = self.measured.probes["policy"]
        change = float((probe.after["logprobs"] - probe.before["logprobs"]).abs().max())
        if not change > _LEAST_CHANGE:
            raise Mismatch(f"an update moved the log-probs by only {change:.2g}, so a missed sync would not show")
        batch = self.measured.synced.trained_only()
        engine = f"the {self.config.generation.backend} engine"
        difference = f"{engine} does not compute the synced model: its log-probs differ from the trainer's"
        error = self._compare(batch["sampler_logprobs"], batch["logprobs"], difference)
        return f"after an update that moved log-probs by {change:.2g}, {engine} is within {error:.0e} of the trainer."

    def export(self) -> str:
        probe = self.measured.probes["policy"]
        folder = self.config.log_dir / "model"
        plain = PlainModel.from_folder(folder, probe.recipe, self._temperature)
        expected = plain.outputs(probe.batch, probe.loss.needs)
        errors = [
            self._compare(expected[name], probe.after[name], f"the export's {name} differ from the trainer's")
            for name in expected
        ]
        exported = Template(load_tokenizer(str(folder), "export"))
        saved = Template(load_tokenizer(str(self._folder(LOOP_STEPS, "policy") / "huggingface"), "export"))
        if exported.tokenizer.chat_template != saved.tokenizer.chat_template:
            raise Mismatch("the export has another chat template than the run")
        return f"transformers loads it whole, and its outputs are within {max(errors):.0e} of the trainer's."

    def resume(self, loop: Loop) -> str:
        """Take the run back to its first checkpoint, as if it had been killed there, and compare the next step."""
        config = self.config
        unbroken = config.log_dir.with_name("unbroken")
        loaded = config.log_dir.with_name("loaded")
        unbroken_samples = self._samples()
        self._folder(LOOP_STEPS).rename(unbroken)
        shutil.rmtree(self._folder(LOOP_STEPS + 1))
        shutil.rmtree(config.log_dir / "model")
        resume_run(with_options(config, {"checkpoint.export_final": False}), loop, loaded)

        start = self._folder(LOOP_STEPS - 1)
        for part in ("weights", *MOMENTS):
            difference = f"the policy's {part} are not those of the checkpoint that it resumed from,"
            compare_tensors(
                self._read(loaded, "policy", part), self._read(start / "policy", "policy", part), difference
            )
        if not self._has_the_same_samples(unbroken_samples):
            self.checklist.add_gap("The step after a resume: the job's samples or rewards are not the same each time.")
            return "the resumed run has the checkpoint's weights and optimizer, and takes a step."

        errors = []
        for role in self.measured.probes:
            before = self._read(start / role, role, "weights")
            resumed = self._read(self._folder(LOOP_STEPS, role), role, "weights")
            expected = self._read(unbroken / role, role, "weights")
            for name, weight in before.items():  # an update is small beside the weights, and is what must agree
                resumed[name] = resumed[name].float() - weight.float()
                expected[name] = expected[name].float() - weight.float()
            difference = f"after a resume, the {role}'s next update differs from the unbroken run's"
            errors.append(compare_tensors(resumed, expected, difference))
        agreement = f"to a relative {max(errors):.0e}" if max(errors) else "bit for bit"
        return f"resumed from step {LOOP_STEPS - 1}, the next update is the unbroken run's, {agreement}."

    def _samples(self) -> list[dict[str, Any]]:
        """Return the episodes of the loop's last step. A supervised run has none."""
        file = self.config.log_dir / "rollouts" / f"step_{LOOP_STEPS}.jsonl"
        return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []

    def _has_the_same_samples(self, unbroken: list[dict[str, Any]]) -> bool:
        """Return whether the resumed step was trained on the unbroken one's samples. Raise if it had to be."""
        if not self.config.generates:
            return True
        if self.config.max_staleness:  # the unbroken run sampled this step with older weights
            return False
        resumed = self._samples()

        def agree(column: str) -> bool:
            return [row.get(column) for row in resumed] == [row.get(column) for row in unbroken]

        env = self.config.env
        if not (env.is_multi_turn or env.gives_rewards):  # an environment may have chance or state of its own
            for column in ("prompt", "response"):
                if not agree(column):
                    raise Mismatch(f"after a resume, the next step has other {column}s than in the unbroken run")
        return all(map(agree, ("prompt", "response", "transcript", "reward")))

    @property
    def _temperature(self) -> float:
        return self.config.generation.temperature if self.config.generates else 1.0

    def _compare(self, actual: Tensor, expected: Tensor, difference: str) -> float:
        return compare_outputs(actual, expected, difference, self._temperature)

    def _folder(self, step: int, role: str = "") -> Path:
        return self.config.save_dir / f"step_{step}" / role

    def _initial_policy(self) -> PlainModel:
        folder = self.models["policy.model_name"].unquantized
        return PlainModel.before_training(folder, self.measured.probes["policy"].recipe, self._temperature)

    def _after_the_loop(self, role: str) -> PlainModel:
        recipe = self.measured.probes[role].recipe
        return PlainModel.from_checkpoint(self._folder(LOOP_STEPS, role), recipe, self._temperature)

    def _read(self, folder: Path, role: str, part: str) -> dict[str, Tensor]:
        """Read a role's saved weights, or one of AdamW's moments. A frozen weight has no moments."""
        shapes = trained_shapes(self.measured.probes[role].recipe)
        if part == "weights":
            return {name: tensor.whole() for name, tensor in open_shards(folder / "weights", shapes).items()}
        moments = open_shards(folder / "optimizer", {f"{part}.{name}": shapes[name] for name in shapes}, strict=False)
        return {name.removeprefix(f"{part}."): tensor.whole() for name, tensor in moments.items()}

    def _applied_gradient(self, role: str) -> dict[str, Tensor]:
        """Return the gradient of the probe's update as the optimizer got it, from the change in AdamW's first moment.

        So it has been through every reduction and every shard, whatever the backend.
        """
        options: UpdateConfig = self.config.ppo.critic if role == "critic" else self.config.training
        beta = options.adam_betas[0]
        clipping = min(1.0, (options.max_grad_norm or math.inf) / (self.measured.probes[role].grad_norm + 1e-6))
        before = self._read(self._folder(LOOP_STEPS, role), role, "exp_avg")
        after = self._read(self._folder(LOOP_STEPS + 1, role), role, "exp_avg")
        return {name: (after[name] - beta * before[name]) / ((1 - beta) * clipping) for name in after}
