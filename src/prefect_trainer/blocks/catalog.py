"""The catalog block. Its fields are in `spec.runtime`."""

from __future__ import annotations

from prefect.blocks.core import Block

from prefect_trainer.spec.runtime import CatalogSettings


class RuntimeCatalog(Block, CatalogSettings):
    """The runtimes that jobs can name, over the built-in ones."""

    _block_type_name = "Runtime Catalog"
    _block_type_slug = "runtime-catalog"
