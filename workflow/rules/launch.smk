# The output is a receipt only: Snakemake deletes outputs, and raw evidence is never deleted.
rule launch_run:
    output:
        str(folder.receipts("{run}") / "{number}.json"),
    log:
        str(folder.log("launch.{run}.{number}")),
    priority: lambda wildcards: campaign.priority(wildcards.run)
    # The second attempt launches nothing: it records how Slurm ended the first.
    retries: int(campaign.plan.on_slurm)
    conda:
        "../../envs/ranktrace.yaml"
    threads: 1 if campaign.plan.on_slurm else workflow.cores
    resources:
        **campaign.launch_resources(),
    params:
        python=PYTHON,
        plan=folder.plan,
        about=lambda wildcards: Path(campaign.describe(wildcards.run)),
    message:
        "Launch {wildcards.run}: {params.about}"
    shell:
        "{params.python:q} -m ranktrace.stage launch {params.plan:q} {log:q}"
        " {wildcards.run:q} {resources.attempt_number}"


rule launch:
    input:
        [campaign.receipt(run) for run in campaign.runs],
