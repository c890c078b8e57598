# public/ is no declared output: Snakemake would delete it before its successor was whole.
rule publish:
    input:
        rules.diagnose.output,
    output:
        touch(str(folder.done("publish"))),
    log:
        str(folder.log("publish")),
    localrule: True
    conda:
        "../../envs/ranktrace.yaml"
    resources:
        machine=1,
    params:
        python=PYTHON,
        plan=folder.plan,
        digest=campaign.stage_digest("publish"),
    shell:
        "{params.python:q} -m ranktrace.stage publish {params.plan:q} {log:q}"


# A hang or a wrong result is published first, and fails the campaign here.
rule gate:
    input:
        rules.publish.output,
    output:
        touch(str(folder.done("gate"))),
    log:
        str(folder.log("gate")),
    localrule: True
    conda:
        "../../envs/ranktrace.yaml"
    resources:
        machine=1,
    params:
        python=PYTHON,
        plan=folder.plan,
    shell:
        "{params.python:q} -m ranktrace.stage gate {params.plan:q} {log:q}"
