//! Decides whether a declaration from one release can stand for that of another.

use crate::model::{Declarations, Definition, Signature, Type};
use std::collections::BTreeSet;

/// Compares what a release declares (`actual`) with what the bindings would offer for it.
pub struct Comparison<'a> {
    actual: &'a Declarations,
    offered: &'a Declarations,
    growth: Growth,
    /// The pairs of pointees that are being compared. A struct can point to itself, so a pair that
    /// comes up again is taken to agree, or the comparison would never end.
    pointees_in_progress: BTreeSet<(String, String)>,
}

/// Whether a union may have become larger. An older library uses only the start of a union that it
/// is given a pointer to, so the newest, largest form suits it too.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Growth {
    #[default]
    None,
    Unions,
}

/// `Ok` if two declarations agree, or else how they differ.
pub type Agreement = Result<(), String>;

/// A scalar, pointer or array of scalars within a value.
struct Leaf<'a> {
    offset: usize,
    name: &'a str,
    ty: &'a Type,
}

impl<'a> Comparison<'a> {
    pub fn new(actual: &'a Declarations, offered: &'a Declarations, growth: Growth) -> Self {
        Self {
            actual,
            offered,
            growth,
            pointees_in_progress: BTreeSet::new(),
        }
    }

    pub fn signatures(&mut self, actual: &Signature, offered: &Signature) -> Agreement {
        if actual.parameters.len() != offered.parameters.len() {
            return Err("number of parameters".into());
        }
        for ((_, actual), (_, offered)) in actual.parameters.iter().zip(&offered.parameters) {
            self.types(actual, offered)?;
        }
        match (&actual.result, &offered.result) {
            (Some(actual), Some(offered)) => self.types(actual, offered),
            (None, None) => Ok(()),
            _ => Err("result".into()),
        }
    }

    /// Two structs agree if they have one size, and `offered` is aligned as strictly and has a
    /// field that agrees at the offset of each field that `actual` uses. Reserved fields are not
    /// compared, so a later release may put them to use.
    pub fn types(&mut self, actual: &Type, offered: &Type) -> Agreement {
        let difference = || match actual == offered {
            true => format!("layout of `{actual}`"),
            false => format!("`{actual}` became `{offered}`"),
        };
        let (left, right) = (
            without_aliases(self.actual, actual),
            without_aliases(self.offered, offered),
        );
        match (left, right) {
            (Type::Pointer { to: left, .. }, Type::Pointer { to: right, .. }) => {
                let pair = (left.to_string(), right.to_string());
                if !self.pointees_in_progress.insert(pair.clone()) {
                    return Ok(());
                }
                let agreement = self.types(left, right);
                self.pointees_in_progress.remove(&pair);
                return agreement;
            }
            (Type::Callback(left), Type::Callback(right)) => return self.signatures(left, right),
            (Type::Array(left, n), Type::Array(right, m)) if n <= m => {
                return self.types(left, right);
            }
            _ => {}
        }
        if fields(self.actual, left).is_none() || fields(self.offered, right).is_none() {
            let class = scalar_class(self.actual, left);
            let same = class.is_some() && class == scalar_class(self.offered, right);
            return if same { Ok(()) } else { Err(difference()) };
        }
        let ((size, align), (offered_size, offered_align)) =
            (layout(self.actual, left), layout(self.offered, right));
        let may_grow = self.growth == Growth::Unions && is_union(self.actual, left);
        if offered_size < size || offered_size > size && !may_grow || offered_align < align {
            return Err(difference());
        }
        let offered_leaves = leaves(self.offered, right, "", 0);
        for leaf in leaves(self.actual, left, "", 0) {
            let mut at_same_offset = offered_leaves
                .iter()
                .filter(|other| other.offset == leaf.offset);
            // A field that kept its name must keep its place too.
            let moved = offered_leaves.iter().any(|other| other.name == leaf.name)
                && at_same_offset.clone().all(|other| other.name != leaf.name)
                && !is_union(self.actual, left);
            if moved || !at_same_offset.any(|other| self.types(leaf.ty, other.ty).is_ok()) {
                return Err(format!("{}, field `{}`", difference(), leaf.name));
            }
        }
        Ok(())
    }
}

fn without_aliases<'a>(all: &'a Declarations, ty: &'a Type) -> &'a Type {
    match definition(all, ty) {
        Some(Definition::Alias(target)) => without_aliases(all, target),
        _ => ty,
    }
}

fn definition<'a>(all: &'a Declarations, ty: &Type) -> Option<&'a Definition> {
    match ty {
        Type::Named(name) => all.types.get(name),
        _ => None,
    }
}

fn is_union(all: &Declarations, ty: &Type) -> bool {
    matches!(
        definition(all, ty),
        Some(Definition::Record { union: true, .. })
    )
}

/// Equal for two types that a C ABI passes and stores alike on every target.
fn scalar_class<'a>(all: &Declarations, ty: &'a Type) -> Option<&'a str> {
    let Type::Named(name) = ty else { return None };
    Some(match (all.types.get(name), name.as_str()) {
        (Some(Definition::Opaque), _) | (_, "c_void") => "opaque",
        (Some(Definition::Enum(_)), _) | (_, "i32" | "u32") => "32 bits",
        (Some(_), _) => return None,
        (_, "i8" | "u8" | "c_char") => "8 bits",
        (_, "i16" | "u16") => "16 bits",
        (_, "i64" | "u64" | "usize" | "isize") => "64 bits",
        (_, "c_long" | "c_ulong") => "long",
        (_, other) => other,
    })
}

/// Size and alignment on 64-bit Linux.
fn layout(all: &Declarations, ty: &Type) -> (usize, usize) {
    let ty = without_aliases(all, ty);
    if let Type::Array(element, length) = ty {
        let (size, align) = layout(all, element);
        return (size * length, align);
    }
    if let (Some(fields), Some(Definition::Record { align, .. })) =
        (fields(all, ty), definition(all, ty))
    {
        let (mut end, mut align) = (0, align.unwrap_or(1));
        for field in fields {
            let (field_size, field_align) = layout(all, field.ty);
            end = end.max(field.offset + field_size);
            align = align.max(field_align);
        }
        return (end.next_multiple_of(align), align);
    }
    let size = match scalar_class(all, ty) {
        Some("8 bits" | "bool") => 1,
        Some("16 bits") => 2,
        Some("32 bits" | "f32") => 4,
        _ => 8,
    };
    (size, size)
}

fn fields<'a>(all: &'a Declarations, ty: &Type) -> Option<Vec<Leaf<'a>>> {
    let Definition::Record { union, fields, .. } = definition(all, ty)? else {
        return None;
    };
    let mut end = 0usize;
    let placed = fields.iter().map(|(name, ty)| {
        let (size, align) = layout(all, ty);
        let offset = if *union {
            0
        } else {
            end.next_multiple_of(align)
        };
        end = offset + size;
        Leaf { offset, name, ty }
    });
    Some(placed.collect())
}

/// The fields in use, with those of nested structs and unions in place of their parents.
fn leaves<'a>(all: &'a Declarations, ty: &'a Type, name: &'a str, offset: usize) -> Vec<Leaf<'a>> {
    let Some(fields) = fields(all, without_aliases(all, ty)) else {
        return vec![Leaf { offset, name, ty }];
    };
    let is_reserved = |name: &str| {
        let stem = name.trim_matches(|c: char| c == '_' || c.is_ascii_digit());
        [
            "reserved",
            "pad",
            "padding",
            "internal_padding",
            "unused",
            "oversize",
        ]
        .contains(&stem)
    };
    let used = fields.into_iter().filter(|field| !is_reserved(field.name));
    used.flat_map(|field| leaves(all, field.ty, field.name, offset + field.offset))
        .collect()
}
