"""Fails unless every public signature and trait impl of one rustdoc JSON file is in another.

    signatures.py OLD.json NEW.json

The comparison is exact, apart from parameter names and the private module that defines an item.
So it also reports a change that callers cannot notice, such as a looser bound. List that in
COMPATIBLE, and keep a test that uses the item as it was released.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = Any

# The name of each item as this script prints it, and why its change breaks no caller.
COMPATIBLE: dict[str, str] = {}


def kind_and_body(item: Json) -> tuple[str, Json]:
    [(kind, body)] = item["inner"].items()
    return kind, body


class Api:
    """The public API of one crate."""

    def __init__(self, file: Path) -> None:
        crate = json.loads(file.read_text())
        self.items: dict[int, Json] = {int(id): item for id, item in crate["index"].items()}
        self.paths: dict[int, Json] = {int(id): path for id, path in crate["paths"].items()}
        root = self.items[crate["root"]]
        self.exports: dict[str, Json] = dict(self.walk(root, root["name"]))
        self.exported_ids = {item["id"] for item in self.exports.values()}

    def visible(self, ids: list[int | None], implicit: bool = False) -> Iterator[Json]:
        """The public items among `ids`. Members of enums and traits are so implicitly."""
        for item in (self.items[id] for id in ids if id in self.items):
            hidden = "doc(hidden)" in json.dumps(item["attrs"])
            if (implicit or item["visibility"] == "public") and not hidden:
                yield item

    def walk(self, module: Json, prefix: str) -> Iterator[tuple[str, Json]]:
        """Each path that a user can import, with its item."""
        for item in self.visible(module["inner"]["module"]["items"]):
            name = item["name"]
            if use := item["inner"].get("use"):
                name = use["name"]
                if use["id"] in self.items:
                    item = self.items[use["id"]]
                if use["is_glob"] and "module" in item["inner"]:
                    yield from self.walk(item, prefix)
                    continue
            yield f"{prefix}::{name}", item
            if "module" in item["inner"]:
                yield from self.walk(item, f"{prefix}::{name}")

    def name_of(self, path: Json) -> str:
        """A name for a type or trait that stays the same when it moves between private modules."""
        if path["id"] not in self.paths:
            return str(path["path"].split("::")[-1])
        parts = self.paths[path["id"]]["path"]
        full = "::".join(parts)
        return full if full in self.exports else f"{parts[0]}::{parts[-1]}"

    def normalise(self, value: Json) -> Json:
        """`value` without what differs between builds of one API: ids and parameter names."""
        if isinstance(value, list):
            return [self.normalise(element) for element in value]
        if not isinstance(value, dict):
            return value
        if "id" in value and "path" in value:
            return [self.name_of(value), self.normalise(value["args"])]
        if "is_c_variadic" in value:
            value = value | {"inputs": [type for _name, type in value["inputs"]]}
        return {key: self.normalise(element) for key, element in value.items()}

    def signatures(self) -> set[tuple[str, str]]:
        """The name of everything public, with a text that changes when its signature does."""
        return {
            (name, json.dumps(self.normalise(signature), sort_keys=True))
            for path, item in self.exports.items()
            for name, signature in self.describe(path, item)
        }

    def describe(self, name: str, item: Json) -> Iterator[tuple[str, Json]]:
        kind, body = kind_and_body(item)
        members: Iterator[Json] = iter(())
        match kind:
            case "function":
                yield name, [body["sig"], body["generics"], body["header"]["is_async"]]
            case "struct_field":
                yield name, body
            case "struct" | "union" | "enum" | "variant":
                yield name, body.get("generics")
                members = self.visible(member_ids(body), implicit=kind in ("enum", "variant"))
            case "trait":
                yield name, body["generics"]
                members = self.visible(body["items"], implicit=True)
            case "constant" | "static" | "type_alias" | "assoc_const" | "assoc_type":
                yield name, [body.get("type"), body.get("generics"), body.get("bounds")]
            case _:
                yield name, kind
        for member in members:
            yield from self.describe(f"{name}::{member['name']}", member)
        if kind in ("struct", "union", "enum", "trait"):
            for id in body.get("impls", []) + body.get("implementations", []):
                yield from self.describe_impl(name, self.items[id]["inner"]["impl"])

    def describe_impl(self, owner: str, impl: Json) -> Iterator[tuple[str, Json]]:
        # Auto traits are left to cargo-semver-checks, and a blanket impl is listed with its trait.
        if impl["is_synthetic"] or impl["blanket_impl"]:
            return
        header = [impl["trait"], impl["for"], impl["generics"]]
        if not impl["trait"]:
            for member in self.visible(impl["items"]):
                for name, signature in self.describe(f"{owner}::{member['name']}", member):
                    yield name, [header, signature]
        # Callers cannot tell whether a type or one of its fields does the dropping.
        elif self.name_of(impl["trait"]) != "core::Drop" and not self.mentions_private(header):
            members = [self.items[id] for id in impl["items"]]
            types = {m["name"]: m["inner"] for m in members if "assoc_type" in m["inner"]}
            yield f"{owner}: impl {self.name_of(impl['trait'])}", [header, types]

    def mentions_private(self, value: Json) -> bool:
        """Whether `value` names something of this crate that users cannot, as a sealing trait."""
        if isinstance(value, list):
            return any(map(self.mentions_private, value))
        if not isinstance(value, dict):
            return False
        local = self.items.get(value.get("id", -1), {}).get("crate_id") == 0
        private = local and value["id"] not in self.exported_ids
        return private or self.mentions_private(list(value.values()))


def member_ids(body: Json) -> list[int | None]:
    """The fields or variants of a struct, union, enum or variant."""
    shape = body.get("kind", body)
    if isinstance(shape, str):
        return []
    shape = shape.get("plain") or shape.get("struct") or shape
    return list(shape.get("fields") or shape.get("variants") or shape.get("tuple") or [])


def main() -> int:
    old, new = (Api(Path(file)).signatures() for file in sys.argv[1:])
    remaining = {name for name, _ in new}
    broken = sorted({name for name, _ in old - new} - COMPATIBLE.keys())
    for name in broken:
        print(name, "has changed" if name in remaining else "is gone", file=sys.stderr)
    print(f"{len(old & new)} of {len(old)} released signatures are unchanged")
    return 1 if broken or not old else 0


if __name__ == "__main__":
    sys.exit(main())
