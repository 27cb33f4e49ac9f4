"""Asks a container registry which digest a tag has, and so also whether a login may read the image."""

import base64
import hashlib
import http.client
import json
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping

from fleet.model import limits
from fleet.model.images import DOCKER_HUB, RegistryImage
from fleet.system import network
from workers.errors import SetupError

LOGIN_VARIABLES = ("APPTAINER_DOCKER_USERNAME", "APPTAINER_DOCKER_PASSWORD")

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json"
)
_LARGEST_ANSWER = 4 * limits.MIB
_SILENCE_S = 30.0
_DELAYS_S = (0.0, 1.0, 4.0)

Login = tuple[str, str] | None


def login_from(variables: Mapping[str, str]) -> Login:
    user, password = (variables.get(name, "") for name in LOGIN_VARIABLES)
    return (user, password) if user or password else None


def uses_plain_http(image: RegistryImage) -> bool:
    """As for Docker, only a registry on loopback goes without TLS."""
    return _is_loopback(f"//{image.registry}")


def resolve(image: RegistryImage, digest: str | None, login: Login) -> str:
    """Return the tag's digest or, given one, confirm that the login can read it. This blocks."""
    host = "registry-1.docker.io" if image.registry == DOCKER_HUB else image.registry
    scheme = "http" if uses_plain_http(image) else "https"
    url = f"{scheme}://{host}/v2/{image.repository}/manifests/{digest or image.tag}"
    name, trouble = f"{image.origin}@{digest}" if digest else f"{image.origin}:{image.tag}", ""
    for delay_s in _DELAYS_S:
        time.sleep(delay_s)
        try:
            manifest = _manifest(url, image, login)
            return digest or f"sha256:{hashlib.sha256(manifest).hexdigest()}"
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.NOT_FOUND:
                raise SetupError(f"the registry has no image {name}") from None
            if error.code in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
                advice = f"if it is private, list {' and '.join(LOGIN_VARIABLES)} in the job's secrets"
                advice = "check the name, and the login in the job's secrets" if login else advice
                raise SetupError(f"the registry refuses access to {name}; {advice}", local=bool(login)) from None
            trouble = f"it answers {error.code} {error.reason}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            trouble = str(getattr(error, "reason", error))
    raise SetupError(f"cannot ask the registry for {name}: {trouble}", local=True)


def _manifest(url: str, image: RegistryImage, login: Login) -> bytes:
    try:
        return _get(url, None)
    except urllib.error.HTTPError as error:
        scheme, _, terms = error.headers.get("WWW-Authenticate", "").partition(" ")
        if error.code != http.HTTPStatus.UNAUTHORIZED or not (login or scheme.lower() == "bearer"):
            raise
    basic = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}" if login else None
    if scheme.lower() != "bearer":
        return _get(url, basic)
    challenge = dict(re.findall(r'(\w+)="([^"]*)"', terms))
    realm = challenge.get("realm", "")
    if not (
        realm.startswith("https://") or (realm.startswith("http://") and uses_plain_http(image) and _is_loopback(realm))
    ):
        raise ValueError(f"it asks for a login at {realm[:200]!r}, which is not an https address")
    query = {"service": challenge.get("service", ""), "scope": f"repository:{image.repository}:pull"}
    granted = dict(json.loads(_get(f"{realm}{'&' if '?' in realm else '?'}{urllib.parse.urlencode(query)}", basic)))
    return _get(url, f"Bearer {granted.get('token') or granted.get('access_token')}")


def _get(url: str, authorization: str | None) -> bytes:
    request = urllib.request.Request(url, headers={"Accept": f"{_MANIFEST_TYPES}, application/json"})
    if authorization:
        request.add_unredirected_header("Authorization", authorization)
    proxies = urllib.request.ProxyHandler({} if _is_loopback(url) else None)
    with urllib.request.build_opener(proxies).open(request, timeout=_SILENCE_S) as answer:
        return bytes(answer.read(_LARGEST_ANSWER))


def _is_loopback(url: str) -> bool:
    return network.is_loopback(urllib.parse.urlsplit(url).hostname or "")
