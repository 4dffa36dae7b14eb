"""An address gives its credentials only to those who ask for them by name."""

import pickle
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from builder.address import Address, public_url, quotable, whole_url
from builder.errors import BadInput, redact

AWKWARD = st.lists(st.sampled_from([*"#/?[]@:% '\"\\$&=é", "12", "%zz"]), min_size=1, max_size=5)
PASSWORDS = AWKWARD.flatmap(lambda marks: st.permutations([*marks, "s3cret", "s3cret"])).map("".join)
HOSTS = st.sampled_from(["example.com", "127.0.0.1:8080", "[::1]:81", "nexus", "nexus:8081"])


@given(PASSWORDS, HOSTS)
def test_a_typed_password_is_read_whole_or_refused_and_never_shown(password, host):
    text = f"https://me:{password}@{host}/simple?token=s3cret"
    assert public_url(text) in (f"https://{host}/simple", "https://***")
    assert "s3cret" not in public_url(f"git+https://me:{password}@{host}/a.git@v1.2#egg=a")
    try:
        address = Address.parse(text, "X")
    except BadInput as error:
        assert "s3cret" not in str(error) and "percent-encode" in str(error)
    else:
        assert (str(address), repr(address)) == (
            f"https://{host}/simple",
            f"Address('https://{host}/simple')",
        )
        assert address.login == (b"me", password.replace("%12", "\x12").encode())


@given(PASSWORDS, HOSTS)
def test_an_encoded_password_is_always_read(password, host):
    text = f"https://me:{quote(password, safe='')}@{host}/simple?token=s3cret"
    address = Address.parse(text, "X")
    assert address.login == (b"me", password.encode()) and address.reveal() == text
    assert "s3cret" not in redact(f"failed to fetch {text}")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("HTTPS://me:p#a/s?s[@Example.com/simple", "https://example.com/simple"),
        ("https://token@example.com/feed@Release/simple", "https://example.com/feed@Release/simple"),
        ("git+https://me:a/b@example.com/a.git@v1.2#egg=a", "git+https://example.com/a.git@v1.2#egg=a"),
        ("git+https://token@example.com/a.git", "git+https://example.com/a.git"),
        ("git+ssh://git@example.com/a.git@release/1.2", "git+ssh://git@example.com/a.git@release/1.2"),
        ("git+file:///work/a@main", "git+file:///work/a@main"),
        ("https://me:12/s3cret@example.com/x", "https://***"),
        ("https://me:12/s3cret@[/x", "https://***"),
        ("https://me:s3cret", "https://***"),
        ("x @ https://me:a b@example.com/x-1.whl", "x @ https://example.com/x-1.whl"),
        ("https://a:b@example.com/1 http://c:d/e@nexus/2", "https://example.com/1 http://nexus/2"),
        ("/work/a@b", "/work/a@b"),
        ("https://example.com/Zq3xK9/acme/python/simple/", "https://example.com/***/***/python/simple/"),
        ("https://example.com/letmein/x-1-py3-none-any.whl", "https://example.com/***/x-1-py3-none-any.whl"),
        ("https://example.com/pypi-s3cret/8351270946/whl/cu130", "https://example.com/***/***/whl/cu130"),
        ("https://example.com/api/pypi-remote/+simple", "https://example.com/api/pypi-remote/+simple"),
        ("https://example.com/acme/simple#public", "https://example.com/acme/simple#public"),
        ("(https://example.com/s3cret/simple): no answer", "(https://example.com/***/simple): no answer"),
        ("https://github.com/acme/lib/issues/1", "https://github.com/acme/lib/issues/1"),
    ],
)
def test_what_is_shown(text, shown):
    assert public_url(text) == shown


@pytest.mark.parametrize(
    "text", ["me:s3cret@host/x", "s3cret://host", "https://me:s3cret@host:99999", "https://me:s3\ncret@host"]
)
def test_a_refusal_names_the_setting_and_not_its_value(text):
    with pytest.raises(BadInput, match="SOME_VARIABLE") as caught:
        Address.parse(text, "SOME_VARIABLE")
    assert "cret" not in str(caught.value)


def test_a_token_in_the_path_is_sent_and_hidden_in_what_other_programs_say():
    text = "https://example.com/s3cret/{cuda}/simple"
    address = Address.parse(text, "X").replace("{cuda}", "cu130")
    assert (str(address), address.has_credentials) == ("https://example.com/***/cu130/simple", True)
    assert address.reveal() == "https://example.com/s3cret/cu130/simple"
    said = "(https://cdn.example.com/files/s3cret/a.whl) with url: /s3cret/cu130/simple/a/ in /srv/s3cret/a"
    assert redact(said) == said.replace("s3cret", "***", 2)
    assert quotable(f'url = "{text}') == 'url = "https://example.com/...'
    assert whole_url(public_url(text)) == text


def test_it_cannot_be_stored():
    with pytest.raises(TypeError):
        pickle.dumps(Address.parse("https://me:s3cret@host", "X"))
