include: "workflow/Snakefile"


# `default_target` does not survive an include.
rule campaign:
    default_target: True
    input:
        rules.all.input,
