"""`ab.open`: finds a host, starts the coordinator and the workers, and joins the job to them."""

from __future__ import annotations

import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Never

from anabranch import telemetry
from anabranch.branch.draft import Draft
from anabranch.branch.judgement import Breach, Rules
from anabranch.branch.site import Site
from anabranch.client.exiting import closed_at_exit, doomed_folder, unwinding_sigterm
from anabranch.client.remote import RemoteView
from anabranch.client.session import Session
from anabranch.coordinator.service import CoordinatorService, ServiceSettings
from anabranch.inline import InlineHost
from anabranch.log import is_url, redact, refuse_keywords
from anabranch.model import requests
from anabranch.model.errors import AnabranchError, InvariantError, UsageError
from anabranch.model.hosting import Host
from anabranch.model.messages import Settings
from anabranch.model.records import RuleBook
from anabranch.model.rules import Invariant, Rule, bind
from anabranch.model.task import as_cost
from anabranch.model.validation import check_key, check_names, check_settings
from anabranch.model.values import codec, large
from anabranch.runtime import Runtime
from anabranch.state.views import Table, View
from anabranch.worker.worker import Worker

_ARGUMENTS = (
    "log", "address", "name", "initial", "rules", "workers", "concurrency", "budget",
    "runtime_env", "effect_attempts", "resume_effects",
)  # fmt: skip
_RAYS_COPY = "/runtime_resources/working_dir_files/"


def open(
    log: str | os.PathLike[str] | None = None,
    *,
    address: str | None = None,
    name: str | None = None,
    initial: Mapping[str, Any] | None = None,
    rules: Iterable[Rule | Invariant] | None = None,
    workers: int | None = None,
    concurrency: int = 64,
    budget: Mapping[str, float] | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    effect_attempts: int = 8,
    resume_effects: bool = True,
    **unknown: Never,
) -> Runtime:
    """Open a state and its log. Use the result in a `with` or `async with` block.

    `log` is a SQLite file, a `postgresql://` URL, or `None` for a state that ends with the runtime.
    `address` is a Ray cluster, `"local"`, `"inline"`, or `None` for the Ray at hand, if any, else
    a private one. `initial` is used only when the log is new. `rules=None` takes the stored rules.
    """
    check_names("ab.open", unknown, _ARGUMENTS)
    given = {
        "address": address, "name": name, "workers": workers, "concurrency": concurrency,
        "budget": budget, "runtime_env": runtime_env, "effect_attempts": effect_attempts,
        "resume_effects": resume_effects,
    }  # fmt: skip
    check_settings("ab.open", given)
    if initial is not None and not isinstance(initial, Mapping):
        raise UsageError(f"initial must be a dict of keys to values, not {type(initial).__name__}")
    if address == "inline" and name is not None:
        raise UsageError("a name shares a coordinator on Ray, so it cannot go with inline")
    book = None if rules is None else bind(rules)
    job, target, tracing = secrets.token_hex(5), _locate(log), telemetry.settings()
    path = target or os.path.join(tempfile.gettempdir(), f"anabranch-{job}", "log.db")
    service = ServiceSettings(path, job, target is None, name is not None, tracing)
    settings = Settings(
        concurrency, as_cost(budget) if budget else None, effect_attempts, resume_effects
    )

    host = _host(address, name, workers, concurrency, runtime_env, pinned=not is_url(path))
    recorder = telemetry.start("driver", tracing)
    session = Session(job, settings, host, recorder)

    held = ExitStack()
    if recorder is not None:
        held.callback(recorder.close, 0.6)

    def release(shutdown: bool) -> None:
        with held:
            session.close()
            host.close(end_coordinator=name is None or shutdown)

    try:
        held.enter_context(unwinding_sigterm())
        if target is None and name is None:
            held.enter_context(doomed_folder(os.path.dirname(path)))
        worker = partial(Worker, job=job, tracing=tracing)
        link = session.link
        link.endpoint = host.start(
            partial(CoordinatorService, service), worker, session.worker_lost
        )
        greeting = link.ask(requests.Greet(), requests.Greeting)
        _check_same_log(greeting.location, target, name)
        site = Site(link, session.blobs, recorder)
        site.rules = Rules(_prepare_state(session, greeting, initial or {}, book))
        site.before_sending_child = session.share_classes
        link.start(session, site)
        session.wait_for_workers()
    except BaseException:
        release(shutdown=name is not None and _serves_nobody(session))
        raise
    runtime = Runtime(session, site, release)
    held.enter_context(closed_at_exit(runtime))
    return runtime


def _locate(log: str | os.PathLike[str] | None) -> str | None:
    if log is None:
        return None
    target = os.fspath(log) if isinstance(log, os.PathLike) else log
    if not isinstance(target, str) or not target:
        raise UsageError(f"log must be a path, a postgresql:// URL or None, not {log!r:.80}")
    _check_text(target)
    refuse_keywords(target)
    if "://" in target and not is_url(target):
        raise UsageError(
            f"{target.partition('://')[0]}:// is no log. Give a path or postgresql://."
        )
    if is_url(target):
        return target
    path = os.path.realpath(os.path.expanduser(target))
    _check_text(path)  # The working folder or a link may have added to it.
    if _RAYS_COPY in path and not os.path.exists(path):
        raise UsageError(
            f"the log {target} would be in Ray's temporary copy of the job's folder, and be lost "
            "with it. Give an absolute path on this node, or a postgresql:// URL."
        )
    return path


def _check_text(target: str) -> None:
    if re.search("[\0\ud800-\udfff]", target):
        raise UsageError(
            f"the log's name {redact(target)!r} is not UTF-8, or holds a NUL. Choose another."
        )


def _host(
    address: str | None,
    name: str | None,
    workers: int | None,
    concurrency: int,
    runtime_env: Mapping[str, Any] | None,
    pinned: bool,
) -> Host:
    if address == "inline":
        return InlineHost(workers)
    from anabranch_actors import HostError, RayHost

    try:
        return RayHost(
            address=address,
            name=name,
            workers=workers,
            most_workers=concurrency,
            runtime_env=dict(runtime_env) if runtime_env else None,
            pin_coordinator=pinned,
        )
    except HostError as error:
        raise AnabranchError(str(error)) from None


def _serves_nobody(session: Session) -> bool:
    """Whether a named coordinator has no state, so that a failed `open` should not leave it."""
    with suppress(AnabranchError):
        return session.link.ask(requests.IsUnused(), bool)
    return False


def _check_same_log(location: str | None, target: str | None, name: str | None) -> None:
    """A job that attaches by name may leave the log out, but must not mean another."""
    if name is not None and target is not None and location != redact(target):
        raise UsageError(
            f"the coordinator {name!r} keeps {location or 'a temporary log'}, "
            f"not {redact(target)}. Give that log, or another name."
        )


def _prepare_state(
    session: Session, greeting: requests.Greeting, initial: Mapping[str, Any], book: RuleBook | None
) -> RuleBook:
    """Create the state if the log is new, and make `book` its rules. Give the rules in force."""
    link = session.link
    if greeting.rules is None:
        draft = Draft(Table({}), session.blobs)
        values = {
            check_key(key): large.stow(codec.encode(value, f"the value of {key!r}"), draft)
            for key, value in initial.items()
        }
        if book is not None:
            _check_rules(book, Table(values), draft, "initial")
        if link.ask(requests.Create(values, draft.staged, book or RuleBook()), bool):
            return book or RuleBook()
        greeting = link.ask(requests.Greet(), requests.Greeting)  # Another job was quicker.
    assert greeting.rules is not None
    if book is None:
        return greeting.rules
    if book != greeting.rules:
        if not greeting.others:
            view = RemoteView(link, greeting.revision, 0)
            _check_rules(book, view, session.blobs, "the state in the log")
        link.ask(requests.SetRules(book, None if greeting.others else greeting.revision), object)
    return book


def _check_rules(book: RuleBook, view: View, blobs: large.Blobs, what: str) -> None:
    try:
        Rules(book).check_state(view, blobs)
    except Breach as breach:
        raise InvariantError(f"{what} does not keep the rules: {breach}") from None
