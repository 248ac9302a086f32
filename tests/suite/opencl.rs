//! `pinmem-cli compare --opencl`. The ignored tests need an OpenCL implementation, such as PoCL.

use std::process::Command;

use serde_json::Value;

use crate::cli::expect;
use crate::support::{cli, simulated_cli};

const CUDA: &str = "cuda/pageable cuda/cuMemHostAlloc cuda/pinmem";
const OPENCL: &str = "opencl/pageable opencl/alloc-host-ptr/map opencl/alloc-host-ptr/copy \
                      opencl/use-host-ptr/map opencl/use-host-ptr/copy";

#[track_caller]
fn run(mut command: Command, args: &str, code: i32) -> (String, String) {
    command.args(["compare", "--opencl", "--size=1000001"]);
    expect(command.args(args.split_whitespace()), code)
}

#[track_caller]
fn json(command: Command, args: &str, code: i32) -> Value {
    serde_json::from_str(&run(command, &format!("--json {args}"), code).0).unwrap()
}

/// The ids with this status on the first device of each API.
fn ids(report: &Value, status: &str) -> String {
    let rows = report["results"].as_array().unwrap().iter();
    let rows = rows.filter(|row| row["status"] == status && row["device"] == 0);
    Vec::from_iter(rows.map(|row| row["id"].as_str().unwrap())).join(" ")
}

fn without_opencl(settings: &str) -> Command {
    let mut command = simulated_cli(settings);
    command
        .env("OCL_ICD_VENDORS", "/no/such/folder")
        .env_remove("OCL_ICD_FILENAMES");
    command
}

#[test]
fn without_opencl_cuda_is_shown_alone() {
    let report = json(without_opencl("gpus=2"), "", 0);
    assert_eq!(ids(&report, "measured"), CUDA);
    assert_eq!(report["unavailable"][0]["api"], "opencl");
    let rows = report["results"].as_array().unwrap();
    assert!(rows.len() == 6 && rows[0]["pin_ms"].is_null());
    for field in ["h2d_gb_per_s", "d2h_gb_per_s", "pin_ms"] {
        assert!(rows[2][field].as_f64() > Some(0.0), "{field}");
    }
    assert!(rows[2]["device_memory_bytes"].is_u64());

    let (text, _) = run(without_opencl("gpus=2"), "--device 1", 0);
    assert!(
        text.contains("CUDA GPU 1") && !text.contains("GPU 0") && text.contains("No OpenCL: "),
        "{text}"
    );
    assert!(!text.contains("`map`"), "{text}");
    let (csv, _) = run(without_opencl(""), "--format csv", 0);
    assert!(csv.contains("\ncuda/pinmem,0,1000001,measured,"), "{csv}");
}

#[test]
fn with_neither_api_there_is_no_usable_gpu() {
    let (out, error) = run(without_opencl("init=100"), "", 3);
    assert!(
        out.is_empty() && error.contains("CUDA: ") && error.contains("OpenCL: "),
        "{error}"
    );
    for args in ["compare --size 1M", "compare --opencl --size 1T"] {
        expect(simulated_cli("hang=*").args(args.split(' ')), 2);
    }
}

#[test]
fn a_case_that_crashes_or_delivers_wrong_bytes_fails_alone() {
    let report = json(without_opencl("crash=cuMemHostAlloc"), "", 1);
    assert_eq!(ids(&report, "measured"), "cuda/pageable");
    let report = json(without_opencl("corrupt=1"), "", 1);
    assert_eq!(ids(&report, "failed"), CUDA);
}

#[test]
#[ignore = "needs an OpenCL implementation"]
fn both_apis_are_measured_side_by_side() {
    let report = json(cli(), "", 0);
    assert_eq!(
        ids(&report, "measured"),
        format!("{CUDA} {OPENCL} opencl/pinmem")
    );
    let (text, _) = run(cli(), "", 0);
    assert!(
        text.contains("Through OpenCL, memory that pinmem pinned"),
        "{text}"
    );
    assert!(
        text.lines().all(|line| line.chars().count() <= 80),
        "{text}"
    );
}

#[test]
#[ignore = "needs an OpenCL implementation"]
fn without_cuda_opencl_is_shown_alone() {
    let report = json(simulated_cli("init=100"), "", 0);
    assert_eq!(ids(&report, "measured"), OPENCL);
    assert_eq!(ids(&report, "skipped"), "opencl/pinmem");
    assert_eq!(report["unavailable"][0]["api"], "cuda");
    assert!(report["results"][1]["device_memory_bytes"].is_null());
}
