"""The program that runs verifiers: the environment's module, and a Python that has both."""

import os
import sys
from hashlib import sha256
from pathlib import Path

from nemo_rl.config.services import VerifiersConfig
from nemo_rl.environments.harness.process import Program, given_python
from nemo_rl.errors import UserError
from nemo_rl.own_python import OwnPython

# The worker builds on parts that verifiers does not promise to keep. 0.3.1 is the last with `load_environment`.
REQUIREMENT = "verifiers>=0.3.1,<=0.4.0"
_WORKER = Path(__file__).with_name("worker") / "main.py"
# A client that is given no address takes it from these, and else calls its maker's servers. No client can use this one.
_NO_ADDRESS = "unset://"
_DEFAULT_VARIABLES = {
    "OPENAI_BASE_URL": _NO_ADDRESS,
    "ANTHROPIC_BASE_URL": _NO_ADDRESS,
    "PRIME_INFERENCE_URL": _NO_ADDRESS,
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PRIME_DISABLE_VERSION_CHECK": "1",
}


class Module:
    """The module of an environment: one that is installed, or the user's file or folder."""

    def __init__(self, reference: str, key: str) -> None:
        self.id = reference
        self.folder: Path | None = None  # from which a local module is imported
        self.files: list[Path] = []
        path = Path(os.path.expanduser(reference)).absolute()  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if not (reference.endswith(".py") or reference.startswith(("/", ".", "~")) or path.is_dir()):
            return
        path = path.resolve()
        if path.is_dir() and not (path / "__init__.py").exists():  # a project, which holds a module of its own name
            package = path / path.name.replace("-", "_")
            path = package if package.is_dir() else package.with_suffix(".py")
        if not path.exists():
            raise UserError(f"{key}.id: there is no {path}")
        if not (path.stem.isidentifier() and path.stem.islower()):
            raise UserError(f"{key}.id: verifiers imports only modules whose names have small letters, digits and _")
        self.id = path.stem
        self.folder = path.parent
        self.files = sorted(path.rglob("*.py")) if path.is_dir() else [path]

    @property
    def is_classic(self) -> bool:
        """Whether it is a local module with a `load_environment`, which verifiers 0.4 no longer runs."""
        sources = b"\n".join(file.read_bytes() for file in self.files)
        return b"def load_environment(" in sources and b"verifiers.v1" not in sources


def find_python(options: VerifiersConfig, module: Module, key: str) -> Path:
    """Return the user's Python, or one that has verifiers and the `packages`."""
    if options.python:
        return given_python(options.python, f"{key}.python")
    requirements = [REQUIREMENT]
    if module.is_classic:
        requirements.append("verifiers<0.4")
    stamps = []
    for package in options.packages:
        path = Path(package).absolute()
        if package.startswith("-"):
            raise UserError(f"{key}.packages: {package!r} is no package. uv reads its options from uv.toml.")
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a long name)
            requirements.append(f"--editable={path}")  # so that the user's later changes take effect
        elif os.path.isfile(path):  # noqa: PTH113
            requirements.append(str(path))
            stamps.append(sha256(path.read_bytes()).hexdigest())
        else:
            requirements.append(package)
    name = f"verifiers-{sha256(repr([requirements, stamps]).encode()).hexdigest()[:12]}"
    return OwnPython(name, requirements, "about 400 MB", key=f"{key}.packages", python_key=f"{key}.python").find()


def program_for(options: VerifiersConfig, module: Module, key: str) -> Program:
    """Return the worker of an environment. Its Python is built if need be."""
    return Program(
        name="verifiers",
        python=find_python(options, module, key),
        script=_WORKER,
        show=lambda line: print(line, file=sys.stderr),
        variables=_DEFAULT_VARIABLES,
        import_folders=(module.folder,) if module.folder else (),
    )
