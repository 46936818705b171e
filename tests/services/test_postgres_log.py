"""The log's shared tests on PostgreSQL, and what is particular to it."""

import socket
import traceback

import psycopg
import pytest

from anabranch.log import LogUnreachable, open_log, read_log
from anabranch.model.errors import LogError
from tests.log.scribe import Scribe, holder
from tests.log.test_log import *  # noqa: F403
from tests.log.test_log import assert_whole, take_over_from_frozen
from tests.services.postgres import PostgresServer


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def target(server):
    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return server.url()


@pytest.fixture
def sql(target):
    def run(statement, *parameters):
        with psycopg.connect(target, autocommit=True) as connection:
            cursor = connection.execute(statement.replace("?", "%s"), parameters)
            return cursor.fetchall() if cursor.description else []

    return run


def refusal(url, secret):
    with pytest.raises(LogError) as caught:
        open_log(url, "owner")
    error = caught.value
    assert (error.__cause__, error.__context__) == (None, None)
    assert secret not in "".join(traceback.format_exception(error)) + repr(error)
    return error


def test_a_holder_frozen_within_a_commit_is_replaced_and_fenced(target, impatient):
    take_over_from_frozen("freeze_within_commit", target)


def test_a_server_crash_loses_no_acknowledged_commit(server, target):
    with holder("commit_forever", target) as process:
        heard = [process.stdout.readline() for _ in range(20)]
        server.stop(crash=True)
        *heard, error = heard + process.stdout.read().splitlines()
    server.start()
    assert error.startswith("LogUnreachable")
    assert_whole(target, int(heard[-1]))


def test_a_holder_reopens_after_a_restart(server, target):
    with open_log(target, "owner") as log:
        scribe = Scribe(log)
        scribe.write({"k": b"1"})
        server.stop()
        try:
            for call in (lambda: scribe.write({"k": b"lost"}), log.head, log.reopen):
                with pytest.raises(LogUnreachable):
                    call()
        finally:
            server.start()
    with log.reopen() as log:
        assert (log.resumed, log.epoch, log.value("k")) == (True, 1, b"1")
        Scribe(log).write({"k": b"2"})


def test_a_durable_log_overrides_a_server_that_does_not_wait_for_the_disk(target):
    with open_log(f"{target}?options=-csynchronous_commit%3Doff", "owner") as log:
        assert log._database.query("SHOW synchronous_commit") == [("on",)]


def test_each_schema_holds_its_own_log_beside_other_tables(target, sql):
    sql("CREATE TABLE customers AS SELECT 1 AS id")
    sql("CREATE SCHEMA second")
    other = f"{target}?options=-csearch_path%3Dsecond"
    with open_log(target, "one") as first, open_log(other, "two") as second:
        Scribe(first, {"k": b"1"})
        Scribe(second, {"k": b"2"})
        assert (first.value("k"), second.value("k")) == (b"1", b"2")
    assert sql("SELECT * FROM customers") == [(1,)]


def test_each_database_holds_its_own_log(server, log):
    Scribe(log, {"k": b"1"})
    with open_log(server.new_database(), "stranger") as other:
        assert other.head() is None


def test_someone_elses_tables_under_our_names(server, target, sql):
    sql("CREATE TABLE anabranch_steps (id int)")
    assert "not an Anabranch log" in str(refusal(target, server.password))
    assert sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(1,)]


def test_a_role_that_may_not_write(server, target, sql):
    sql(f"CREATE ROLE guest LOGIN PASSWORD '{server.password}' IN ROLE pg_read_all_data")
    guest = target.replace(server.user, "guest")
    assert "cannot write" in str(refusal(guest, server.password))
    with open_log(target, "owner") as log:
        Scribe(log, {"k": b"1"})
        with read_log(guest) as reader:
            assert reader.value("k") == b"1"


def test_a_server_out_of_space_acknowledges_nothing(log, sql):
    scribe = Scribe(log)
    sql("CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'")
    sql("CREATE TRIGGER refuse BEFORE INSERT ON anabranch_batches EXECUTE FUNCTION refuse()")
    with pytest.raises(LogError, match="out of space"):
        scribe.write({"k": b"1"})
    assert log.head().batch == 0


def test_a_log_shows_no_password(server, log):
    assert "tester:***@127.0.0.1" in log.location
    assert server.password not in repr(log) + repr(vars(log))


def test_wrong_urls_name_the_cause_and_not_the_password(server):
    wrong = server.url().replace(server.password, "hunter2")
    assert "password authentication failed" in str(refusal(wrong, "hunter2"))
    assert '"absent" does not exist' in str(refusal(server.url("absent"), server.password))
    for password in ("x@hunter2", "x/hunter2", "hunter2%zz", "hunter2%ff"):
        malformed = server.url().replace(server.password, password)
        assert "malformed" in str(refusal(malformed, "hunter2"))
    assert "malformed" in str(refusal(f"{server.url()}?sslmood=on", server.password))


@pytest.mark.timeout(10, func_only=True)
@pytest.mark.parametrize("listening", [False, True])
def test_a_port_that_refuses_or_never_answers(listening):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        url = f"postgresql://me:hunter2@127.0.0.1:{silent.getsockname()[1]}/db"
        assert isinstance(refusal(url, "hunter2"), LogUnreachable)
