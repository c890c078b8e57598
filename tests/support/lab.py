import re

# Words that would give a case away.
TELLING = re.compile(
    r"\bhang|\bhung|mismatch|crash|straggl|slow|starv|storm|(?<!in)stall|pause|garbage|contention"
    r"|growth|leak|inject|healthy|(?<![a-z])fault(?!handler)",
    re.IGNORECASE,
)
