"""The global tracer provider: the application's if it sets one, and until then a stand-in.

`set_tracer_provider` works once in a process, so calling it would lock the application out. The
stand-in is put in place without it, and tracers that it gave out follow a provider set later.
"""

from __future__ import annotations

from typing import Any, Final

from opentelemetry import context, trace

# Within our spans, the context holds the provider that exports what user code traces.
USER_PROVIDER: Final = context.create_key("anabranch-user-provider")
_NO_PROVIDER: Final = trace.NoOpTracerProvider()


def application_provider() -> trace.TracerProvider | None:
    provider = trace.get_tracer_provider()
    unset = provider is _STAND_IN or isinstance(provider, trace.ProxyTracerProvider)
    return None if unset else provider


def install_stand_in() -> None:
    if application_provider() is None:
        trace._TRACER_PROVIDER = _STAND_IN


class _StandIn(trace.ProxyTracerProvider):
    """A subclass of the proxy, since that is how libraries tell that no provider is set."""

    def get_tracer(self, *args: Any, **kwargs: Any) -> trace.Tracer:
        return _FollowingTracer(*args, **kwargs)


class _FollowingTracer(trace.ProxyTracer):
    """Chooses its provider at each span, where the stock proxy chooses once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs
        self._newest: tuple[object, trace.Tracer] = (None, trace.NoOpTracer())

    @property
    def _tracer(self) -> trace.Tracer:
        provider: Any = application_provider() or context.get_value(USER_PROVIDER) or _NO_PROVIDER
        source, tracer = self._newest
        if source is not provider:
            tracer = provider.get_tracer(*self._args, **self._kwargs)
            self._newest = provider, tracer
        return tracer


_STAND_IN: Final = _StandIn()
