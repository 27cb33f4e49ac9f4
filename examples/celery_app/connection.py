"""Celery's settings for a fleet's Redis, from an address in the form that FLEET_REDIS_URL takes."""

from urllib.parse import parse_qsl, quote, unquote, urlsplit


def celery_settings(address):
    """Celery does not understand Fleet's Sentinel addresses, and by default checks no certificate."""
    url = urlsplit(address)
    user, password = unquote(url.username or ""), unquote(url.password or "")
    tls, options, scheme, db = {}, {}, "redis", url.path.strip("/")
    if url.scheme.startswith("rediss"):
        tls = dict(parse_qsl(url.query))
        verify = not tls.get("ssl_cert_reqs", "").lower().endswith("none")
        tls["ssl_cert_reqs"] = "required" if verify else "none"
        tls["ssl_check_hostname"] = verify and tls.get("ssl_check_hostname", "").lower() != "false"
    if url.scheme.endswith("+sentinel"):
        scheme, (name, _, db) = "sentinel", db.partition("/")
        sentinel = {"username": user, "password": password, "socket_timeout": 3, "ssl": bool(tls), **tls}
        options = {"master_name": name, "sentinel_kwargs": sentinel}
    login = f"{quote(user, safe='')}:{quote(password, safe='')}"
    servers = ";".join(f"{scheme}://{login}@{host}/{db}" for host in url.netloc.rpartition("@")[2].split(","))
    return {
        "broker_url": servers,
        "broker_use_ssl": tls,
        "broker_transport_options": options,
        "result_backend": servers,
        "redis_backend_use_ssl": tls,
        "result_backend_transport_options": options,
    }
