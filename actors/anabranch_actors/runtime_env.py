"""Makes a runtime environment usable for actors, which Ray lets name no local folders."""

import copy
import tempfile
from typing import Any

from ray._private.runtime_env.packaging import pin_runtime_env_uri
from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
from ray._private.runtime_env.working_dir import upload_working_dir_if_needed
from ray.runtime_env import RuntimeEnv

from anabranch_actors.errors import HostError


def prepare(runtime_env: dict[str, Any] | None) -> dict[str, Any]:
    """Check it, and upload the folders that it names."""
    if not runtime_env:
        return {}
    try:
        if unknown := runtime_env.keys() - RuntimeEnv.known_fields:
            known = sorted(name for name in RuntimeEnv.known_fields if not name.startswith("_"))
            raise ValueError(f"it has no field {min(unknown)!r}, only {', '.join(known)}")
        prepared = {name: copy.copy(value) for name, value in runtime_env.items()}
        with tempfile.TemporaryDirectory() as scratch:
            for upload in (upload_py_modules_if_needed, upload_working_dir_if_needed):
                prepared = upload(prepared, include_gitignore=True, scratch_dir=scratch)
        prepared.pop("excludes", None)
        return dict(RuntimeEnv(**prepared))
    except Exception as error:
        raise HostError(f"Ray cannot use this runtime_env. Put it right: {error}") from error


def keep_uploads(runtime_env: dict[str, Any]) -> None:
    """Ray drops an upload ten minutes after this, and a node that joined later would lack it."""
    for uri in (runtime_env.get("working_dir", ""), *runtime_env.get("py_modules", ())):
        if uri.startswith("gcs://"):
            pin_runtime_env_uri(uri)
