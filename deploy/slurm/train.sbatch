#!/usr/bin/env bash
# Runs a job on whatever nodes Slurm gives it, and carries on from where it was each time it is
# submitted or requeued. Every node runs ptcd, under the name that Slurm has for it.
#
#   sbatch --nodes=2-4 --gpus-per-node=4 train.sbatch gpt /data/gpt python train.py
#
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
set -euo pipefail
job=$1 durable=$2
shift 2

per_node=${SLURM_GPUS_ON_NODE:-1}
devices=$(scontrol show hostnames | sed "s/\$/:0-$((per_node - 1))/" | paste -sd,)

# The state is in the memory of the last allocation's nodes, or else in the durable folder.
if ptcctl job show "$job" >/dev/null 2>&1; then
  ptcctl rescale "$job" --devices "$devices"
else
  ptcctl job create "$job" --mesh "dp=$((SLURM_JOB_NUM_NODES * per_node))" --devices "$devices" \
    --durable "$durable" --on-node-loss shrink
fi

srun --no-kill --kill-on-bad-exit=0 ptcctl run "$job" -- "$@" &
launchers=$!

# Ahead of the time limit: save, give up the devices, and queue again.
trap 'ptcctl rescale "$job" --devices none --deadline 90s; scontrol requeue "$SLURM_JOB_ID"' USR1
while kill -0 "$launchers" 2>/dev/null; do wait "$launchers" || true; done
wait "$launchers"
