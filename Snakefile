include: "workflow/Snakefile"


# `default_target` does not survive an include.
rule campaign:
    input:
        rules.all.input,
    default_target: True
