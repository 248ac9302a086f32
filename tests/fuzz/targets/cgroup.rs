//! The files that give pinmem a cgroup's limit. Zero bytes separate their texts: `/proc/self/cgroup`,
//! `mountinfo`, and then those of `FILES`.
#![no_main]

#[path = "../../../pinmem/src/os/cgroup.rs"]
mod cgroup;

use std::path::Component;

const FILES: [&str; 6] = [
    "memory.stat",
    "memory.max",
    "memory.high",
    "memory.current",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
];

const MOUNTS: &str = "\
1 0 0:1 / /cgroup rw - cgroup2 cgroup2 rw
2 0 0:2 /pod /cgroup rw - cgroup cgroup rw,memory";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let texts: Vec<_> = text.split('\0').collect();
    let part = |index: usize| texts.get(index).copied().unwrap_or("");

    cgroup::folders(part(0), part(1));
    // Whatever the process's cgroup is called, no folder outside the mount says anything about it.
    for folder in cgroup::folders(part(0), MOUNTS) {
        let leaves = folder.components().any(|step| step == Component::ParentDir);
        assert!(folder.starts_with("cgroup") && !leaves, "{folder:?}");
    }

    let file = |name: &str| {
        let index = FILES.iter().position(|known| *known == name);
        index.map_or("", |index| part(2 + index)).to_owned()
    };
    if let Some(budget) = cgroup::budget(file) {
        assert!(budget.available <= budget.limit);
        let limits = ["memory.max", "memory.high"].map(|name| file(name).trim().parse::<u64>());
        assert!(limits.iter().flatten().all(|limit| budget.limit <= *limit));
    }
});
