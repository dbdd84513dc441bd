"""What to tell a user who needs an optional part of tallyloop that is not installed."""


def describe_missing_extra(feature: str, extra: str, detail: str = "") -> str:
    """Return a message that says which of tallyloop's extras is needed, and how to install it.

    Args:
        feature: What needs the extra, as the subject of a sentence, such as "The dashboard".
        extra: The extra's name, such as "ui".
        detail: What showed that it is missing, such as the text of an `ImportError`.
    """
    in_brackets = f" ({detail})" if detail else ""
    return (
        f"{feature} needs the '{extra}' extra{in_brackets}. In a clone of tallyloop, run "
        f"`pip install '.[{extra}]'`, or else `pip install 'tallyloop[{extra}] @ git+URL'`."
    )
