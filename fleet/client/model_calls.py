"""The part of `Backend` that is about named models."""

from typing import Protocol

from fleet.client.permissions import needs
from fleet.store.documents import Document


class ModelCalls(Protocol):
    """A `request_id` is any text that no other request uses. With the same one, a call is safe to repeat."""

    def models(self, name: str | None = None) -> list[Document]:
        """The versions of this model or of all, newest first."""

    @needs("user", "add a version from {start_from}")
    def add_model(self, name: str, start_from: str, request_id: str, wait_s: float) -> Document | None:
        """Copy the checkpoint whose path `resolve_start` gave, and return the new version.

        For a named user, it returns None if the copy is still going on after `wait_s`. Repeat the call to wait longer.
        """

    @needs("user", "remove a model's version")
    def remove_model(self, reference: str, request_id: str) -> None:
        """Delete NAME@VERSION, unless an unfinished job needs it."""
