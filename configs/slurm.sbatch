#!/usr/bin/env bash
# A run that goes on through preemptions and time limits. The run folder must be on a disk that all nodes share.
#
#   sbatch configs/slurm.sbatch configs/qwen3-1.7b-8gpu.yaml /shared/runs/qwen3 data.path=/shared/train.jsonl
#   sbatch configs/slurm.sbatch wrap /shared/runs/theirs -- python3 train.py FLAGS...
#
# With --nodes=2 or more, and for wrap, it starts a Ray cluster, which listens on the nodes' network.
#SBATCH --job-name=slime-run
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -u
config=$1 run_dir=$2
shift 2

address=()
if [[ $SLURM_JOB_NUM_NODES != 1 || $config == wrap ]]; then
  mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  head=${nodes[0]}:6379 # This script runs on the first node.
  RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
  # slime-run is no child of Ray's head, so it outlives it, and waits until this has started another.
  on() { while kill -0 $$ 2>/dev/null; do srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" "${@:2}"; sleep 2; done; }
  on "${nodes[0]}" ray start --block --head --port=6379 --include-dashboard=false &
  for node in "${nodes[@]:1}"; do on "$node" ray start --block --address="$head" & done
  count='import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))'
  for _ in {1..60}; do python -c "$count" "$head" "${#nodes[@]}" 2>/dev/null && break || sleep 5; done
  address=(--address "$head")
fi

if [[ $config == wrap ]]; then
  RAY_ADDRESS=$head slime-run wrap --run-dir "$run_dir" "$@" &
else
  slime-run launch "$config" --run-dir "$run_dir" "${address[@]}" "$@" &
fi
launcher=$! out_of_time=
trap 'out_of_time=1; kill -USR1 $launcher' USR1
trap 'kill -TERM $launcher' TERM # Slurm requeues a preempted job by itself.
# A signal ends a wait early.
while kill -0 $launcher 2>/dev/null; do wait $launcher; done
wait $launcher
status=$?

if [[ $status == 75 && $out_of_time ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
