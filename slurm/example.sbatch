#!/bin/bash
# A starting point for a custom job. It needs bertmill on the PATH, and the data that `bertmill examples` builds:
#   sbatch example.sbatch corpus.path=/data/wiki model=bert_base train.batch_size=256 train.steps=100000
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
# Five minutes before the time limit, bertmill saves a checkpoint and requeues the job.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# One task per GPU. Without --kill-on-bad-exit, the other ranks would wait 30 minutes for a failed rank.
srun --export=ALL --kill-on-bad-exit=1 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" bertmill pretrain "$@"
