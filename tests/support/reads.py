"""Record which options the library reads while it runs."""

import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import nemo_rl
from nemo_rl.config.engines import EngineConfig
from nemo_rl.config.logger import TrackerConfig
from nemo_rl.config.parallel import Layout
from nemo_rl.config.rl import CriticConfig
from nemo_rl.config.section import Section
from nemo_rl.config.services import ChatServerConfig

PACKAGE = Path(nemo_rl.__file__).parent
# These go through the options to check, save or report them, which gives no option an effect.
ONLY_REPORT = tuple(str(PACKAGE / name) for name in ("config/meaning.py", "config/schema.py", "config/hiding.py"))
ONLY_REPORT += (str(PACKAGE / "runtime/plan/notices.py"),)
# Each kind of these is read by code of its own, so vLLM's reading an option does not show that SGLang does.
READ_SEPARATELY = (EngineConfig, Layout, TrackerConfig, ChatServerConfig, CriticConfig)


def declared(section, name):
    """Name a field by the class that introduces it, so that `sft.adam_eps` and `dpo.adam_eps` are one."""
    if issubclass(section, READ_SEPARATELY):
        return f"{section.__name__}.{name}"
    owners = [cls for cls in section.__mro__ if issubclass(cls, Section) and name in cls.model_fields]
    return f"{owners[-1].__name__}.{name}"


def is_used_by(frame):
    """Whether the read is for code outside `config`. A property passes a value on, and a validator only checks it."""
    while frame.f_code.co_filename.startswith((str(PACKAGE / "config"), __file__)):
        if frame.f_code.co_filename in ONLY_REPORT:
            return False
        frame = frame.f_back
    reader = frame.f_code.co_filename
    return reader.startswith(str(PACKAGE)) and reader not in ONLY_REPORT


@contextmanager
def recording_reads():
    """Yield a set that gains each field that is read as an attribute, or dumped by name."""
    reads, counted = set(), set()
    model_dump = Section.model_dump

    def note(section, name, frame):
        if (section, name) not in counted and name in section.__pydantic_fields__ and is_used_by(frame):
            counted.add((section, name))
            reads.add(declared(section, name))

    def get(self, name):
        note(type(self), name, sys._getframe(1))
        return object.__getattribute__(self, name)

    def dump(self, **arguments):
        for name in arguments.get("include") or ():
            note(type(self), name, sys._getframe(1))
        return model_dump(self, **arguments)

    with patch.object(Section, "__getattribute__", get), patch.object(Section, "model_dump", dump):
        yield reads
