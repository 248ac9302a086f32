//! The oracle: a program sees the same under `run` as without it.

use std::process::Command;
use std::thread;

use serde_json::Value;

use super::client::{Client, Form, LARGE};
use super::random::Program;
use super::{Ran, run, run_and_list_misuse, simulated};
use crate::support::{assert_same, cli, output, pattern, subprocess};

#[test]
fn the_cases_of_compare_have_the_same_outcomes() {
    let outcomes = |json: &[u8]| {
        let report: Value = serde_json::from_slice(json).unwrap();
        let cases = report["cases"].as_array().unwrap().iter();
        Vec::from_iter(cases.map(|case| format!("{} {}", case["id"], case["outcomes"])))
    };
    let mut compare = cli();
    compare.args(["compare", "--json"]);
    let without = outcomes(&output(&mut compare).stdout);
    // Some of its cases release memory twice, on purpose.
    let (ran, _) = run_and_list_misuse(&[], &compare);
    let with = outcomes(ran.stdout.as_bytes());
    assert!(with.len() == without.len() && with.len() > 50);
    let differing: Vec<_> = without.iter().zip(&with).filter(|(a, b)| a != b).collect();
    assert!(differing.is_empty(), "{differing:#?}");
    assert!(ran.count("/tuned/calls") > 20, "{}", ran.report);
}

/// Runs a program both ways, and compares the lines that it marks as what it saw.
#[track_caller]
fn same_both_ways(mut program: Command) -> Ran {
    let seen = |text: &str| {
        Vec::from_iter(
            text.lines()
                .filter_map(|line| Some(line.split_once("saw ")?.1.to_owned())),
        )
    };
    let alone = output(&mut program);
    assert!(
        alone.status.success(),
        "{}",
        String::from_utf8_lossy(&alone.stderr)
    );
    let ran = run(&[], &program);
    let (without, with) = (
        seen(&String::from_utf8_lossy(&alone.stdout)),
        seen(&ran.stdout),
    );
    let differing: Vec<_> = without
        .iter()
        .zip(&with)
        .filter(|(a, b)| a != b)
        .take(8)
        .collect();
    assert!(
        differing.is_empty(),
        "without and with `run`: {differing:#?}"
    );
    assert!(with.len() == without.len() && !with.is_empty());
    ran
}

#[test]
fn random_programs_see_the_same() {
    if !super::stages_downloads() {
        return;
    }
    let Some(program) = subprocess() else {
        return (0..4).for_each(|seed| Program::new(seed).run(60));
    };
    let ran = same_both_ways(program);
    for taken_over in [
        "/tuned/calls",
        "/upload/staged/calls",
        "/download/staged/calls",
    ] {
        assert!(ran.count(taken_over) > 5, "{}", ran.report);
    }
}

#[test]
fn random_programs_see_the_same_on_other_machines() {
    if subprocess().is_none() {
        return Program::new(7).run(40);
    }
    for (settings, tunes, stages) in [
        ("gpus=2", true, true),
        ("driver=11.8", true, true),
        ("host-pointer=0", false, true),
        ("register=0", false, true),
        ("uva=0", false, true),
        ("green=1", false, false),
        ("attribute=100:1", false, false),
    ] {
        let ran = same_both_ways(simulated(subprocess().unwrap(), settings));
        let did = ["/tuned/calls", "/staged_bytes"].map(|pointer| ran.count(pointer) > 0);
        assert_eq!(did, [tunes, stages], "on {settings}");
    }
}

#[test]
fn a_forked_child_reads_and_writes_an_allocation_and_keeps_its_signal_handlers() {
    if let Some(program) = subprocess() {
        let ran = same_both_ways(program);
        return assert_eq!(
            ["/tuned/bytes", "/staged_bytes"].map(|it| ran.count(it)),
            [LARGE; 2]
        );
    }
    let (client, [before, after]) = (Client::start(), [1, 2].map(|seed| pattern(LARGE, seed)));
    let dataset = client.pinned(LARGE, 0);
    dataset.copy_from_slice(&before);
    let handler = || {
        // SAFETY: zeros are a valid `sigaction`, and the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    assert_eq!(client.upload(Form::default(), 0, &before), 0);
    let (ours, mut status) = (handler(), 0);
    // SAFETY: the child makes no call that could wait for a lock, and ends without exit handlers.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let is_right = *dataset == *before && handler() == ours;
            dataset.copy_from_slice(&after);
            let freed = client.cu.cuMemFreeHost(dataset.as_mut_ptr().cast());
            libc::_exit(if is_right {
                freed.map_or(98, |it| it.0 as i32)
            } else {
                99
            });
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(
        status,
        3 << 8,
        "the child's free finds CUDA not initialised"
    );
    assert_same(dataset, &after);
    println!("saw its child's data");
}

#[test]
fn threads_copy_at_once_and_none_of_ours_takes_their_signals() {
    if let Some(program) = subprocess() {
        return assert!(same_both_ways(program).count("/staged_bytes") >= 4 * LARGE);
    }
    Client::start();
    thread::scope(|threads| {
        for seed in 0..6 {
            threads.spawn(move || {
                let (client, data) = (Client::start(), pattern(LARGE, seed));
                let form = Form {
                    is_per_thread: true,
                    ..Form::default()
                };
                let mut back = vec![0; LARGE];
                assert_eq!(
                    [
                        client.upload(form, 0, &data),
                        client.download(form, 0, &mut back)
                    ],
                    [0, 0]
                );
                assert_same(&back, &data);
            });
        }
    });
    for status in super::client::threads_named("pinmem-stage") {
        let mask = status
            .lines()
            .find_map(|line| line.strip_prefix("SigBlk:\t"));
        let is_blocked =
            |signal: i32| u64::from_str_radix(mask.unwrap(), 16).unwrap() >> (signal - 1) & 1 == 1;
        assert!(is_blocked(libc::SIGTERM) && !is_blocked(libc::SIGSEGV));
    }
    println!("saw every thread's data");
}
