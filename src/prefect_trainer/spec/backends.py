"""Where jobs run. The blocks inherit their fields from these models."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import BaseModel, Field

from prefect_trainer.spec.units import Text


class BackendSettings(BaseModel):
    kind: ClassVar[str]
    secret_fields: ClassVar[tuple[str, ...]] = ()  # never written to a record
    address_fields: ClassVar[tuple[str, ...]] = ()  # those that tell one engine of this kind from another

    output_root: Text | None = Field(
        None, description="A folder or s3://BUCKET/PREFIX for jobs with no output. By default `runs` in the cache."
    )

    def public(self) -> dict[str, Any]:
        """Return the settings without their secrets, and without what a block adds to them."""
        return self.model_dump(mode="json", include=type(self).model_fields.keys() - set(self.secret_fields))

    def hidden(self) -> dict[str, Any]:
        """Return the secret fields, which `public` leaves out."""
        return {name: getattr(self, name) for name in self.secret_fields}

    @classmethod
    def restored(cls, public: dict[str, Any], hidden: dict[str, Any]) -> BackendSettings:
        return cls(**public | hidden)

    @property
    def engine_name(self) -> str:
        return self.kind
