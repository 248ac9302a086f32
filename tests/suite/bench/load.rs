//! `bench load`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use safetensors::{Dtype, tensor::TensorView};

use super::{ids, json, list, result, run};
use crate::support::{cli, pattern, simulated_cli};

fn checkpoint(bytes: usize) -> Vec<u8> {
    let data = pattern(bytes, 1);
    let view = TensorView::new(Dtype::U8, vec![bytes], &data).unwrap();
    safetensors::serialize([("weight\u{1b}[2J", view)], None).unwrap()
}

fn with_file(mut command: Command, path: &Path) -> Command {
    command.args(["bench", "--file"]).arg(path);
    command
}

#[test]
fn a_generated_checkpoint_has_the_size_asked_for_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = cli();
    command.env("TMPDIR", folder.path());
    let report = json(command, "bench load --size 2000001 --threads 2", 0);
    let all = ["load/checkpoint", "load/columns", "load/small", "load/host"];
    assert_eq!(ids(&report, "results"), all.into());
    // An eighth of 27 rows of each matrix, 20 small tensors, and all of the first file again.
    let bytes = all.map(|id| result(&report, id)["bytes"].as_u64().unwrap());
    assert_eq!(bytes[1..], [27 * 73_728 / 8, 2_000_000, 2_000_001]);
    let found = result(&report, "load/checkpoint");
    assert!(found["unit"] == "GB/s" && found["bytes"] == 2_000_001 && found["threads"] == 2);
    assert!(list(found, "samples").len() >= 3);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    let report = json(cli(), "bench load --size 50000", 0);
    assert_eq!(
        ids(&report, "skipped"),
        ["load/columns", "load/small"].into()
    );
    let report = json(
        simulated_cli("corrupt=1"),
        "bench load --size 1M --only load/columns",
        1,
    );
    assert!(
        report["failures"][0]
            .as_str()
            .unwrap()
            .contains("the data check failed")
    );

    // A context takes 526 MiB, so the default size has to shrink.
    let (text, _) = run(&mut simulated_cli("memory=542M"), "bench load", 0);
    assert!(
        text.contains("load/checkpoint") && text.contains(" MiB"),
        "{text}"
    );
}

#[test]
fn a_named_file_is_measured_even_if_it_takes_longer_than_the_timeout() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(OsStr::from_bytes(b"\xff.safetensors"));
    fs::write(&path, checkpoint(5_000_000)).unwrap();
    let report = json(with_file(cli(), &path), "load", 0);
    assert_eq!(result(&report, "load/checkpoint")["bytes"], 5_000_000);

    fs::write(folder.path().join("model.safetensors"), checkpoint(70_000)).unwrap();
    let report = json(with_file(cli(), folder.path()), "load", 0);
    assert_eq!(result(&report, "load/checkpoint")["bytes"], 70_000);

    // A load now makes twenty copies of 2 MiB, one at a time. The run ends when it is checked.
    fs::write(&path, checkpoint(40 << 20)).unwrap();
    let slow = simulated_cli("delay=cuMemcpyHtoDAsync:200,fail=cuMemcpyDtoHAsync");
    let report = json(
        with_file(slow, &path),
        "load --threads 1 --max-pinned 32M --timeout 3",
        1,
    );
    let failure = report["failures"][0].as_str().unwrap();
    assert!(failure.contains("cuMemcpyDtoHAsync"), "{failure}");
}

#[test]
fn wrong_bytes_or_a_broken_machine_give_no_figure() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, checkpoint(5_000_000)).unwrap();
    let named = |settings| with_file(simulated_cli(settings), file.path());
    let mut no_folder = simulated_cli("");
    no_folder.env("TMPDIR", "/no/such/folder");
    for (command, args, words) in [
        (named("corrupt=1"), "load", "the data check failed: byte 0"),
        (named("memory=530M"), "load", "on the GPU"),
        (named("hang=cuMemcpyHtoDAsync"), "load --timeout 3", "hung"),
        (no_folder, "bench load --size 1M", "TMPDIR"),
    ] {
        let report = json(command, args, 1);
        let failure = report["failures"][0].as_str().unwrap();
        assert!(
            failure.contains(words) && !failure.contains('\u{1b}'),
            "{failure}"
        );
        assert!(list(&report, "results").is_empty());
    }
}

#[test]
fn a_file_that_cannot_be_measured_is_bad_usage() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let refused = |path: &Path, args, words: &str| {
        // With no GPU the code would be 3, had the file not been looked at first.
        let (_, errors) = run(&mut with_file(simulated_cli("init=100"), path), args, 2);
        assert!(errors.replace('\n', " ").contains(words), "{errors}");
    };
    refused(Path::new("/no/such/file"), "load", "/no/such/file");
    for (bytes, words) in [
        (&checkpoint(100)[..150], "truncated"),
        (&checkpoint(0), "no data"),
    ] {
        fs::write(&file, bytes).unwrap();
        refused(file.path(), "load", words);
    }
    refused(file.path(), "copy", "bench load");
    run(&mut cli(), "bench load --plot /no/such.svg", 2);
}
