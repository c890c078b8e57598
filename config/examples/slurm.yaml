# Two nodes of eight GPUs: `ranktrace run --slurm`, from a folder that the nodes share.
run_id: two-nodes

launch:
  nodes: 2
  nproc_per_node: 8
  # setup: module load cuda && source ~/venvs/train/bin/activate
  # srun_args: [--container-image=train.sqsh, "--container-mounts=/shared:/shared"]

slurm:
  partition: gpu
  # account: my-lab
  gpus_per_node: 8
  exclusive: true
