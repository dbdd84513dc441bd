"""Prints what `keep_results=10` saves on a long tool loop. The figures are counts, not times."""

import asyncio
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from cache_rig import CLAUDE, GPT, long_run

from tallyloop import ContextPolicy

PRICES = {"$3, reads $0.30, writes $3.75": CLAUDE, "$1.25, reads $0.125": GPT}


def compared(before, after, unit):
    return f"{unit.format(before)} to {unit.format(after)} ({after / before:.2f})"


async def main():
    print("| Price of a million input tokens | Input tokens, in millions | Cost |")
    print("| --- | --- | --- |")
    for name, price in PRICES.items():
        default = (await long_run(ContextPolicy(), price)).totals
        cleared = (await long_run(ContextPolicy(keep_results=10), price)).totals
        millions = [totals.usage.input_tokens / 1e6 for totals in (default, cleared)]
        cost = compared(default.cost_usd, cleared.cost_usd, "${:.2f}")
        print(f"| {name} | {compared(*millions, '{:.1f}')} | {cost} |")


if __name__ == "__main__":
    asyncio.run(main())
