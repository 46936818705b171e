"""What holds on both databases. The PostgreSQL tests import these, with their own fixtures."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import islice

import pytest

from anabranch.log import Fenced, checkpoints, holding, open_log, read_log, writer
from anabranch.model.errors import LogError
from anabranch.model.limits import KEY_CHARACTERS_MAX
from anabranch.model.records import (
    Batch,
    Claim,
    EffectRecord,
    Head,
    Mismatch,
    RuleBook,
    RuleTerms,
    StepRecord,
    StoredStep,
    Totals,
    Verdict,
)
from anabranch.model.values import large
from anabranch.model.values.codec import encode
from tests.log.scribe import Scribe, holder, loaded, numbers, unmerged

LONG = "".join(chr(0x4E00 + n * 7919 % 20000) for n in range(KEY_CHARACTERS_MAX))
NAMES = ["", "a", "a/", "a/b", "b/a/", "\0", "a\0b", "'; --\"", "%", "%s", "_", "?", "\uffff", "🌊"]
NAMES += [LONG, LONG[:-1] + "x"]


@pytest.fixture
def log(target):
    with open_log(target, "owner", durable=False) as log:
        yield log


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(holding, "PATIENCE_SECONDS", 0.1)


class Shelf(dict):
    put = dict.__setitem__


def step(key, order, job=None):
    return StoredStep(StepRecord(key, "call", "scope", b"result", order=order), job)


def effect(id, branch, order, **fields):
    return EffectRecord(id, branch, order, "effect", "send", b"call", "job", **fields)


def test_a_log_is_new_until_it_is_created(target):
    for _ in range(2):
        with open_log(target, "owner") as log:
            assert (log.head(), log.epoch, loaded(log), log.verify()) == (None, 0, ({}, {}), [])
            assert (log.value("k"), list(log.revisions()), log.rules()) == (None, [], RuleBook())
    rules = RuleBook([RuleTerms("stock/", at_least=b"\0")], b"pickled", b"digest")
    with open_log(target, "owner") as log:
        log.create({"k": b"1"}, {b"digest": b"blob"}, rules)
        with pytest.raises(LogError, match="created already"):
            log.create({}, {}, RuleBook())
    with read_log(target) as log:
        assert (log.head(), loaded(log), log.rules()) == (Head(), ({"k": b"1"}, {}), rules)
        assert (log.blob(b"digest"), log.blob(b"other")) == (b"blob", None)


def test_each_opening_takes_a_new_epoch(target):
    with open_log(target, "first") as log:
        assert not log.resumed
        scribe = Scribe(log)
        scribe.head.epoch, scribe.head.totals = 5, Totals(replays=3)
        scribe.commit()
        scribe.commit()
        assert log.epoch == 5
    for owner, epoch, resumed in [("first", 6, True), ("second", 7, False)]:
        with open_log(target, owner) as log:
            assert (log.epoch, log.resumed) == (epoch, resumed)
            assert log.head() == Head(epoch, batch=2, totals=Totals(replays=3))


def test_a_batch_out_of_turn_is_refused(log):
    with pytest.raises(LogError, match="cannot follow"):
        log.commit(Batch(Head(batch=1)))
    log.create({}, {}, RuleBook())
    with pytest.raises(LogError, match="cannot follow"):
        log.commit(Batch(Head(batch=2)))
    assert log.head() == Head()


def test_a_commit_that_fails_midway_leaves_nothing(log):
    scribe = Scribe(log)
    with pytest.raises(TypeError):
        scribe.write({"k": b"1"}, blobs={b"digest": b"blob"}, effects={"bad": object()})
    assert (log.head(), loaded(log), log.blob(b"digest")) == (Head(), ({}, {}), None)
    Scribe(log).write({"k": b"2"})
    assert log.value("k") == b"2"


@pytest.mark.parametrize("seed", range(3))
def test_every_question_agrees_with_a_random_history(log, seed):
    rng = random.Random(seed)
    scribe = Scribe(log, dict.fromkeys(rng.sample(NAMES, 5), b"initial"))
    states = [dict(scribe.values)]

    def record():
        if rng.random() < 0.2:
            return unmerged(rng.choice(NAMES))
        keys = rng.sample(NAMES, rng.randint(1, 3))
        writes = {key: rng.choice([None, b"", b"a/b", rng.randbytes(3)]) for key in keys}
        merged = scribe.merge(writes, rng.choice(NAMES))
        states.append(dict(scribe.values))
        return merged

    for _ in range(40):
        scribe.commit(*[record() for _ in range(rng.choice([0, 1, 1, 4]))])
        if rng.random() < 0.08:
            scribe.checkpoint()

    merges = [record for record in scribe.records if record.changes]
    assert loaded(log) == (scribe.values, scribe.stamps)
    assert list(log.records()) == scribe.records
    assert list(log.revisions()) == merges
    assert log.verify() == []
    for name in [*NAMES, "unknown"]:
        ends = [record for record in scribe.records if record.verdict.id == name]
        assert log.branch(name) == ends
        assert log.latest(name) == (ends[-1] if ends else None)
        assert log.value(name) == scribe.values.get(name)
        after, until = sorted(rng.choices(range(len(states)), k=2))
        assert log.value(name, after) == states[after].get(name)
        for asked, wanted in [
            ({"key": name}, {name}),
            ({"prefix": name}, {key for key in NAMES if key.startswith(name)}),
        ]:
            expected = [r for r in merges[after:until] if wanted & {c.key for c in r.changes}]
            assert list(log.revisions(after, until, **asked)) == expected
            assert list(log.revisions(after, until, newest_first=True, **asked)) == expected[::-1]
            later = [c for r in reversed(merges[after:]) for c in r.changes if c.key in wanted]
            assert log.rewind(after, **asked) == {change.key: change for change in later}


def test_history_is_read_in_pages_that_can_be_left_unfinished(log):
    scribe = Scribe(log)
    for number in range(700):
        scribe.write({"k": bytes(300_000 if number % 100 < 3 else 1)})
    oldest, newest = log.revisions(), log.revisions(newest_first=True)
    assert numbers(islice(oldest, 2)) == [1, 2]
    assert numbers(islice(newest, 2)) == [700, 699]
    scribe.write({"k": b"later"})
    assert numbers(oldest) == list(range(3, 701))
    assert numbers(log.revisions(newest_first=True)) == list(range(701, 0, -1))
    assert numbers(log.records(after_batch=699)) == [700, 701]


def test_searches_cross_listed_unlisted_and_partly_swept_groups_of_batches(log, sql):
    scribe = Scribe(log)
    marked = [1, 255, 256, 257, 300, 512, 513, 768, 1025, 1030]
    for number in range(1, 1031):
        writes = {f"{number}/{n}{LONG}": b"" for n in range(100 * (number == 400))}
        name = "marked" if number in marked else "other"
        scribe.commit(scribe.merge(writes | {name: b"1"}, name))
    assert numbers(log.branch("marked")) == marked
    for after, until in [(0, 1030), (255, 256), (256, 512), (299, 767), (512, 1024), (1030, 0)]:
        expected = [number for number in marked if after < number <= until]
        assert numbers(log.revisions(after, until, key="marked")) == expected
        found = log.revisions(after, until, prefix="mark", newest_first=True)
        assert numbers(found) == expected[::-1]
    scribe.compact(299)
    assert (numbers(log.branch("marked")), log.verify()) == (marked[4:], [])
    listed = sql("SELECT batch FROM anabranch_directory WHERE length(body) > 0 ORDER BY batch")
    assert listed == [(768,), (1024,)]
    sql("DELETE FROM anabranch_directory WHERE batch = 768")
    assert log.verify() == ["the directory's row for batch 768 is missing"]


def test_a_checkpoint_of_many_chunks_finds_each_key(log):
    scribe = Scribe(log)
    keys = [f"{mark}{number}" for mark in ("a", "\uffff", "🌊") for number in range(600)]
    scribe.write({key: key.encode() for key in keys})
    for _ in ("from the batch", "from the checkpoint"):
        assert loaded(log) == (scribe.values, scribe.stamps)
        scribe.checkpoint()
    edges = sorted(keys)[511::512] + sorted(keys)[::512]
    assert [log.value(key) for key in edges] == [key.encode() for key in edges]
    assert [log.value(key) for key in ("", "b", "🌊x")] == [None] * 3


def test_a_checkpoint_is_wanted_once_the_batches_outweigh_the_last(target, monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_BYTES_MIN", 0)
    with open_log(target, "owner") as log:
        Scribe(log, {"big": bytes(10_000)}).write({"a": bytes(12_000)})
        assert not log.wants_checkpoint
    with open_log(target, "owner") as log:
        scribe = Scribe(log)
        scribe.write({"b": bytes(12_000)})
        assert log.wants_checkpoint
        scribe.checkpoint()
        assert not log.wants_checkpoint


@pytest.mark.parametrize("seed", range(3))
def test_the_log_is_whole_between_any_two_parts_of_a_checkpoint(target, monkeypatch, seed):
    monkeypatch.setattr(checkpoints, "_CHUNK_KEYS", 2)
    monkeypatch.setattr(writer, "PART_BYTES_MIN", 1)
    rng, keys = random.Random(seed), [*NAMES, *map(str, range(12))]
    for _ in range(6):
        with open_log(target, "owner", durable=False) as log:
            scribe = Scribe(log, dict.fromkeys(rng.sample(keys, 12), b"initial"))
            for _ in range(12):
                written = rng.sample(keys, rng.choice([1, 1, 3, len(keys)]))
                value = str(scribe.head.revision).encode()
                kinds = rng.choice([[None], [value], [None, value]])
                scribe.write({key: rng.choice(kinds) for key in written})
                scribe.checkpoint()
                if rng.random() < 0.1:
                    scribe.compact(rng.randint(scribe.head.floor, scribe.head.revision))
                assert (loaded(log), log.verify()) == ((scribe.values, scribe.stamps), [])
                key = rng.choice(keys)
                assert log.value(key) == scribe.values.get(key)


@pytest.mark.parametrize("size", [10, 50_000])
def test_a_checkpoint_comes_in_small_parts_and_outlasts_reopening(target, sql, monkeypatch, size):
    monkeypatch.setattr(writer, "CHECKPOINT_BYTES_MIN", 0)
    state = {f"{n:06}": bytes(size) for n in range(1_500_000 // (size + 30))}
    with open_log(target, "owner", durable=False) as log:
        Scribe(log, state).write({"big": bytes(4_000_000)}, {"big": None})
    parts = []
    for _ in range(40):
        with open_log(target, "owner", durable=False) as log:
            if not log.wants_checkpoint:
                break
            scribe = Scribe(log)
            scribe.write({"000000": b"changed"})
            scribe.checkpoint()
        newest = "SELECT sum(length(body)) FROM anabranch_checkpoint WHERE batch = ?"
        parts += sql(newest, scribe.head.batch)[0]
    assert 3 < len(parts) < 40
    assert max(parts) < 400_000


def test_a_checkpoint_keeps_up_with_heavy_batches(log, monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_BYTES_MIN", 0)
    scribe = Scribe(log, {str(n): bytes(10_000) for n in range(200)})
    while not log.wants_checkpoint:
        scribe.write({"heavy": bytes(300_000)})
    for _ in range(2):
        scribe.write({"heavy": bytes(300_000)})
        scribe.checkpoint()
    assert not log.wants_checkpoint


def test_opening_reads_nothing_before_the_checkpoint(log, target, sql):
    scribe = Scribe(log)
    scribe.write({"k": b"1"})
    scribe.checkpoint()
    scribe.write({"other": b"2"})
    sql("UPDATE anabranch_batches SET body = ? WHERE batch = 1", b"unreadable")
    with open_log(target, "owner") as again:
        assert loaded(again) == (scribe.values, scribe.stamps)
        with pytest.raises(LogError, match="fails its checksum"):
            list(again.revisions())


def test_claims_are_kept_by_id(log):
    scribe = Scribe(log)
    claims = {id: Claim(id.encode(), 1) for id in [*NAMES, *map(str, range(1200))]}
    scribe.commit(claims=claims)
    claims["a"] = Claim(b"a", 1, Verdict("a", "committed", 1, b"value"))
    scribe.commit(claims={"a": claims["a"]})
    assert log.claims([*claims, "unknown"]) == claims
    assert log.claims({LONG}) == {LONG: claims[LONG]}
    assert log.claims([]) == {}


def test_steps_are_kept_by_branch_until_deleted(log):
    scribe = Scribe(log)
    first, second, orphan = step(b"z", 0), step(b"a", 1), step(b"z", 0, "job")
    steps = {(id, stored.step.key): stored for id in NAMES for stored in (second, first)}
    scribe.commit(steps=steps | {("lost\0", b"z"): orphan})
    assert log.steps([*NAMES, "unknown"]) == {id: [first, second] for id in NAMES}
    assert log.orphans() == {"lost\0": [orphan]}
    scribe.commit(steps={(LONG, b"z"): None, ("lost\0", b"z"): first, ("never", b"z"): None})
    assert log.steps([LONG, "lost\0"]) == {LONG: [second], "lost\0": [first]}
    assert log.orphans() == {}


def test_which_steps_were_used_outlasts_compaction(log):
    scribe = Scribe(log)
    record = scribe.merge({"k": b"1"}, LONG)
    record.kept = [b"used"]
    scribe.commit(record)
    scribe.compact(1)
    assert (log.latest(LONG), log.was_used(LONG, b"used")) == (None, True)
    assert not (log.was_used(LONG, b"other") or log.was_used(LONG[:-1], b"used"))


def test_effects_rules_and_blobs(log):
    scribe = Scribe(log)
    effects = [effect(LONG, "a", 0), effect("\0", "a", 1), effect("", "b", 0)]
    scribe.commit(effects={e.id: e for e in reversed(effects)}, blobs={b"digest": b"first"})
    assert log.effects() == effects
    dead, rules = effect("", "b", 0, status="dead"), RuleBook(digest=b"new")
    scribe.commit(effects={LONG: None, "": dead}, blobs={b"digest": b"second"}, rules=rules)
    scribe.commit()
    assert (log.effects(), log.rules()) == ([effects[1], dead], rules)
    assert log.blob(b"digest") == b"first"


def test_only_whole_batches_are_droppable(log):
    scribe = Scribe(log)
    assert log.droppable(0, 0) == 0
    for count in (0, 2, 0, 1, 0):
        scribe.write(*[{"k": b"1"}] * count)
    assert [log.droppable(revision, 5) for revision in range(5)] == [1, 1, 3, 5, 5]
    assert log.droppable(3, 2) == 2
    scribe.compact(2)
    assert [log.droppable(revision, 6) for revision in (2, 3)] == [3, 6]


def test_sweeping_keeps_what_the_state_and_the_remaining_history_need(log, target):
    shelf = Shelf()
    gone, before, live, seen = (large.stow(encode(bytes([n]) * 70_000), shelf) for n in range(4))
    short = large.stow(encode(["x" * 5000]), shelf)
    long = large.append(short, encode("y" * 5000), shelf)
    scribe = Scribe(log, {"a": gone, "b": before, "live": live, "list": short}, shelf)
    claim = Claim(b"", 0, Verdict("id", "committed", 1))
    scribe.write({"a": None, "list": long}, claims={"id": claim}, effects={"e": effect("e", "", 0)})
    scribe.commit(scribe.merge({"b": b"1"}), unmerged("x", causes=[Mismatch("value", "k", seen)]))
    scribe.compact(1)
    with open_log(target, "owner") as log:
        assert {digest for digest in shelf if not log.blob(digest)} == {large.digest_of(gone)}
        assert loaded(log) == (scribe.values, scribe.stamps)
        assert (numbers(log.revisions()), log.value("b", at=1)) == ([2], before)
        assert (log.claims(["id"]), len(log.effects()), log.verify()) == ({"id": claim}, 1, [])
        scribe = Scribe(log)
        scribe.compact(2)
        assert (list(log.records()), log.blob(large.digest_of(before))) == ([], None)
        scribe.write({"b": b"2"})
        assert (numbers(log.revisions()), log.verify()) == ([3], [])


def test_commits_go_on_while_a_sweep_renews_the_checkpoint(log):
    def meanwhile():
        scribe.write({"000": b"behind", "199": None, f"new {scribe.head.batch}": b"ahead"})
        assert (loaded(log), log.verify()) == ((scribe.values, scribe.stamps), [])

    scribe = Scribe(log, {f"{n:03}": bytes(10_000) for n in range(200)})
    scribe.write({"100": b"1"})
    scribe.compact(1, meanwhile)
    assert numbers(log.revisions()) == [2, 3, 4, 5]
    assert (loaded(log), log.verify()) == ((scribe.values, scribe.stamps), [])


def test_a_reader_sees_one_state_while_the_log_moves_on(log, target):
    scribe = Scribe(log)
    scribe.write({"k": b"1"})
    with read_log(target) as reader:
        scribe.write({"k": b"2"})
        scribe.compact(2)
        assert (reader.head().revision, reader.value("k")) == (1, b"1")
        assert (numbers(reader.revisions()), reader.verify()) == ([1], [])
    with pytest.raises(LogError, match="closed"):
        reader.head()


def test_a_reader_keeps_nobody_out(target):
    with open_log(target, "first") as log:
        Scribe(log, {"k": b"1"})
    with read_log(target) as reader, open_log(target, "second") as log:
        Scribe(log).write({"k": b"2"})
        assert (reader.value("k"), log.value("k")) == (b"1", b"2")


def test_reading_where_there_is_no_log_makes_none(target):
    for _ in range(2):
        with pytest.raises(LogError, match="there is no log at"):
            read_log(target)


def test_any_thread_may_call(log):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Scribe(log).write, {"k": b"1"}).result()
    assert log.value("k") == b"1"


def test_another_owner_is_refused_and_the_holder_carries_on(log, target, impatient):
    scribe = Scribe(log)
    with pytest.raises(LogError, match="in use"):
        open_log(target, "stranger")
    scribe.write({"k": b"1"})
    assert log.head() == Head(0, 1, 1)


def test_another_owner_waits_for_a_holder_that_is_leaving(log, target, monkeypatch):
    sleep = holding.time.sleep
    monkeypatch.setattr(holding.time, "sleep", lambda seconds: (log.close(), sleep(seconds)))
    with open_log(target, "stranger") as taken:
        assert not taken.resumed


def test_of_several_owners_opening_at_once_one_wins(target, impatient):
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(open_log, target, f"owner {n}") for n in range(4)]
    [winner] = [attempt.result() for attempt in attempts if not attempt.exception()]
    with winner:
        Scribe(winner).write({"k": b"1"})
    assert ["in use" in str(attempt.exception()) for attempt in attempts].count(True) == 3


@pytest.mark.parametrize(
    "write", [Scribe.commit, Scribe.checkpoint, lambda it: it.log.sweep(it.cells_from, print)]
)
def test_the_same_owner_takes_over_and_fences_every_write(log, target, write, impatient):
    scribe = Scribe(log, {"k": b"1"})
    with open_log(target, "owner") as successor:
        with pytest.raises(Fenced):
            write(scribe)
        log.close()
        with pytest.raises(LogError, match="in use"):
            open_log(target, "stranger")
        assert (successor.head(), loaded(successor)) == (Head(epoch=1), ({"k": b"1"}, {}))


def test_only_the_newest_holder_of_a_new_log_creates_it(log, target):
    with open_log(target, "owner") as successor:
        Scribe(successor, {"k": b"new"})
        with pytest.raises(Fenced):
            log.create({"k": b"old"}, {}, RuleBook())
        assert successor.value("k") == b"new"


def test_reopening_never_takes_the_log_back_from_a_successor(log, target):
    Scribe(log)
    with log.reopen() as again:
        assert (again.epoch, again.resumed) == (1, True)
        with open_log(target, "owner") as successor:
            with pytest.raises(Fenced):
                again.reopen()
            Scribe(successor).write({"k": b"1"})
        with pytest.raises(Fenced):
            again.reopen()


def take_over_from_frozen(act, target):
    with holder(act, target) as old:
        assert old.stdout.readline() == "frozen\n"
        os.waitpid(old.pid, os.WUNTRACED)
        with pytest.raises(LogError, match="in use"):
            open_log(target, "stranger")
        with open_log(target, "owner") as log:
            Scribe(log).write({"k": b"new"})
            old.send_signal(signal.SIGCONT)
            assert old.stdout.readline().startswith("Fenced")
            assert (log.value("k"), log.head().batch, log.claims(["old"])) == (b"new", 1, {})


def test_a_frozen_holder_is_replaced_and_fenced(target, impatient):
    take_over_from_frozen("freeze_between_commits", target)


def assert_whole(target, acknowledged):
    with open_log(target, "stranger") as log:
        revision = log.head().revision
        assert revision in (acknowledged, acknowledged + 1)
        assert log.value("left") == log.value("right") == str(revision).encode()
        assert list(log.claims([f"b{revision}", f"b{revision + 1}"])) == [f"b{revision}"]
        assert log.verify() == []


def test_a_holder_killed_while_committing_loses_nothing_and_blocks_nobody(target):
    for commits in (1, 5, 13, 30):
        with holder("commit_forever", target) as process:
            heard = [process.stdout.readline() for _ in range(commits)]
            process.kill()
            heard += process.stdout.read().split()
        assert_whole(target, int(heard[-1]))


def test_a_newer_format_is_refused(log, target, sql):
    Scribe(log)
    sql("UPDATE anabranch_head SET format = 2")
    stored = sql("SELECT * FROM anabranch_head")
    for opening in (read_log, lambda target: open_log(target, "owner")):
        with pytest.raises(LogError, match=r"format 2.*Upgrade"):
            opening(target)
    assert sql("SELECT * FROM anabranch_head") == stored


@pytest.fixture
def worked(log):
    """A closed log with a row in every table, and a batch on each side of its checkpoint."""
    shelf = Shelf()
    scribe = Scribe(log, {"big": large.stow(encode(bytes(70_000)), shelf)}, shelf)
    scribe.write({str(n): b"1" for n in range(600)}, claims={"id": Claim(b"", 0)})
    scribe.write({"k": b"2"}, steps={("id", b"s"): step(b"s", 0)})
    scribe.checkpoint()
    scribe.write({"k": b"3"}, effects={"e": effect("e", "id", 0)})
    scribe.write({"k": b"4"})
    assert log.verify() == []
    log.close()


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        ("UPDATE anabranch_head SET epoch = 7", "anabranch_head fails"),
        ("UPDATE anabranch_batches SET revision = 9 WHERE batch = 3", "3 of anabranch_batches"),
        ("UPDATE anabranch_checkpoint SET body = first_key", "anabranch_checkpoint fails"),
        ("UPDATE anabranch_rules SET checksum = 0", "anabranch_rules fails"),
        ("UPDATE anabranch_effects SET body = id", "anabranch_effects fails"),
        ("DELETE FROM anabranch_batches WHERE batch = 3", "is missing"),
        ("DELETE FROM anabranch_batches WHERE batch = 4", "is missing"),
        ("DELETE FROM anabranch_checkpoint WHERE chunk = 2", "checkpoint is missing"),
        ("DELETE FROM anabranch_checkpoint WHERE chunk = 3", "checkpoint is missing"),
        ("DELETE FROM anabranch_checkpoint", "checkpoint is missing"),
        ("DELETE FROM anabranch_rules", "rules are missing"),
    ],
)
def test_a_log_that_cannot_be_loaded_is_refused_unchanged(worked, target, sql, harm, problem):
    sql(harm)
    stored = sql("SELECT * FROM anabranch_head")
    with pytest.raises(LogError, match=f"damaged.*{problem}.*backup"):
        open_log(target, "owner")
    assert sql("SELECT * FROM anabranch_head") == stored
    with read_log(target) as reader:
        assert problem in reader.verify()[0]


@pytest.mark.parametrize("harm", ["DELETE FROM anabranch_head", "DROP TABLE anabranch_claims"])
def test_a_log_that_lost_a_part_is_not_taken_for_new(worked, target, sql, harm):
    sql(harm)
    with pytest.raises(LogError, match="damaged"):
        open_log(target, "owner")


@pytest.mark.parametrize(
    ("table", "read"),
    [
        ("blobs", lambda log: log.blob(sha256(encode(bytes(70_000))).digest())),
        ("claims", lambda log: log.claims(["id"])),
        ("steps", lambda log: log.steps(["id"])),
        ("batches", lambda log: log.branch("b1")),
    ],
)
def test_a_damaged_row_is_never_returned(worked, target, sql, table, read):
    sql(f"UPDATE anabranch_{table} SET body = substr(body, 2)")
    with read_log(target) as reader:
        with pytest.raises(LogError, match="fails its checksum"):
            read(reader)
        assert f"anabranch_{table} fails its checksum" in reader.verify()[0]


def test_verify_finds_missing_batches_and_blobs(worked, target, sql):
    sql("DELETE FROM anabranch_batches WHERE batch <= 2")
    [(digest,)] = sql("SELECT digest FROM anabranch_blobs")
    sql("DELETE FROM anabranch_blobs")
    with read_log(target) as reader:
        assert reader.verify() == [
            "batches 1 to 2 are missing",
            "revision 3 follows revision 0",
            f"blob {digest.hex()} is missing",
        ]


def test_verify_finds_history_that_does_not_add_up(log):
    scribe = Scribe(log)
    scribe.write({"k": b"1"})
    scribe.values["k"] = b"invented"
    scribe.head.revision += 1
    scribe.write({"k": b"2"})
    scribe.values["k"] = b"wrong"
    scribe.checkpoint()
    scribe.head.revision += 1
    scribe.commit()
    assert log.verify() == [
        "revision 3 follows revision 1",
        "revision 3 changes 'k' from a value it never had",
        "batch 3 should end at revision 4, not 3",
        "the checkpoint disagrees with history about 'k'",
    ]
