"""The commands for a team's fleet: `server`, `login`, `logout`, `users` and `audit`."""

import contextlib
import getpass
import json
import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fleet.cli.common import AsJson, clock, print_json, print_listing
from fleet.client import connection
from fleet.model.errors import FleetError, JobNotFoundError, SignInError, SpecError
from fleet.model.users import ROLES, Role
from fleet.system import processes, server_login, versions

UserName = Annotated[str, Argument(metavar="NAME", help="The user's name.")]

users = typer.Typer(help="Manage a server's users.", no_args_is_help=True, rich_markup_mode=None)


def server(
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs TLS, or a proxy.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8270,
    tls_cert: Annotated[str | None, Option(metavar="FILE", help="Serve HTTPS with this certificate.")] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="The certificate's private key.")] = None,
    behind_proxy: Annotated[bool, Option("--behind-proxy", help="A proxy does TLS, so serve plain HTTP.")] = False,
    user_header: Annotated[str | None, Option(metavar="HEADER", help="Trust the proxy's user name in it.")] = None,
    default_role: Annotated[str | None, Option(metavar="ROLE", help="For the proxy's users who are not added.")] = None,
    storage_root: Annotated[list[str] | None, Option(metavar="URL", help="A further place to serve runs from.")] = None,
) -> None:
    """Serve the API and the dashboard to named users, for the fleet at FLEET_REDIS_URL."""
    for name in ("fastapi", "uvicorn"):
        if not find_spec(name):
            raise FleetError(
                'the server needs FastAPI and uvicorn; in a checkout of Fleet, run `pip install ".[server]"`'
            )
        versions.require_module(name)
    from fleet.server.api.main import serve

    processes.keep_private()
    processes.raise_file_limit()
    serve(
        host,
        port,
        certificate=tls_cert,
        key=tls_key,
        behind_proxy=behind_proxy,
        user_header=user_header,
        default_role=None if default_role is None else _role(default_role),
        other_roots=storage_root or (),
    )


def login(
    url: Annotated[str, Argument(metavar="URL", help="The server's address.")],
    ca_file: Annotated[str | None, Option(metavar="FILE", help="A private CA that signed its certificate.")] = None,
) -> None:
    """Use a server from now on. It asks for your token, or reads FLEET_TOKEN or standard input."""
    from fleet.system import server_requests

    server_login.checked(url, "any", None)
    token = os.environ.get("FLEET_TOKEN") or (
        getpass.getpass("token: ") if sys.stdin.isatty() else sys.stdin.readline()
    )
    ca_file = ca_file or os.environ.get("FLEET_CA_FILE") or None
    with contextlib.suppress(SignInError):
        if (before := server_login.saved()) and before.url == url.rstrip("/"):
            ca_file = ca_file or before.ca_file
    chosen = server_login.checked(url, token.strip(), ca_file)
    session = server_requests.connect(chosen).session
    server_login.save(chosen)
    print(f"signed in to {chosen.url} as {session['user']} ({session['role']})")
    if (current := server_login.current()) is None or current.url != chosen.url:
        print("warning: FLEET_URL or FLEET_REDIS_URL names another fleet, and wins while it is set", file=sys.stderr)


def logout() -> None:
    """Forget the saved server and token, and go back to the local fleet."""
    print("signed out" if server_login.forget() else "no login was saved")


@users.command("add")
def add_user(
    name: UserName, role: Annotated[str, Option("--role", metavar="ROLE", help="viewer, user or admin.")] = "user"
) -> None:
    """Add a user, and print their token. It is never shown again."""
    print(connection.current().add_user(name, _role(role)))


@users.command("list")
def list_users(as_json: AsJson = False) -> None:
    """List the users."""
    found = connection.current().users()
    rows = [(each["name"], each["role"], clock(each["added_at"])) for each in found]
    print_listing(found, ("USER", "ROLE", "ADDED"), rows, "there are no users", as_json)


@users.command("remove")
def remove_user(name: UserName) -> None:
    """Remove a user, whose token stops working at once. Their jobs go on."""
    connection.current().remove_user(name)


@users.command("role")
def set_role(name: UserName, role: Annotated[str, Argument(metavar="ROLE", help="viewer, user or admin.")]) -> None:
    """Change a user's role."""
    connection.current().set_role(name, _role(role))


@users.command("token")
def replace_token(name: UserName) -> None:
    """Print a new token for a user. The old one stops working at once."""
    backend, saved = connection.current(), server_login.saved()
    is_saved = saved and saved == server_login.current() and backend.user() == name
    print(token := backend.replace_token(name))
    if saved and is_saved:
        server_login.save(replace(saved, token=token))


@users.command("export")
def export_users() -> None:
    """Print the users and their tokens' hashes, to keep in case Redis loses its data."""
    print_json({"version": 1, "users": connection.current().export_users()})


@users.command("import")
def import_users(file: Annotated[Path, Argument(metavar="FILE", help="What `fleet users export` printed.")]) -> None:
    """Add the users in an export who are absent, with the tokens that they had then."""
    try:
        saved = dict(json.loads(file.read_bytes())["users"])
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise SpecError(f"{file} is not what `fleet users export` prints: {error!r}") from None
    print(f"added {', '.join(connection.current().import_users(saved)) or 'nobody'}")


def audit(
    subject: Annotated[
        str | None, Argument(metavar="[SUBJECT]", help="Only for this job, node, user or model.")
    ] = None,
    user: Annotated[str | None, Option(metavar="NAME", help="Only this user's actions.")] = None,
    last: Annotated[int, Option(metavar="N", min=1, help="How many to show.")] = 100,
    as_json: AsJson = False,
) -> None:
    """Show who did what through a server, or from inside a job."""
    backend = connection.current()
    found = backend.audit(last, user, subject)
    with contextlib.suppress(JobNotFoundError):
        if subject and (job_id := backend.find(subject)) != subject:
            found = sorted(found + backend.audit(last, user, job_id), key=lambda each: -each["time"])[:last]
    rows = [
        (clock(each["time"]), *(each[key] for key in ("user", "via", "action", "subject", "error"))) for each in found
    ]
    print_listing(
        found[::-1], ("TIME", "USER", "VIA", "ACTION", "SUBJECT", "ERROR"), rows[::-1], "nothing is recorded", as_json
    )


def _role(text: str) -> Role:
    if text not in ROLES:
        raise SpecError(f"a role is one of {', '.join(ROLES)} (got {text!r})")
    return text
