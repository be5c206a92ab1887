"""Reading launch scripts, against bash itself."""

import subprocess
from pathlib import Path

import pytest

from nemo_rl import UserError
from nemo_rl.compat.launch import read_launch, read_overrides
from nemo_rl.compat.shell import Script

SCRIPTS = [
    'a=1; b="${a}x $a"; show "$b" $b \'$b\' "\\$b" a\\ b x"y"\'z\'',
    ': "${N:=4}"; M=${M:-"two words"}; E=; show $N "$M" ${E:-d} "x${E-d}" ${N:+k=1} ${E:+k=2} ${#M}',
    "p=$((1024 * 2)); r=${R:-$((p / 3 + 1))}; show $((p + r)) $(( ($p - 1) % 5 )) $((-7 / 2)) $((2 ** 10)) $((p > 1))",
    'A=(a.b="[x,y]" # why\n +c.d=$((1 + 2)) ~e.f); A+=("g=h i"); show "${A[@]}" ${A[1]} ${#A[@]} "${A[*]}"',
    'P=/a/b/c.tar.gz; show ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P//\\//_} ${P/b/x} ${P^^} ${P:3:1} "$(pwd)"',
    'if [ -z "$NOPE" -a "$1" != x ] && [[ $2 == t* || -f nope ]]; then v=1; else v=2; fi; show $v $# "${@:2}"',
    'n=3; if [ $n -lt 2 ]; then v=a; elif (( n > 2 )); then v=b; else v=c; fi; [ -n "$v" ] || v=d; show $v',
    'case "$1" in zero) v=0;; o*|uno) v=1;; *) v=2;; esac; shift; show $v "$@"',
    'f() { local x=$1; v="$x-$2"; return; v=no; }; f a b; for i in 1 2; do v+=$i; done; unset x; show $v ${x:-gone}',
    "export H=~/data L=${L:-['console','wandb']}; show $H a=['x',\"y\"] b={c:1} \"$L\" "
    "\\\n `# why` \\\n c=$H/x 2>&1 | cat",
    "F=\"['$HOME/a', '$HOME/b']\"\nset -x\ncd . && show data.files=\"$F\" \\\n  x=1 # y=2\n",
    ": \"${U:=['http://a:1','b']}\"; show $U",
    "x=1; f() { local x=2; y=$x$z; }; z=3 f; (x=4; exit); show $x $y ${z:-none}",
    "export a=1; b=2; export -f show; c=3 bash -c 'show $a ${b:-none} $c; a=5'",
    'set -- a b; eval "v=$2"; for i in 1 2 3; do [ $i = 1 ] && continue; v+=$i; break; done; show $v $1',
    'a=3; b=${b:-$(((a + 1) * 2))}; c="${c:-$((${a} * (a - 1)))}"; show $b "$c"',
    'R=$(cd -- "$(dirname /usr/bin/env)/.." >/dev/null 2>&1 && pwd); show $R $(basename a/b.sh .sh) $(dirname a) `pwd`',
    'f() { echo "$1" x; echo y >/dev/null; }; v=$(f a); w=$([ "$v" = b ] && echo c || echo d); show "$v" $v $w $(true)',
    "D=${D:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}; show $D",
    'if command -v npu-smi >/dev/null; then v=npu; else v=gpu; fi; show $v "$(echo "$(echo a)b")"',
    "R=/d; F=\"${F:-['$R/v']}\"; G=${G:-'$R'}; show \"$F\" $G",
    'show "a $1  b" "$1$2 ${1}" "x\ny $2"',
]


@pytest.mark.parametrize("text", SCRIPTS)
def test_words_are_those_of_bash(text):
    command = ["bash", "-c", f'show() {{ printf "%s\\0" "$@"; }} 2>/dev/null; {text}', "run.sh", "one", "two"]
    expected = subprocess.run(command, capture_output=True, check=True, text=True).stdout.split("\0")[:-1]
    (words,) = (c.words for c in Script(Path("run.sh"), ["one", "two"], {}).read(text).commands if c.words[0] == "show")
    assert words[1:] == expected


@pytest.mark.parametrize(
    "text",
    [
        'ray job submit --no-wait --runtime-env="${ENV:-e.yaml}" -- python3 -m pkg.main a.b=1 +c.d=x $UNSET "$@"',
        "python prepare.py --out x\nuv run --isolated --extra vllm -m pkg.main a.b=0 a.b=1 ++c.d=x >log 2>&1 &",
        '[ -z "$(which python)" ] && exit 1\npython -m pkg.main a.b=1 c.d=x',
        'srun -N1 bash -c "python -m pkg.main a.b=1 c.d=x"',
        "source $(dirname $0)/more.sh\nN=$(date)\nX=1 python -m pkg.main a.b=$ONE c.d=x | tee $N.log",
    ],
)
def test_the_launch_is_found(text, tmp_path):
    (tmp_path / "more.sh").write_text("ONE=1")
    assert read_launch(tmp_path / "run.sh", text, [], {}) == ("pkg.main", {}, {"a.b": 1, "c.d": "x"})


def test_a_date_is_today_s():
    before = subprocess.check_output(["date", "+run_%Y%m%d"], text=True).strip()
    name = read_launch(Path("run.sh"), "python -m m a.b=run_$(date +%Y%m%d)", [], {}).overrides["a.b"]
    assert name in (before, subprocess.check_output(["date", "+run_%Y%m%d"], text=True).strip())


def test_a_script_s_required_arguments_are_asked_for_by_their_keys():
    text = '[ $# -lt 2 ] && exit 1\nn=$1; out=$2; shift 2\ntorchrun --nproc_per_node=$n -m m a.dir=$out c.d=1 "$@"'
    overrides = read_launch(Path("run.sh"), text, [], {}).overrides
    assert str(overrides.pop("a.dir")).endswith("$2, an argument of the script. Give it with a.dir=VALUE.")
    assert overrides == {"torchrun.nproc_per_node": "gpu", "c.d": 1}
    assert read_launch(Path("run.sh"), text, ["4"], {}).overrides["torchrun.nproc_per_node"] == 4


def test_values_are_read_as_hydra_does():
    texts = ["1e-6", "1_000", "007", "True", "null", "off", "a#b", "'1'", "[a,'b c',2]", "{a:1,b:{c:http://x}}", "1.5B"]
    expected = [
        1e-6,
        1000,
        "007",
        True,
        None,
        "off",
        "a#b",
        "1",
        ["a", "b c", 2],
        {"a": 1, "b": {"c": "http://x"}},
        "1.5B",
    ]
    assert list(read_overrides([f"k.{i}={text}" for i, text in enumerate(texts)], "").values()) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo hello", "launches no training"),
        ('[ -z "$NOPE" ] && exit 1\npython -m m a.b=1', "exits on line 1.* --set NOPE=VALUE"),
        ('K=key; echo hi; [ -n "$K" ] && { echo "Gone: $K" >&2; exit 1; }', r"launches\. It says: Gone: \$K$"),
        ("for lr in 1 2; do python -m m a.b=$lr; done", "may launch 2 runs"),
        ("python -m m a.b=1\n  c.d=2", r"line 2: c\.d is part of no command"),
        ('python -m m a.b=1\nx="', "line 2: this cannot be read"),
        ("python -m m a.b=1 $(cat more)", r"an argument needs `\$\(cat more\)`"),
        ("source gone.sh\npython -m m a.b=1 $MORE", "--set MORE=VALUE"),
        ("n=1; (( n += 2 )); python -m m a.b=1 $n", "the assignment on line 1"),
        ("python -m m a.b=1 $(echo c.d=1 | tr 1 2)", "an argument needs"),
        ("python -m m a.b=1 $(nproc && echo c.d=1)", "an argument needs"),
        ("python -m m a.b=1 $(<more)", "an argument needs"),
        ("python -m m a.b=1 $(date -d yesterday +%F)", "an argument needs"),
        ("$LAUNCH a.b=1", "the command needs .LAUNCH"),
        ("f() { echo $(f); }; f", "calls itself"),
        ("f() { f; }; f", "calls itself"),
        ("a=xx\n" + "a=$a$a\n" * 60, "too long"),
        ("n='1 2 3 4 5 6 7 8 9'\n" + "for i in $n; do " * 9 + "x=1" + "; done" * 9, "too many"),
    ],
    ids=range(18),
)
def test_a_script_that_cannot_be_followed_says_why(text, message):
    with pytest.raises(UserError, match=message):
        read_launch(Path("run.sh"), text, [], {})
