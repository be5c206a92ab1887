"""From a config to a running supervised loop: first everything that can be refused, then the workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from nemo_rl.config.run import RunConfig
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.loading import Loader
from nemo_rl.data.order import Order
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.errors import UserError
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.runtime.lifecycle.inputs import Inputs
from nemo_rl.runtime.lifecycle.result import RunResult, summary
from nemo_rl.runtime.lifecycle.stopping import Stop
from nemo_rl.runtime.lifecycle.supervisor import Run
from nemo_rl.runtime.observing.profiler import check_profile
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.model import ModelPlan, plan_model
from nemo_rl.runtime.plan.model_specs import cast
from nemo_rl.runtime.plan.notices import run_facts, warn_of_unused_options
from nemo_rl.runtime.plan.run_plan import Outliner
from nemo_rl.runtime.plan.shared_paths import shared_paths
from nemo_rl.runtime.plan.steps import DEFAULT_BATCH_SIZE, plan_order, update_size, validation_rows
from nemo_rl.runtime.plan.trainer import describe_workers, plan_shape
from nemo_rl.runtime.supervised.examples import Examples
from nemo_rl.runtime.supervised.loop import SupervisedLoop
from nemo_rl.runtime.supervised.method import Method
from nemo_rl.tracking.console import Console


def launch(config: RunConfig) -> RunResult:
    method = Method.of(config)
    with Stop.listen(config.checkpoint.time_limit_minutes) as stop, Console(config.logger).open() as console:
        model = plan_model(config, "scalar" if method.target == "score" else "tokens")
        shape = plan_shape(config, model.recipe)
        examples, held_out, fingerprint = prepare_examples(config, model, method)
        contents = {"the training data's hash": fingerprint} | model.contents(config)
        with Run.open(config, console, stop, Inputs.of(config, contents, held_out.fingerprint)) as run:
            size = update_size(config, DEFAULT_BATCH_SIZE, shape.world_size, run.resumed)
            order = plan_order(config, examples.records, size, "global_batch_size")
            held_out = held_out.select(validation_rows(config, len(held_out), size))
            if run.schedule(order.steps_per_epoch, size):
                check_profile(config, [shape], run.steps)
                warn_of_unused_options(config, run_facts(config, {"policy": shape}))
                console.say(
                    f"{examples.show(model.template)}\n"
                    f"Training {config.policy.model_name} on {describe_workers(config, shape)}: "
                    f"{len(examples)} rows, {len(held_out)} held out, {size} in each step"
                )
                planner = _memory_planner(run, model, shape, size)
                run.train(partial(_open_loop, run, method, model, shape, planner, (examples, held_out), order, size))
            result = run.finish()
        console.say(summary(result, *run.recorder.summary()))
    return result


def _memory_planner(run: Run, model: ModelPlan, shape: ClusterShape, update_size: int) -> MemoryPlanner:
    shapes = {"policy": shape}
    roles = list(cast(run.config, shapes, {"policy": model.recipe}, engine=None).values())
    outline = Outliner().of_run(run.config, shapes, roles, None, max_seq_len=model.max_seq_len, update_size=update_size)
    return MemoryPlanner(outline, run.console.say)


@contextmanager
def _open_loop(
    run: Run,
    method: Method,
    model: ModelPlan,
    shape: ClusterShape,
    planner: MemoryPlanner,
    examples: tuple[Examples, Examples],
    order: Order,
    size: int,
    timeouts: Timeouts,
) -> Iterator[SupervisedLoop]:
    config = run.config
    paths = shared_paths(config, run.resumed)
    with open_clusters(shape, plugins=config.plugins, timeouts=timeouts, paths=paths) as (cluster,):
        (role,) = planner.settle({"policy": cluster}).roles
        workers = cluster.start("policy", PolicyWorker, collective=True)
        policy = Policy(workers, role.name, role.spec, role.budget, Colocation())
        loop = SupervisedLoop(run, model, policy, method.loss, *examples, order, size, {})
        if method.needs_reference:
            loop.prepare_reference()
        yield loop


def prepare_examples(config: RunConfig, model: ModelPlan, method: Method) -> tuple[Examples, Examples, str]:
    """The training and the validation examples, and a hash of the training rows."""
    limit = config.data.tokenization.max_length or model.max_seq_len
    if limit > model.max_seq_len:
        raise UserError(f"data.tokenization.max_length ({limit}) is above policy.max_seq_len ({model.max_seq_len})")
    rows, val_rows = Loader(config.data, config.data_seed, method.shape, model.template).load()
    encoder = Encoder(model.template, config.data, limit, method.target, model.config.get_text_config().pad_token_id)
    examples = Examples(*encoder.encode(rows.table, "data.dataset_name"))
    return examples, Examples(*encoder.encode(val_rows.table, "the validation data")), rows.fingerprint
