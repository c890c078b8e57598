# For `snakemake --sdm conda`: it puts nsys within reach of the jobs. ranktrace and torch stay
# those of the Python that runs Snakemake.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - nsight-compute =2025.3.1.4
