"""Find what a schema's `$ref` means. Only the schema itself is searched: nothing is ever fetched."""

from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from kapitsad.api.fields import Json

_ROOT_URI = "https://schema.invalid/root"
_MAX_STEP_CHARS = 80
_MAX_URI_CHARS = 4096
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def _step(key: str) -> str:
    """A long key is abbreviated, since it is repeated in the path of everything below it."""
    if len(key) > _MAX_STEP_CHARS:
        key = f"{key[:_MAX_STEP_CHARS]}…{hash(key):x}"
    return key.replace("~", "~0").replace("/", "~1")


class Located(NamedTuple):
    schema: Any
    path: str
    """A JSON pointer, such as #/properties/name."""

    def child(self, *keys: str | int) -> "Located":
        schema, path = self
        for key in keys:
            schema, path = schema[key], f"{path}/{_step(str(key))}"
        return Located(schema, path)

    def branches(self, keyword: str) -> list["Located"]:
        listed = self.schema.get(keyword)
        return [self.child(keyword, index) for index in range(len(listed))] if isinstance(listed, list) else []


class References:
    def __init__(self, root: Json) -> None:
        self._named: dict[str, Located] = {_ROOT_URI: Located(root, "#")}
        self._bases: dict[str, str] = {}
        """For the path of each schema with a `$ref`, the address that it is relative to."""
        self._index(Located(root, "#"), _ROOT_URI)

    def target(self, holder: Located) -> Located | None:
        """What `holder`'s `$ref` points to, if that is a schema."""
        reference = holder.schema.get("$ref")
        uri = _joined(self._bases.get(holder.path, _ROOT_URI), reference) if isinstance(reference, str) else ""
        document, _, fragment = uri.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(uri)
        found = self._named.get(document)
        for escaped in unquote(fragment).split("/")[1:]:
            key = escaped.replace("~1", "/").replace("~0", "~")
            if found and isinstance(found.schema, dict) and key in found.schema:
                found = found.child(key)
            elif found and isinstance(found.schema, list) and key in map(str, range(len(found.schema))):
                found = found.child(int(key))
            else:
                return None
        return found if found and isinstance(found.schema, dict | bool) else None

    def _index(self, at: Located, base: str) -> None:
        schema = at.schema
        if isinstance(schema, list):
            for index in range(len(schema)):
                self._index(at.child(index), base)
        if not isinstance(schema, dict):
            return
        if (
            isinstance(name := schema.get("$id", schema.get("id")), str)
            and 0 < len(uri := _joined(base, name)) <= _MAX_URI_CHARS
        ):
            self._named.setdefault(uri.removesuffix("#"), at)
            base = urldefrag(uri).url
        if isinstance(anchor := schema.get("$anchor"), str):
            self._named[f"{base}#{anchor}"] = at
        if "$ref" in schema:
            self._bases[at.path] = base
        for keyword, value in schema.items():
            if keyword in _NAMING_KEYWORDS and isinstance(value, dict):
                for key in value:
                    self._index(at.child(keyword, key), base)
            elif keyword not in _DATA_KEYWORDS:
                self._index(at.child(keyword), base)


def _joined(base: str, reference: str) -> str:
    """Empty if `reference` is not an address."""
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return ""
