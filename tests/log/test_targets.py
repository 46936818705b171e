import pytest

import anabranch as ab
from anabranch.log import is_url, open_log, redact
from anabranch.model.errors import LogError


@pytest.mark.parametrize(
    ("target", "shown"),
    [
        ("a:b@c.db", "a:b@c.db"),
        ("postgresql://me@host:5432/db", "postgresql://me@host:5432/db"),
        ("postgresql://me:secret@host:5432/db", "postgresql://me:***@host:5432/db"),
        ("postgres://me:s@e/c?r#e:t@host/db", "postgres://me:***@host/db"),
        ("postgres://host/db?password=se&cret&user=me", "postgres://host/db?password=***&user=me"),
        ("postgres://host/db?sslpassword=secret", "postgres://host/db?sslpassword=***"),
        ("postgres://host:1/db?password=se@cret", "postgres://host:***"),
        ("host=db password = 'se cret' user=me", "host=db password =***"),
    ],
)
def test_redact(target, shown):
    assert redact(target) == shown


def test_is_url():
    targets = ["postgresql://host/db", "postgres://host/db", "postgresql.db", "mysql://host/db"]
    assert [is_url(target) for target in targets] == [True, True, False, False]


def test_another_kind_of_url_is_not_taken_for_a_path():
    with pytest.raises(LogError, match=r"me:\*\*\*@host.*path or a postgresql:// URL"):
        open_log("postgresql+psycopg://me:secret@host/db", "owner")


@pytest.mark.parametrize(
    "target", ["host=127.0.0.1 password=s3cret", "password = 's3cret://'", "host=127.0.0.1 user=me"]
)
def test_keyword_settings_are_neither_quoted_nor_made_a_file(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LogError, match=r"keyword=value.*postgresql://") as refusal:
        ab.open(target, address="inline")
    assert "s3cret" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_a_path_may_hold_an_equals_sign(tmp_path):
    folder = tmp_path / "host=a" / "user=me"
    folder.mkdir(parents=True)
    open_log(str(folder / "seed=1 rate=2.db"), "owner").close()
