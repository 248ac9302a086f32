//! Findings about the host, and the false alarms that must not be raised.

use std::fs;

use super::{GPU, Server, assert_healthy, assert_only, ids, json, text};

#[test]
fn a_virtual_machine_raises_no_alarm() {
    assert_healthy(&Server::bare().probe(""));
    for (file, value) in [
        ("numa_node", "-1"),
        ("current_link_speed", "2.5 GT/s PCIe"),
        ("current_link_speed", "Unknown"),
        ("current_link_width", "0"),
        ("max_link_width", "63"),
        ("max_link_width", "255"),
    ] {
        let server = Server::new();
        server.write(&format!("{GPU}/{file}"), value);
        assert_healthy(&server.probe(""));
    }
}

#[test]
fn a_small_memlock_limit_is_shown_and_not_blamed() {
    let text = text(&mut Server::new().command(""));
    assert!(
        text.contains("ulimit -l 64 KiB") && !text.contains("fix"),
        "{text}"
    );
}

#[test]
fn a_cgroup_limit_matters_only_below_ram() {
    let server = Server::new();
    server.write("proc/self/cgroup", "0::/job");
    server.write(
        "proc/self/mountinfo",
        "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
    );
    server.write("sys/fs/cgroup/job/memory.current", "0");
    let probe = |limit| {
        server
            .write("sys/fs/cgroup/job/memory.max", limit)
            .probe("")
    };
    assert_only(
        &probe("8589934592"),
        "cgroup_limit",
        "8 GiB of 64 GiB",
        "raise",
    );
    assert_healthy(&probe("max"));
    assert_healthy(&probe("137438953472"));
}

#[test]
fn only_kernels_without_the_fix_for_large_pins_are_warned_of() {
    let probe = |release| {
        Server::new()
            .write("proc/sys/kernel/osrelease", release)
            .probe("")
    };
    for release in [
        "6.12.0",
        "6.12.48+deb13-amd64",
        "6.12.5-rc1",
        "6.13.12",
        "6.1.12",
        "6.10.14",
        "6.14.0",
        "5.11.0",
        "6.110.0",
        "junk",
        "",
    ] {
        assert_healthy(&probe(release));
    }
    for release in ["6.11.0-9-generic", "6.11", "6.12-rc1", "6.12.0-rc7"] {
        assert_only(
            &probe(release),
            "kernel_large_pins",
            release,
            "6.12 or later",
        );
    }
}

#[test]
fn a_linux_driver_that_shadows_wsls_own_is_named() {
    let server = Server::bare();
    server.write("dev/dxg", "");
    for folder in ["usr/lib/wsl/lib", "usr/lib/x86_64-linux-gnu"] {
        let file = format!("{folder}/libcuda.so.1");
        server.write(&file, "");
        fs::copy(cuda_sim::library_path(), server.path(&file)).unwrap();
    }
    let probe = |folder, settings| {
        let mut command = server.command(settings);
        command.env_remove("CUDA_SYS_DRIVER_LIB");
        json(command.env("LD_LIBRARY_PATH", server.path(folder)))
    };
    for settings in ["init=100", "init=999", "init=803"] {
        let report = probe("usr/lib/x86_64-linux-gnu", settings);
        assert_eq!(ids(&report), ["wsl_driver_shadowed", "wsl_pin_cap"]);
        let finding = report["findings"][0].to_string();
        assert!(
            finding.contains("x86_64-linux-gnu/libcuda.so.1"),
            "{finding}"
        );
        assert!(finding.contains("Remove the Linux driver"), "{finding}");
    }
    assert_eq!(ids(&probe("usr/lib/wsl/lib", "init=100"))[0], "no_device");
    assert_eq!(ids(&probe("usr/lib/x86_64-linux-gnu", "")), ["wsl_pin_cap"]);
    // A container on WSL has no such folder: Windows' library is mounted in the usual place.
    fs::remove_dir_all(server.path("usr/lib/wsl")).unwrap();
    assert_eq!(
        ids(&probe("usr/lib/x86_64-linux-gnu", "init=100"))[0],
        "no_device"
    );
}

#[test]
fn wsl_has_a_cap_and_its_own_device_node() {
    let server = Server::bare();
    server.write(
        "proc/sys/kernel/osrelease",
        "5.15.167.4-microsoft-standard-WSL2",
    );
    assert_only(&server.probe(""), "wsl_pin_cap", "WSL2", "stage");
    let report = server.probe("init=100");
    assert!(
        report["findings"][0]["evidence"]
            .as_str()
            .unwrap()
            .ends_with("no /dev/dxg")
    );
}

#[test]
fn huge_pages_may_be_off_for_the_machine_or_the_process() {
    let file = "sys/kernel/mm/transparent_hugepage/enabled";
    let report = Server::new()
        .write(file, "always madvise [never]")
        .probe("");
    assert_only(&report, "huge_pages_off", "never", "echo madvise");
    let report = Server::new()
        .write("proc/self/status", "THP_enabled:\t0")
        .probe("");
    assert_only(
        &report,
        "huge_pages_off",
        "THP_enabled",
        "PR_SET_THP_DISABLE",
    );
}

#[test]
fn a_narrow_link_matters_unless_the_gpu_bypasses_it() {
    let server = Server::new();
    server.write(&format!("{GPU}/current_link_width"), "4");
    assert_only(&server.probe(""), "pcie_narrow", "x4 of x16", "slot");
    assert_healthy(&server.probe("attribute=18:1"));
}

#[test]
fn cpus_on_another_node_are_a_finding() {
    let server = Server::new();
    let probe = |cpus| {
        server
            .write("proc/self/status", &format!("Cpus_allowed_list:\t{cpus}"))
            .probe("")
    };
    assert_only(
        &probe("0-3,6"),
        "numa_remote",
        "node 1, the allowed CPUs on node 0",
        "bind=1",
    );
    assert_healthy(&probe("0,8"));
    server.write("sys/devices/system/node/node1/cpulist", "");
    assert_healthy(&probe("0-3"));
}
