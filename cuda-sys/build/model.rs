//! The declarations of one API, as plain data that is the same on every 64-bit target.

use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    /// A primitive or a declared type.
    Named(String),
    Pointer {
        mutable: bool,
        to: Box<Type>,
    },
    Array(Box<Type>, usize),
    Callback(Box<Signature>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    pub parameters: Vec<(String, Type)>,
    pub result: Option<Type>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Definition {
    Alias(Type),
    Enum(Vec<(String, u32)>),
    Opaque,
    Record {
        union: bool,
        align: Option<usize>,
        fields: Vec<(String, Type)>,
    },
}

/// The type and the value of a constant, as Rust source.
#[derive(Clone, Debug, PartialEq)]
pub struct Constant {
    pub ty: String,
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Declarations {
    pub constants: BTreeMap<String, Constant>,
    pub types: BTreeMap<String, Definition>,
    pub functions: BTreeMap<String, Signature>,
}

impl Declarations {
    /// The definition behind `name`, through any typedefs that only rename it.
    pub fn resolve(&self, name: &str) -> Option<&Definition> {
        match self.types.get(name)? {
            Definition::Alias(Type::Named(target)) if self.types.contains_key(target) => {
                self.resolve(target)
            }
            definition => Some(definition),
        }
    }
}
