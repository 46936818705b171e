"""OTLP over gRPC, where `grpcio` is installed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Final

import grpc  # type: ignore[import-untyped]

from anabranch.telemetry.environment import Signal
from anabranch.telemetry.sender import Sender, SendError

_METHODS: Final = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
_COMPRESSIONS: Final = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}


class GrpcSender(Sender):
    def __init__(self, settings: Mapping[str, str], signal: Signal) -> None:
        super().__init__(settings, signal)
        scheme, _, rest = self.endpoint.rpartition("://")
        target = rest.partition("/")[0]
        if scheme == "http" or (not scheme and self._option("INSECURE").lower() == "true"):
            self._channel = grpc.insecure_channel(target)
        else:
            paths = map(self._option, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
            files = [Path(path).read_bytes() if path else None for path in paths]
            self._channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*files))
        self._export = self._channel.unary_unary(_METHODS[signal])

    def _post(self, request: bytes) -> None:
        try:
            self._export(
                request,
                timeout=self._timeout,
                metadata=tuple(self._headers.items()),
                compression=_COMPRESSIONS.get(self._compression),
            )
        except ValueError:
            raise SendError("a header is not valid") from None
        except grpc.RpcError as error:
            raise SendError(
                error.code().name,
                transient=error.code() == grpc.StatusCode.UNAVAILABLE,
                unserved=error.code() == grpc.StatusCode.UNIMPLEMENTED,
            ) from None

    def close(self) -> None:
        self._channel.close()
