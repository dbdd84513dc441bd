"""The verdict on the scenario whose model searches for its tools, and has old results cleared."""

from collections import defaultdict
from collections.abc import Iterator

from crash.evidence import Evidence
from crash.scenarios import ALWAYS_OFFERED, ROOT, SEARCH, SPARE_QUERY, Scenario
from crash.tools import SPARES


def wrong_offers(seen: Evidence) -> Iterator[str]:
    """A request has just the tools found before it, and a fault does not change its bytes."""
    scenario, bodies = seen.case.scenario, defaultdict(set)
    if not scenario.searches:
        return
    for request in seen.requests:
        if "path" not in request:
            continue
        bodies[request["step"], request["is_primary"]].add(request["digest"])
        expected = _offered_at(scenario, request["step"])
        if request["tools"] != expected:
            yield f"the request {request['id']} offers {request['tools']}, not {expected}"
    for (step, _), digests in bodies.items():
        if len(digests) > 1:
            yield f"the request for step {step} was sent in {len(digests)} forms"
    for call in (call for reply in seen.replies for call in reply.tool_calls):
        if call.name == SEARCH and (status := seen.results[call.id].status) != "ok":
            yield f"the search {call.arguments} is {status}"


def _offered_at(scenario: Scenario, number: int) -> list[str]:
    """A query is the name of the one tool that it matches, unless it is for the spare ones."""
    names = {SEARCH, "read_result", ALWAYS_OFFERED}
    for step in scenario.scripts[ROOT][:number]:
        names.update(use.tool for use in step.uses)
        for query in step.searches:
            names.update(SPARES[:5] if query == SPARE_QUERY else [query])
    return sorted(names)
