//! pinmem's examples, as programs on the simulator. A bundle's `check` runs them on the GPU.

use std::{
    collections::BTreeMap,
    env, fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

use serde_json::Value;

use crate::support::output;

/// Each example, and what it says when copies go wrong. Those on an arena copy nothing.
const EXAMPLES: [(&str, Option<&str>); 12] = [
    ("checkpoint_loader", Some("differs from the file's")),
    ("cudarc_loader", Some("the kernel saw the wrong batches")),
    ("decode_loop", Some("got the wrong tokens")),
    ("file_to_gpu", Some("differ from the file's")),
    ("kv_offload", Some("got the wrong cache back")),
    ("large_tier", Some("differs from the original")),
    ("linked_list", None),
    ("mapped_weights", Some("differs from the file's")),
    ("pipeline", Some("came back wrong")),
    ("server", Some("a body came back wrong")),
    ("shared_tree", None),
    ("worker_slots", Some("reached the GPU wrong")),
];

/// The program of that name: in a bundle from its `examples` folder, otherwise freshly built.
fn program(name: &str) -> PathBuf {
    static BUILT: OnceLock<BTreeMap<String, PathBuf>> = OnceLock::new();
    let exe = env::current_exe().expect("the path of the suite");
    let folder = exe.parent().expect("the suite's folder");
    if !folder.ends_with("deps") {
        let path = folder.join("examples").join(name);
        assert!(path.is_file(), "the bundle lacks {path:?}");
        return path;
    }
    let built = BUILT.get_or_init(|| build(folder.parent().expect("the profile's folder")));
    let path = built.get(name).cloned();
    path.unwrap_or_else(|| panic!("cargo did not build {name}: are its required features on?"))
}

/// Builds the examples as the suite was built, in `TARGET_DIR/[TRIPLE/]PROFILE`. After
/// `cargo test --workspace` there is nothing to do, but a narrower command leaves them out.
fn build(folder: &Path) -> BTreeMap<String, PathBuf> {
    let name = |path: &Path| path.file_name().unwrap().to_string_lossy().into_owned();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&root);
    cargo.args(["build", "--workspace", "--examples"]);
    cargo.arg("--message-format=json-render-diagnostics");
    if !folder.ends_with("debug") {
        cargo.args(["--profile", &name(folder)]);
    }
    let mut target_dir = folder.parent().expect("the target folder");
    if name(target_dir).contains("-unknown-linux-") {
        cargo.args(["--target", &name(target_dir)]);
        target_dir = target_dir.parent().expect("the target folder");
    }
    let built = cargo.arg("--target-dir").arg(target_dir).output();
    let built = built.expect("cargo starts");
    let errors = String::from_utf8_lossy(&built.stderr);
    assert!(built.status.success(), "{cargo:?} failed:\n{errors}");

    for entry in fs::read_dir(root.join("pinmem/examples")).unwrap() {
        if let Some(example) = name(&entry.unwrap().path()).strip_suffix(".rs") {
            let listed = EXAMPLES.iter().any(|(name, _)| *name == example);
            assert!(listed, "add {example} to EXAMPLES");
        }
    }
    let programs = serde_json::Deserializer::from_slice(&built.stdout)
        .into_iter::<Value>()
        .map(|message| message.expect("cargo's JSON"))
        .filter_map(|message| Some(PathBuf::from(message["executable"].as_str()?)));
    programs.map(|path| (name(&path), path)).collect()
}

/// Runs an example, which must not misuse CUDA whatever the outcome. Gives its `verified:` line,
/// or what it printed if it exited with an error.
#[track_caller]
fn run(name: &str, settings: &str, file: Option<&Path>) -> Result<String, String> {
    let (library, folder) = (cuda_sim::library_path(), tempfile::tempdir().unwrap());
    // cudarc opens the driver itself, and must not find a real one under either name.
    for link in ["libcuda.so", "libcuda.so.1"] {
        symlink(&library, folder.path().join(link)).unwrap();
    }
    let output = output(
        Command::new(program(name))
            .args(file)
            .current_dir(&folder)
            .stdin(Stdio::null())
            .env("LD_LIBRARY_PATH", folder.path())
            .env("CUDA_SYS_DRIVER_LIB", &library)
            .env("CUDA_SIM", format!("{settings},log=violations"))
            .env_remove("CUDA_VISIBLE_DEVICES"),
    );
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    let report = format!("{name} on {settings}, {}:\n{stdout}{stderr}", output.status);
    match fs::read_to_string(folder.path().join("violations")) {
        Ok(violations) => assert_eq!(violations, "", "{report}"),
        Err(error) => assert_eq!(error.kind(), io::ErrorKind::NotFound),
    }
    let verified = stdout.lines().find(|line| line.starts_with("verified:"));
    match (output.status.code(), verified) {
        (Some(0), Some(line)) if line.contains("(simulated)") => Ok(line.to_owned()),
        (Some(1), None) => Err(report),
        _ => panic!("neither verified on the simulator nor a clean failure: {report}"),
    }
}

#[test]
fn each_verifies_its_result() {
    for (name, _) in EXAMPLES {
        for settings in ["uva=1", "uva=0"] {
            run(name, settings, None).unwrap_or_else(|report| panic!("{report}"));
        }
    }
}

#[test]
fn each_that_copies_notices_a_wrong_byte() {
    for (name, complaint) in EXAMPLES {
        // A wrong byte in the table of the copy kernel would be a wild address, not wrong data.
        let settings = match name {
            "kv_offload" => "corrupt=1,fail=cuModuleLoadData:221",
            "decode_loop" => "corrupt=1,fail=cuModuleLoadData@2:221",
            _ => "corrupt=1",
        };
        let outcome = run(name, settings, None);
        let expected = match (&outcome, complaint) {
            (Err(report), Some(words)) => report.contains(words),
            (Ok(_), None) => true,
            _ => false,
        };
        assert!(expected, "{name} should give {complaint:?}: {outcome:?}");
    }
}

#[test]
fn weights_are_staged_only_where_they_cannot_be_registered() {
    for (settings, route) in [
        ("register-read-only=1", "registered"),
        ("register-read-only=0", "staged"),
        ("register=0", "staged"),
    ] {
        let line = run("mapped_weights", settings, None).unwrap();
        assert!(line.contains(route), "on {settings}: {line}");
    }
    let report = run("mapped_weights", "register-read-only=0,corrupt=1", None).unwrap_err();
    assert!(report.contains("differs from the file's"), "{report}");
}

#[test]
fn a_weights_file_is_loaded_unless_its_header_is_wrong() {
    let load = |words: &[u64]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytemuck::cast_slice(words)).unwrap();
        run("mapped_weights", "gpus=1", Some(file.path()))
    };
    // An empty tensor, and one of NaNs.
    let line = load(&[2, 40, 0, 40, 2, u64::MAX]).unwrap();
    assert!(line.contains("2 tensors"), "{line}");
    let (short, misaligned, huge) = ([1, 24, 3, 0], [1, 25, 1, 0], [1, 24, u64::MAX, 0]);
    for words in [&[][..], &[0], &[u64::MAX], &short, &misaligned, &huge] {
        let report = load(words).unwrap_err();
        assert!(report.contains("not a weights file"), "{report}");
    }
}
