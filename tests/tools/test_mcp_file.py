"""The mcpServers file, as clients and editors write it."""

import json
import re

import pytest

from tallyloop import ConfigError, MCPServer

CLEAN = '{\n"mcpServers": {\n"café": {"command": "uvx", "args": ["a//b", "/*,]*/"]}\n}\n}\n'


@pytest.fixture
def load(tmp_path):
    def load(content, name="mcp.json", **options):
        if isinstance(content, dict):
            content = json.dumps({"mcpServers": content}, indent=1)
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return MCPServer.from_file(file, **options)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", " // it's \"quoted\r"),
        CLEAN.replace("]}", "],/* a\nb */},"),
        CLEAN.replace("mcpServers", 'inputs": [], "servers'),
        '{"mcp": ' + CLEAN.replace("mcpServers", "servers") + "}",
        CLEAN.replace('"command"', '"type": "STDIO", "env": null, "autoApprove": [], "command"'),
        CLEAN.replace('"uvx", "args": ["a//b", "/*,]*/"]', "\"uvx a//b '/*,]*/'\""),
    ],
)
def test_mcp_file_dialects_mean_the_same(load, content):
    (server,) = load(content)
    address = server._address
    assert (address.name, address.target, address.args) == ("café", "uvx", ("a//b", "/*,]*/"))


def test_mcp_file_urls_and_disabled_servers(load):
    url = "http://127.0.0.1:1/"
    servers = load(
        {
            "a": {"url": url},
            "b": {"serverUrl": url + "sse"},
            "c": {"httpUrl": url + "sse", "type": "streamable-http"},
            "d": {"url": url, "transport": "sse", "disabled": "false"},
            "e": {"command": "${UNSET}", "disabled": True},
            "f": {"enabled": False},
        }
    )
    assert [server._address.transport for server in servers] == ["http", "sse", "http", "sse"]


def test_mcp_file_variables_and_options(load, tmp_path, monkeypatch):
    monkeypatch.setenv("WHO", "me")
    (tmp_path / ".env").write_text('A=old\r\nexport B="from file"\r\n', "utf-8-sig")
    entry = {
        "command": "node",
        "args": ["${workspaceFolder}${/}s.js", 8080, "${env:WHO}", "${UNSET:-x}", "$5"],
        "env": {"A": "${WHO}", "DEBUG": True},
        "envFile": ".env",
        "cwd": "src",
        "disabledTools": ["rm"],
        "trustHints": "true",
        "approval": False,
    }
    (server,) = load({"s": entry}, ".vscode/mcp.json", approval=True, trust_hints=False)
    assert server._address.args == (str(tmp_path / "s.js"), "8080", "me", "x", "$5")
    assert server._address.env == {"A": "me", "B": "from file", "DEBUG": "true"}
    assert server._address.cwd == str(tmp_path / "src")
    assert (server._exclude, server._approval, server._trust_hints) == (("rm",), ("*",), False)


def test_mcp_secrets_are_hidden_and_other_settings_are_not(load):
    secret = {
        "GITHUB_PAT": "open-sesame",
        "ODD": '{"Authorization": "Bearer ntn_0123456789abcdefghij"}',
        "DB": "mysql://me:p%40ssphrase@db/x",
        "SESSION_ID": "a1" * 12,
    }
    plain = {"PGPASSWORD": "postgres", "PAGE_ID": "b2" * 12, "DIR": "/" + "c3" * 12, "AUTH": "true"}
    (server,) = load({"s": {"command": "a", "args": ["--token=abcdefg"], "env": secret | plain}})
    hidden = ["open-sesame", "ntn_0123456789abcdefghij", "p@ssphrase", "a1" * 12, "abcdefg"]
    assert set(map(server._address.mask, hidden)) == {"[hidden]"}
    assert all(server._address.mask(value) == value for value in plain.values())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace('"uvx",', '"uvx"'), "line 3, column 27: Expecting ','"),
        (
            "/* a\nb */" + CLEAN.replace("uvx", r"C:\Users"),
            r"line 4, column 24: Invalid \escape. Wr",
        ),
        (CLEAN.encode("cp1252"), "not UTF-8 text at line 3"),
        (CLEAN.replace("\n", "\r").encode("cp1252"), "not UTF-8 text at line 3"),
        (CLEAN.replace("]}", ']}, "café": {}'), "gives 'café' twice"),
        ("", "line 1"),
        ("[]", "lists no servers"),
        ("[" * 100_000, "too deep"),
        ("/* " * 100_000, "line 1"),
        ({"s": []}, "line 3, server 's': It must be an object"),
        ({"s": {}}, 'either a "command" or a "url"'),
        ({"s": {"command": "a", "args": "b"}}, '"args" must be a list'),
        ({"s": {"command": "a", "env": ["A=1"]}}, '"env" must be an object'),
        ({"s": {"command": "a", "type": "http"}}, '"type" must be'),
        ({"s": {"command": "a", "approval": 1}}, "approval must be a list"),
        ({"s": {"command": "a", "envFile": "gone"}}, "is missing"),
        ({"s": {"command": "${UNSET}"}}, "variable UNSET, which is not set"),
        ({"s": {"command": "${input:key}"}}, "only an editor can ask"),
        ({"s": {"url": "127.0.0.1/mcp"}}, "must start with http"),
        ({"s": {"url": "ws://127.0.0.1/hunter2"}}, "URL must be like"),
        (
            {"s": {"url": "http://127.0.0.1", "headers": {"A": "hunter2\nB: c"}}},
            "one line of ASCII",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mcp_file_errors_name_the_place_and_no_secret(load, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as raised:
        load(content)
    assert "mcp.json" in str(raised.value) and "hunter2" not in str(raised.value)
