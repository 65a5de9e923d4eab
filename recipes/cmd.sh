# shellcheck shell=bash disable=SC2034,SC2154
# Where the heavy commands run. Each launcher is put before its command, and must wait for it.
# Empty, as they are outside Slurm, they run it here.

train_cmd=() decode_cmd=()

# Add your site's --partition, --account and --time, or set SLURM_PARTITION and its like.
if [[ $cmd == slurm ]]; then
  train_cmd=(srun --nodes=1 --ntasks=1 --gpus-per-node="$nproc" --cpus-per-task=$((4 * nproc)) --mem=32G)
  decode_cmd=(srun --nodes=1 --ntasks=1 --gpus-per-node=1 --cpus-per-task=4 --mem=16G)
fi
