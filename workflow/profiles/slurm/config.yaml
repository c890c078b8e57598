# Partition, account, GPUs and time limit come from the campaign's `slurm:` section.
executor: slurm
jobs: 100
# This is how the workflow knows to plan for a cluster.
resources: [slurm=1]
# sacct needs an accounting database, and without one never sees a job end.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5
# A requeued job would spend the GPU time again and move the failure's evidence aside.
slurm-no-requeue: true
latency-wait: 60
