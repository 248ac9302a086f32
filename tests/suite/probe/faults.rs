//! Drivers and GPUs that fail, crash or hang.

use serde_json::Value;

use super::{Server, assert_healthy, assert_only, ids, json};

fn passed(report: &Value) -> Vec<bool> {
    let devices = report["devices"].as_array().unwrap();
    devices
        .iter()
        .map(|device| device["tests"]["register"]["status"] == "passed")
        .collect()
}

#[test]
fn a_crashing_driver_is_a_finding() {
    for (call, step) in [
        ("cuDriverGetVersion", "loading the driver"),
        ("cuInit", "cuInit"),
    ] {
        let report = Server::new().probe(&format!("crash={call}"));
        assert_only(
            &report,
            "driver_crash",
            &format!("{step} crashed (signal"),
            "Reinstall",
        );
        assert_eq!(report["driver"]["status"], "unusable");
        assert_eq!(report["runtimes"][0]["version"], "13.0");
    }
}

#[test]
fn a_hanging_driver_is_a_finding_and_a_slow_one_is_not() {
    std::thread::scope(|scope| {
        scope.spawn(|| assert_healthy(&Server::new().probe("delay=cuInit:6000")));
        let report = Server::new().probe("hang=cuInit");
        assert_only(
            &report,
            "driver_hang",
            "cuInit hung (no answer in 10 s)",
            "--timeout",
        );
        assert_eq!(report["driver"]["version"], "13.0");
    });
}

#[test]
fn a_crashing_runtime_hides_no_gpu() {
    let report = Server::new().probe("crash=cudaRuntimeGetVersion");
    assert_only(&report, "runtime_rejected", "crashed", "Reinstall");
    assert_eq!(passed(&report), [true]);
}

#[test]
fn one_bad_gpu_hides_no_other() {
    // Calls are counted in each process, so the child that takes over at GPU 2 is spared. Each
    // GPU is opened twice: by probe, and by the library.
    for (fault, id, fix) in [
        ("bad-gpu=1", "device_error", "Xid"),
        ("busy-gpu=1", "device_busy", "compute mode"),
        (
            "fail=cuDevicePrimaryCtxRetain@3:2",
            "out_of_memory",
            "ulimit -v",
        ),
        ("crash=cuDeviceGetName@3", "device_crash", "Xid"),
        ("hang=cuDevicePrimaryCtxRetain@3", "device_hang", "Xid"),
        ("fail=cuCtxSynchronize@4:700", "test_failed", "IOMMU"),
    ] {
        let report = json(
            Server::new()
                .command(&format!("gpus=3,{fault}"))
                .arg("--timeout=3"),
        );
        assert_only(&report, id, "GPU 1", fix);
        assert_eq!(passed(&report), [true, false, true], "{fault}");
        assert_eq!(report["verdict"]["status"], "limited", "{fault}");
    }
}

#[test]
fn a_fault_that_all_gpus_share_is_told_once_and_the_rest_is_kept() {
    let report = Server::new().probe("gpus=2,fail=cuModuleLoadDataEx:221");
    assert_only(
        &report,
        "test_not_run",
        "GPUs 0, 1: cuModuleLoadDataEx",
        "ptxjitcompiler",
    );
    assert_eq!(report["devices"][1]["uva"], true);
    assert_eq!(report["devices"][1]["tests"]["uva"]["status"], "not_run");
    assert_eq!(report["verdict"]["status"], "limited");
}

#[test]
fn a_claim_of_uva_is_not_taken_on_trust() {
    let report = Server::new().probe("uva=0,attribute=41:1");
    assert_eq!(report["devices"][0]["uva"], true);
    assert_eq!(report["devices"][0]["tests"]["uva"]["status"], "failed");
    assert_eq!(ids(&report), ["test_failed"]);
}

#[test]
fn a_claim_of_registration_is_not_taken_on_trust() {
    let report = Server::new().probe("fail=cuMemHostRegister:801");
    assert_only(&report, "test_failed", "801", "cuMemHostAlloc");
    assert_eq!(report["verdict"]["status"], "limited");
}

#[test]
fn any_call_may_fail() {
    let mut noticed = 0;
    for nth in 1..=45 {
        let report = Server::new().probe(&format!("fail=*@{nth}:1"));
        let healthy = report["verdict"]["status"] == "ok";
        assert!(
            healthy || !ids(&report).is_empty(),
            "call {nth} is unexplained: {report:#}"
        );
        noticed += usize::from(!healthy);
    }
    assert!(noticed >= 15, "only {noticed} failures changed the verdict");
}
