"""Reaching an OpenAI-compatible provider: its URLs, its key and a client for it."""

import functools
import ssl

import httpx

from stateward_adapters.hosts import is_loopback
from stateward_adapters.models.spec import ModelRejectedError, ModelSpec

CONNECT_SECONDS = 10.0


def connect(model: ModelSpec) -> httpx.AsyncClient:
    """A client for the model's host. Proxies named in the environment are used, except toward this machine."""
    url = url_of(model, "")
    verify = _authorities() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    timeout = httpx.Timeout(model.timeout, connect=min(model.timeout, CONNECT_SECONDS))
    try:
        return httpx.AsyncClient(verify=verify, trust_env=not is_loopback(url.host), timeout=timeout)
    except (ImportError, ValueError, httpx.InvalidURL):  # their text may hold the proxy's password
        raise ModelRejectedError(
            f"the provider of `{model.name}` cannot be reached, since HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY "
            "cannot be used; a proxy is an http:// or https:// URL, or socks5:// once `httpx[socks]` is installed"
        ) from None


def url_of(model: ModelSpec, path: str, query: str = "") -> httpx.URL:
    """`path` and `query`, both already escaped, under the model's `base_url`, which may have a query of its own."""
    try:
        base = httpx.URL(model.base_url)
    except httpx.InvalidURL:
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host:
        raise ModelRejectedError(f"the `base_url` of `{model.name}` is not an http:// or https:// URL")
    base_path, _, base_query = base.raw_path.decode().partition("?")
    query = "&".join(filter(None, (base_query, query)))
    return base.copy_with(raw_path=f"{base_path.rstrip('/')}/{path}{'?' if query else ''}{query}".encode())


def authorization(model: ModelSpec) -> dict[str, str]:
    key = (model.api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ModelRejectedError(f"the `api_key` of `{model.name}` holds a character that no header can carry")
    return {"authorization": f"Bearer {key}"} if key else {}


@functools.cache
def _authorities() -> ssl.SSLContext:
    """Slow to load, and never changed, so every client shares it. It honours `SSL_CERT_FILE`."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise ModelRejectedError(f"the certificates in SSL_CERT_FILE cannot be loaded: {error}") from None
