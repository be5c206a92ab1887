#!/bin/bash
# Starts Ray on every node of a job, and runs a command on the first. docs/slurm.md is the manual.
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --mem=0 --time=4:00:00 \
#     examples/slurm/ray.sbatch nemo-rl grpo --config my.yaml
#
#SBATCH --job-name=nemo-rl
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [[ $# -eq 0 || -z ${SLURM_JOB_ID:-} ]]; then
  echo "usage: sbatch [OPTIONS] ray.sbatch COMMAND [ARGUMENTS]" >&2
  exit 2
fi

# What stands between srun and Python on each node: uv, a container, or nothing in an active environment.
if [[ -z ${NRL_LAUNCHER+set} ]] && ! command -v nemo-rl >/dev/null; then
  NRL_LAUNCHER="uv run --no-sync"
fi
read -ra launcher <<<"${NRL_LAUNCHER:-}"

# A start that was killed at the time limit has left its folder.
if [[ ${SLURM_RESTART_COUNT:-0} -gt 0 ]]; then
  rm -rf "$PWD/.nemo-rl-$SLURM_JOB_ID-"??????
fi
# The nodes meet in this folder. It holds Ray's token, and only its owner can read it.
NRL_JOB_DIR=$(mktemp -d "$PWD/.nemo-rl-$SLURM_JOB_ID-XXXXXX") || exit 2
export NRL_JOB_DIR
trap 'rm -rf "$NRL_JOB_DIR"' EXIT
# srun would pass a signal to every process. The first node's task passes these to the training process alone.
trap 'echo sent >"$NRL_JOB_DIR/SIGUSR1"' USR1
trap 'echo sent >"$NRL_JOB_DIR/SIGTERM"' TERM

# One task of an array has the whole array's number.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# Tells the run when the job ends, as a Unix time. Without a limit, Slurm answers with a word.
end_time=
update_end_time() {
  local answer
  if answer=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%e) && [[ -n $answer ]]; then
    end_time=$answer
    echo "$end_time" >"$NRL_JOB_DIR/.end_time" && mv "$NRL_JOB_DIR/.end_time" "$NRL_JOB_DIR/end_time"
  fi
  asked_at=$SECONDS
}
is_out_of_time() { [[ $end_time =~ ^[0-9]+$ ]] && (($(date +%s) >= end_time - 15)); }
# A job that was cancelled or requeued is no longer RUNNING.
is_running() { [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; }

update_end_time
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --mpi=none \
  --kill-on-bad-exit=0 --wait=0 --export=ALL --input=none \
  ${launcher[@]+"${launcher[@]}"} python3 -m nemo_rl.distributed.slurm_node "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
  if ((SECONDS - asked_at >= 60)); then  # the limit can be changed while the job runs
    update_end_time
  fi
  # Slurm does not requeue a job that times out. A run writes `requeue` once another start would get further.
  if is_out_of_time && [[ -f $NRL_JOB_DIR/requeue ]]; then
    update_end_time
    if is_out_of_time; then
      if is_running; then
        echo "Requeueing job $job, whose time ran out before the run had stopped."
        scontrol requeue "$job"
      fi
      break
    fi
  fi
  sleep 1
done
until wait "$step"; status=$?; ! kill -0 "$step" 2>/dev/null; do :; done  # each signal ends a wait
if [[ -f $NRL_JOB_DIR/status ]]; then
  status=$(<"$NRL_JOB_DIR/status")
fi

# 75 is a run that has saved and wants to go on.
if [[ $status -eq 75 ]] && is_running; then
  echo "Requeueing job $job."
  rm -rf "$NRL_JOB_DIR"
  trap '' TERM
  scontrol requeue "$job"
fi
exit "$status"
