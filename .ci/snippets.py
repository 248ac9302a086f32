"""Writes a library whose doctests are the snippets in a release's user docs.

    snippets.py OUT SOURCE RUSTDOC.json...

OUT gets lib.rs and the pages that it includes. Macros write some of the reference's examples, so
those are read from rustdoc's JSON and not from SOURCE.
"""

import json
import sys
from pathlib import Path


def manual(source: Path) -> dict[str, str]:
    """The text of each Markdown page that has a Rust snippet, by its path."""
    files = [source / "README.md", *source.glob("*/README.md"), *source.glob("docs/*.md")]
    texts = {str(file.relative_to(source)): file.read_text() for file in files}
    return {path: text for path, text in texts.items() if "```rust" in text}


def reference(file: Path) -> dict[str, str]:
    """The text of each item that has an example, by a path that says where the item was."""
    return {
        f"{item['span']['filename']}/{item['name']}-{id}.md": item["docs"]
        for id, item in json.loads(file.read_text())["index"].items()
        if item["crate_id"] == 0 and "```" in (item["docs"] or "")
    }


def main() -> None:
    out, source, *crates = map(Path, sys.argv[1:])
    parts = {source: manual(source)} | {crate: reference(crate) for crate in crates}
    modules: list[str] = []
    for origin, pages in parts.items():
        if not pages:
            sys.exit(f"found no snippet in {origin}")
        for path, text in sorted(pages.items()):
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            (out / path).write_text(text)
            modules.append(f'#[doc = include_str!("{path}")]\nmod page_{len(modules)} {{}}\n')
    (out / "lib.rs").write_text("".join(modules))


if __name__ == "__main__":
    main()
