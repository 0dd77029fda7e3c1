"""Which origins and hosts are served. The names are only headers: nothing is sent to them."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from culet.server.access import API_KEY_INDEX, Access
from culet.server.config import ServerConfig

FOREIGN = "https://foreign.example"


def admitted(headers, host="127.0.0.1", api_keys=(), **settings):
    """The request as its handler gets it, or None after a 403."""

    async def handler(request):
        return request

    access = Access(ServerConfig(host, 0, ("m",), api_keys, **settings))
    try:
        return asyncio.run(access.guard(make_mocked_request("POST", "/tokenize", headers), handler))
    except web.HTTPForbidden:
        return None


@pytest.mark.parametrize(
    "name", ["localhost", "LocalHost.:1", "a.localhost", "127.0.0.2:80", "[::1]:8000", "host.docker.internal"]
)
def test_this_machines_names_are_served(name):
    assert admitted({"Host": name}) and admitted({"Host": "localhost:9", "Origin": f"http://{name}"})


@pytest.mark.parametrize(
    "name", ["foreign.example", "localhost.example", "xlocalhost", "127.0.0.1.example", "[", "", "é"]
)
def test_other_names_are_refused(name):
    assert not admitted(
        {"Host": name, "Origin": f"http://{name}", "Sec-Fetch-Site": "same-origin", "X-Culet-Page": "1"}
    )
    assert not admitted({"Host": name}, host="localhost")
    assert not admitted({"Host": "localhost", "Origin": f"http://{name}"})


@pytest.mark.parametrize("origin", [FOREIGN, "null", "http://192.168.1.9:8000", "http://box.lan:9000"])
def test_a_foreign_origin_is_refused_on_a_network_too(origin):
    assert not admitted({"Host": "box.lan:8000", "Origin": origin, "Sec-Fetch-Site": "same-site"}, host="0.0.0.0")


def test_the_servers_own_page_works_on_a_network_and_behind_a_proxy():
    for name in ("box:8000", "box.local", "box.lan:8000", "192.168.1.5:8000", "[fd00::5]:8000"):
        assert admitted({"Host": name, "Origin": f"http://{name}"}, host="0.0.0.0")
    for proof in ({"Sec-Fetch-Site": "same-origin"}, {"X-Culet-Page": "1"}):  # The proxy rewrites Host.
        assert admitted({"Host": "127.0.0.1:8000", "Origin": "http://llm.example"} | proof)
    assert admitted({"Host": "llm.example", "Origin": "https://llm.example"}, allowed_hosts=("LLM.example:443",))


@pytest.mark.parametrize("listening", [{"host": "0.0.0.0"}, {"uds": "socket"}])
def test_on_a_network_a_page_under_a_public_name_needs_a_key_or_the_flag(listening):
    host = {"Host": "gpu.example:8000"}
    page = host | {"Origin": "http://gpu.example:8000", "X-Culet-Page": "1"}
    assert not admitted(page, **listening)
    assert admitted(page | {"x-api-key": "a"}, api_keys=("a",), **listening)
    for allowed in "gpu.example", "*":
        assert admitted(page, allowed_hosts=(allowed,), **listening)
    for origin in {}, {"Origin": "https://gpu.example:8000"}, {"Origin": "http://localhost:3000"}:
        assert admitted(host | origin, **listening)


def test_the_flags_allow_more_and_a_list_of_hosts_holds_on_any_address():
    assert admitted({"Host": "localhost", "Origin": FOREIGN}, allowed_origins=(FOREIGN + "/",))
    assert admitted({"Host": "foreign.example"}, allowed_hosts=("*",))
    assert not admitted({"Host": "foreign.example"}, allowed_origins=("*",))
    assert not admitted({"Host": "foreign.example"}, host="0.0.0.0", allowed_hosts=("localhost",))


def test_the_handler_learns_which_key_was_given():
    assert [admitted({"x-api-key": key}, api_keys=("a", "b"))[API_KEY_INDEX] for key in "ab"] == [0, 1]
    assert API_KEY_INDEX not in admitted({"x-api-key": "a"})


@pytest.mark.parametrize(
    ("headers", "flag"), [({"Origin": FOREIGN}, "--allowed-origins"), ({"Host": "foreign.example"}, "--allowed-hosts")]
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_refused_request_does_not_run_and_is_told_the_flag(scripted, path, headers, flag):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
    with scripted.open(path, body, headers | {"Content-Type": "text/plain"}) as response:
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)
        assert flag in json.load(response)["error"]["message"]
    assert not scripted.engine.requests


def test_a_foreign_page_cannot_get_leave_to_send_the_chat_pages_header(scripted):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-culet-page"}
    for origin, status, allowed in (FOREIGN, 403, None), ("http://localhost:3000", 200, "http://localhost:3000"):
        with scripted.open("/v1/completions", None, asked | {"Origin": origin}, "OPTIONS") as response:
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, allowed)
