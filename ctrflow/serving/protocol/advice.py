"""The readers' advice is for whoever owns the config. A client can change only what it sends."""

import re

_SEND_A_TIME = "Send a time such as 2024-01-31T18:00:00Z."
_INSTEAD = (
    (r"Fix the value, add it to data\.nulls, .*", "Send a number or null."),
    (r"Fix the value, or set data\.encoding\.$", "Send it as UTF-8."),
    (r"(?<=\. )(Write|Check|Give|Set) [^.]*time_format.*", _SEND_A_TIME),
    (r"does not fit the time_format (.*)", rf"does not fit the pattern \1 {_SEND_A_TIME}"),
)


def for_client(message: str) -> str:
    for advice, instead in _INSTEAD:
        message = re.sub(advice, instead, message)
    return message
