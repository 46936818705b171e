"""What is particular to a log in a file."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from anabranch.log import open_log, read_log
from anabranch.model.errors import LogError
from tests.log.scribe import Scribe, holder
from tests.log.test_log import assert_whole


def contents(target):
    """The files beside the log. SQLite's shared memory is scratch space, so only its name."""
    files = [path for path in Path(target).parent.iterdir() if path.is_file()]
    return {path.name: path.name.endswith("-shm") or path.read_bytes() for path in files}


def assert_refused_unchanged(target, cause):
    before = contents(target)
    with pytest.raises(LogError, match=cause):
        open_log(target, "owner")
    with pytest.raises(LogError, match=cause), read_log(target) as reader:
        reader.load()
    assert contents(target) == before


def fill(target):
    with open_log(target, "owner") as log:
        Scribe(log, {"k": b"needle" * 5000}).write({"other": b"1"})
    return Path(target)


def crash(target):
    with holder("commit_forever", target) as process:
        process.stdout.readline()


@contextmanager
def unprivileged_folder():
    """Root ignores permissions, so it becomes nobody for a while."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("empty_file", [False, True])
def test_a_new_log_is_for_its_owner_alone(target, tmp_path, empty_file):
    if empty_file:
        Path(target).touch(0o644)
    with open_log(target, "owner") as log:
        Scribe(log).write({"k": b"1"})
        assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 3
    assert list(tmp_path.iterdir()) == [Path(target)]


@pytest.mark.parametrize(("durable", "level"), [(True, 2), (False, 0)])
def test_only_a_durable_log_syncs(target, durable, level):
    with open_log(target, "owner", durable=durable) as log:
        assert log._database.query("PRAGMA synchronous") == [(level,)]


def test_a_link_leads_to_the_same_log(target, tmp_path, monkeypatch):
    monkeypatch.setattr("anabranch.log.holding.PATIENCE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to(target)
    with open_log("link", "owner") as log:
        assert log.location == os.path.realpath(target)
        with pytest.raises(LogError, match="in use"):
            open_log(target, "stranger")


@pytest.mark.parametrize("leave", [fill, crash])
def test_reading_changes_no_file(target, leave):
    leave(target)
    before = contents(target)
    with read_log(target) as reader:
        assert reader.head().revision > 0
        assert reader.verify() == []
    assert contents(target) == before


def test_paths_that_cannot_hold_a_log(tmp_path):
    for path, cause in [
        (tmp_path / "absent" / "state.db", "folder .*absent does not exist"),
        (tmp_path, "it is a directory"),
        (tmp_path / "nul\0", "cannot use"),
        (tmp_path / ("long" * 100), "too long"),
    ]:
        with pytest.raises(LogError, match=cause):
            open_log(str(path), "owner")
    assert list(tmp_path.iterdir()) == []


def test_a_read_only_log_can_be_read_and_not_written():
    with unprivileged_folder() as folder:
        path = fill(str(folder / "state.db"))
        for locked, mode in [(folder, 0o500), (path, 0o400)]:
            locked.chmod(mode)
            with pytest.raises(LogError, match="cannot write"):
                open_log(str(path), "owner")
            with read_log(str(path)) as reader:
                assert reader.value("other") == b"1"
            assert list(folder.iterdir()) == [path]
            locked.chmod(0o700)
        folder.chmod(0o500)
        with pytest.raises(LogError, match="cannot write"):
            open_log(str(folder / "new.db"), "owner")


@pytest.mark.parametrize("text", [b"x", b"some notes\n" * 1000])
def test_a_file_that_is_no_database(target, text):
    Path(target).write_bytes(text)
    assert_refused_unchanged(target, "not an Anabranch log")


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_someone_elses_database(target, sql, journal):
    sql(f"PRAGMA journal_mode = {journal}")
    sql("CREATE TABLE customers (name)")
    assert_refused_unchanged(target, "not an Anabranch log.*customers")


def test_someone_elses_database_keeps_its_unfolded_wal(target, tmp_path):
    with closing(sqlite3.connect(tmp_path / "live", isolation_level=None)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE customers (name)")
        for suffix in ("", "-wal", "-shm"):
            shutil.copy(tmp_path / f"live{suffix}", target + suffix)
    assert_refused_unchanged(target, "customers")


@pytest.mark.parametrize("kept", [1, 100, 4096, 20_000, -4096, -1])
def test_a_truncated_log(target, kept):
    path = fill(target)
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused_unchanged(target, "truncated")


def test_an_emptied_log_whose_wal_survives(target):
    crash(target)
    Path(target).write_bytes(b"")
    assert_refused_unchanged(target, "truncated")


def test_a_flipped_byte(target):
    path = fill(target)
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle", 1))
    assert_refused_unchanged(target, "damaged")


def test_no_overwritten_page_gives_a_wrong_state(target):
    path = fill(target)
    whole = path.read_bytes()
    with read_log(target) as reader:
        state = reader.load()
    refused = 0
    for start in range(0, len(whole), 4096):
        path.write_bytes(whole[:start] + b"\xa5" * 4096 + whole[start + 4096 :])
        try:
            with read_log(target) as reader:
                assert reader.verify()
                assert reader.load() == state
        except LogError:
            refused += 1
    assert refused > 5


def test_a_full_disk_acknowledges_nothing_falsely(target):
    with holder("fill_disk", target) as process:
        *acknowledged, error = process.stdout.read().splitlines()
    assert "out of space" in error
    assert_whole(target, int(acknowledged[-1]))


def test_a_log_goes_on_once_there_is_space_again(target):
    with open_log(target, "owner") as log:
        Scribe(log)
        log._database.query("PRAGMA max_page_count = 40")
        with pytest.raises(LogError, match=r"out of space.*Free"):
            Scribe(log).write({"k": bytes(500_000)})
        Scribe(log).write({"k": b"1"})
        assert (log.head().revision, log.verify()) == (1, [])


def test_sweeping_gives_the_space_back(target):
    with open_log(target, "owner", durable=False) as log:
        scribe = Scribe(log)
        for number in range(100):
            scribe.write({"k": bytes([number]) * 50_000})
        sizes = [os.path.getsize(target) + os.path.getsize(target + "-wal")]
        scribe.compact(100)
        sizes.append(os.path.getsize(target) + os.path.getsize(target + "-wal"))
    assert sizes[0] > 9_000_000 > 200_000 > sizes[1]


def test_the_forked_child_of_a_dead_holder_blocks_nobody(target):
    with holder("fork", target) as process:
        assert process.stdout.readline() == "forked\n"
        process.kill()
        process.wait()
        with open_log(target, "stranger") as log:
            assert log.epoch == 1


def test_psycopg_is_needed_only_for_a_url(target):
    script = (
        "import sys; sys.modules['psycopg'] = None; from anabranch.log import open_log;"
        "open_log(sys.argv[1], 'owner').close(); open_log('postgresql://127.0.0.1/x', 'owner')"
    )
    done = subprocess.run([sys.executable, "-c", script, target], capture_output=True, text=True)
    assert os.path.exists(target)
    assert "Install Anabranch's `postgres` extra" in done.stderr


def test_a_deleted_log_whose_wal_survives(target):
    crash(target)
    os.remove(target)
    assert_refused_unchanged(target, "-wal is left.*delete that file too")
    os.remove(target + "-wal")
    with open_log(target, "owner") as log:
        assert log.head() is None


@pytest.mark.parametrize("replaced", [False, True])
def test_a_log_that_is_moved_while_open_takes_no_more(target, tmp_path, replaced):
    with open_log(target, "owner") as log:
        scribe = Scribe(log)
        scribe.write({"k": b"1"})
        os.rename(target, tmp_path / "elsewhere")
        if replaced:
            shutil.copy(tmp_path / "elsewhere", target)
        with pytest.raises(LogError, match="moved or replaced while in use"):
            scribe.write({"k": b"2"})
    os.rename(tmp_path / "elsewhere", target)
    with open_log(target, "owner") as log:
        assert (log.value("k"), log.verify()) == (b"1", [])


def test_a_batch_whose_number_is_damaged_into_anothers(target, sql):
    with open_log(target, "owner") as log:
        scribe = Scribe(log)
        for _ in range(3):
            scribe.write({"k": b"1"})
    [(page,)] = sql("SELECT rootpage FROM sqlite_master WHERE name = 'anabranch_batches'")
    whole, start = bytearray(Path(target).read_bytes()), (page - 1) * 4096
    # A leaf has an 8-byte header, then its rows' offsets. A row starts with its size and its key.
    key = start + int.from_bytes(whole[start + 12 : start + 14]) + 1
    assert whole[key] == 3
    whole[key] = 2
    Path(target).write_bytes(whole)
    assert_refused_unchanged(target, "damaged")


def test_a_damaged_step_that_awaits_its_undo(target, sql):
    fill(target)
    sql("INSERT INTO anabranch_steps VALUES (x'01', x'01', 1, 0, x'00')")
    before = contents(target)
    with pytest.raises(LogError, match="anabranch_steps fails its checksum"):
        open_log(target, "owner")
    assert contents(target) == before


def test_a_checkpoint_whose_tree_is_damaged(target, sql):
    with open_log(target, "owner") as log:
        Scribe(log, {f"key{number}": b"1" for number in range(1500)})
    [(page,)] = sql("SELECT rootpage FROM sqlite_master WHERE name = 'anabranch_checkpoint'")
    whole = bytearray(Path(target).read_bytes())
    assert whole[(page - 1) * 4096] == 5  # An inner page, which ends with its first dividing key.
    whole[page * 4096 - 1] += 16
    Path(target).write_bytes(whole)
    with pytest.raises(LogError, match="out of order"):
        open_log(target, "owner")
    assert Path(target).read_bytes() == whole


def test_a_log_whose_list_of_tables_is_lost_does_not_pass_for_a_new_one(target):
    path = fill(target)
    whole = bytearray(path.read_bytes())
    whole[103:105] = bytes(2)  # How many rows the first page has.
    path.write_bytes(whole)
    assert_refused_unchanged(target, "damaged")
