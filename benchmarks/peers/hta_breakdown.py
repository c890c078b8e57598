"""HolisticTraceAnalysis' time breakdown and overlap: `hta_breakdown.py TRACES OUT.csv`."""

import sys

from hta.trace_analysis import TraceAnalysis  # type: ignore[import-not-found]

if __name__ == "__main__":
    traces, out = sys.argv[1:]
    analysis = TraceAnalysis(trace_dir=traces, include_last_profiler_step=True)
    breakdown = analysis.get_temporal_breakdown(visualize=False)
    overlap = analysis.get_comm_comp_overlap(visualize=False)
    breakdown.merge(overlap, on="rank").to_csv(out, index=False)
