rule align:
    input:
        rules.read.input,
    output:
        touch(str(folder.done("align"))),
    log:
        str(folder.log("align")),
    localrule: True
    conda:
        "../../envs/ranktrace.yaml"
    resources:
        machine=1,
    params:
        python=PYTHON,
        plan=folder.plan,
        digest=campaign.stage_digest("align"),
    shell:
        "{params.python:q} -m ranktrace.stage align {params.plan:q} {log:q}"


rule diagnose:
    input:
        rules.align.output,
    output:
        touch(str(folder.done("diagnose"))),
    log:
        str(folder.log("diagnose")),
    localrule: True
    conda:
        "../../envs/ranktrace.yaml"
    resources:
        machine=1,
    params:
        python=PYTHON,
        plan=folder.plan,
        digest=campaign.stage_digest("diagnose"),
    shell:
        "{params.python:q} -m ranktrace.stage diagnose {params.plan:q} {log:q}"
