//! What limits or slows pinning on this host.
//!
//! The driver does not count pinned memory against `ulimit -l`, so that limit is never blamed.

use crate::report::probe::Severity::{Info, Warning};
use crate::report::probe::{Finding, Host};
use crate::size::format_size;

pub(super) fn diagnose(host: &Host) -> impl Iterator<Item = Finding> {
    [large_pins(host), huge_pages(host), cgroup(host), wsl(host)]
        .into_iter()
        .flatten()
}

/// Linux 6.11 began to allocate an array with an entry for each page of a long-term pin, which
/// fails above 2 GB. Commit 94efde1d1539 removed that after the last release candidate of 6.12.
fn large_pins(host: &Host) -> Option<Finding> {
    let kernel = host.kernel.as_ref()?;
    let mut numbers = kernel.split(|c: char| !c.is_ascii_digit());
    let is_6_11 = (numbers.next()?, numbers.next()?) == ("6", "11");
    let before_6_12 = kernel.starts_with("6.12.0-rc") || kernel.starts_with("6.12-rc");
    (is_6_11 || before_6_12).then(|| {
        Warning.finding(
            "kernel_large_pins",
            "on Linux 6.11, single pins over 2 GB are reported to fail and leak",
            format!("the kernel is {kernel}"),
            "Upgrade to Linux 6.12 or later, or keep each pinned buffer under 2 GB. Your \
             distribution's kernel may already have the fix, commit 94efde1d1539.",
        )
    })
}

fn huge_pages(host: &Host) -> Option<Finding> {
    let (evidence, fix) = match host.transparent_huge_pages.as_deref()? {
        "never" => (
            "transparent_hugepage/enabled is `never`",
            "Run `echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled`.",
        ),
        "disabled" => (
            "/proc/self/status has THP_enabled: 0",
            "Start the program from a parent that does not set PR_SET_THP_DISABLE.",
        ),
        _ => return None,
    };
    let cause = "transparent huge pages are off, which makes large buffers slower to pin";
    Some(Warning.finding("huge_pages_off", cause, evidence, fix))
}

fn cgroup(host: &Host) -> Option<Finding> {
    let (limit, total) = host.cgroup_limit_bytes.zip(host.memory_total_bytes)?;
    (limit < total).then(|| {
        Info.finding(
            "cgroup_limit",
            "a cgroup limit is below RAM, and pinning past it gets a process killed",
            format!(
                "the limit is {} of {}",
                format_size(limit),
                format_size(total)
            ),
            "Size pinned buffers by the limit, or raise it (`docker run --memory`).",
        )
    })
}

fn wsl(host: &Host) -> Option<Finding> {
    host.wsl.then(|| {
        Info.finding(
            "wsl_pin_cap",
            "WSL caps pinned memory well below RAM",
            format!(
                "kernel {} runs under WSL",
                host.kernel.as_deref().unwrap_or("unknown")
            ),
            "Pin little and stage large transfers through it, or use native Linux.",
        )
    })
}
