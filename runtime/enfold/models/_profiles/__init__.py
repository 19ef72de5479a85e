"""What is particular to a provider or a family of models, as data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from .profile import COMPATIBLE, Api, Profile, Traits
from .table import PROFILES

__all__ = [
    "COMPATIBLE",
    "PROFILES",
    "Api",
    "Profile",
    "Traits",
    "addresses",
    "provider_at",
    "traits_of",
]


def traits_of(
    provider: str, name: str, api: Api, url: str = "", more: Iterable[Profile] = ()
) -> Traits:
    """What the table, and then `more`, say of one model. A later entry overrides an earlier one."""
    host = urlsplit(url).hostname or ""
    found: dict[str, Any] = {}
    for profile in (*PROFILES, *more):
        if not isinstance(profile, Profile):
            raise TypeError(f"A profile is a Profile(...) from enfold.models, not {profile!r}.")
        if profile.covers(provider, name, api, host):
            for trait, value in profile.traits.items():
                # Mappings add up. The later entry's items come first, and so are tried first.
                is_mapping = isinstance(value, dict)
                found[trait] = value | found.get(trait, {}) | value if is_mapping else value
    return Traits(**found)


def addresses() -> dict[str, str]:
    """The providers that speak OpenAI's APIs, each with its base URL."""
    return {p.provider: p.traits["base_url"] for p in PROFILES if "base_url" in p.traits}


def provider_at(url: str) -> str:
    """The provider that an address belongs to, or COMPATIBLE."""
    parts = urlsplit(url)
    if (parts.hostname or "").endswith((".azure.com", ".azure.us", ".azure.cn")):
        return "azure"
    for provider, address in addresses().items():
        if address and urlsplit(address)[:2] == parts[:2]:
            return provider
    return COMPATIBLE
