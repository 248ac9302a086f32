//! What `run` counts and says, and how its processes share the cores.

use std::process::Stdio;
use std::ptr::null_mut;
use std::{env, io, thread};

use cuda_sys::driver::{CUDA_MEMCPY2D, CUmemorytype, CUstreamCaptureMode};

use super::client::{Client, Form, LARGE, threads_named};
use super::{MIB, run, shell, simulated, under_run};
use crate::support::{output, pattern, subprocess};

#[test]
fn each_kind_of_call_is_counted_once_and_observing_takes_none_over() {
    if !super::stages_downloads() {
        return;
    }
    let Some(program) = subprocess() else {
        return make_each_kind_of_call();
    };
    for (options, taken) in [(&[][..], 1), (&["--observe"], 0)] {
        let ran = run(options, &program);
        for (pointer, expected) in [
            ("/schema", 1),
            ("/processes", 1),
            ("/pinned_bytes", 7 * MIB + 4096),
            ("/pinning/calls", 3),
            ("/tuned/bytes", taken * 6 * MIB),
            ("/releasing/calls", 2),
            ("/pinned_copy_bytes", 7 * MIB),
            ("/upload/pinned_bytes", 6 * MIB),
            ("/pageable_copy_bytes", 2 * LARGE + 100 + 2048),
            ("/download/pageable/bytes", LARGE),
            ("/staged_bytes", taken * 2 * LARGE),
            ("/small/calls", 2),
            ("/blocked/bytes", LARGE + 2048),
        ] {
            assert_eq!(ran.count(pointer), expected, "{pointer} with {options:?}");
        }
        ran.says("2 \"asynchronous\" calls had pageable memory");
        ran.says(
            [
                "From GPU 1 MiB pinned, 5 MiB pageable in",
                "5 MiB pageable (5 MiB sped up)",
            ][taken],
        );
    }
    assert_eq!(run(&["--quiet"], &program).summary, "");
}

fn make_each_kind_of_call() {
    let (client, mut pageable) = (Client::start(), pattern(LARGE, 1));
    let (cu, stream, blocking) = (client.cu, client.stream(1), Form::default());
    let queued = Form {
        stream: Some(stream as usize),
        is_inferred: true,
        ..blocking
    };
    let (large, small, mut page) = (
        client.pinned(6 * MIB, 0),
        client.pinned(MIB, 0),
        vec![0u8; 4096],
    );
    ok!(cu.cuMemHostRegister_v2(page.as_mut_ptr().cast(), 4096, 0));
    let statuses = [
        client.upload(blocking, 0, large),
        client.upload(blocking, 0, &pageable),
        client.upload(blocking, 0, &pageable[..100]),
        client.download(queued, 0, small),
        client.download(queued, 0, &mut pageable),
    ];
    assert_eq!(statuses, [0; 5]);
    let rows = CUDA_MEMCPY2D {
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: pageable.as_ptr().cast(),
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstDevice: client.gpu,
        srcPitch: 1024,
        dstPitch: 512,
        WidthInBytes: 512,
        Height: 4,
        ..Default::default()
    };
    ok!(cu.cuMemcpy2DAsync_v2(&rows, stream));

    // Not counted: a copy within the GPU, one that fails, and one that is only captured.
    assert_eq!(
        client.copy(queued, "", client.gpu, client.gpu + 2 * MIB as u64, 2 * MIB),
        0
    );
    assert_eq!(client.upload(blocking, 2 * MIB, &pageable), 1);
    ok!(cu.cuStreamBeginCapture_v2(stream, CUstreamCaptureMode(0)));
    assert_eq!(client.upload(queued, 0, small), 0);
    ok!(cu.cuStreamEndCapture(stream, &mut null_mut()));

    ok!(cu.cuCtxSynchronize());
    ok!(cu.cuMemHostUnregister(page.as_mut_ptr().cast()));
    ok!(cu.cuMemFreeHost(large.as_mut_ptr().cast()));
}

#[test]
fn the_advice_is_about_where_the_time_went() {
    if subprocess().is_none() {
        let (client, form, mut data) = (Client::start(), Form::default(), vec![0; LARGE]);
        let pinned = client.pinned(MIB, 0);
        for _ in 0..20 {
            let status = match env::var("HABIT").unwrap().as_str() {
                "pins" => status!(
                    client
                        .cu
                        .cuMemFreeHost(client.pinned(MIB, 0).as_mut_ptr().cast())
                ),
                "small" => client.upload(form, 0, &data[..64]),
                "up" => client.upload(form, 0, &data),
                "down" => client.download(form, 0, &mut data),
                _ => client.upload(form, 0, pinned),
            };
            assert_eq!(status, 0);
        }
        return;
    }
    let slow = "delay=cuMemFreeHost:1,delay=cuMemcpyHtoD:1,delay=cuMemcpyDtoH:1";
    for (habit, advice, words) in [
        ("pins", Some("reuse-pinned"), "releasing 20 took"),
        (
            "small",
            Some("join-small-copies"),
            "20 pageable calls of less than 1 MiB",
        ),
        ("up", Some("pin-sources"), "pin what you upload"),
        (
            "down",
            Some("pin-destinations"),
            "download into a pinned buffer",
        ),
        (
            "good",
            None,
            "every copy that was counted used pinned memory",
        ),
    ] {
        let ran = run(
            &["--observe"],
            simulated(subprocess().unwrap(), slow).env("HABIT", habit),
        );
        assert_eq!(ran.report["advice"].as_str(), advice);
        ran.says(words);
        let run_can_help = ["pins", "up", "down"].contains(&habit);
        assert_eq!(ran.summary.contains("without --observe"), run_can_help);
    }
}

#[test]
fn with_no_cuda_call_or_no_driver_the_program_runs_and_the_summary_says_why() {
    let ran = run(&[], &shell("echo done"));
    ran.says("saw no CUDA call. The program may not have used a GPU");
    assert_eq!(
        (ran.stdout.as_str(), ran.count("/processes")),
        ("done\n", 0)
    );

    let mut program = shell("echo \"done$LD_LIBRARY_PATH\"");
    program
        .env("CUDA_SYS_DRIVER_LIB", "/no/libcuda.so.1")
        .env_remove("LD_LIBRARY_PATH");
    let ran = run(&[], &program);
    ran.says("found no driver");
    assert!(ran.stdout == "done\n" && ran.report["no_driver"].as_str().unwrap().contains("/no/"));
}

#[test]
fn ranks_are_counted_together_and_share_the_cores() {
    let cores = thread::available_parallelism().unwrap().get();
    let ranks = cores.clamp(2, 8);
    if let Some(program) = subprocess() {
        let ran = run(&[], &simulated(program, ""));
        assert_eq!(
            ["/processes", "/staged_bytes"].map(|it| ran.count(it)),
            [ranks, ranks * LARGE]
        );
        return ran.says(&format!("ran {ranks} processes"));
    }
    if env::var_os("RANK").is_some() {
        let client = Client::start();
        eprintln!();
        io::stdin().lines().next();
        assert_eq!(client.upload(Form::default(), 0, &pattern(LARGE, 1)), 0);
        assert!(threads_named("pinmem-stage").len() < (cores / ranks).max(1));
        eprintln!();
        return io::stdin().lines().for_each(drop);
    }
    // As a launcher, this process makes no CUDA call. All ranks live from before the first copy
    // until after the last.
    let mut rank = std::process::Command::new(env::current_exe().unwrap());
    rank.args(env::args_os().skip(1)).env("RANK", "1");
    let start = |_| {
        rank.stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut all: Vec<_> = (0..ranks).map(start).collect();
    for _ in 0..2 {
        for rank in &mut all {
            io::Read::read_exact(rank.stderr.as_mut().unwrap(), &mut [0]).unwrap();
        }
        for rank in &mut all {
            io::Write::write_all(rank.stdin.as_mut().unwrap(), b"\n").unwrap();
        }
    }
    assert!(
        all.into_iter()
            .all(|mut rank| rank.wait().unwrap().success())
    );
}

#[test]
fn a_run_inside_a_run_reaches_the_driver_and_counts_for_itself() {
    let Some(program) = subprocess() else {
        return assert_eq!(
            Client::start().upload(Form::default(), 0, &pattern(LARGE, 1)),
            0
        );
    };
    let outer = output(&mut under_run(&["--quiet"], &under_run(&[], &program)));
    let summary = String::from_utf8_lossy(&outer.stderr);
    assert!(
        outer.status.success() && summary.contains("(5 MiB sped up)"),
        "{summary}"
    );
}
