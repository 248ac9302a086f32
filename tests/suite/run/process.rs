//! The program's arguments, input, output, signals and end are its own.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::{run, shell, under_run};
use crate::support::{cli, eventually, output};

/// A script under `run` that leads its own process group, as a job of a shell does. It has printed its
/// process id.
pub struct Job {
    pub run: Child,
    pub program: i32,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Job {
    pub fn start(program: &Command) -> Self {
        let mut command = under_run(&["--quiet"], program);
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut run = command.spawn().unwrap();
        let mut lines = BufReader::new(run.stdout.take().unwrap()).lines();
        let program = lines.next().unwrap().unwrap().parse().unwrap();
        let job = Self {
            run,
            program,
            lines,
        };
        eventually("the witness waits", || job.has_witness());
        job
    }

    fn has_witness(&self) -> bool {
        let is_witness = |process: fs::DirEntry| {
            let read = |name| fs::read_to_string(process.path().join(name)).unwrap_or_default();
            read("cmdline") == "signal-witness\0"
                && read("stat").contains(&format!(") S {} ", self.run.id()))
        };
        fs::read_dir("/proc").unwrap().flatten().any(is_witness)
    }

    /// To `run` alone, or to its group.
    pub fn signal(&self, signal: i32, whole_group: bool) {
        let pid = self.run.id() as i32;
        let target = if whole_group { -pid } else { pid };
        // SAFETY: the process is our child.
        assert_eq!(unsafe { libc::kill(target, signal) }, 0);
    }

    fn line(&mut self) -> Option<String> {
        self.lines.next().map(Result::unwrap)
    }
}

/// A process's state as a letter, with `Z` also for one that has gone.
pub fn state(pid: i32) -> char {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ")
        .and_then(|(_, rest)| rest.chars().next())
        .unwrap_or('Z')
}

#[test]
fn it_ends_as_the_program_does() {
    for (script, code, signal) in [
        ("exit 0", Some(0), None),
        ("exit 3", Some(3), None),
        ("kill -TERM $$", None, Some(libc::SIGTERM)),
        ("kill -KILL $$", None, Some(libc::SIGKILL)),
        ("kill -PIPE $$", None, Some(libc::SIGPIPE)),
        ("ulimit -c 0; kill -SEGV $$", None, Some(libc::SIGSEGV)),
    ] {
        let ended = output(&mut under_run(&[], &shell(script)));
        assert_eq!(
            (ended.status.code(), ended.status.signal()),
            (code, signal),
            "{script}"
        );
        assert!(!ended.status.core_dumped() && ended.stderr.starts_with(b"pinmem: "));
    }
}

#[test]
fn a_program_that_cannot_start_and_bad_usage_have_their_codes() {
    for (arguments, code, words) in [
        (
            &["no-such-\x1b[2Jprogram"][..],
            127,
            "cannot start \"no-such-\\u{1b}[2Jprogram\"",
        ),
        (&["/dev/null"], 126, "Permission denied"),
        (&["/"], 126, "cannot start"),
        (&[], 2, "PROGRAM"),
        (
            &["--driver-lib", "/no/driver.so", "true"],
            3,
            "/no/driver.so",
        ),
        (&["--report", "-", "true"], 2, "/dev/stdout"),
        (&["--json", "true"], 2, "use --report FILE"),
        (&["--device", "1", "true"], 2, "CUDA_VISIBLE_DEVICES"),
        (
            &["--report", "/no/folder/x", "echo", "ran"],
            2,
            "cannot write /no/folder/x",
        ),
    ] {
        let ended = output(
            cli()
                .arg("run")
                .args(arguments)
                .env("PATH", "/usr/bin:/bin"),
        );
        let text = String::from_utf8_lossy(&ended.stderr);
        assert!(
            ended.status.code() == Some(code) && text.contains(words),
            "{arguments:?}: {text}"
        );
        assert!(ended.stdout.is_empty());
    }
}

#[test]
fn arguments_reach_the_program_as_they_are() {
    let words = [
        "--json",
        "--size",
        "64",
        "M",
        "bandwidth-test",
        "-csv",
        "--",
        "",
        "--help",
    ];
    let expected = words.map(|word| format!("<{word}>")).concat();
    assert_eq!(
        run(&[], Command::new("printf").arg("<%s>").args(words)).stdout,
        expected
    );
    let without_dashes = output(cli().args(["run", "printf", "<%s>"]).args(words));
    assert_eq!(String::from_utf8_lossy(&without_dashes.stdout), expected);
}

#[test]
fn it_has_the_input_and_its_output_ends_when_it_closes_it() {
    let mut job = Job::start(&shell(
        "echo $$; read line; echo got $line; exec >&-; read line",
    ));
    let mut input = job.run.stdin.take().unwrap();
    input.write_all(b"this\n").unwrap();
    assert_eq!([job.line(), job.line()], [Some("got this".into()), None]);
    input.write_all(b"end\n").unwrap();
    assert!(job.run.wait().unwrap().success());
}

#[test]
fn it_starts_with_the_callers_signal_state_and_no_file_of_ours() {
    let seen = |mut command: Command| {
        // SAFETY: the calls are safe after a fork.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGHUP, libc::SIG_IGN);
                libc::signal(libc::SIGCHLD, libc::SIG_IGN);
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                libc::close(0);
                Ok(())
            })
        };
        String::from_utf8(output(&mut command).stdout).unwrap()
    };
    for words in [
        &["grep", "^Sig[BI]", "/proc/self/status"][..],
        &["ls", "/proc/self/fd"],
    ] {
        let mut program = Command::new(words[0]);
        program.args(&words[1..]);
        let with = seen(under_run(&["--report", "/dev/null"], &program));
        assert!(with == seen(program) && !with.is_empty(), "{with}");
    }
}

#[test]
fn a_signal_to_it_or_to_its_group_reaches_the_program_once() {
    let script = "trap 'echo one' USR1; trap 'echo two' USR2; trap 'exit 9' TERM; echo $$; \
        while :; do read line; done";
    let mut job = Job::start(&shell(script));
    for whole_group in [true, false, true] {
        job.signal(libc::SIGUSR1, whole_group);
        assert_eq!(job.line().unwrap(), "one");
        // Signals are passed on in order, so a second "one" would come before this answer.
        job.signal(libc::SIGUSR2, false);
        assert_eq!(job.line().unwrap(), "two");
    }
    job.signal(libc::SIGTERM, false);
    assert_eq!(job.line(), None);
    assert_eq!(job.run.wait().unwrap().code(), Some(9));
}

#[test]
fn it_stops_and_goes_on_with_the_program() {
    let mut job = Job::start(&shell("echo $$; read line; exit 4"));
    let both = [job.run.id() as i32, job.program];
    for whole_group in [true, false] {
        job.signal(libc::SIGTSTP, whole_group);
        eventually("both have stopped", || both.map(state) == ['T'; 2]);
        job.signal(libc::SIGCONT, whole_group);
        eventually("both go on", || both.map(state) == ['S'; 2]);
    }
    // As by a debugger, which knows nothing of `run`.
    for (signal, expected) in [(libc::SIGSTOP, 'T'), (libc::SIGCONT, 'S')] {
        // SAFETY: the process lives until its input ends.
        unsafe { libc::kill(job.program, signal) };
        eventually("both follow", || both.map(state) == [expected; 2]);
    }
    assert_eq!(job.run.wait().unwrap().code(), Some(4));
}

/// A shell script in which `"$@"` is `pinmem-cli run --quiet`.
fn with_run(script: &str) -> String {
    let mut outer = shell(script);
    outer
        .arg("sh")
        .arg(cli().get_program())
        .args(["run", "--quiet"]);
    String::from_utf8(output(super::simulated(outer, "").stdin(Stdio::null())).stdout).unwrap()
}

#[test]
fn what_it_sends_to_its_parent_reaches_ours() {
    for rest in ["", "; sleep 0.3"] {
        let script =
            format!(r#"trap 'echo told' USR1; "$@" sh -c 'kill -USR1 $PPID{rest}'; echo $?"#);
        assert_eq!(with_run(&script), "told\n0\n");
    }
}

#[test]
fn a_further_pipe_ends_when_the_program_closes_it() {
    // The program waits for a file that the pipe's reader makes at the pipe's end.
    let script = r#"cd "$(mktemp -d)"; "$@" sh -c 'exec 3>&-; until rm made; do sleep 0.01; done' \
        3>&1 >/dev/null | { cat; touch made; }; rmdir "$PWD" && echo ended"#;
    assert_eq!(with_run(script), "ended\n");
}

#[test]
fn a_report_replaces_only_an_earlier_report() {
    let script = r#"f=$(mktemp); echo old >$f; "$@" --report $f no-such-program
        "$@" --report /dev/stdout echo output >>$f; head -n 3 $f; "$@" --report $f true; head -n 1 $f; rm $f"#;
    assert_eq!(with_run(script), "old\noutput\n{\n{\n");
}

#[test]
fn a_program_that_makes_its_own_group_keeps_the_terminal() {
    use std::os::fd::{FromRawFd, OwnedFd};
    let (mut keyboard, mut terminal) = (0, 0);
    // SAFETY: the out-pointers are valid, and the descriptors are new.
    let (mut keyboard, terminal) = unsafe {
        let none = std::ptr::null_mut::<u8>();
        assert_eq!(
            libc::openpty(
                &mut keyboard,
                &mut terminal,
                none.cast(),
                none.cast(),
                none.cast()
            ),
            0
        );
        (
            fs::File::from_raw_fd(keyboard),
            OwnedFd::from_raw_fd(terminal),
        )
    };
    let mut command = under_run(
        &[],
        Command::new("timeout").args(["60", "sh", "-c", "read code; exit $code"]),
    );
    let copy = || terminal.try_clone().unwrap();
    command.stdin(copy()).stdout(copy()).stderr(copy());
    // SAFETY: the calls are safe after a fork.
    unsafe {
        command.pre_exec(|| {
            libc::setsid();
            libc::ioctl(0, libc::TIOCSCTTY, 0);
            Ok(())
        })
    };
    keyboard.write_all(b"7\n").unwrap();
    assert_eq!(command.status().unwrap().code(), Some(7));
}
