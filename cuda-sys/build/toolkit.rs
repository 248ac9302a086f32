//! The `bindgen` feature: bindings from the headers of the user's own toolkit.

use crate::parse::{self, Result};
use crate::render;
use std::path::PathBuf;
use std::{env, fs};

pub fn generate() -> Result<()> {
    let (wrapper, include) = (wrapper()?, include_folder()?);
    println!("cargo::rerun-if-changed={}", wrapper.display());
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    for (module, handle, headers) in [
        ("driver", "Driver", parse::DRIVER_HEADERS),
        ("runtime", "Runtime", parse::RUNTIME_HEADERS),
    ] {
        for header in headers {
            println!("cargo::rerun-if-changed={}", include.join(header).display());
        }
        let all = parse::parse(&wrapper, &include, headers, &[])
            .map_err(|error| format!("reading the headers in {}: {error}", include.display()))?;
        let committed = fs::read_to_string(format!("src/generated/{module}.rs"))?;
        let mut source = render::constants(&all);
        for name in all.types.keys() {
            // Handles and status codes keep their types, and so pass between both sets of bindings.
            let shared = [
                format!("opaque!({name});"),
                format!("status! {{ {name}:"),
                format!("driver::{name};"),
            ];
            source += &match shared.iter().any(|line| committed.contains(line)) {
                true => format!("pub use crate::{module}::{name};\n"),
                false => render::definition(&all, name),
            };
        }
        source += &format!("functions! {{ super::{handle};\n");
        source.extend(
            all.functions
                .iter()
                .map(|(name, signature)| format!("fn {name}{signature};\n")),
        );
        fs::write(out.join(format!("{module}.rs")), source + "}\n")?;
    }
    Ok(())
}

/// In the repository `wrapper.h` is a link, which git on Windows may check out as the link's text.
/// In that case the text is followed here.
fn wrapper() -> Result<PathBuf> {
    let text = fs::read_to_string("wrapper.h")?;
    Ok(if text == "../wrapper.h" {
        text.into()
    } else {
        "wrapper.h".into()
    })
}

/// The folder of the toolkit's headers. Bindings from another toolkit than the one that the user
/// named would be a surprise, so a named toolkit is the only one tried.
fn include_folder() -> Result<PathBuf> {
    let variable = |name: &str| {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let toolkits = match variable("CUDA_PATH").or(variable("CUDA_HOME")) {
        Some(named) => vec![named],
        None => variable("CONDA_PREFIX")
            .into_iter()
            .chain(["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from))
            .collect(),
    };
    let places = [
        "include",
        "Library/include",
        "targets/x86_64-linux/include",
        "targets/sbsa-linux/include",
        "targets/aarch64-linux/include",
    ];
    let mut folders = toolkits
        .iter()
        .flat_map(|toolkit| places.map(|place| toolkit.join(place)));
    folders.find(|folder| folder.join("cuda.h").is_file()).ok_or_else(|| {
        format!("no include/cuda.h under {toolkits:?}. Set CUDA_PATH or CUDA_HOME to a CUDA toolkit.").into()
    })
}
