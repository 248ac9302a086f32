//! Merges one API's declarations from every release into a single set of bindings.

use crate::abi::{Agreement, Comparison, Growth};
use crate::model::{Declarations, Definition, Signature, Type};
use crate::parse::Result;
use std::collections::{BTreeMap, BTreeSet};

/// Functions that changed between major versions but are too useful to leave out. Each list has the
/// C name first, then the other names it has been exported under.
const PER_MAJOR: &[&[&str]] = &[
    &["cudaGetDeviceProperties", "cudaGetDeviceProperties_v2"],
    &["cudaPointerGetAttributes"],
];

pub struct Release {
    pub name: String,
    pub major: u32,
    /// What a program that includes the header sees.
    pub public: Declarations,
    /// The header as the library's own build sees it: every export under its exported name,
    /// those that macros hide from programs included.
    pub exports: Declarations,
}

pub struct Function {
    pub signature: Signature,
    /// The first and the last release that declare it.
    pub first_release: String,
    pub last_release: String,
}

/// The last change to a function's ABI.
#[derive(Debug)]
pub struct AbiChange {
    pub release: String,
    pub how: String,
}

pub struct PerMajor {
    pub name: &'static str,
    pub export: &'static str,
    pub major: u32,
    pub signature: Signature,
}

#[derive(Default)]
pub struct Merged {
    growth: Growth,
    /// Every type in its newest form, and every constant.
    pub newest: Declarations,
    /// The types of `newest` that the bindings offer.
    pub types: BTreeSet<String>,
    /// For a major version, a release of it and the types needed in the form they have there.
    pub major_types: BTreeMap<u32, (Declarations, BTreeSet<String>)>,
    pub functions: BTreeMap<String, Function>,
    pub per_major: Vec<PerMajor>,
    /// The functions for which no one signature suits every release.
    pub left_out: BTreeMap<String, AbiChange>,
}

/// `releases` come oldest first.
pub fn merge(releases: &[Release], growth: Growth) -> Result<Merged> {
    let mut merged = Merged {
        growth,
        newest: newest_forms(releases),
        ..Merged::default()
    };
    for name in offered_functions(releases) {
        let declaring: Vec<_> = releases
            .iter()
            .filter(|r| r.exports.functions.contains_key(&name))
            .collect();
        let (Some(first), Some(last)) = (declaring.first(), declaring.last()) else {
            continue;
        };
        if let Some(change) = last_change(&name, &declaring, growth) {
            merged.left_out.insert(name, change);
            continue;
        }
        let signature = merged.offer_types_of(last, &last.exports.functions[&name], false)?;
        merged.functions.insert(
            name,
            Function {
                signature,
                first_release: first.name.clone(),
                last_release: last.name.clone(),
            },
        );
    }
    for names in PER_MAJOR {
        for same_major in releases.chunk_by(|a, b| a.major == b.major) {
            let last = &same_major[same_major.len() - 1];
            let Some(export) = names
                .iter()
                .find(|name| last.public.functions.contains_key(**name))
            else {
                continue;
            };
            if let Some(AbiChange { release, how }) =
                last_change(export, &Vec::from_iter(same_major), growth)
            {
                return Err(format!(
                    "{export} changed within a major version, in {release}: {how}"
                )
                .into());
            }
            let signature = merged.offer_types_of(last, &last.exports.functions[*export], true)?;
            merged.per_major.push(PerMajor {
                name: names[0],
                export,
                major: last.major,
                signature,
            });
        }
    }
    // Programs also need types that no function mentions, such as flags. So each type is offered
    // whose layout is the same in every release.
    let names: BTreeSet<_> = releases
        .iter()
        .flat_map(|r| r.public.types.keys())
        .collect();
    for name in names.iter().copied().filter(|name| !is_anonymous(name)) {
        let mut declaring = releases
            .iter()
            .filter(|r| r.public.types.contains_key(name));
        if declaring.all(|release| merged.newest_fits(release, name).is_ok()) {
            merged.offer(name);
        }
    }
    while let Some(name) = names.iter().find(|name| merged.is_missing_alias(name)) {
        merged.offer(name);
    }
    Ok(merged)
}

/// Later releases win, except that an enum keeps the enumerators that they dropped.
fn newest_forms(releases: &[Release]) -> Declarations {
    let mut newest = Declarations::default();
    for release in releases.iter().rev() {
        for (name, constant) in &release.public.constants {
            newest
                .constants
                .entry(name.clone())
                .or_insert_with(|| constant.clone());
        }
        for (name, older) in release.public.types.iter().chain(&release.exports.types) {
            let kept = newest
                .types
                .entry(name.clone())
                .or_insert_with(|| older.clone());
            if let (Definition::Enum(kept), Definition::Enum(older)) = (kept, older) {
                for variant in older {
                    if kept.iter().all(|(name, _)| *name != variant.0) {
                        kept.push(variant.clone());
                    }
                }
            }
        }
    }
    newest
}

/// The exports that a program can reach from some release's header, with their forms for the
/// per-thread default stream. The 32-bit ABI that predates CUDA 3.2 is not among them.
fn offered_functions(releases: &[Release]) -> BTreeSet<String> {
    let public = releases
        .iter()
        .flat_map(|release| release.public.functions.keys());
    public
        .flat_map(|name| ["", "_ptds", "_ptsz"].map(|suffix| format!("{name}{suffix}")))
        .collect()
}

fn last_change(name: &str, declaring: &[&Release], growth: Growth) -> Option<AbiChange> {
    let last = &declaring.last()?.exports;
    declaring.windows(2).rev().find_map(|pair| {
        let older = &pair[0].exports;
        let agreement = Comparison::new(older, last, growth)
            .signatures(&older.functions[name], &last.functions[name]);
        Some(AbiChange {
            release: pair[1].name.clone(),
            how: agreement.err()?,
        })
    })
}

fn is_anonymous(name: &str) -> bool {
    name.contains("__bindgen_ty")
}

impl Merged {
    /// Whether the newest form of the type `name` is right for `release` too.
    fn newest_fits(&self, release: &Release, name: &str) -> Agreement {
        let ty = Type::Named(name.into());
        let actual = if release.exports.types.contains_key(name) {
            &release.exports
        } else {
            &release.public
        };
        Comparison::new(actual, &self.newest, self.growth).types(&ty, &ty)
    }

    fn is_missing_alias(&self, name: &str) -> bool {
        matches!(&self.newest.types[name], Definition::Alias(Type::Named(target))
            if self.types.contains(target) && !self.types.contains(name))
    }

    fn offer(&mut self, name: &str) {
        if let Some(mut definition) = self.newest.types.get(name).cloned()
            && self.types.insert(name.into())
        {
            for mentioned in definition_names(&mut definition) {
                self.offer(mentioned);
            }
        }
    }

    /// Offers the types that `signature` needs. Those that have changed since `release`, and with
    /// `own_structs` every struct, go into the module of its major version.
    fn offer_types_of(
        &mut self,
        release: &Release,
        signature: &Signature,
        own_structs: bool,
    ) -> Result<Signature> {
        let mut signature = signature.clone();
        for name in signature_names(&mut signature) {
            let is_struct = matches!(
                release.exports.resolve(name),
                Some(Definition::Record { .. })
            );
            if own_structs && is_struct || self.newest_fits(release, name).is_err() {
                self.offer_in_major(release, name)?;
                *name = format!("cuda{}::{name}", release.major);
            } else {
                self.offer(name);
            }
        }
        Ok(signature)
    }

    fn offer_in_major(&mut self, release: &Release, name: &str) -> Result<()> {
        let mut definition = release.exports.types[name].clone();
        let (all, names) = self.major_types.entry(release.major).or_default();
        if all
            .types
            .insert(name.into(), definition.clone())
            .is_some_and(|other| other != definition)
        {
            return Err(format!("{name} is needed in two forms for CUDA {}", release.major).into());
        }
        if names.insert(name.into()) {
            for mentioned in definition_names(&mut definition) {
                if is_anonymous(mentioned) || self.newest_fits(release, mentioned).is_err() {
                    self.offer_in_major(release, mentioned)?;
                } else {
                    self.offer(mentioned);
                }
            }
        }
        Ok(())
    }
}

fn type_names(ty: &mut Type) -> Vec<&mut String> {
    match ty {
        Type::Named(name) => vec![name],
        Type::Pointer { to: inner, .. } | Type::Array(inner, _) => type_names(inner),
        Type::Callback(signature) => signature_names(signature),
    }
}

fn signature_names(signature: &mut Signature) -> Vec<&mut String> {
    let parameters = signature.parameters.iter_mut().map(|(_, ty)| ty);
    parameters
        .chain(&mut signature.result)
        .flat_map(type_names)
        .collect()
}

fn definition_names(definition: &mut Definition) -> Vec<&mut String> {
    match definition {
        Definition::Alias(target) => type_names(target),
        Definition::Record { fields, .. } => fields
            .iter_mut()
            .flat_map(|(_, ty)| type_names(ty))
            .collect(),
        Definition::Enum(_) | Definition::Opaque => Vec::new(),
    }
}
