"""How tool search ranks a catalogue for a query."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from fork_rig import ignores_threads, in_child, needs_fork

from evals import tool_search as measurement
from tallyloop import ToolSpec
from tallyloop.context import tool_index
from tallyloop.context.tool_catalogue import Catalogue

NESTED = {
    "properties": {"to": {"$ref": "#/$defs/Place"}},
    "$defs": {
        "Place": {
            "properties": {
                "postCode": {"description": "As on the envelope."},
                "speed": {"anyOf": [{"enum": ["overnight", 3]}, {"const": "pigeon"}]},
            }
        }
    },
}
TOOLS = [
    ToolSpec("getHTTPStatus", "", {}),
    ToolSpec("crm.list_contacts", "What is it that you can do with this?", {}),
    ToolSpec("ship", "Sends parcels.", NESTED),
    ToolSpec("tianqi", "查询城市的天气预报", {}),
    ToolSpec("yoyaku", "ホテルを予約します", {}),
    ToolSpec("nalssi", "날씨를 알려줍니다", {}),
    ToolSpec("akat", "พยากรณ์อากาศวันนี้", {}),
    ToolSpec("mausam", "मौसम की जानकारी", {}),
    ToolSpec("cafe", "Réserver un café на ВЕЧЕР", {}),
    ToolSpec("kairos", "Καιρός σήμερα", {}),
    ToolSpec("taqs", "الطَّقْس اليوم", {}),
    ToolSpec("mezeg", "מֶזֶג אוויר", {}),
    ToolSpec("schyot", "Выставить счёт", {}),
    ToolSpec("取消订单", "", {}),
    ToolSpec("broken", "Has a \ud800 poor schema.", {"enum": 3, "properties": [object()]}),
    ToolSpec("odd", "", {"enum": 3, "properties": ["a"], "description": {"description": 4}}),
    ToolSpec("about", "Names a version.", {}),
]


def best(query, tools=TOOLS):
    return [spec.name for spec in Catalogue(tools, ()).matches(query)]


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("http status", "getHTTPStatus"),
        ("gethttpstatus", "getHTTPStatus"),
        ("listing a contact", "crm.list_contacts"),
        ("What is it that you can do with this parcel?", "ship"),
        ("post code", "ship"),
        ("envelope", "ship"),
        ("overnight", "ship"),
        ("pigeon", "ship"),
        ("\uff50\uff49\uff47\uff45\uff4f\uff4e", "ship"),
        ("北京明天天气如何", "tianqi"),
        ("東京のホテル", "yoyaku"),
        ("서울 날씨가 어때요", "nalssi"),
        ("อากาศ", "akat"),
        ("आज का मौसम", "mausam"),
        ("reserver", "cafe"),
        ("вечер", "cafe"),
        ("ΚΑΙΡΟΣ", "kairos"),
        ("الطقس", "taqs"),
        ("מזג", "mezeg"),
        ("счет", "schyot"),
        ("我想取消", "取消订单"),
        ("poor", "broken"),
        ("about", "about"),
    ],
)
def test_a_tool_is_found_by_any_of_its_words(query, name):
    assert best(query)[0] == name


def test_a_name_counts_for_more_than_a_parameter_and_a_tie_goes_to_the_earlier_tool():
    described = {"properties": {"x": {"description": "invoice"}}}
    other = {"properties": {"x": {"description": "other"}}}
    tools = [ToolSpec(name, "", described) for name in "zy"] + [ToolSpec("invoice_", "", other)]
    assert best("invoice", tools + TOOLS) == ["invoice_", "z", "y"]


@pytest.mark.parametrize(
    "noise",
    ['"', "NOT", "AND (", "NEAR(x y, 2)", "zzz:", "^*", "{x}: -", "\0\ud800", "\u0301" * 5000],
    ids=range(9),
)
def test_a_query_is_text_and_never_syntax(noise):
    assert best(f"parcel {noise}") == ["ship"]
    assert best(noise) == []


def test_only_the_start_of_a_huge_query_is_read():
    assert best("parcel " + " ".join(f"w{n}" for n in range(200_000)) + " status") == ["ship"]


def test_equal_catalogues_share_one_index_across_threads():
    def search(_):
        return best("shared", [*TOOLS, ToolSpec("shared_once", "", {})])

    before = tool_index._index_of.cache_info().misses
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(search, range(32))) == [["shared_once"]] * 32
    assert tool_index._index_of.cache_info().misses == before + 1


@needs_fork
@ignores_threads
def test_a_child_that_is_forked_amid_searches_can_search():
    def search(number):
        return best("parcel", [*TOOLS, ToolSpec(f"forked{number}", "", {})])

    with ThreadPoolExecutor(2) as threads:
        others = threads.map(search, range(40))
        assert [in_child(lambda: search(-1)) for _ in range(3)] == [["ship"]] * 3
        assert list(others) == [["ship"]] * 40


def test_real_questions_find_their_tools_at_least_as_often_as_with_plain_fts5(recorded):
    folder = recorded.parent / "datasets"
    tools = measurement.read_tools(folder)
    catalogue = Catalogue(tools, ())
    for questions in measurement.read_questions(folder):
        top_fives = ([spec.name for spec in catalogue.matches(q.question)[:5]] for q in questions)
        right = sum(q.tool in names for q, names in zip(questions, top_fives, strict=True))
        assert right >= max(measurement.plain_fts5(tools, questions), 0.92 * len(questions))


async def test_a_request_has_under_a_tenth_of_a_real_catalogue(recorded):
    folder = recorded.parent / "datasets"
    questions = measurement.read_questions(folder)[1][::40]
    searches = await measurement.search(measurement.read_tools(folder), questions)
    assert any(search.is_right for search in searches)
    assert max(search.share for search in searches) < 0.1
