"""`nemo-rl download`: filling the caches ahead of a run, by opening each input as the run would."""

from collections.abc import Iterator
from typing import Any

from huggingface_hub import constants

from nemo_rl.config.run import RunConfig
from nemo_rl.data.sources import open_custom, open_source
from nemo_rl.errors import UserError
from nemo_rl.models.copies import pin_model
from nemo_rl.models.remote_code import trusting
from nemo_rl.models.tokenizer import load_tokenizer
from nemo_rl.models.weights import open_model
from nemo_rl.remote import is_url
from nemo_rl.runtime.plan.first_models import first_models
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.shared_paths import data_names, model_names
from nemo_rl.user_code import import_plugins


def download(config: RunConfig) -> Iterator[str]:
    """Yield a line for each input as it arrives. It needs none of the run's devices."""
    import_plugins(config.plugins)
    with first_models(config, only_looking=True):  # a run that resumes needs the commits that it began with
        yield from _download_inputs(config)


def _download_inputs(config: RunConfig) -> Iterator[str]:
    tokenizer = plan_model(config).template.tokenizer
    models = model_names(config)
    for key, name in (models | data_names(config)).items():
        if is_url(name):
            yield f"{key}: {name} is a URL, which the run reads itself. If its nodes cannot, copy it to a folder."
            continue
        if key in models:
            pinned = pin_model(name, key)
            with trusting(config.policy.trust_remote_code):
                open_model(pinned, key)
                if key != "policy.model_name":  # `plan_model` has loaded the policy's, which may be another model's
                    load_tokenizer(pinned, key)
        else:
            _open_rows(config, key, name, tokenizer)
        yield f"{key}: {name} is ready."
    options = config.generation
    if config.generates and options.backend == "sglang" and not (options.urls or options.sglang_cfg.python):
        from nemo_rl.models.generation.sglang.environment import find_python

        yield f"generation.backend: {find_python()} is ready."
    yield f"Run with HF_HUB_OFFLINE=1, on nodes that see {constants.HF_HOME} (HF_HOME)."


def _open_rows(config: RunConfig, key: str, name: str, tokenizer: Any) -> None:
    try:
        if config.data.dataset_class:  # it may download while it is read, so read it to the end
            for _ in open_custom(name, config.data, tokenizer).rows:
                pass
        else:
            open_source(name, config.data.subset)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
