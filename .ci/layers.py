"""Checks the imports of each crate against the Layout block of docs/architecture.md.

    layers.py [CRATE]...     default: all four

The block has a heading `CRATE/src/` for each crate. Under it, indented by two spaces, come the
crate's top-level modules, lowest first. The check fails if:

- a module is missing from the block, or the block names one that does not exist;
- a module uses one that is listed after it, or one that FORBIDDEN keeps from it;
- a module uses an item through the crate root, which would hide the module that defines it;
- files of different folders import each other, directly or through other files.

Every path counts, whether it is in a `use` or in an expression. Code under `#[cfg(test)]` does not.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CRATES = ["cuda-sys", "pinmem", "pinmem-cli/preload", "pinmem-cli"]

# Measuring never prints and printing never measures, which no order of modules can express.
FORBIDDEN = {"commands": {"terminal"}, "render": {"child", "commands", "gpu"}}

# A path from the crate root, without the leading `crate`. The root itself is the empty tuple.
RustPath = tuple[str, ...]

TOKEN = re.compile(
    r"""(?P<comment> //[^\n]* | /\*.*?\*/ )
      | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'
      | \w+ | :: | \S""",
    re.VERBOSE | re.DOTALL,
)
TEST_ONLY = re.compile(r"\[cfg\((all\()?(doc)?test\b")
CLOSING = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class Mention:
    """A path as it is written, and where."""

    file: Path
    line: int
    module: RustPath
    segments: RustPath


class Tokens:
    """A cursor over the tokens of a Rust file, without its comments."""

    def __init__(self, file: Path) -> None:
        self.source = file.read_text()
        self.matches = [match for match in TOKEN.finditer(self.source) if not match["comment"]]
        self.position = 0

    def peek(self, ahead: int = 0) -> str:
        index = self.position + ahead
        return self.matches[index][0] if index < len(self.matches) else ""

    def take(self) -> str:
        self.position += 1
        return self.peek(-1)

    def line(self) -> int:
        return self.source.count("\n", 0, self.matches[self.position - 1].start()) + 1

    def take_group(self) -> str:
        """Takes one token, and if that opens a bracket, everything until the bracket closes."""
        text = self.take()
        if closing := CLOSING.get(text):
            while self.peek() not in (closing, ""):
                text += self.take_group()
            text += self.take()
        return text

    def take_use_tree(self, prefix: RustPath) -> Iterator[tuple[RustPath, str]]:
        """Each path that a `use` imports, with the name that it gets."""
        token = self.take()
        if token == "{":
            while self.peek() not in ("}", ""):
                yield from self.take_use_tree(prefix)
                self.position += self.peek() == ","
            self.take()
        elif token in ("$", "::"):
            # A leading `::` names another crate, so it is kept and matches no module of this one.
            yield from self.take_use_tree(prefix if token == "$" else (token,))
        elif self.peek() == "::":
            self.take()
            yield from self.take_use_tree((*prefix, token))
        else:
            path = prefix if token == "self" and prefix else (*prefix, token)
            name = path[-1]
            if self.peek() == "as":
                self.take()
                name = self.take()
            yield path, name


class Crate:
    """The modules of a crate, and the paths that each of them mentions."""

    def __init__(self, source: Path) -> None:
        self.top_level: set[str] = set()
        # A module has several files if `cfg_attr` chooses one for each system.
        self.files: dict[RustPath, list[Path]] = defaultdict(list)
        self.imports: dict[tuple[RustPath, str], RustPath] = {}
        self.mentions: list[Mention] = []
        self.read_file(source / "lib.rs", ())

    def read_file(self, file: Path, module: RustPath) -> None:
        self.files[module].append(file)
        self.read_block(Tokens(file), file, module)

    def read_block(self, tokens: Tokens, file: Path, module: RustPath) -> None:
        """Reads up to the brace that closes the current block, or to the end of the file."""
        attributes = ""
        while (token := tokens.take()) not in ("}", ""):
            if token == "#" and tokens.peek() == "[":
                attributes += tokens.take_group()
                continue
            if token == "pub":
                if tokens.peek() == "(":
                    tokens.take_group()
                continue
            if token == "{":
                self.read_block(tokens, file, module)
            elif token == "mod" and tokens.peek().isidentifier():
                self.read_module(tokens, file, module, attributes)
            elif token == "use" and tokens.peek() != "<":
                for path, name in tokens.take_use_tree(()):
                    if not TEST_ONLY.search(attributes):
                        self.imports[module, name] = path
                        self.mentions.append(Mention(file, tokens.line(), module, path))
            elif token == "include" and tokens.peek() == "!" and tokens.peek(2).startswith('"'):
                self.read_file(file.parent / tokens.peek(2).strip('"'), module)
            elif token.isidentifier() and tokens.peek() == "::":
                path = (token,)
                while tokens.peek() == "::" and tokens.peek(1).isidentifier():
                    tokens.take()
                    path = (*path, tokens.take())
                self.mentions.append(Mention(file, tokens.line(), module, path))
            attributes = ""

    def read_module(self, tokens: Tokens, file: Path, parent: RustPath, attributes: str) -> None:
        name = tokens.take()
        module = (*parent, name)
        self.top_level.add(module[0])
        if TEST_ONLY.search(attributes):
            tokens.take_group()
        elif tokens.take() == "{":
            self.files[module].append(file)
            self.read_block(tokens, file, module)
        else:
            folder = file.parent if file.name in ("lib.rs", "mod.rs") else file.with_suffix("")
            named = [file.parent / path for path in re.findall(r'\bpath="(.*?)"', attributes)]
            usual = folder / f"{name}.rs"
            for child in named or [usual if usual.exists() else folder / name / "mod.rs"]:
                self.read_file(child, module)

    def resolve(self, module: RustPath, segments: RustPath) -> RustPath | None:
        """The path from the root of what `segments` means in `module`, if it is in this crate."""
        first, rest = segments[0], segments[1:]
        if first == "crate":
            return rest
        if first == "self":
            return module + rest
        if first == "super":
            again = rest[:1] == ("super",)
            return self.resolve(module[:-1], rest) if again else module[:-1] + rest
        if (*module, first) in self.files:
            return module + segments
        imported = self.imports.get((module, first))
        if imported and imported[0] != first:
            return self.resolve(module, imported + rest)
        return None

    def module_of(self, path: RustPath) -> RustPath:
        while path not in self.files:
            path = path[:-1]
        return path


def read_layout(page: str) -> dict[str, list[str]]:
    """The modules listed for each crate, lowest first."""
    block = page.split("## Layout")[1].split("```")[1]
    layout: dict[str, list[str]] = defaultdict(list)
    heading = ""
    for line in block.splitlines():
        if unindented := re.match(r"\S+", line):
            heading = unindented[0].removesuffix("/src/")
        elif names := re.match(r"  (\w+/?(?:, \w+/?)*)", line):
            layout[heading] += names[1].replace("/", "").split(", ")
    return layout


def cycles_across_folders(edges: dict[Path, set[Path]]) -> Iterator[list[Path]]:
    """The shortest cycle through each import that leaves its folder, each cycle once."""
    seen: set[frozenset[Path]] = set()
    for start in sorted(edges):
        for other in sorted(file for file in edges[start] if file.parent != start.parent):
            routes = {other: [start, other]}
            queue = [other]
            for file in queue:
                for following in sorted(edges.get(file, set()) - routes.keys()):
                    routes[following] = [*routes[file], following]
                    queue.append(following)
            if start in routes and frozenset(routes[start]) not in seen:
                seen.add(frozenset(routes[start]))
                yield routes[start]


def problems(source: Path, order: list[str]) -> Iterator[str]:
    crate = Crate(source)
    for name in sorted(crate.top_level - set(order)):
        yield f"{source}: `{name}` is missing from the Layout block"
    for name in sorted(set(order) - crate.top_level):
        yield f"{source}: the Layout block lists `{name}`, which is no module"

    edges: dict[Path, set[Path]] = defaultdict(set)
    for mention in crate.mentions:
        path = crate.resolve(mention.module, mention.segments)
        # The root is above every module, so it may use them all.
        if path is None or not mention.module:
            continue
        place, target = f"{mention.file}:{mention.line}", crate.module_of(path)
        if not target:
            yield f"{place}: import `{'::'.join(path)}` from its module, not from the crate root"
            continue
        user, used = mention.module[0], target[0]
        if user in order and used in order and order.index(used) > order.index(user):
            yield f"{place}: `{user}` uses `{used}`, which is listed after it"
        if used in FORBIDDEN.get(user, ()):
            yield f"{place}: `{user}` uses `{used}`, but measuring and printing are kept apart"
        edges[mention.file].update(crate.files[target])
    for cycle in cycles_across_folders(edges):
        yield "import cycle across folders: " + " -> ".join(map(str, cycle))


def main() -> int:
    layout = read_layout(Path("docs/architecture.md").read_text())
    crates = sys.argv[1:] or CRATES
    found = [problem for crate in crates for problem in problems(Path(crate, "src"), layout[crate])]
    for problem in dict.fromkeys(found):
        print(problem, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
