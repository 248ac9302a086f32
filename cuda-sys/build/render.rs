//! Writes [`Declarations`] as Rust source, for the macros in `src/macros.rs`.

use crate::model::{Constant, Declarations, Definition, Signature, Type};
use std::fmt::{self, Display, Formatter};

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Type::Named(name) => f.write_str(name),
            Type::Pointer { mutable: true, to } => write!(f, "*mut {to}"),
            Type::Pointer { mutable: false, to } => write!(f, "*const {to}"),
            Type::Array(element, length) => write!(f, "[{element}; {length}]"),
            Type::Callback(signature) => write!(f, "Option<unsafe extern \"C\" fn{signature}>"),
        }
    }
}

impl Display for Signature {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let parameters = self
            .parameters
            .iter()
            .map(|(name, ty)| format!("{name}: {ty}"));
        write!(f, "({})", parameters.collect::<Vec<_>>().join(", "))?;
        match &self.result {
            Some(result) => write!(f, " -> {result}"),
            None => f.write_str(" -> ()"),
        }
    }
}

pub fn constants(all: &Declarations) -> String {
    all.constants
        .iter()
        .map(|(name, Constant { ty, value })| format!("pub const {name}: {ty} = {value};\n"))
        .collect()
}

/// The type `name`, which `all` defines.
pub fn definition(all: &Declarations, name: &str) -> String {
    match &all.types[name] {
        // An enum becomes a newtype, whose constructor cannot be called through a type alias. So
        // another name for one is a re-export.
        Definition::Alias(target) if matches!(all.resolve(name), Some(Definition::Enum(_))) => {
            format!("pub use self::{target} as {name};\n")
        }
        Definition::Alias(target) => format!("pub type {name} = {target};\n"),
        Definition::Opaque => format!("opaque!({name});\n"),
        Definition::Enum(variants) => {
            let body = lines(
                variants
                    .iter()
                    .map(|(name, value)| format!("{name} = {value}")),
            );
            let kind = match name {
                "cudaError_enum" | "cudaError" => "status",
                _ => "enumeration",
            };
            format!("{kind}! {{ {name}:\n{body}}}\n")
        }
        Definition::Record {
            union,
            align,
            fields,
        } => {
            let body = lines(fields.iter().map(|(name, ty)| format!("pub {name}: {ty}")));
            let keyword = if *union { "union" } else { "struct" };
            let align = align.map_or(String::new(), |bytes| format!(", align({bytes})"));
            format!("#[repr(C{align})]\npub {keyword} {name} {{\n{body}}}\nrecord!({name});\n")
        }
    }
}

fn lines(items: impl Iterator<Item = String>) -> String {
    items.map(|item| format!("    {item},\n")).collect()
}
