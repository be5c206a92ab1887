"""The first checks of any run, which come before anything is downloaded."""

from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.gpu_check import gpu_problem
from nemo_rl.distributed.slurm_job import Job
from nemo_rl.errors import UserError
from nemo_rl.runtime.plan.placement import place, policy_shape
from nemo_rl.tracking.run_folder import RunFolder
from nemo_rl.tracking.trackers import require_clients
from nemo_rl.user_code import import_plugins


def prepare_machine(config: RunConfig) -> None:
    """Import the plugins, and refuse a run whose trackers, GPUs or folder this machine cannot give it."""
    require_clients(config.logger)
    import_plugins(config.plugins)
    check_machine(config)
    RunFolder(config.log_dir).require_free_or_ours()


def check_machine(config: RunConfig) -> None:
    """Check the driver and Triton, if the run uses this machine's GPUs. Other nodes are checked once it has them."""
    policy = policy_shape(config)
    if policy.address and not Job.at(policy.address):
        return
    uses_gpus = any(shape.gpus_per_node for shape in place(config, policy).values())
    if uses_gpus and (problem := gpu_problem()):
        raise UserError(f"{problem}\nTo run on the CPU, set cluster.gpus_per_node=0.")
