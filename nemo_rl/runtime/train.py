"""The entry point of every algorithm."""

from nemo_rl.checkpoint.verification import workers_verify_models
from nemo_rl.config.masking import masked_errors
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.errors import UserError
from nemo_rl.runtime.lifecycle.first_models import first_models
from nemo_rl.runtime.lifecycle.result import RunResult
from nemo_rl.runtime.plan.machine import check_machine
from nemo_rl.runtime.rl.launch import launch as launch_rl
from nemo_rl.runtime.supervised.launch import launch as launch_supervised
from nemo_rl.tracking.run_folder import RunFolder
from nemo_rl.tracking.trackers import require_clients
from nemo_rl.user_code import import_plugins


@masked_errors()
@workers_verify_models
def train(config: RunConfig) -> RunResult:
    """Run the config's algorithm to its last step, from the newest checkpoint if there is one."""
    if config.algorithm == "eval":
        raise UserError("this config was loaded for eval: pass it to nemo_rl.evaluate")
    require_clients(config)
    import_plugins(config.plugins)
    check_machine(config)
    RunFolder(config.log_dir).require_free_or_ours()
    with first_models(config):
        return launch_rl(config) if isinstance(config.training, RLConfig) else launch_supervised(config)
