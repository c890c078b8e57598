# Bus bandwidth and latency against message size, with the algorithm that NCCL chose for each.
run_id: bandwidth-sweep

probe:
  ops: [all_reduce, all_gather, reduce_scatter]
  sizes: [1KiB, 8KiB, 64KiB, 512KiB, 4MiB, 32MiB, 256MiB]
  warmups: 5
  iterations: 20

debug_configs:
  - name: plain               # the times to trust
  - name: tuning              # the same calls again, logging NCCL's decisions and transports
    env: {NCCL_DEBUG: INFO, NCCL_DEBUG_SUBSYS: "INIT,COLL,TUNING"}

sweep:
  launch:
    nproc_per_node: [2, 4]    # as many as you have GPUs
