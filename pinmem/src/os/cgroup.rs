//! What the files of a memory cgroup mean, in version 1 or 2. Every function here takes text and
//! reads no file.

use std::path::{Path, PathBuf};

/// What the machine, or one cgroup, lets this process have. All figures are in bytes.
#[derive(Debug, PartialEq)]
pub(crate) struct Budget {
    pub limit: u64,
    /// What is left of the limit, once everything that can be reclaimed has been.
    pub available: u64,
    /// The page cache among what can be reclaimed.
    pub page_cache: u64,
}

/// The last number on the line whose first word is `name`.
pub(crate) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.rev().find_map(|word| word.parse().ok()))?
    })
}

/// The folders of the process's memory cgroup and of its visible ancestors, relative to the root,
/// from the text of `/proc/self/cgroup` and of `/proc/self/mountinfo`.
pub(crate) fn folders(memberships: &str, mounts: &str) -> Vec<PathBuf> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let membership = |v2: bool| {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            ((v2 && controllers.is_empty()) || (!v2 && has_memory(controllers))).then_some(path)
        })
    };
    let folders = |mount: &str| {
        let (place, source) = mount.split_once(" - ")?;
        let path = match source.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => membership(true)?,
            ["cgroup", _, options] if has_memory(options) => membership(false)?,
            _ => return None,
        };
        let mut place = place.split(' ').skip(3).map(unescape);
        let (subtree, mount_point) = (place.next()?, place.next()?);
        let top = PathBuf::from(mount_point.trim_start_matches('/'));
        let below = Path::new(path).strip_prefix(subtree).ok()?;
        // A cgroup outside the process's cgroup namespace is shown as `/../name`. It is not under a
        // mount of that namespace, so the limits there are someone else's.
        let inside = below.iter().all(|name| name != "..");
        inside.then(|| below.ancestors().map(move |dir| top.join(dir)))
    };
    mounts.lines().filter_map(folders).flatten().collect()
}

/// Undoes the octal escapes that `mountinfo` writes for a space and for a backslash. The second is
/// common, because systemd writes a dash in a unit's name as `\x2d`.
fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\134", "\\")
}

/// A cgroup's budget, if it has a limit. `text` gives the contents of one of its files by name, and
/// nothing for a file that is missing.
pub(crate) fn budget(text: impl Fn(&str) -> String) -> Option<Budget> {
    /// Version 1 writes "no limit" as a number near `i64::MAX`.
    const UNLIMITED: u64 = 1 << 62;
    let number = |name| text(name).trim().parse::<u64>().ok();
    // Above `memory.high` the kernel stalls a process until it has given memory back. Pinned memory
    // cannot be given back, so for us that is a limit too.
    let v2 = ["memory.max", "memory.high"]
        .into_iter()
        .filter_map(number)
        .min();
    let own = v2.or_else(|| number("memory.limit_in_bytes"))?;
    let stat = text("memory.stat");
    // In version 1 this shows the limit of ancestors that a container cannot see.
    let limit = own.min(field(&stat, "hierarchical_memory_limit").unwrap_or(u64::MAX));
    let stat = |name| field(&stat, name).unwrap_or(0);
    let (usage, active, inactive) = match v2 {
        Some(_) => ("memory.current", "active_file", "inactive_file"),
        None => (
            "memory.usage_in_bytes",
            "total_active_file",
            "total_inactive_file",
        ),
    };
    let page_cache = stat(active).saturating_add(stat(inactive));
    let reclaimable = page_cache.saturating_add(stat("slab_reclaimable"));
    let used = number(usage).unwrap_or(0).saturating_sub(reclaimable);
    (limit < UNLIMITED).then(|| Budget {
        limit,
        available: limit.saturating_sub(used),
        page_cache,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_outside_the_mount_has_no_folder() {
        let mount = |subtree| format!("1 0 0:1 {subtree} /cgroup rw - cgroup2 cgroup2 rw");
        assert_eq!(folders("0::/../other", &mount("/")), [] as [PathBuf; 0]);
        let seen_from_above = ["cgroup/other", "cgroup"].map(PathBuf::from);
        assert_eq!(folders("0::/../other", &mount("/..")), seen_from_above);
    }

    #[test]
    fn damaged_files_lead_to_no_other_folder_and_no_room_above_the_limit() {
        const MOUNT: &str = "1 0 0:1 / /cgroup rw - cgroup2 cgroup2 rw";
        let rng = std::cell::RefCell::new(fastrand::Rng::with_seed(5));
        let damage = |text: &str| -> String {
            let keep = |_: &char| rng.borrow_mut().u8(..8) > 0;
            text.chars().filter(keep).collect()
        };
        let file = |name: &str| match name {
            "memory.stat" => damage(&format!("active_file {0}\ninactive_file {0}", u64::MAX)),
            _ => damage("18446744073709551615\n"),
        };
        let mut budgets = 0;
        for _ in 0..2000 {
            for folder in folders(&damage("0::/a/.é./b"), MOUNT) {
                assert!(folder.starts_with("cgroup") && folder.iter().all(|name| name != ".."));
            }
            if let Some(budget) = budget(file) {
                assert!(budget.available <= budget.limit);
                budgets += 1;
            }
        }
        assert!(budgets > 1000);
    }
}
