//! Holds the CLI to what its last release offered: flags, exit codes, ids and JSON fields.
//!
//! The files in `released/` describe that release. The CLI may offer more, and never less, so a
//! line in them is never changed or removed. When a release is made, add its new flags to
//! `flags.txt`, and run these tests with `PINMEM_TEST_RECORD=tests/suite/cli/released` (as an
//! absolute path) to write the files of its reports.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use serde_json::Value;

use super::run;
use crate::probe::{GPU, Server};
use crate::support::simulated_cli;

/// Runs each line of `table`, which reads `exit code | simulator settings | arguments`.
#[track_caller]
fn assert_exit_codes(table: &str) {
    let folder = tempfile::tempdir().unwrap();
    let mut broken = Vec::new();
    let is_row = |line: &&str| !line.is_empty() && !line.starts_with('#');
    for line in table.lines().filter(is_row) {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let mut command = simulated_cli(cells[1]);
        command.args(cells[2].split_whitespace());
        let (code, _, stderr) = run(command.current_dir(&folder));
        if code.to_string() != cells[0] {
            let why = stderr.lines().next().unwrap_or_default();
            broken.push(format!("{line}\n    now gives {code}: {why}"));
        }
    }
    assert!(broken.is_empty(), "released:\n{}", broken.join("\n"));
}

#[test]
fn every_flag_and_value_is_still_taken() {
    assert_exit_codes(include_str!("released/flags.txt"));
}

#[test]
fn every_exit_code_keeps_its_meaning() {
    assert_exit_codes(include_str!("released/exit-codes.txt"));
}

/// What a program that reads some reports can rely on, with one line for each fact.
///
/// `PATH: TYPE` says that a field has that type, and `PATH = VALUE` that it can hold that name.
#[derive(Default)]
struct Facts(BTreeSet<String>);

impl Facts {
    /// Adds the facts of the JSON report that these arguments give on this machine.
    fn learn(&mut self, server: &Server, settings: &str, arguments: &str) {
        self.learn_with(server, settings, arguments, &[]);
    }

    fn learn_with(&mut self, server: &Server, settings: &str, args: &str, env: &[(&str, &str)]) {
        let mut command = simulated_cli(settings);
        command.args(args.split(' ')).arg("--json");
        command.env("PINMEM_PROBE_ROOT", server.path(""));
        command.envs(env.iter().copied());
        let (_, stdout, stderr) = run(command.current_dir(server.path("")));
        let report = serde_json::from_str(&stdout);
        self.add("", &report.unwrap_or_else(|_| panic!("{args}: {stderr}")));
    }

    fn add(&mut self, path: &str, value: &Value) {
        // Whether pinning pays depends on timings, which mean nothing on the simulator. A unit test
        // beside the code that fills these two fields holds their contents.
        if path.ends_with(".pinning_pays_from_bytes") || path.ends_with(".repayment") {
            self.0.insert(format!("{path}: present"));
            return;
        }
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "float",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(items) => {
                for item in items {
                    self.add(&format!("{path}[]"), item);
                }
                "array"
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    self.add(&format!("{path}.{name}"), field);
                }
                "object"
            }
        };
        self.0.insert(format!("{path}: {kind}"));

        const NAMES: &str = ".id .status .kind .severity .access .mode .memory \
                             .requirements[].name .columns[].name";
        if value.is_string() && NAMES.split(' ').any(|name| path.ends_with(name)) {
            self.0.insert(format!("{path} = {value}"));
        }
        let mut pair = |first: &str, second: &str| {
            let (first, second) = (&value[first], &value[second]);
            self.0.insert(format!("{path} = {first} {second}"));
        };
        match path {
            ".results[]" => pair("id", "unit"),
            ".ratios[]" => pair("id", "baseline"),
            ".schema" => _ = self.0.insert(format!("{path} = {value}")),
            _ => {}
        }
    }

    /// Every released fact must still hold, and no released field may have gained a type.
    #[track_caller]
    fn assert_keeps(&self, file: &str, released: &str) {
        if let Some(folder) = env::var_os("PINMEM_TEST_RECORD") {
            let lines: String = self.0.iter().map(|fact| format!("{fact}\n")).collect();
            fs::write(Path::new(&folder).join(file), lines).unwrap();
        }
        let released: BTreeSet<_> = released.lines().collect();
        assert!(!released.is_empty(), "{file} is empty");
        let lost = released.iter().filter(|&&fact| !self.0.contains(fact));
        let mut broken: Vec<_> = lost.map(|fact| format!("lost     {fact}")).collect();
        let field = |fact: &str| fact.split_once(": ").map(|(path, _)| path.to_owned());
        let fields: BTreeSet<_> = released.iter().filter_map(|fact| field(fact)).collect();
        for fact in self.0.iter().filter(|fact| !released.contains(&***fact)) {
            if field(fact).is_some_and(|path| fields.contains(&path)) {
                broken.push(format!("new type {fact}"));
            }
        }
        assert!(broken.is_empty(), "{file}:\n{}", broken.join("\n"));
    }
}

#[test]
fn probe_keeps_its_fields_and_findings() {
    let mut facts = Facts::default();
    let all = "probe --require gpu,uva,mapped,register,runtime";
    for settings in [
        "",
        "uva=0",
        "gpus=0",
        "bad-gpu=0",
        "busy-gpu=0",
        "init=802",
        "init=803",
        "init=804",
        "init=999",
        "init=4242",
        "crash=cuInit",
        "crash=cuDeviceGetName",
        "driver=12.4,runtime=13.0",
        "mapping=0,register=0",
        "fail=cuDriverGetVersion:34",
        "fail=cuDriverGetVersion:803",
        "fail=cuDevicePrimaryCtxRetain:2",
        "fail=cuModuleLoadDataEx:221",
        "fail=cuLaunchKernel:1",
    ] {
        facts.learn(&Server::new(), settings, all);
    }
    for (settings, arguments) in [
        ("hang=cuInit", "probe --timeout 3"),
        ("hang=cuDeviceGetName", "probe --timeout 3"),
        ("", "probe --device 1"),
        ("", "probe --driver-lib absent --runtime-lib absent"),
        ("", "probe --driver-lib dev/nvidiactl"),
    ] {
        facts.learn(&Server::new(), settings, arguments);
    }
    facts.learn_with(&Server::new(), "", "probe", &[("CUDA_VISIBLE_DEVICES", "")]);
    facts.learn(&Server::bare(), "init=100", "probe");
    facts.learn(&Server::bare(), "", "probe");

    let poor = Server::new();
    let memory = "MemTotal: 67108864 kB\nMemAvailable: 50331648 kB\n\
                  HugePages_Free: 1\nHugepagesize: 2048 kB";
    let mounts = "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw";
    poor.write("proc/sys/kernel/osrelease", "6.11.0-microsoft")
        .write("proc/meminfo", memory)
        .write("proc/self/cgroup", "0::/job")
        .write("proc/self/mountinfo", mounts)
        .write("sys/fs/cgroup/job/memory.current", "0")
        .write("sys/fs/cgroup/job/memory.max", "8589934592")
        .write("proc/self/status", "THP_enabled: 0\nCpus_allowed_list: 0")
        .write(&format!("{GPU}/current_link_width"), "4");
    facts.learn(&poor, "", "probe");
    poor.write("proc/self/status", "")
        .write(&format!("{GPU}/current_link_speed"), "Unknown")
        .write(&format!("{GPU}/max_link_speed"), "Unknown");
    facts.learn(&poor, "", "probe");
    facts.assert_keeps("probe.txt", include_str!("released/probe.txt"));
}

#[test]
fn compare_keeps_its_fields_and_cases() {
    let mut facts = Facts::default();
    let library = cuda_sim::library_path();
    let server = Server::bare();
    std::os::unix::fs::symlink(library, server.path("present")).unwrap();
    let arguments = "compare --runtime-lib present --runtime-lib absent";
    facts.learn(&server, "", arguments);
    facts.assert_keeps("compare.txt", include_str!("released/compare.txt"));
}

#[test]
fn bench_keeps_its_fields_and_ids() {
    let mut facts = Facts::default();
    // With each copy held up, no timing can exceed the link and so leave `link_share` out.
    let slow = "delay=cuMemcpyHtoDAsync:1,delay=cuMemcpyDtoHAsync:1";
    facts.learn(&Server::new(), slow, "bench copy --size 4K");
    facts.learn(&Server::bare(), "", "bench --size 4K --threads 1");
    facts.learn(&Server::bare(), "corrupt=1", "bench pin --size 4K");
    let lacking = "register=0,managed=0,mapping=0,driver=11.8,runtime=13.0";
    let arguments = "bench --size 1 --threads 1 --max-pinned 32M";
    facts.learn_with(&Server::bare(), lacking, arguments, &[("TMPDIR", "absent")]);
    facts.assert_keeps("bench.txt", include_str!("released/bench.txt"));
}

#[test]
fn bandwidth_test_keeps_its_fields_and_ids() {
    let mut facts = Facts::default();
    let range = "bandwidth-test --mode=range --start=1K --end=1K --increment=1";
    facts.learn(&Server::new(), "", range);
    facts.learn(&Server::bare(), "", &format!("{range} --memory=pageable"));
    facts.learn(&Server::bare(), "init=100", "bandwidth-test");
    facts.learn(&Server::bare(), "init=100", "bandwidth-test --mode=shmoo");
    let released = include_str!("released/bandwidth-test.txt");
    facts.assert_keeps("bandwidth-test.txt", released);
}
