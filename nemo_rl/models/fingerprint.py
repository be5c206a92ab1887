"""A quick hash of a model's files, by which a run notices that its model has been replaced."""

import hashlib
import json
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from nemo_rl.checkpoint.base_models import COPY_NOTE
from nemo_rl.checkpoint.store import FOR_TRAINING, MANIFEST, read_manifest
from nemo_rl.models import hub
from nemo_rl.models.names import parts_of
from nemo_rl.models.origin import Origin, locate, sampled_bytes

WEIGHT_SUFFIXES = (".safetensors", ".bin")

# The small files that affect a model's outputs, unlike its licence or the log of its training.
_SETTINGS_FILES = ("*config.json", "*.jinja", "chat_template.json", "*token*", "vocab.*", "merges.txt", "*.model")
_BYTES_PER_TENSOR = 1024
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header, in this many bytes


def fingerprint_of(pinned: str) -> str:
    """Hash what decides a model's outputs: its settings and samples of its weights, and those of an adapter's base."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts_of(pinned):
        if part.is_on_hub:  # the name includes the commit
            digest.update(part.name.encode())
            continue
        origin = locate(str(part))
        names = [MANIFEST] if origin.checkpoint else files_of(origin)
        for name in names:
            if name.endswith(WEIGHT_SUFFIXES):
                digest.update(_hash_of_weights(origin.folder / name))
            elif name == MANIFEST or any(fnmatchcase(name, pattern) for pattern in _SETTINGS_FILES):
                digest.update((origin.folder / name).read_bytes())
    return digest.hexdigest()


def files_of(origin: Origin) -> list[str]:
    """List the files that make up a model, without an optimizer's state or the same weights in other formats."""
    if origin.checkpoint:
        listed = read_manifest(origin.checkpoint)["files"]
        return [MANIFEST, *(name for name in listed if not name.startswith(FOR_TRAINING))]
    weights = "*.safetensors" if any(origin.folder.glob("*.safetensors")) else "*_model*.bin"
    names = set()
    for pattern in (*hub.SMALL_FILES, "additional_chat_templates/*.jinja", weights):
        for path in origin.folder.glob(pattern):
            if path.is_file() and path.name != COPY_NOTE:
                names.add(str(path.relative_to(origin.folder)))
    return sorted(names)


def _hash_of_weights(path: Path) -> bytes:
    """Hash a file of weights. It is read again only if it has changed."""
    stat = path.stat()
    return _cached_hash_of_weights(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=1024)
def _cached_hash_of_weights(path: Path, _version: tuple[int, ...]) -> bytes:
    """Hash samples of a file and the start of each of its tensors. `_version` only serves as the cache's key.

    Every tensor counts, because two models may differ in one as small as a head or a norm.
    """
    digest = hashlib.blake2b(sampled_bytes(path))
    if path.suffix != ".safetensors":
        return digest.digest()
    with path.open("rb", buffering=0) as file:
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # loading it will say that it is damaged
            header = json.loads(file.read(min(header_size, path.stat().st_size)))
            header.pop("__metadata__", None)
            for start, end in sorted(entry["data_offsets"] for entry in header.values()):
                file.seek(_LENGTH_BYTES + header_size + start)
                digest.update(file.read(min(end - start, _BYTES_PER_TENSOR)))
    return digest.digest()
