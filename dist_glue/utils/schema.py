"""Maps attributes to their stored or hashed keys, so that renaming an attribute never invalidates a stored run."""

from collections.abc import Mapping
from typing import Any


class Schema:
    """Stored keys, in their stored order. A key is an attribute's name, or a `(key, attribute)` pair after a rename."""

    def __init__(self, *entries: str | tuple[str, str]) -> None:
        self.attribute_by_key = dict((entry, entry) if isinstance(entry, str) else entry for entry in entries)
        self.key_by_attribute = {attribute: key for key, attribute in self.attribute_by_key.items()}

    def serialize(self, instance: object) -> dict[str, Any]:
        return {key: getattr(instance, attribute) for key, attribute in self.attribute_by_key.items()}

    def deserialize(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return constructor keywords. Raise KeyError for a key that the schema lacks."""
        return {self.attribute_by_key[key]: value for key, value in stored.items()}

    def format_fields(self, type_name: str, instance: object) -> str:
        """Return `type_name(key=value, ...)`, the text that fingerprints hash."""
        fields = ", ".join(f"{key}={value!r}" for key, value in self.serialize(instance).items())
        return f"{type_name}({fields})"
