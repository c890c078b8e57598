# For CI: run it before and after a change, then compare. A real slowdown exits with 1.
#   ranktrace run --config run_id=before
#   ranktrace run --config run_id=after
#   ranktrace compare results/before results/after --out results/verdict
run_id: regression-gate

probe:
  ops: [all_reduce, all_gather]
  sizes: [1MiB, 64MiB]
  warmups: 5
  iterations: 20

repeats: 5                    # the launch is the unit of evidence: one a side proves nothing

debug_configs:
  - name: gate                # these logs let a change of transport or algorithm be named
    env: {NCCL_DEBUG: INFO, NCCL_DEBUG_SUBSYS: "INIT,TUNING"}
