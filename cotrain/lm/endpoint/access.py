"""Validation of the server's URL, and the API key and headers that the server may receive."""

import os
import re
import socket
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from cotrain.types import UserError


def check_access(base_url: str, api_key_env: str | None) -> None:
    # The messages omit both values, because an invalid one may contain a secret.
    try:
        url = urlsplit(str(base_url))
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or not base_url.isprintable() or " " in base_url:
        raise UserError("lm.base_url must be a URL such as http://127.0.0.1:8000/v1.")
    if "@" in url.netloc or url.fragment or not re.fullmatch(r"(api-version=[\w.-]+)?", url.query):
        raise UserError(
            "lm.base_url must not contain credentials, or a query other than api-version, because it is "
            "written to the run directory. Put the key in an environment variable and name that in "
            "lm.api_key_env."
        )
    if api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(api_key_env)):
        raise UserError(
            "lm.api_key_env must be the name of an environment variable, in capitals (such as MY_KEY), "
            "and never the key itself."
        )


def is_in_domain(base_url: str, *domains: str) -> bool:
    hostname = f".{urlsplit(base_url).hostname}".removesuffix(".")
    return any(hostname.endswith(f".{domain}") for domain in domains)


def is_openai(base_url: str) -> bool:
    return urlsplit(base_url).scheme == "https" and is_in_domain(base_url, "api.openai.com")


def is_loopback(base_url: str) -> bool:
    """Whether the URL names this machine. No DNS query is made."""
    hostname = str(urlsplit(base_url).hostname)
    with suppress(OSError, ValueError):
        hostname = socket.inet_ntoa(socket.inet_aton(hostname))  # expands short forms such as 127.1
    try:
        address = ip_address(hostname)
    except ValueError:
        return is_in_domain(base_url, "localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def find_key(base_url: str, api_key_env: str | None) -> str:
    """The API key for this server, or an empty string if it must receive none."""
    name = api_key_env or ("OPENAI_API_KEY" if is_openai(base_url) else None)
    if name is None:
        return ""
    key = os.environ.get(name, "").strip()
    if not key:
        raise UserError(f"The environment variable {name} is not set. Put the key for {base_url} in it.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{name} contains non-ASCII or control characters. Copy the key into it again.")
    return key


def build_auth_headers(base_url: str, key: str) -> dict[str, str]:
    """Azure's deployment URLs take an API key in `api-key`, and only an Entra ID token as a bearer token."""
    if not key:
        return {}
    url = urlsplit(base_url)
    is_azure_deployment = "/openai/deployments/" in url.path or "api-version" in url.query
    is_json_web_token = key.startswith("eyJ")
    if is_azure_deployment and not is_json_web_token:
        return {"api-key": key}
    return {"authorization": f"Bearer {key}"}
