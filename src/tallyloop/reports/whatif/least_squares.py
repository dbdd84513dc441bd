"""Solves the small systems of equations that come of fitting a few rates to recorded figures."""

from fractions import Fraction
from typing import TypeVar

Number = TypeVar("Number", float, Fraction)


def solve(equations: list[list[Number]]) -> list[Number] | None:
    """Return the solution of normal equations, or `None` if they have many.

    Each equation is its coefficients, and then its right-hand side. Fractions are solved exactly.
    """
    equations = equations.copy()
    for place in range(len(equations)):
        pivot = equations[place]
        if not pivot[place]:
            return None
        for number, equation in enumerate(equations):
            if number != place:
                factor = equation[place] / pivot[place]
                pairs = zip(equation, pivot, strict=True)
                equations[number] = [own - factor * other for own, other in pairs]
    return [equation[-1] / equation[place] for place, equation in enumerate(equations)]
