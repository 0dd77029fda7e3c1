"""Where a request may reach. Addresses are only judged; the one server that is called is the test's own."""

import asyncio
import base64

import pytest
from yarl import URL

from culet.config.engine import EngineConfig
from culet.text.media import fetch as fetching
from culet.text.media.attachments import MediaError
from culet.text.media.fetch import check_url, fetch, is_public
from culet.text.media.sources import read_source

DATA = bytes(range(256)) * 2 + b"!!"
PRIVATE = """
    127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 198.18.0.1 224.0.0.1
    240.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%1 fc00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::ffff:10.0.0.1
    ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1::1 2001::1
"""


@pytest.mark.parametrize("address", PRIVATE.split())
def test_local_and_special_addresses_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["11.0.0.1", "172.32.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"])
def test_ordinary_addresses_are(address):
    assert is_public(address)


@pytest.mark.parametrize("url", ["http://a.test.b.test/", "http://a.test@b.test/", "http://x.a.test/", "ftp://a.test/"])
def test_a_host_must_be_the_allowed_one_exactly(url):
    check_url(URL("https://A.test:8443/cat.png"), ["a.TEST"])
    with pytest.raises(MediaError, match="leads to"):
        check_url(URL(url), ["a.test"])


def get(url, allows_private=True, **settings):
    return asyncio.run(fetch(url, EngineConfig("m", allow_private_media_addresses=allows_private, **settings)))


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "127.1", "2130706433", "0x7f.0.0.1"])
def test_no_spelling_of_loopback_is_called(name, host):
    with pytest.raises(MediaError, match=r"private or local address|not valid"):
        get(f"http://{name}:{host.server_port}/cat", allows_private=False)
    assert host.paths == []


def test_the_address_after_a_redirect_is_judged_too(host, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(fetching, "is_public", lambda address: next(verdicts))
    with pytest.raises(MediaError, match="private or local address"):
        get(f"{host.url}/to?/cat", allows_private=False)
    assert host.paths == ["/to?/cat"]


def test_the_operator_can_allow_them(host):
    assert (
        get(f"{host.url}/to?/cat", allowed_media_domains=["127.0.0.1"], max_media_bytes=len(host.image)) == host.image
    )


@pytest.mark.parametrize(
    ("path", "settings", "complaint"),
    [
        ("/to?http://localhost:PORT/cat", {"allowed_media_domains": ["127.0.0.1"]}, "--allowed-media-domains"),
        ("/to?file:///cat.png", {}, "other than an http"),
        ("/to?http://127.0.0.1:port", {}, "not valid"),
        ("/loop", {}, "more than 5 times"),
        ("/missing", {}, "answered 404"),
        ("/slow", {"media_fetch_timeout": 0.2}, "--media-fetch-timeout"),
        ("/slow", {"max_media_bytes": 100}, "--max-media-bytes"),
    ],
)
def test_a_fetch_has_limits(path, settings, complaint, host):
    with pytest.raises(MediaError, match=complaint):
        get(host.url + path.replace("PORT", str(host.server_port)), **settings)
    assert "/cat" not in host.paths


def test_base64_is_read_as_tools_write_it():
    plain = base64.b64encode(DATA).decode()
    forms = [plain, plain.rstrip("="), plain.replace("=", "%3D"), base64.encodebytes(DATA).decode()]
    for form in [*forms, base64.urlsafe_b64encode(DATA).decode()]:
        assert read_source(f"data:image/png;base64,{form}", EngineConfig("m")) == DATA
    for url in ["data:image/png;base64,b'AAAA'", "data:image/png;base64,é", "data:image/png,AAAA", plain]:
        with pytest.raises(MediaError, match=r"Base64|data"):
            read_source(url, EngineConfig("m"))


def test_local_files_come_only_from_the_allowed_folder(tmp_path):
    for name in ("open/a cat", "open-not/secret"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(DATA)
    (tmp_path / "open/link").symlink_to(tmp_path / "open-not/secret")
    settings = EngineConfig("m", allowed_local_media_path=tmp_path / "open")
    assert read_source(f"file://{tmp_path}/open/a%20cat", settings) == read_source(f"{tmp_path}/open/a cat", settings)
    for name in ("open-not/secret", "open-not/absent", "open/link", "open/%2e%2e/open-not/secret", "open/%00"):
        with pytest.raises(MediaError, match="outside --allowed-local-media-path"):
            read_source(f"file://{tmp_path}/{name}", settings)
    with pytest.raises(MediaError, match="names no file"):
        read_source(f"file://{tmp_path}/open", settings)
    with pytest.raises(MediaError, match="needs --allowed-local-media-path"):
        read_source(f"file://{tmp_path}/open/a%20cat", EngineConfig("m"))
    with pytest.raises(MediaError, match="--max-media-bytes"):
        read_source(tmp_path / "open/a cat", EngineConfig("m", max_media_bytes=100))
