"""An exception as the `exits` table words it, with the cause that shows whose fault it was."""

from __future__ import annotations

import re
import traceback

# These say more of whose fault it was than whatever the program raises next.
TELLING_CAUSE = re.compile(r"gloo|NCCL|Dist\w+Error|DataLoader worker .* signal|^KeyboardInterrupt")
_MOST_CHARACTERS = 2000


def describe(error: BaseException) -> str:
    cause = telling_cause(error)
    return f"{_text(error)} (after {cause})" if cause else _text(error)


def telling_cause(error: BaseException) -> str | None:
    """The earliest in the chain. `from None` hides a cause, but the rank is a victim no less."""
    found, seen = None, {id(error)}
    while (earlier := error.__cause__ or error.__context__) and id(earlier) not in seen:
        seen.add(id(earlier))
        error = earlier
        if TELLING_CAUSE.search(text := _text(error)):
            found = text
    return found


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(type(error), error)).strip()[:_MOST_CHARACTERS]
