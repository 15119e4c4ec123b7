"""What the UI links to from a block. Prefect takes only web addresses, so the logos are those of its own workers."""

from __future__ import annotations

from pydantic import HttpUrl

DOCUMENTATION = HttpUrl("https://docs.prefect.io/v3/concepts/blocks")
_LOGOS = "https://raw.githubusercontent.com/PrefectHQ/prefect/420d0d6a78bb6df1fc18bcf188fdad43c1d22ea9/assets"


def logo(name: str) -> HttpUrl:
    return HttpUrl(f"{_LOGOS}/block-logos/{name}.png")
