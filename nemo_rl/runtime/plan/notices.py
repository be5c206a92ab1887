"""Warn of options that have no effect in a run. When an option applies is written on its field, in `nemo_rl.config`."""

import logging

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.objective import RLObjective
from nemo_rl.config.facts import RunFacts, Workers
from nemo_rl.config.meaning import unused_options
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.ray_node import has_dashboard
from nemo_rl.distributed.slurm_job import Job
from nemo_rl.distributed.virtual_cluster import is_in_process
from nemo_rl.models.modalities import is_vision_model
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.runtime.plan.placement import Placement, needs_processes
from nemo_rl.runtime.plan.run_plan import RunPlan

log = logging.getLogger("nemo_rl")


def warn_of_unused_options(config: RunConfig, facts: RunFacts) -> None:
    """Log a warning for each option that is set but has no effect, and for a Slurm job that is not fully used."""
    _warn_of_unused_devices(facts)
    for key, reason in unused_options(config, facts):
        log.warning("%s has no effect: %s.", key, reason)
    if config.algorithm == "eval" and config.eval.num_tests_per_prompt > 1 and not config.generation.temperature:
        log.warning(
            "At generation.temperature=0, a prompt's %d responses are all alike.", config.eval.num_tests_per_prompt
        )


def facts_of(plan: RunPlan, model: ModelPlan) -> RunFacts:
    """Gather the facts for `warn_of_unused_options` from a launch's plan and its policy."""
    objective = plan.objective if isinstance(plan.objective, RLObjective) else None
    return run_facts(
        plan.config,
        plan.shapes,
        is_vision_model=is_vision_model(model.config),
        has_experts=plan.sizes_by_role["policy"].routes > 0,
        engine=plan.engine.backend if plan.engine else None,
        holds_a_reference=any(role.name == "reference" for role in plan.roles),
        estimator=objective.estimator if objective else None,
        loss=objective.loss if objective else None,
    )


def run_facts(
    config: RunConfig,
    shapes: Placement,
    *,
    is_vision_model: bool | None = None,
    has_experts: bool | None = None,
    engine: str | None = None,
    holds_a_reference: bool = False,
    estimator: Estimator | None = None,
    loss: PolicyGradientLoss | None = None,
    update_size: int | None = None,
) -> RunFacts:
    """Gather the facts of a run from as much as is known of it.

    A run that samples passes `engine`, the name of its backend. The arguments after that one are for RL.
    """
    address = shapes["policy"].address
    job = Job.at(address)
    engine_needs_processes = engine is not None and needs_processes(config, engine)
    return RunFacts(
        workers={
            role: Workers(shape.num_nodes, shape.workers_per_node, on_gpus=shape.gpus_per_node > 0)
            for role, shape in shapes.items()
        },
        in_process=is_in_process(list(shapes.values()), engine_needs_processes),
        ray_address=address,
        job_cluster=job.options if job else None,
        # Looking for the dashboard imports Ray, which a run in one process does without.
        has_dashboard=not config.cluster.ray.dashboard_port or has_dashboard(),
        is_vision_model=is_vision_model,
        has_experts=has_experts,
        engine=engine,
        holds_a_reference=holds_a_reference,
        estimator_reads=_options_of(estimator.formula) if estimator else None,
        loss_reads=_options_of(loss.surrogate) | _options_of(loss.chooser) if loss else None,
        update_size=update_size,
    )


def _options_of(formula: Formula | None) -> frozenset[str]:
    """Return the names of the options that a formula takes. A user's function gets only `kwargs`."""
    if formula is None:
        return frozenset()
    if formula.custom:
        return frozenset({"kwargs"})
    return frozenset(formula.reads)


def _warn_of_unused_devices(facts: RunFacts) -> None:
    job = Job.at(facts.ray_address)
    if job is None:
        return
    gpus = sum(workers.total for workers in facts.workers.values() if workers.on_gpus)
    nodes = sum(workers.num_nodes for workers in facts.workers.values())
    if gpus < job.num_nodes * job.gpus:
        log.warning("This run uses %d of the job's %d GPUs.", gpus, job.num_nodes * job.gpus)
    elif nodes < job.num_nodes:
        log.warning("This run uses %d of the job's %d nodes.", nodes, job.num_nodes)
