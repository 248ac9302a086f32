"""Plants each kind of violation in a small crate, and expects layers.py to name it."""

import tempfile
import unittest
from pathlib import Path

import layers

SOUND = {
    "lib.rs": "mod low; mod high; pub use high::High; pub use low::Low; fn helper() {}",
    "low.rs": "pub struct Low;",
    "high/mod.rs": "mod inner; mod peer; use crate::low::Low; pub use inner::High;",
    "high/inner/mod.rs": "mod deep; pub struct High;",
    "high/inner/deep.rs": "",
    "high/peer.rs": "use super::inner::High;",
}


def problems(additions: dict[str, str], order: str = "low high") -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name in SOUND | additions:
            file = Path(folder, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(SOUND.get(name, "") + "\n" + additions.get(name, ""))
        found = layers.problems(Path(folder), order.split())
        return [problem.replace(f"{folder}/", "").replace(folder, "src") for problem in found]


class Layers(unittest.TestCase):
    def test_comments_strings_and_tests_are_no_imports(self) -> None:
        for code in [
            "// crate::high::High\n/* crate::Low */",
            'const A: char = \'"\'; const B: &str = "\\" crate::high::High";',
            'const A: &str = r#"" crate::high::High"#;',
            "#[cfg(test)] mod tests { use crate::High; fn f() { crate::high::f('{'); } }",
            "#[cfg(all(test, unix))] use crate::high::High;",
            "use ::high::High; use other::high::High;",
        ]:
            self.assertEqual(problems({"low.rs": code}), [], code)
        self.assertEqual(problems({"high/inner/deep.rs": "pub(in crate::high) fn f() {}"}), [])

    def test_every_way_to_use_a_higher_module_is_found(self) -> None:
        for code in [
            "use crate::high::High;",
            "use crate::{low::Low as L, high::{self as h}};",
            "use super::high::*;",
            "fn f<'a>(_: &'a u8) { crate::high::f::<'a>() }",
            "macro_rules! m { () => { $crate::high::f() } }",
            "mod nested { use super::super::high::High; }",
            "#[cfg(test)] mod tests {} use crate::high::High;",
            "#[cfg(not(test))] use crate::high::High;",
        ]:
            expected = "low.rs:2: `low` uses `high`, which is listed after it"
            self.assertIn(expected, problems({"low.rs": code}), code)

    def test_files_reached_by_path_or_include_are_read(self) -> None:
        for code in ['#[cfg_attr(unix, path = "x.rs")] mod system;', 'include!("x.rs");']:
            found = problems({"low.rs": code, "x.rs": "use crate::high::High;"})
            self.assertIn("x.rs:2: `low` uses `high`, which is listed after it", found, code)

    def test_imports_through_the_root_are_found(self) -> None:
        for code in ["use crate::Low;", "use crate::*;", "fn f() { super::super::helper() }"]:
            [found] = problems({"high/peer.rs": code})
            self.assertRegex(found, "^high/peer.rs:2: .* not from the crate root")

    def test_a_cycle_is_found_only_across_folders(self) -> None:
        self.assertEqual(problems({"high/inner/deep.rs": "use super::High;"}), [])
        found = problems(
            {
                "high/inner/mod.rs": "fn f() { deep::f() }",
                "high/inner/deep.rs": "use super::super::peer::f;",
            }
        )
        cycle = "high/inner/deep.rs -> high/peer.rs -> high/inner/mod.rs -> high/inner/deep.rs"
        self.assertEqual(found, [f"import cycle across folders: {cycle}"])

    def test_printing_may_not_measure(self) -> None:
        modules = {"lib.rs": "mod gpu {} mod render { use crate::gpu::call; }"}
        [found] = problems(modules, "low high gpu render")
        self.assertIn("`render` uses `gpu`", found)

    def test_the_page_must_name_exactly_the_modules(self) -> None:
        self.assertEqual(
            problems({}, "low gone"),
            [
                "src: `high` is missing from the Layout block",
                "src: the Layout block lists `gone`, which is no module",
            ],
        )

    def test_the_layout_block_is_read_in_order(self) -> None:
        page = "## Layout\n```text\na/src/  one, two\n  x, y/  z\n     more\n  w/\nb/\n  v\n```"
        self.assertEqual(layers.read_layout(page), {"a": ["x", "y", "w"], "b/": ["v"]})


if __name__ == "__main__":
    unittest.main()
