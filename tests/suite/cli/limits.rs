//! Under a low `ulimit`, the CLI names the limit and does not blame the driver.

use std::os::unix::{fs::PermissionsExt, process::CommandExt};
use std::process::Command;
use std::{env, fs, io, path::Path};

use serde_json::Value;

use super::expect;
use crate::probe::Server;
use crate::support::simulated_cli;

fn limit(command: &mut Command, resource: libc::__rlimit_resource_t, most: u64) -> &mut Command {
    let limit = libc::rlimit {
        rlim_cur: most,
        rlim_max: most,
    };
    // SAFETY: `setrlimit` is async-signal-safe, and `limit` outlives the call.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(resource, &limit) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        })
    }
}

fn cli(server: &Server, settings: &str, arguments: &str) -> Command {
    let mut command = simulated_cli(settings);
    command.args(arguments.split(' '));
    command.env("PINMEM_PROBE_ROOT", server.path(""));
    command
}

/// Asserts that `probe --json` has findings, and that each of them blames this limit.
#[track_caller]
fn assert_probe_blames(command: &mut Command, limit: &str) {
    let report: Value = serde_json::from_str(&expect(command, 0).0).unwrap();
    let findings = report["findings"].as_array().unwrap();
    let blames = |finding: &Value| {
        finding["id"] == "process_limit" && finding["evidence"].as_str().unwrap().contains(limit)
    };
    assert!(
        !findings.is_empty() && findings.iter().all(blames),
        "{report:#}"
    );
}

const MEASURING: [&str; 3] = ["compare", "bench pin --size 4K", "bandwidth-test"];

#[test]
fn too_few_files_for_a_child_process() {
    let server = Server::new();
    let mut probe = cli(&server, "", "probe --json");
    assert_probe_blames(limit(&mut probe, libc::RLIMIT_NOFILE, 8), "ulimit -n");
    for arguments in MEASURING {
        let mut command = cli(&server, "", arguments);
        let (_, error) = expect(limit(&mut command, libc::RLIMIT_NOFILE, 8), 1);
        assert!(
            error.contains("raise `ulimit -n`") && !error.contains("GPU"),
            "{error}"
        );
    }
}

#[test]
fn too_few_processes_for_a_child_process() {
    let server = Server::new();
    // The limit does not bind root, so root runs as nobody, from a copy that nobody can reach.
    let program = simulated_cli("").get_program().to_owned();
    let copy = server
        .path("")
        .join(Path::new(&program).file_name().unwrap());
    // A copy made here could be inherited, still open for writing, by another test's child.
    let copied = Command::new("cp").arg(&program).arg(&copy).status();
    assert!(copied.unwrap().success());
    fs::set_permissions(server.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    let limited = |arguments: &str| {
        let mut command = Command::new(&copy);
        command
            .args(arguments.split(' '))
            .current_dir(server.path(""));
        command
            .args(["--driver-lib", "absent"])
            .env("PINMEM_PROBE_ROOT", ".");
        // SAFETY: `geteuid` has no preconditions.
        if unsafe { libc::geteuid() } == 0 {
            command.uid(65534).gid(65534);
        }
        limit(&mut command, libc::RLIMIT_NPROC, 1);
        command
    };
    assert_probe_blames(&mut limited("probe --json"), "ulimit -u");
    for arguments in MEASURING {
        let (_, error) = expect(&mut limited(arguments), 1);
        assert!(
            error.contains("raise `ulimit -u`") && !error.contains("GPU"),
            "{error}"
        );
    }
}

/// The real driver opens files, starts threads and reserves address space, and the simulator does
/// not. So here the limit is real, and the failure that it would cause is played.
#[test]
fn a_vague_failure_under_a_low_limit_points_at_the_limit() {
    let server = Server::new();
    let mut limits = vec![(libc::RLIMIT_NOFILE, 200, "ulimit -n 200")];
    // AddressSanitizer cannot start without terabytes of address space.
    if env::var_os("ASAN_OPTIONS").is_none() {
        limits.push((libc::RLIMIT_AS, 4 << 30, "ulimit -v 4 GiB"));
    }
    for (resource, most, name) in limits {
        for settings in [
            "init=2",
            "init=100",
            "init=304",
            "init=999",
            "crash=cuInit",
            "fail=cuDevicePrimaryCtxRetain:2",
            "fail=cuDevicePrimaryCtxRetain:999",
            "crash=cuDevicePrimaryCtxRetain",
        ] {
            let mut probe = cli(&server, settings, "probe --json");
            assert_probe_blames(limit(&mut probe, resource, most), name);
        }
        for arguments in MEASURING {
            let mut command = cli(&server, "init=2", arguments);
            let (_, error) = expect(limit(&mut command, resource, most), 3);
            assert!(error.contains(name), "{error}");
        }
        // A status that names its own cause, and a machine that works, are not the limit's doing.
        for settings in ["init=803", ""] {
            let mut probe = cli(&server, settings, "probe --json");
            let (report, _) = expect(limit(&mut probe, resource, most), 0);
            assert!(!report.contains("process_limit"), "{report}");
        }
    }
}

#[test]
fn a_file_past_the_size_limit_is_an_error_and_no_crash() {
    let server = Server::new();
    let mut stage = cli(&server, "", "bench stage --size 128K --json");
    let (report, _) = expect(limit(&mut stage, libc::RLIMIT_FSIZE, 64 << 10), 0);
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["skipped"][0]["id"], "stage/file");
    assert!(report["skipped"][0].to_string().contains("ulimit -f"));

    for (arguments, most) in [
        ("probe --json", 512),
        ("bench pin --size 4K --plot b.svg", 4096),
    ] {
        let mut command = cli(&server, "", arguments);
        command.current_dir(server.path(""));
        let (_, error) = expect(limit(&mut command, libc::RLIMIT_FSIZE, most), 1);
        assert!(
            error.contains("cannot write") && error.contains("ulimit -f"),
            "{error}"
        );
    }
}
