"""The values that the filter bar's menus offer."""

from dataclasses import dataclass
from itertools import groupby

from tallyloop.reports import FilterChoices, format_label

MENUS = ("model", "provider", "purpose", "label")
_MOST_OPTIONS = 1000


@dataclass(frozen=True)
class Menu:
    """One menu of the filter bar.

    Attributes:
        name: The parameter that it sets.
        options: The values that it lists.
        left_out: How many more are known. The page "/choices" lists them all.
    """

    name: str
    options: list[str]
    left_out: int


def all_values(choices: FilterChoices, menu: str) -> list[str]:
    """Return every value of one of the `MENUS`, as its parameter takes it."""
    if menu == "label":
        return [format_label(name, value) for name, value in choices.labels]
    fields = {"model": choices.models, "provider": choices.providers, "purpose": choices.purposes}
    return list(fields[menu])


def build_menus(choices: FilterChoices) -> list[Menu]:
    """Return the menus, each cut to a length that a browser handles well."""
    menus = []
    for name in MENUS:
        values = all_values(choices, name)
        if name == "label":
            options = [format_label(*label) for label in _labels_that_fit(choices)]
        else:
            options = values[:_MOST_OPTIONS]
        menus.append(Menu(name, options, len(values) - len(options)))
    return menus


def _labels_that_fit(choices: FilterChoices) -> list[tuple[str, str]]:
    """Take a value of each label in turn, so that one with thousands crowds out no other."""
    ranked: list[tuple[int, tuple[str, str]]] = []
    for _, labels in groupby(choices.labels, key=lambda label: label[0]):
        ranked += enumerate(labels)
    return sorted(label for _, label in sorted(ranked)[:_MOST_OPTIONS])
