import pytest

import pdkv
from pdkv import InvalidArgumentError, Settings

TYPED = [
    ("staging_bytes", " 256MiB ", 256 << 20),
    ("staging_bytes", "1.5 gb", 1_500_000_000),
    ("staging_bytes", "64Mi", 64 << 20),
    ("staging_bytes", "0", 0),
    ("lease", "30s", 30.0),
    ("lease", "500 ms", 0.5),
    ("lease", "2m", 120.0),
    ("read_cost", "25us", pytest.approx(25e-6)),
    ("insecure", "True ", True),
    ("insecure", "off", False),
    ("listen", " localhost:7000", ("127.0.0.1", 7000)),
    ("ports", "26000 - 26009", range(26000, 26010)),
    ("backend", "Sim", "sim"),
    ("verify", "All ", "all"),
    ("backend_options", '{"rdma_service_level": 3}', {"rdma_service_level": 3}),
    ("policy", '{"pull_timeout": "5s"}', pdkv.Policy(pull_timeout=5)),
    ("secret", "one, whole\n", (b"one, whole",)),
    ("secret", '["new", "old"]', (b"new", b"old")),
]


@pytest.mark.parametrize(("name", "typed", "value"), TYPED)
def test_an_argument_and_a_variable_are_read_alike(monkeypatch, name, typed, value):
    from_argument = Settings.load(**{name: typed})
    assert getattr(from_argument, name) == value
    assert Settings.load(**from_argument.for_engine(0)) == from_argument
    monkeypatch.setenv(f"PDKV_{name.upper()}", typed)
    assert Settings.load() == from_argument


def test_an_argument_wins_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("PDKV_LEASE", "nonsense")
    monkeypatch.setenv("PDKV_PATH", " ")
    monkeypatch.setenv("PDKV_SECRET_FILE", "/no/such/file")
    assert Settings.load(lease=5, secret="s").lease == 5
    with pytest.raises(InvalidArgumentError, match=r"PDKV_LEASE must be a duration.*'nonsense'"):
        Settings.load(secret="s")


def test_an_unknown_key_is_refused_but_an_unknown_variable_only_warns(monkeypatch):
    with pytest.raises(
        InvalidArgumentError, match="'stageing_bytes'; did you mean 'staging_bytes'"
    ):
        pdkv.TicketHolder(stageing_bytes=1)
    monkeypatch.setenv("PDKV_LEESE", "5")
    with pytest.warns(UserWarning, match="'PDKV_LEESE'; did you mean 'PDKV_LEASE'"):
        assert Settings.load().lease == 30


@pytest.mark.parametrize(
    "saved", [b"new\nold\n", b"\xef\xbb\xbfnew\r\nold\r\n\r\n", b" new \n\nold"]
)
def test_a_secret_file_is_read_as_editors_save_it(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved)
    loaded = Settings.load(secret_file=tmp_path / "secret")
    assert loaded.secret == (b"new", b"old")
    assert "new" not in repr(loaded)


@pytest.mark.parametrize(
    ("saved", "words"), [(b"\n", "not empty"), ("s".encode("utf-16-le"), "not UTF-8")]
)
def test_a_secret_file_that_holds_no_secret_is_refused(tmp_path, saved, words):
    (tmp_path / "secret").write_bytes(saved)
    with pytest.raises(InvalidArgumentError, match=words):
        Settings.load(secret_file=tmp_path / "secret")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"listen": "7000"}, "listen must be 'host:port'.*'7000'"),
        ({"listen": "[::1]:7000"}, "IPv4"),
        ({"listen": "127.0.0.1:70000"}, "0 to 65535"),
        ({"listen": "0.0.0.0:7000", "secret": "s"}, "advertise="),
        ({"listen": "0.0.0.0:7000", "advertise": "127.0.0.1"}, "needs a secret"),
        ({"ports": "9-3"}, "ports must be a range"),
        ({"lease": -1}, "lease must be a duration above zero"),
        ({"lease": True}, "lease must be"),
        ({"staging_bytes": "1,5GB"}, "staging_bytes must be a size"),
        ({"insecure": "maybe"}, "true or false"),
        ({"backend": "acsend"}, "did you mean 'ascend'"),
        ({"policy": {"pull_timout": 1}}, "did you mean 'pull_timeout'"),
        ({"secret": "a", "secret_file": "b"}, "both set"),
    ],
)
def test_a_bad_value_is_refused_with_its_name(given, words):
    with pytest.raises(InvalidArgumentError, match=words):
        Settings.load(**given)


def test_engines_of_a_pool_count_up_from_the_base_port():
    settings = Settings.load(listen="127.0.0.1:65533")
    assert str(settings.for_engine(2)["listen"]) == "127.0.0.1:65535"
    assert str(settings.for_rank()["listen"]) == "127.0.0.1:0"
    with pytest.raises(InvalidArgumentError, match=r"65533 \+ 3 = 65536"):
        settings.for_engine(3)
    with pytest.raises(InvalidArgumentError, match="at least 0, not -1"):
        settings.for_engine(-1)
