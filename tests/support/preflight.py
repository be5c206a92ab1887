"""Given lists of overrides as JSON, print what is said about each one's layout."""

import io
import json
import logging
import sys

from nemo_rl import UserError, load_config
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.trainer import plan_shape
from nemo_rl.user_code import import_plugins


def said_about(overrides):
    config, text = load_config("sft", None, overrides), io.StringIO()
    import_plugins(config.plugins)
    logging.getLogger("nemo_rl").handlers = [logging.StreamHandler(text)]
    try:
        plan_shape(config, plan_model(config).recipe)
    except UserError as error:
        return str(error)
    return text.getvalue()


print(json.dumps([said_about(overrides) for overrides in json.loads(sys.argv[1])]))
