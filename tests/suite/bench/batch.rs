//! `bench batch`. The simulator interprets the kernel, so a GPU with little memory keeps it small.

use super::{ids, json, list, result, run, small_gpu};
use crate::support::cli;

#[test]
fn pieces_and_rows_come_with_a_ratio_to_each_baseline() {
    let report = json(cli(), "bench batch --size 1000001 --max-pinned 32M", 0);
    let pairs = list(&report, "ratios").iter();
    let pairs: Vec<_> = pairs
        .map(|r| format!("{} {}", r["id"], r["baseline"]).replace('"', ""))
        .collect();
    for way in ["batch/h2d", "batch/d2h"] {
        for (ours, theirs) in [
            ("", "/driver"),
            ("", "/loop"),
            ("", "/contiguous"),
            ("/rows", "/rows/driver"),
        ] {
            assert!(
                pairs.contains(&format!("{way}{ours} {way}{theirs}")),
                "{pairs:?}"
            );
        }
    }
    assert_eq!(list(&report, "results").len(), 12);
    for found in list(&report, "results") {
        assert!(
            found["unit"] == "GB/s" && found["bytes"] == 1_000_001,
            "{found}"
        );
        assert!(list(found, "samples").len() >= 3, "{found}");
    }
}

#[test]
fn a_sweep_of_pieces_fits_the_gpu_and_keeps_to_cudas_rules() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = small_gpu(256, "host-pointer=0,log=log");
    let (text, _) = run(command.current_dir(&folder), "bench batch", 0);
    for part in [
        "Scattered downloads",
        "512 B",
        "16 KiB",
        "Strided uploads",
        "2 KiB",
        "batch call",
    ] {
        assert!(text.contains(part), "{part} in {text}");
    }
    assert!(
        text.lines().all(|line| line.chars().count() <= 80),
        "{text}"
    );
    assert_eq!(
        std::fs::read_to_string(folder.path().join("log")).unwrap_or_default(),
        ""
    );
}

#[test]
fn the_drivers_batch_call_is_skipped_where_it_cannot_run() {
    for (settings, why) in [("driver=12.4", "12.8"), ("uva=0", "unified addressing")] {
        let command = small_gpu(512, settings);
        let report = json(command, "bench batch --size 333", 0);
        assert_eq!(
            ids(&report, "skipped"),
            ["batch/d2h/driver", "batch/h2d/driver"].into()
        );
        assert!(
            report["skipped"][0]["reason"]
                .as_str()
                .unwrap()
                .contains(why)
        );
        result(&report, "batch/d2h/loop");
    }
}

#[test]
fn wrong_bytes_and_failed_calls_give_no_figure() {
    for (settings, cause) in [
        ("corrupt=1", "batch/h2d: the data check failed"),
        ("fail=cuMemcpyBatchAsync:1", "cuMemcpyBatchAsync"),
    ] {
        let report = json(small_gpu(512, settings), "bench batch --size 512", 1);
        let failure = report["failures"][0].as_str().unwrap();
        assert!(failure.contains(cause), "{failure}");
        assert!(list(&report, "results").is_empty());
    }
}
