"""A rule's `schema`, checked by pydantic."""

from typing import Any

from anabranch.model.errors import UsageError


class Schema:
    def __init__(self, schema: Any) -> None:
        from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

        self._model, self._invalid = BaseModel, ValidationError
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(schema)
        except PydanticUserError as error:
            raise UsageError(f"pydantic cannot validate the schema {schema!r}: {error}") from None

    def __call__(self, value: Any) -> bool:
        """The value is stored as it is, so "5" must not pass for an int."""
        try:
            self._adapter.validate_python(value, strict=True)
        except self._invalid as error:
            if any(it["type"] != "dataclass_exact_type" for it in error.errors()):
                raise
            self._adapter.validate_python(value)  # A dict may stand for a dataclass.
        self._revalidate(value)
        return True

    def _revalidate(self, value: Any) -> None:
        """Pydantic trusts an instance of a model, but a branch may have changed it in place."""
        if isinstance(value, self._model):
            fields = dict(value)
            value.model_validate(
                fields.get("root") if value.__pydantic_root_model__ else fields, by_name=True
            )
            value = fields
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._revalidate(item)
