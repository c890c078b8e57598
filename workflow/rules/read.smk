rule read_run:
    input:
        lambda wildcards: campaign.receipt(wildcards.run),
    output:
        touch(str(folder.done("read.{run}"))),
    log:
        str(folder.log("read.{run}")),
    conda:
        "../../envs/ranktrace.yaml"
    resources:
        **campaign.read_resources(),
    params:
        python=PYTHON,
        plan=folder.plan,
        digest=campaign.stage_digest("read"),
    shell:
        "{params.python:q} -m ranktrace.stage read {params.plan:q} {log:q} {wildcards.run:q}"


rule read:
    input:
        expand(rules.read_run.output, run=campaign.runs),
