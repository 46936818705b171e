"""A task as users describe it, and as it travels."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, Unpack

import msgspec

from anabranch.model.errors import UsageError
from anabranch.model.identity import fingerprint
from anabranch.model.identity.naming import NamingWalk
from anabranch.model.identity.walk import Walk
from anabranch.model.proposal import Term
from anabranch.model.records import Cost, Packed
from anabranch.model.shipping import code
from anabranch.model.shipping.code import Code
from anabranch.model.validation import check_names, check_settings
from anabranch.model.values import codec

if TYPE_CHECKING:
    from anabranch.client.handle import Handle

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class Contract:
    """What else makes a branch stale, besides a change to what it read."""

    epoch: bool = False
    provenance: bool = False
    revision: bool = False

    def terms(self) -> int:
        chosen = zip(Term, (self.epoch, self.provenance, self.revision), strict=True)
        return sum(term.value for term, wanted in chosen if wanted)


class SharedOptions(TypedDict, total=False):
    name: str | None
    tag: str | None
    contract: Contract | None
    on_stale: Literal["replay", "report"]
    max_attempts: int | None
    timeout: float | None
    budget: Mapping[str, float] | None
    verify: Callable[[Any, Any], Any] | None
    after: Handle[Any] | None
    resources: Mapping[str, float] | None


class TaskOptions(SharedOptions, total=False):
    id: str | None


class Options(Packed):
    id: str | None = None
    arguments: bytes = b""  # Under an id: a digest, to refuse the id for other arguments.
    name: str | None = None
    tag: str | None = None
    contract: int = 0
    replays: bool = True
    max_attempts: int | None = None
    timeout: float | None = None
    budget: Cost | None = None
    verify: Code | None = None
    resources: dict[str, float] | None = None

    def may_replay(self, attempts: int) -> bool:
        return self.replays and (self.max_attempts is None or attempts < self.max_attempts)


NO_OPTIONS = Options()


class Call(Packed):
    """A function and its arguments, frozen."""

    code: Code
    arguments: bytes
    options: Options | None = None
    identity: bytes | None = None  # Stands for arguments whose bytes vary, such as a group's.

    def digest(self) -> bytes:
        named = self.code.name.encode() + (self.identity or self.arguments)
        return blake2b(named, digest_size=8).digest()


def freeze_call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return Call(code.pack(fn), freeze_arguments(args, kwargs))


def identified(call: Call, fn: Callable[..., Any]) -> Call:
    """A child's call, whose identity counts a partial's arguments and a lambda's defaults too."""
    bound: tuple[object, ...] = ()
    if isinstance(fn, partial):
        bound = fn.args, fn.keywords
    elif isinstance(fn, FunctionType) and "<" in fn.__qualname__:
        bound = fn.__defaults__, fn.__kwdefaults__
    if any(bound):
        with suppress(fingerprint.Incomparable):
            call.identity = call.arguments + fingerprint.digest(bound)
    return call


def freeze_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    return codec.encode([*args, kwargs or None], "the arguments")


def thaw_arguments(arguments: bytes) -> tuple[list[Any], dict[str, Any]]:
    args = codec.decode(arguments)
    return args, args.pop() or {}


pack_calls = msgspec.msgpack.Encoder().encode
unpack_call = msgspec.msgpack.Decoder(Call).decode
unpack_calls = msgspec.msgpack.Decoder(list[Call]).decode


@dataclass(frozen=True, slots=True)
class Task(Generic[T_co]):
    """A function, its arguments and its options. Make one with `ab.task`."""

    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    identity: bytes | None = field(default=None, repr=False)

    def options(self, **options: Unpack[TaskOptions]) -> Task[T_co]:
        """A copy with these options set."""
        _check_options(options)
        return replace(self, settings={**self.settings, **options})

    def __repr__(self) -> str:
        given = [getattr(self.fn, "__name__", None) or repr(self.fn), *map(reprlib.repr, self.args)]
        given += (f"{name}={reprlib.repr(value)}" for name, value in self.kwargs.items())
        options = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"ab.task({', '.join(given)})" + (options and f".options({options})")

    def arguments(self, *more: object) -> list[object]:
        """Positional and by name, with those of a partial."""
        fn = self.fn
        args, kwargs = (fn.args, fn.keywords) if isinstance(fn, partial) else ((), {})
        return [(*args, *self.args, *more), kwargs | self.kwargs]

    def freeze(self) -> Call:
        call = freeze_call(self.fn, self.args, self.kwargs)
        call.identity = self.identity
        if self.settings:
            call.options = freeze_options(self.settings)
            if call.options.id is not None:
                call.options.arguments = self.identity or digest_for_id(self.arguments())
        return call


def _check_options(options: TaskOptions) -> None:
    check_names("options", options, tuple(TaskOptions.__annotations__))
    contract = options.get("contract")
    if contract is not None and not isinstance(contract, Contract):
        raise UsageError(f"contract must be an ab.Contract, not {contract!r:.80}")
    check_settings("options", {k: v for k, v in options.items() if k not in ("contract", "after")})


def freeze_options(settings: Mapping[str, Any]) -> Options:
    get = settings.get
    contract, verify, budget, resources = map(get, ("contract", "verify", "budget", "resources"))
    return Options(
        id=get("id"),
        name=get("name"),
        tag=get("tag"),
        contract=contract.terms() if contract else 0,
        replays=get("on_stale") != "report",
        max_attempts=get("max_attempts"),
        timeout=get("timeout"),
        budget=as_cost(budget) if budget else None,
        verify=code.pack(verify) if verify else None,
        resources=as_cost(resources) if resources else None,
    )


def as_cost(amounts: Mapping[str, float]) -> Cost:
    return {unit: float(amount) for unit, amount in amounts.items()}


def digest_for_id(value: object) -> bytes:
    return digest_of(value, NamingWalk)


def digest_of(value: object, kind: type[Walk] = Walk) -> bytes:
    try:
        return fingerprint.digest(value, kind)
    except fingerprint.Incomparable:
        return blake2b(codec.encode(value, "the arguments"), digest_size=16).digest()


def held_options(tag: str | None, contract: Contract | None) -> Options:
    """The options of a branch in its caller's hands."""
    options: TaskOptions = {
        "name": "branch",
        "tag": tag,
        "contract": contract,
        "on_stale": "report",
    }
    _check_options(options)
    return freeze_options(options)
