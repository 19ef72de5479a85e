"""Which proxy a request takes. The rules are those of httpx2, which the providers' SDKs use."""

from __future__ import annotations

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, getproxies_environment, proxy_bypass

from ...errors import TransportError

_DEFAULT_PORTS = {"http": 80, "https": 443}


def proxy_for(origin: str) -> str | None:
    parts = urlsplit(origin)
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or any(
        _covers(entry.strip(), parts) for entry in proxies.get("no", "").split(",")
    ):
        return None
    # On macOS and Windows the proxy may come from the system, which has exceptions of its own.
    if not getproxies_environment() and proxy_bypass(parts.netloc):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise TransportError(
            f"The proxy variables name a {proxy.partition(':')[0]} proxy, and only HTTP proxies "
            f"are supported. Set {parts.scheme.upper()}_PROXY to one, or add {parts.hostname} to "
            "NO_PROXY.",
            retryable=False,
        )
    if not _is_readable(proxy):
        raise TransportError(
            "The proxy's address cannot be read; it is not shown, as it may hold a password. Set "
            f"{parts.scheme.upper()}_PROXY to http://user:password@host:port, with any special "
            "character in a part percent-encoded (/ as %2F, # as %23).",
            retryable=False,
        )
    return proxy


def _is_readable(proxy: str) -> bool:
    try:
        parts = urlsplit(proxy)
        # A bare /, ? or # in a password would have the user's name taken for the host.
        return bool(parts.hostname) and parts.port != 0 and "@" not in "".join(parts[2:])
    except ValueError:
        return False


def _covers(entry: str, url: SplitResult) -> bool:
    """Whether an entry of NO_PROXY covers a URL. One that cannot be read covers nothing."""
    scheme, _, place = entry.lower().rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    host = url.hostname or ""
    with suppress(ValueError):
        if "]:" not in place:  # "[::1]:80" is an address with a port
            network = ip_network(place.replace("[", "").replace("]", ""), strict=False)
            return ip_address(host) in network
    try:
        parts = urlsplit(f"{scheme or 'all'}://{place}")
        if _port(parts) not in (None, _port(url)) or (parts.path and not scheme):
            return False
    except ValueError:
        return False
    name = parts.hostname or ""
    if name == "*":
        return True
    if name.startswith((".", "*.")):
        return host.endswith(name.removeprefix("*"))
    if not name or scheme or place == "localhost":
        return host == name
    return host == name or host.endswith(f".{name}")


def _port(url: SplitResult) -> int | None:
    return None if url.port == _DEFAULT_PORTS.get(url.scheme) else url.port
