//! Takes the Rust snippets of a page's "candle" section, for `src/bin/snippet.rs`. The page is
//! docs/interop.md, unless `PINMEM_CANDLE_PAGE` names another.

use std::{env, fs, path::Path};

fn main() {
    let page = env::var("PINMEM_CANDLE_PAGE").unwrap_or("../../docs/interop.md".into());
    println!("cargo::rerun-if-env-changed=PINMEM_CANDLE_PAGE");
    println!("cargo::rerun-if-changed={page}");

    let text = fs::read_to_string(&page).unwrap_or_else(|error| panic!("{page}: {error}"));
    let after_heading = text.lines().skip_while(|line| *line != "## candle").skip(1);
    let mut section = after_heading.take_while(|line| !line.starts_with("## "));
    let mut code = Vec::new();
    while section.any(|line| line.starts_with("```rust")) {
        code.extend(section.by_ref().take_while(|line| *line != "```"));
    }
    assert!(!code.is_empty(), "{page} has no Rust under \"## candle\"");

    let out = Path::new(&env::var_os("OUT_DIR").unwrap()).join("snippet.rs");
    fs::write(out, format!("{{\n{}\n}}\n", code.join("\n"))).unwrap();
}
