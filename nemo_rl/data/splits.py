"""Which split a file belongs to, judged by its path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from nemo_rl.data.files import extension_of

# In the order in which validation looks for them.
VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "test", "eval", "holdout")

_SPELLINGS = {
    "train": ("train", "training", "trn"),
    "validation": ("validation", "validate", "validating"),
    "valid": ("valid",),
    "val": ("val",),
    "dev": ("dev", "devel", "development"),
    "test": ("test", "tests", "testing", "tst"),
    "eval": ("eval", "evals", "evaluation", "evaluate"),
    "holdout": ("holdout", "heldout", "unseen"),
}
_SPLIT_OF = {spelling: split for split, spellings in _SPELLINGS.items() for spelling in spellings}
_CHINESE_WORDS = {"训练": "train", "验证": "validation", "测试": "test"}
# These only say that rows are not for training, so a more exact word wins over them, as in eval/test.jsonl.
_VAGUE_SPLITS = ("eval", "holdout")
# Words that add nothing to a split's name, as in test_set, testmini or train-00001-of-00004.
_FILLERS = ("dataset", "data", "sets", "set", "split", "part", "shard", "mini", "small", "full", "all", "of")

_SPLIT = "|".join(sorted(_SPLIT_OF, key=len, reverse=True))
_FILLER = "|".join(_FILLERS)
_SPLIT_WORD = re.compile(rf"(?:{_FILLER})?({_SPLIT})({_SPLIT})?({_SPLIT})?(?:{_FILLER})?")
_ANY_SPLIT = re.compile(_SPLIT)


@dataclass
class SplitFiles:
    """The files of a folder or a glob, by what their paths say."""

    splits: dict[str, list[str]] = field(default_factory=dict)
    unnamed: list[str] = field(default_factory=list)  # no split is named in the path
    unclear: list[str] = field(default_factory=list)  # it could hold training rows or held-out rows

    @property
    def held_out(self) -> list[str]:
        """The files of every split but "train"."""
        return [file for split, files in self.splits.items() if split != "train" for file in files]


def sort_into_splits(paths: dict[str, PurePosixPath], folder_name: str) -> SplitFiles:
    """Sort files by split. `paths` has each file's path within the folder that is called `folder_name`."""
    twins = _held_out_twins(paths)
    if _is_only_a_split(folder_name) and not twins and not any(map(plainly_names_a_split, paths.values())):
        return _sort_one_split(paths, folder_name)
    found = SplitFiles()
    names = {_letters(path.name) for path in paths.values()}
    for file, path in paths.items():
        splits = splits_in_path(path)
        if splits and "train" not in splits:
            found.splits.setdefault(_most_exact(splits), []).append(file)
        elif file in twins or len(set(splits)) > 1:
            found.unclear.append(file)
        elif splits:
            found.splits.setdefault("train", []).append(file)
        elif _is_another_name_and_a_split(path, names):
            found.unclear.append(file)
        else:
            found.unnamed.append(file)
    return found


def _sort_one_split(paths: dict[str, PurePosixPath], folder_name: str) -> SplitFiles:
    """Sort the files of a folder such as data/train, which the user has chosen by name: all of them are read.

    A project's folder can also be called dev or training, so names that suggest several splits are unclear.
    """
    named = {}  # the files whose paths mention a split, with those splits
    for file, path in paths.items():
        if mentioned := splits_in_path(path):
            named[file] = set(mentioned)
    if splits_in_name(folder_name) != ["train"]:
        unclear = list(named)
    elif _is_train(folder_name) and not any("train" in splits for splits in named.values()):
        unclear = []  # the folder wins, as it does for train/web_dev.jsonl
    else:
        unclear = [file for file, splits in named.items() if splits != {"train"}]
    doubted = set(unclear)
    return SplitFiles(unnamed=[file for file in paths if file not in doubted], unclear=unclear)


def splits_in_path(path: PurePosixPath) -> list[str]:
    """Return the splits that a path may stand for. A folder that is named for a split wins over the file's name."""
    stem = stem_of(path.name)
    in_file = splits_in_name(stem)
    folders = path.parts[:-1]
    in_folders: list[str] = []
    for depth, folder in enumerate(folders):
        if any(map(_is_train, folders[:depth])) and not _is_only_a_split(folder):
            continue  # train/web_dev is a topic
        splits = splits_in_name(folder)
        holds_both = "train" in splits and len(set(splits)) > 1
        if not (holds_both and in_file):  # in train_test_split, the files say which is which
            in_folders += splits
    if not any(map(_is_only_a_split, folders)):  # web_dev and training_run only mention one
        return in_folders + in_file
    if "train" not in in_folders:
        return [split for split in in_file if split != "train"] + in_folders
    if _is_only_a_split(stem) and not any(map(_is_train, folders)):  # training_data/test.jsonl
        return in_folders + in_file
    return in_folders


def plainly_names_a_split(path: PurePosixPath) -> bool:
    """Whether the file or one of its folders is named for a split and nothing else."""
    return any(_is_only_a_split(stem_of(part)) for part in path.parts)


def splits_in_name(name: str) -> list[str]:
    """Return the splits among a name's words: "test" for myTestSet2, and none for latest or contest."""
    splits = []
    for word in _words(name):
        if match := _SPLIT_WORD.fullmatch(word):
            splits += [_SPLIT_OF[spelling] for spelling in match.groups() if spelling]
    return splits


def usual_name(name: str) -> str:
    """Return the split that a name spells, such as "train" for Training or trainset, or else the name itself."""
    return splits_in_name(name)[0] if _is_only_a_split(name) else name


def stem_of(file_name: str) -> str:
    """Return a data file's name without its extension, which may have two parts, as `.jsonl.gz` has."""
    return file_name[: len(file_name) - len(extension_of(file_name))]


def _words(name: str) -> list[str]:
    """Split a name into lower-case words, at punctuation, digits and changes of case."""
    for word, split in _CHINESE_WORDS.items():
        name = name.replace(word, f" {split} ")
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    joined = re.sub(r"(?<=h[eo]ld)[-_ ](?=out)", "", spaced)
    return re.findall(r"(?<=\d)k|[a-z]+", joined)  # the k of gsm8ktest belongs to the number


def _letters(name: str) -> str:
    """Return a file's name as one run of lower-case letters, without its extension."""
    return "".join(_words(stem_of(name)))


def _is_only_a_split(name: str) -> bool:
    """Whether a name is one split's and says nothing else, as train, test_set and val2017 are."""
    words = [word for word in _words(name) if word not in _FILLERS]
    return len(words) == 1 and len(splits_in_name(name)) == 1


def _is_train(name: str) -> bool:
    return name.lower() in _SPELLINGS["train"]


def _most_exact(splits: Sequence[str]) -> str:
    """Return the last of a path's splits, passing over vague ones such as "eval" if there is another."""
    exact = [split for split in splits if split not in _VAGUE_SPLITS]
    return (exact or splits)[-1]


def _is_another_name_and_a_split(path: PurePosixPath, names: set[str]) -> bool:
    """Whether a file's name is one of `names` run together with a held-out split, as mathtest is beside math."""
    letters = _letters(path.name)
    endings = [spelling for spelling, split in _SPLIT_OF.items() if split != "train" and letters.endswith(spelling)]
    return any(letters.removesuffix(ending) in names - {""} for ending in endings)


def _held_out_twins(paths: dict[str, PurePosixPath]) -> set[str]:
    """Return the files whose names differ from a training file's only by a split, as mathtest does from mathtrain.

    Such a pair is a pair of splits, whatever their folder is called and however their words are run together. Two
    folders can be such a pair too.
    """
    # A group is a folder and a name with a star in place of its split. It says of each file whether it is "train".
    groups: dict[tuple[tuple[str, ...], str], dict[str, bool]] = defaultdict(dict)
    for file, path in paths.items():
        for depth, part in enumerate(path.parts):
            letters = _letters(part)
            for match in _ANY_SPLIT.finditer(letters):
                rest = f"{letters[: match.start()]}*{letters[match.end() :]}"
                groups[path.parts[:depth], rest][file] = _SPLIT_OF[match[0]] == "train"
    twins: set[str] = set()
    for group in groups.values():
        if any(group.values()):
            twins.update(file for file, is_train in group.items() if not is_train)
    return twins
