"""The campaign's tally, as Markdown tables."""

from collections import Counter
from collections.abc import Iterable, Sequence

from crash.judges import BROKEN_MIGRATIONS, DISAGREEING_ENDINGS, VERDICTS
from crash.trial import Death, Result

_MOMENTS = ("before a commit", "after a commit", "random", "random, in a commit")


class Tally:
    def __init__(self) -> None:
        self.deaths: list[Death] = []
        self.violations: Counter[str] = Counter()
        self._families: dict[str, Counter[str]] = {}

    def add(self, family: str, result: Result) -> None:
        self.deaths += result.deaths
        self.violations.update(verdict for verdict, _ in result.violations)
        self._families.setdefault(family, Counter()).update(
            {
                "Cases": 1,
                "Struck": int(result.struck),
                "Kills": len(result.deaths),
                "Requests": len(result.requests),
                "Effects": result.effects,
                "Failed": int(bool(result.violations)),
            }
        )

    def tables(self) -> str:
        names = (*VERDICTS, DISAGREEING_ENDINGS, BROKEN_MIGRATIONS)
        counts = ((verdict, self.violations[verdict]) for verdict in names)
        verdicts = table(("Verdict", "Count"), counts)
        return "\n\n".join((self._by_family(), self._by_phase(), verdicts))

    def _by_family(self) -> str:
        columns = ("Cases", "Struck", "Kills", "Requests", "Effects", "Failed")
        families = self._families | {"All": sum(self._families.values(), Counter[str]())}
        rows = ((name, *(counts[c] for c in columns)) for name, counts in families.items())
        return table(("Faults", *columns), rows)

    def _by_phase(self) -> str:
        phases = sorted({death.phase for death in self.deaths})
        groups = {phase: [d for d in self.deaths if d.phase == phase] for phase in phases}
        rows = (
            (
                phase.capitalize(),
                *(sum(death.moment == moment for death in deaths) for moment in _MOMENTS),
                len(deaths),
                sum(death.resuming for death in deaths),
            )
            for phase, deaths in (groups | {"all": self.deaths}).items()
        )
        return table(("Last commit", *map(str.capitalize, _MOMENTS), "Kills", "In a resume"), rows)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ("---", *["---:"] * (len(headings) - 1))
    cells = ([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in (headings, rule, *cells))
