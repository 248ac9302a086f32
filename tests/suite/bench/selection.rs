//! The results that are chosen by id, and those for small copies and asynchronous calls.

use super::{ids, json, list, result, run, small_gpu};
use crate::support::{cli, simulated_cli};

#[test]
fn every_result_can_be_had_alone() {
    let suites = "copy pin pool stage latency batch load";
    let all = json(
        small_gpu(1024, ""),
        &format!("bench {suites} --size 8K --skip pool/replace,pool/recent"),
        0,
    );
    let wanted: Vec<_> = ids(&all, "results").into_iter().collect();
    // Each id must be known to the filter, or it would be refused here.
    let args = format!(
        "bench --size 4K --only {} --skip copy,pin,pool,stage,batch,load",
        wanted.join(",")
    );
    assert_eq!(
        list(&json(small_gpu(1024, ""), &args, 0), "results").len(),
        7
    );

    for id in [
        "copy/d2h/raw",
        "copy/h2d/lent",
        "copy/cpu-read/pageable",
        "pin/release/register",
        "pool/overhead",
        "stage/gather/each",
        "batch/d2h/loop",
    ] {
        let report = json(
            small_gpu(64, ""),
            &format!("bench --size 4K --only {id}"),
            0,
        );
        assert_eq!(ids(&report, "results"), [id].into());
        assert!(list(&report, "skipped").is_empty(), "{report}");
    }
}

#[test]
fn what_is_left_out_is_never_run() {
    let command = || simulated_cli("crash=cuMemAllocManaged");
    let report = json(command(), "bench copy --size 4K --skip copy/*/managed", 0);
    let found = ids(&report, "results");
    assert!(found.contains("copy/both/pinned") && !found.iter().any(|id| id.contains("managed")));
    let report = json(
        command(),
        "bench --size 4K --only copy/*/pageable,stage/h2d/ --skip */*/pinned,copy/cpu-read,copy/cpu-write",
        0,
    );
    let expected =
        "copy/h2d/pageable copy/d2h/pageable copy/both/pageable stage/h2d stage/h2d/pageable";
    assert_eq!(ids(&report, "results"), expected.split(' ').collect());
}

#[test]
fn a_selection_of_nothing_is_refused() {
    for (args, message) in [
        ("bench --only copy/h2d/pin", "matches no result"),
        ("bench --skip managed", "matches no result"),
        ("bench --only=", "matches no result"),
        ("bench pin --only copy", "matches no result"),
        ("bench --skip *", "nothing to measure"),
        ("bench latency --size 1M", "at most 64 KiB"),
    ] {
        let (out, error) = run(&mut simulated_cli("hang=*"), args, 2);
        assert!(out.is_empty() && error.contains(message), "{args}: {error}");
    }
}

#[test]
fn every_asynchronous_call_is_measured_beside_raw_calls() {
    let report = json(cli(), "bench copy --size 5001", 0);
    for way in ["copy/h2d", "copy/d2h"] {
        for (style, raw) in [
            ("owned", "raw"),
            ("scoped", "raw"),
            ("awaited", "raw"),
            ("lent", "zero-copy"),
        ] {
            let (id, raw) = (format!("{way}/{style}"), format!("{way}/{raw}"));
            let mut ratios = list(&report, "ratios").iter();
            assert!(
                ratios.any(|r| r["id"] == *id && r["baseline"] == *raw),
                "{id}"
            );
        }
    }
    for style in ["owned", "scoped", "awaited"] {
        let args = format!("bench --size 4K --only copy/d2h/{style}");
        let report = json(simulated_cli("corrupt=1"), &args, 1);
        assert!(
            report["failures"][0]
                .as_str()
                .unwrap()
                .contains("data check")
        );
    }
}

#[test]
fn latency_is_a_time_from_4_bytes_to_4_kib() {
    let report = json(cli(), "bench latency", 0);
    for id in
        "h2d/pageable h2d/pinned h2d/mapped d2h/pageable d2h/pinned d2h/mapped kernel".split(' ')
    {
        let results = list(&report, "results").iter();
        let series = results.filter(|r| r["id"] == *format!("latency/{id}") && r["unit"] == "us");
        let sizes: Vec<_> = series.map(|r| r["bytes"].as_u64().unwrap()).collect();
        assert_eq!(sizes, [4, 64, 512, 4096], "{id}");
    }
    // A call that sleeps for 2 ms cannot take less, which fixes the unit.
    let command = simulated_cli("mapping=0,delay=cuMemcpyHtoDAsync:2");
    let report = json(command, "bench latency --size 4", 0);
    assert!(result(&report, "latency/h2d/pinned")["median"].as_f64() >= Some(2000.0));
    let skipped = ["latency/d2h/mapped", "latency/h2d/mapped", "latency/kernel"];
    assert_eq!(ids(&report, "skipped"), skipped.into());
}
