"""The repository on the Hub that a model is pushed to."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from nemo_rl.config.credentials import HIDDEN, without_credentials
from nemo_rl.config.masking import add_mask
from nemo_rl.errors import RunError, UserError

log = logging.getLogger("nemo_rl")

# What transformers, peft or vLLM would load. Left from an earlier model, any of these could be mixed into this one.
_MODEL_FILE = re.compile(
    r"(base_model|additional_chat_templates)/.+"
    r"|[^/]+\.(safetensors|model|tiktoken)|[^/]+\.index\.json|(pytorch|adapter)_model[^/]*\.bin"
    r"|(config|(adapter|generation|quantization|tokenizer|\w*processor)_config)\.json"
    r"|(tokenizer|tekken|params|vocab|added_tokens|special_tokens_map|chat_template)\.json"
    r"|(merges|vocab)\.txt|chat_template\.jinja"
)


class Repository:
    """A model's repository, which may not exist yet. Making this checks the name, the token and who can read it."""

    def __init__(self, name: str, *, is_public: bool) -> None:
        try:
            validate_repo_id(name or "")
        except HFValidationError as error:
            raise UserError(f"--push-to-hub: {error}") from error
        token = get_token()
        if not token:
            raise UserError("--push-to-hub needs a token that may write: set HF_TOKEN, or run `hf auth login`")
        add_mask(token, HIDDEN, is_credential=True)
        self.token = token
        self.name = name
        self._is_public = is_public
        self._api = HfApi(token=token)
        with self._asking("the Hub did not accept the token"):
            user = self._api.whoami()["name"]
        if "/" not in name:
            self.name = f"{user}/{name}"
        with self._asking(f"cannot look at {self.name}"):
            if self._api.repo_exists(self.name):
                self._info()

    @property
    def url(self) -> str:
        return f"{without_credentials(self._api.endpoint)}/{self.name}"

    def create(self) -> None:
        """Create the repository unless it exists, and make sure that the token may write to it."""
        with self._asking(f"the token may not create or write to {self.name}"):
            self._api.create_repo(self.name, private=not self._is_public, exist_ok=True)
            self._api.auth_check(self.name, write=True)

    def has_dataset(self, name: str) -> bool:
        """Whether the same Hub has a data set of this id."""
        try:
            return self._api.repo_exists(name, repo_type="dataset")
        except (HFValidationError, OSError):
            return False

    def commit(self, files: Mapping[str, Path | bytes], message: str) -> None:
        """Put these files in the place of any earlier model. All of that happens, or nothing does.

        huggingface_hub's `upload_folder` makes several commits, so a failure could leave the shards of two models.
        """
        try:
            info = self._info()  # it may have been made public during the export
            stale = [name for name in _files_in(info) if name not in files and _MODEL_FILE.fullmatch(name)]
            operations: list[CommitOperationAdd | CommitOperationDelete] = []
            operations += [CommitOperationAdd(name, content) for name, content in files.items()]
            operations += [CommitOperationDelete(name, is_folder=False) for name in stale]
            self._api.create_commit(self.name, operations, commit_message=message, parent_commit=info.sha)
            missing = files.keys() - _files_in(self._info())
        except UserError:
            raise
        except Exception as error:  # the HTTP client and the Xet client each have errors of their own
            raise RunError(f"the push to {self.name} failed: {_explain(error)}") from error
        if missing:
            raise RunError(f"{self.name} did not take {', '.join(sorted(missing))}. Does its .gitignore name that?")
        if stale:
            log.warning("Removed from %s, as part of an earlier model: %s", self.name, ", ".join(stale))

    def _info(self) -> ModelInfo:
        """Return the repository's state, and refuse it if it is not as public or as private as the user expects."""
        info = self._api.model_info(self.name)
        if not info.private and not self._is_public:
            raise UserError(f"--push-to-hub: everyone can read {self.name}. Pass --public to push to it all the same.")
        if info.private and self._is_public:
            raise UserError(
                f"--public: {self.name} is private, and making it public would show all its earlier commits too. "
                "Do that in its settings on the Hub, or leave out --public."
            )
        return info

    @contextmanager
    def _asking(self, refusal: str) -> Iterator[None]:
        """Report the Hub's refusal as the user's mistake, and any other failure as a fault."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (400, 401, 402, 403, 404)
            if is_refused:
                raise UserError(f"--push-to-hub: {refusal}: {_explain(error)}") from error
            raise RunError(f"--push-to-hub: cannot reach the Hub: {_explain(error)}") from error


def _files_in(info: ModelInfo) -> list[str]:
    return [sibling.rfilename for sibling in info.siblings or ()]


def _explain(error: BaseException) -> str:
    """Return an error's message on one line, with its cause if it only names a file. A signed URL loses its query."""
    text = str(error)
    if isinstance(error, RuntimeError) and error.__cause__:
        text += f" {error.__cause__}"
    return without_credentials(" ".join(re.sub(r"(?<=\S)\?\w[\w-]*=[^\s']*", "", text).split()))
