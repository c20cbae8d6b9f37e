#!/bin/bash
#SBATCH --job-name=benchrunner
#SBATCH --partition=batch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=384G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
#SBATCH --requeue

cd /shared/evals || exit 3

# srun rewrites exit codes after a crash or an abort, so benchrunner leaves the true one in this file.
export BENCHRUNNER_EXIT_FILE="$PWD/slurm-$SLURM_JOB_ID.exit"
export BENCHRUNNER_JOB_ID=$SLURM_JOB_ID BENCHRUNNER_RESTART_COUNT=${SLURM_RESTART_COUNT:-0}
rm -f "$BENCHRUNNER_EXIT_FILE"

# Slurm warns this script before the wall time, and it passes the warning on to the ranks.
code=3
trap 'code=75; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

srun --kill-on-bad-exit=1 --cpus-per-task=4 --mpi=pmix --container-image=/shared/evals/benchrunner.sqsh --container-mounts=/shared/evals:/shared/evals --container-workdir=/shared/evals \
    env HF_HOME=/shared/evals/huggingface benchrunner passkey --model meta-llama/Llama-3.1-70B-Instruct --tp 8 --lengths 32k,64k,128k &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done

[ -s "$BENCHRUNNER_EXIT_FILE" ] && code=$(cat "$BENCHRUNNER_EXIT_FILE")
echo "$code" > "$BENCHRUNNER_EXIT_FILE"

# 75 means interrupted: the same command resumes. A job that was cancelled is no longer RUNNING, and stays cancelled.
if [ "$code" = 75 ] && [ "$BENCHRUNNER_RESTART_COUNT" -lt 5 ] &&
    [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
