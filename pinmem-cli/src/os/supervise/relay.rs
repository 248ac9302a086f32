//! Passes signals to the program, and its stops and its end to our parent.

use std::ffi::c_int;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, WaitOptions};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use super::signals::{self, Arrival, is_stopped};

/// A signal waits this long for the witness before it is passed on. If the witness is later still,
/// the program gets the signal twice, which is better than never.
const WAIT_FOR_WITNESS: Duration = Duration::from_millis(100);

/// Nothing announces that the program has made a group of its own, so on a terminal we look this often.
const LOOK_EVERY: Duration = Duration::from_millis(250);

const STOPS: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// A signal that has come to one of us and the witness, and not yet to the other.
struct Unpaired {
    signal: c_int,
    since: Instant,
    is_witnessed: bool,
    /// Who is to get it, unless the witness turns out to have had it too.
    owed_to: Option<Pid>,
}

impl Unpaired {
    fn time_left(&self) -> Duration {
        WAIT_FOR_WITNESS.saturating_sub(self.since.elapsed())
    }
}

pub(super) struct Relay {
    program: Pid,
    witness: Option<Pid>,
    terminal: Option<OwnedFd>,
    unpaired: Vec<Unpaired>,
}

/// The terminal, if a shell has made us a job of our own on it, and not part of a pipeline.
pub(super) fn terminal() -> Option<OwnedFd> {
    let is_job = process::getpgrp() == process::getpid();
    let is_alone = io::stdin().is_terminal() && io::stdout().is_terminal();
    (is_job && is_alone).then(|| io::stdin().as_fd().try_clone_to_owned().ok())?
}

impl Relay {
    pub fn new(program: Pid, witness: Option<Pid>, terminal: Option<OwnedFd>) -> Self {
        let unpaired = Vec::new();
        Self {
            program,
            witness,
            terminal,
            unpaired,
        }
    }

    pub fn until_end(mut self) -> io::Result<ExitStatus> {
        loop {
            let changes = WaitOptions::NOHANG | WaitOptions::UNTRACED;
            let status = process::waitpid(Some(self.program), changes)?.map(|(_, status)| status);
            if let Some(ended) = status.filter(|status| !status.stopped()) {
                self.pass_on_last_words();
                return Ok(ExitStatus::from_raw(ended.as_raw()));
            }
            match status.and_then(|status| status.stopping_signal()) {
                Some(stop) => self.stop_too(stop),
                None => self.take_next_signal(),
            }
            self.lend_terminal();
        }
    }

    /// The shell watches us, so we stop with the program. If only the program is then continued, as by
    /// a debugger, the witness continues us.
    fn stop_too(&mut self, stop: c_int) {
        // Being continued discards a stop that is pending, which would leave its twin unpaired.
        while let Some(arrival) = signals::next(Some(Duration::ZERO)) {
            self.note(arrival);
        }
        let needs_terminal = [libc::SIGTTIN, libc::SIGTTOU].contains(&stop);
        if !(needs_terminal && self.lend_terminal()) {
            self.witness
                .inspect(|&witness| signals::tell(witness, stop));
            signals::take_default_action(stop);
            self.witness.inspect(|&witness| signals::tell(witness, 0));
        }
    }

    /// What the program sent to its parent just before its end is still owed. What is owed to the
    /// program is dropped, since its id may be another's by now.
    fn pass_on_last_words(&mut self) {
        let mut patience = Duration::ZERO;
        while let Some(Arrival {
            signal,
            sender,
            value,
        }) = signals::next(Some(patience))
        {
            if sender == Some(self.program) {
                self.pair(signal, false, sender);
                patience = WAIT_FOR_WITNESS;
            } else if let Some(signal) = value.filter(|_| sender == self.witness) {
                self.pair(signal, true, sender);
            }
        }
        for it in &self.unpaired {
            let parent = it.owed_to.filter(|&to| to != self.program);
            parent.inspect(|&parent| signals::send(parent, it.signal));
        }
    }

    /// Waits for a signal, or until one that came earlier is due to be passed on.
    fn take_next_signal(&mut self) {
        let due = self.unpaired.first().map(Unpaired::time_left);
        match signals::next(due.or(self.terminal.as_ref().map(|_| LOOK_EVERY))) {
            Some(arrival) => self.note(arrival),
            None => {
                for it in self.unpaired.extract_if(.., |it| it.time_left().is_zero()) {
                    it.owed_to.inspect(|&to| signals::send(to, it.signal));
                }
            }
        }
    }

    fn note(&mut self, arrival: Arrival) {
        let is_witnessed = arrival.sender.is_some() && arrival.sender == self.witness;
        let reported = arrival.value.filter(|_| is_witnessed);
        match reported.unwrap_or(arrival.signal) {
            libc::SIGCONT if reported.is_none() => self.go_on(!is_witnessed),
            libc::SIGCONT | libc::SIGCHLD => {}
            signal => self.pair(signal, is_witnessed, arrival.sender),
        }
    }

    fn go_on(&mut self, with_program: bool) {
        for it in &mut self.unpaired {
            it.owed_to
                .take_if(|_| with_program && STOPS.contains(&it.signal));
        }
        // `SIGSTOP` to the group stops the witness too.
        self.witness
            .inspect(|&witness| signals::send(witness, libc::SIGCONT));
        // A program that runs has had the signal by way of the group.
        if with_program && !self.lend_terminal() && is_stopped(self.program) {
            self.send_as_to_group(libc::SIGCONT);
        }
    }

    fn pair(&mut self, signal: c_int, is_witnessed: bool, sender: Option<Pid>) {
        let is_twin = |it: &Unpaired| it.signal == signal && it.is_witnessed != is_witnessed;
        if let Some(twin) = self.unpaired.iter().position(is_twin) {
            self.unpaired.remove(twin);
            if self.has_own_group() {
                self.send_as_to_group(signal);
            }
            return;
        }
        let owed_to = match sender {
            _ if is_witnessed => None,
            Some(sender) if sender == self.program => process::getppid(),
            _ => Some(self.program),
        };
        let since = Instant::now();
        self.unpaired.push(Unpaired {
            signal,
            since,
            is_witnessed,
            owed_to,
        });
    }

    /// Programs such as `timeout` make a group of their own. Without us they would have led the shell's
    /// job, so that this changed nothing. So that group gets what ours does: signals, and the terminal.
    fn has_own_group(&self) -> bool {
        process::getpgid(Some(self.program)) == Ok(self.program)
    }

    fn send_as_to_group(&self, signal: c_int) {
        match self.has_own_group() {
            true => signals::send_to_group(self.program, signal),
            false => signals::send(self.program, signal),
        }
    }

    /// Gives the terminal to the program's own group if ours has it, and says whether it did.
    fn lend_terminal(&self) -> bool {
        let is_lent = self.terminal.as_ref().is_some_and(|terminal| {
            self.has_own_group()
                && tcgetpgrp(terminal) == Ok(process::getpgrp())
                && tcsetpgrp(terminal, self.program).is_ok()
        });
        if is_lent {
            // It may have been stopped for using the terminal before this.
            signals::send_to_group(self.program, libc::SIGCONT);
        }
        is_lent
    }
}
