"""The catalog block. Its fields are in `spec.runtime`."""

from __future__ import annotations

from prefect.blocks.core import Block

from prefect_trainer.blocks.forms import FormFields
from prefect_trainer.blocks.links import DOCUMENTATION, logo
from prefect_trainer.spec.runtime import CatalogSettings


class RuntimeCatalog(FormFields, Block, CatalogSettings):
    """The runtimes that training jobs can name, over the built-in ones."""

    _block_type_name = "Runtime Catalog"
    _block_type_slug = "runtime-catalog"
    _logo_url = logo("process")
    _documentation_url = DOCUMENTATION
