"""The real local model, with 400 tools behind a search."""

import pytest

from evals.tool_search import SYSTEM, Question, attempt, read_tools
from tallyloop import open_model

pytestmark = pytest.mark.timeout(900)  # the first test may download the model


async def test_the_model_finds_and_calls_one_of_400_tools(weights, recorded):
    tools = read_tools(recorded.parent / "datasets")
    question = Question("Find the greatest common divisor of 84 and 36.", "math_gcd")
    async with open_model("local", max_output_tokens=150) as model:
        result = await attempt(model, tools, question, SYSTEM)
    assert len(tools) == 400
    assert result.queries
    assert result.ran == [question.tool]
