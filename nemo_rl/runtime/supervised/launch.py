"""From a config to the workers of a supervised run. Everything that can be refused comes before any worker starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nemo_rl.algorithms.objective import SupervisedObjective
from nemo_rl.config.run import RunConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.packs import Packs
from nemo_rl.data.parsing import RowParser
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.errors import UserError
from nemo_rl.models.origin import identity
from nemo_rl.models.policy.divergence import Divergence
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.runtime.lifecycle.result import RunResult
from nemo_rl.runtime.lifecycle.stepper import Callback, Stepper
from nemo_rl.runtime.lifecycle.supervisor import Supervisor
from nemo_rl.runtime.observing.profiler import check_profile
from nemo_rl.runtime.plan.compiling import with_compiled_layers
from nemo_rl.runtime.plan.hints import check_hints_of_examples, plan_hints
from nemo_rl.runtime.plan.inputs import Inputs
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.model import ModelPlan, plan_model
from nemo_rl.runtime.plan.model_specs import model_specs
from nemo_rl.runtime.plan.notices import facts_of, warn_of_unused_options
from nemo_rl.runtime.plan.planning import make_plan
from nemo_rl.runtime.plan.steps import (
    DEFAULT_BATCH_SIZE,
    check_updates,
    plan_order,
    plan_pack_order,
    rows_in_a_step,
    update_size,
    validation_rows,
)
from nemo_rl.runtime.plan.trainer import describe_workers
from nemo_rl.runtime.roles import ModelLoader
from nemo_rl.runtime.rows import RowReader
from nemo_rl.runtime.supervised.examples import Examples
from nemo_rl.runtime.supervised.run import SupervisedRun
from nemo_rl.runtime.supervised.workload import SupervisedSetup, SupervisedWorkload

_SHAPES = {"demonstrations": RowParser.demonstration, "pairs": RowParser.pair, "labelled responses": RowParser.labelled}


class SupervisedLaunch:
    def __init__(self, config: RunConfig) -> None:
        """Plan the run, and read and tokenise its data."""
        self._config = config
        self._model = plan_model(config)
        self.plan = make_plan(config, self._model)
        assert isinstance(self.plan.objective, SupervisedObjective)
        self._objective = self.plan.objective
        self._examples, self._val_examples, fingerprint = prepare_examples(config, self._model, self._objective)
        contents = {"the training data's hash": fingerprint} | self._objective.fingerprints
        val_fingerprint = self._val_examples.fingerprint
        if config.teacher:
            contents["the initial teacher"] = identity(self.plan.role("teacher").spec.recipe.name)
        if hints := self._examples.hints:
            for examples in (self._examples, self._val_examples):
                self.plan = check_hints_of_examples(hints, self.plan, examples.records, examples.sequences)
            contents["the hash of the hint's columns"] = hints.fingerprint(self._examples.records)
            val_fingerprint += hints.fingerprint(self._val_examples.records)
        self.inputs = Inputs.of(config, contents | self._model.contents(config), val_fingerprint)

    def schedule(self, supervisor: Supervisor) -> None:
        """Settle the size of an update and the number of steps, now that the checkpoint to resume from is known."""
        config = self._config
        size = update_size(config, DEFAULT_BATCH_SIZE, self.plan.shapes["policy"].world_size, supervisor.resumed)
        examples = self._examples
        if config.counts_packs:
            seed = config.data_seed if config.data.shuffle else None
            packs = Packs(examples.sequences, self.plan.sample_length, seed)
            order = plan_pack_order(config, packs, size)
            rows_per_step = size * len(examples) // len(packs)
            self._step_text = f"{rows_in_a_step(config, len(packs), size)} of their {len(packs)} packs"
        else:
            order = plan_order(config, examples.records, size, "global_batch_size")
            rows_per_step = size
            self._step_text = str(rows_in_a_step(config, len(examples), size))
        self._setup = SupervisedSetup(
            model=self._model,
            loss=self._objective.loss,
            precision=config.policy.precision,
            examples=examples,
            val_examples=self._val_examples.select(validation_rows(config, len(self._val_examples), rows_per_step)),
            order=order,
            update_size=size,
            divergence=Divergence.from_config(config.teacher) if config.teacher else None,
        )
        supervisor.schedule(order.steps_per_epoch, size)
        tokens = supervisor.total_steps * rows_per_step * examples.usual_length
        plan = replace(self.plan, known_update_size=size)
        if config.algorithm == "kto":
            plan = replace(plan, known_kto_pairs=examples.has_pairs or self._val_examples.has_pairs)
        plan = with_compiled_layers(plan, tokens)
        self._planner = MemoryPlanner(plan, supervisor.console.say)

    def announce(self, supervisor: Supervisor) -> None:
        """Make the last checks, and say what is about to be trained."""
        config = self._config
        setup = self._setup
        shape = self.plan.shapes["policy"]
        check_updates(config, setup.update_size)
        check_profile(config.profile, [shape], supervisor.steps)
        warn_of_unused_options(config, facts_of(self.plan, self._model))
        supervisor.console.say(
            f"{setup.examples.show(setup.model.template)}\n"
            f"Training {self.plan.model_name} on {describe_workers(config, shape)}: "
            f"{len(setup.examples)} rows, {len(setup.val_examples)} held out, {self._step_text} in each step"
        )
        if setup.examples.mismatch_length:
            supervisor.console.say(setup.examples.count_verdicts())

    @contextmanager
    def start_workers(
        self, supervisor: Supervisor, timeouts: Timeouts, callbacks: Sequence[Callback]
    ) -> Iterator[tuple[SupervisedRun, Stepper]]:
        shape = self.plan.shapes["policy"]
        paths = self.plan.shared_paths(supervisor.resumed)
        with open_clusters(shape, plugins=self._config.plugins, timeouts=timeouts, paths=paths) as (cluster,):
            roles = {role.name: role for role in self._planner.settle({"policy": cluster}).roles}
            workers = cluster.start("policy", PolicyWorker, collective=True)
            initial = roles["policy"].spec.recipe
            roles |= model_specs(self._config, self.plan.shapes, {"reference": initial}, engine=None)
            loader = ModelLoader(workers, Colocation())
            workload = SupervisedWorkload(supervisor, self._setup, lambda name: loader.load(roles[name]))
            stepper = Stepper(workload, callbacks)
            reader = RowReader(self._config.data, self._model, self._objective.target, self._examples.hints)
            yield SupervisedRun(workload, stepper, reader), stepper

    def last_words(self, result: RunResult) -> list[str]:
        """Return the lines that this kind of run adds to the summary."""
        return []


def check_row_length(config: RunConfig, model: ModelPlan) -> None:
    """Refuse a limit on a row's tokens that is above the model's."""
    limit = config.data.tokenization.max_length
    if limit and limit > model.max_seq_len:
        raise UserError(f"data.tokenization.max_length ({limit}) is above policy.max_seq_len ({model.max_seq_len})")


def prepare_examples(
    config: RunConfig, model: ModelPlan, objective: SupervisedObjective
) -> tuple[Examples, Examples, str]:
    """Return the training examples, the validation examples, and a hash of the training rows."""
    check_row_length(config, model)
    hints = plan_hints(config, model)
    shape = _SHAPES[objective.reads]
    rows, val_rows = Loader(config.data, config.data_seed, shape, model.template, hints.columns if hints else ()).load()
    encoder = RowReader(config.data, model, objective.target).encoder()
    mismatch_length = encoder.max_length if objective.reads == "labelled responses" else None
    examples = Examples(*encoder.encode(rows.table, "data.dataset_name"), hints, mismatch_length)
    val_examples = Examples(*encoder.encode(val_rows.table, "the validation data"), hints, mismatch_length)
    return examples, val_examples, rows.fingerprint
