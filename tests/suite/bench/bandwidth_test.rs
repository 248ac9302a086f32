//! What scripts written for NVIDIA's `bandwidthTest` look for.

use std::{fs, process::Command};

use super::{json, list, run};
use crate::support::{cli, simulated_cli};

const RANGE: &str = "bandwidth-test --mode=range --start=5000 --end=16000 --increment=5000";

/// The third line from the end, since the sample closes with an empty line and a note.
#[track_caller]
fn result_line(text: &str) -> &str {
    let last: Vec<_> = text.lines().rev().take(3).collect();
    assert!(
        last[0].starts_with("NOTE: ") && last[1].is_empty(),
        "{text}"
    );
    last[2]
}

#[test]
fn quick_mode_has_three_tables_and_passes() {
    let (text, _) = run(&mut cli(), "bandwidth-test", 0);
    let lines: Vec<_> = text.lines().collect();
    for way in ["Host to Device", "Device to Host", "Device to Device"] {
        let title = format!(" {way} Bandwidth, 1 Device(s)");
        let at = lines.iter().position(|line| *line == title).expect(&text);
        assert_eq!(lines[at + 1], " PINNED Memory Transfers");
        let rate = lines[at + 3]
            .strip_prefix("   32000000\t\t\t")
            .expect(&text);
        assert!(rate.parse::<f64>().unwrap().is_finite());
    }
    assert_eq!(result_line(&text), "Result = PASS");
}

#[test]
fn csv_names_the_direction_and_the_memory() {
    for (options, names) in [
        ("--csv", "H2D-Pinned D2H-Pinned D2D"),
        ("--csv --dtoh --memory=pageable", "D2H-Paged"),
        ("--csv --htod --wc --cputiming", "H2D-Pinned-WriteCombined"),
        ("-csv -dtoh -memory=pinned -device=0", "D2H-Pinned"),
        ("--format=csv --dtod --device=0", "D2D"),
    ] {
        let (text, _) = run(&mut cli(), &format!("{RANGE} {options}"), 0);
        let records = text
            .lines()
            .filter_map(|line| line.strip_prefix("bandwidthTest-"));
        let found = records.map(|record| {
            let fields: Vec<_> = record.split(", ").collect();
            assert_eq!(fields[4], "NumDevsUsed = 1");
            format!("{} {}", fields[0], fields[3])
        });
        let sizes = |name| [5000, 10000, 15000].map(|size| format!("{name} Size = {size} bytes"));
        let expected: Vec<_> = names.split(' ').flat_map(sizes).collect();
        assert_eq!(found.collect::<Vec<_>>(), expected);
        assert_eq!(result_line(&text), "Result = PASS");
    }
}

#[test]
fn all_devices_are_measured() {
    let args = format!("{RANGE} --htod --device=all");
    let (text, _) = run(&mut simulated_cli("gpus=2"), &args, 0);
    assert!(
        text.contains(" Device 1: ") && text.contains("Bandwidth, 2 Device(s)"),
        "{text}"
    );
    let report = json(simulated_cli("gpus=2"), &args, 0);
    assert!(report["passed"] == true && list(&report, "results").len() == 6);
}

#[test]
fn a_broken_machine_never_passes() {
    for (settings, option, code) in [
        ("corrupt=1", "--htod", 1),
        ("corrupt=1", "--dtoh", 1),
        ("fail=cuMemcpyDtoDAsync:1", "--dtod", 1),
        ("gpus=2,busy-gpu=1", "--device=all", 1),
        ("init=100", "--csv", 3),
        ("", "--device=7", 3),
    ] {
        let (text, error) = run(
            &mut simulated_cli(settings),
            &format!("{RANGE} {option}"),
            code,
        );
        assert!(
            result_line(&text) == "Result = FAIL" && !text.contains("PASS"),
            "{text}"
        );
        assert!(error.starts_with("error:"), "{error}");
    }
}

#[test]
fn a_bad_range_is_bad_usage() {
    for (options, message) in [
        ("--start=1 --end=2", "needs --start, --end and --increment"),
        ("--start=2 --end=1 --increment=1", "greater than --end"),
        ("--start=1 --end=2 --increment=0", "at least 1 byte"),
        ("--start=1 --end=1G --increment=1", "raise --increment"),
        ("--start=1T --end=1T --increment=1", "does not fit"),
    ] {
        let args = format!("bandwidth-test --mode=range {options}");
        let (out, error) = run(&mut simulated_cli(""), &args, 2);
        assert!(out.is_empty() && error.contains(message), "{error}");
    }
}

#[test]
fn options_are_taken_in_every_spelling_of_the_sample() {
    for options in [
        "--htod memory=pageable --csv",
        "HTOD Memory=pageable CSV",
        "-HtoD ---MEMORY=Pageable --csv=1 Device=0",
        "htod --htod --memory=pinned memory=pageable --format csv",
    ] {
        let arguments =
            format!("bandwidth-test mode=range START=1000 -End=1000 increment=1 {options}");
        let (text, _) = run(&mut simulated_cli(""), &arguments, 0);
        let records: Vec<_> = text.lines().filter(|l| l.contains("Size = ")).collect();
        assert!(
            records.len() == 1 && records[0].contains("H2D-Paged"),
            "{text}"
        );
    }
    run(&mut simulated_cli(""), "bandwidth-test htodd", 2);
}

#[test]
fn a_link_or_a_copy_named_as_the_sample_runs_the_test() {
    for (tool, option) in [("ln", "-s"), ("cp", "--")] {
        let folder = tempfile::tempdir().unwrap();
        let (original, sample) = (simulated_cli(""), folder.path().join("bandwidthTest"));
        let program = fs::canonicalize(original.get_program()).unwrap();
        // A copy made here could be inherited, still open for writing, by another test's child.
        let made = Command::new(tool)
            .arg(option)
            .args([&program, &sample])
            .status();
        assert!(made.unwrap().success());
        let mut command = Command::new(&sample);
        command.envs(
            original
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        let arguments = "--htod mode=range start=1000 end=1000 increment=1 --csv";
        let (text, _) = run(command.env_remove("CUDA_VISIBLE_DEVICES"), arguments, 0);
        assert!(text.contains("bandwidthTest-H2D-Pinned, "), "{text}");
    }
}

#[test]
fn shmoo_on_all_devices_has_as_many_lines_as_the_sample() {
    let arguments = "bandwidth-test --htod mode=shmoo memory=pinned --csv device=all";
    let (text, _) = run(&mut simulated_cli(""), arguments, 0);
    let lines: Vec<_> = text.lines().collect();
    assert!(lines[2].starts_with("!!!!!Cumulative Bandwidth"), "{text}");
    assert_eq!(lines[7..10], [" Shmoo Mode", "", &".".repeat(81)]);
    assert_eq!((lines.len(), result_line(&text)), (94, "Result = PASS"));
}

#[test]
fn the_older_form_has_mebibytes_and_binary_sizes() {
    let (text, _) = run(
        &mut simulated_cli(""),
        "bandwidth-test --htod --units=MB/s",
        0,
    );
    assert!(
        text.contains("Bandwidth(MB/s)\n   33554432\t\t\t"),
        "{text}"
    );

    let mut command = simulated_cli("");
    command.env("PINMEM_BANDWIDTH_UNITS", "mb/s");
    let (text, _) = run(&mut command, &format!("{RANGE} --htod --csv"), 0);
    assert_eq!(text.matches(" MB/s, Time = ").count(), 3, "{text}");
}

#[test]
fn a_gpu_that_refuses_registration_passes() {
    let mut command = simulated_cli("fail=cuMemHostRegister:801");
    let (text, _) = run(&mut command, "bandwidth-test", 0);
    assert_eq!(result_line(&text), "Result = PASS");
}
