# A small DistributedDataParallel job under each instrument. The `overhead` table gives their cost.
run_id: every-instrument

workload:
  script: probes/train.py
  args: [--steps, 60]

repeats: 1                    # with 2 or more, each slowdown gets an interval

debug_configs:
  - name: plain
  - name: stages              # CPU, memory, garbage collections, and NVML on a GPU
    instruments: [stages]
  - name: cprofile
    instruments: [cprofile]
  - name: torch_profiler
    instruments: [torch_profiler]
  - name: nsys                # on a GPU it cannot share a launch with torch_profiler
    instruments: [nsys]
  - name: ebpf                # needs bpftrace and root
    instruments: [ebpf]
