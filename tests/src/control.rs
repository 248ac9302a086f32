//! The exported door through which [`Simulator`](crate::Simulator) reaches its loaded copy.
//!
//! Requests and replies are text, since the two sides share neither statics nor an allocator.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_void},
    sync::atomic::Ordering::Relaxed,
};

use crate::{
    call::{CALLS_AFTER_FORK, Call},
    faults::is_known,
    model::Machine,
};

pub type Reply = unsafe extern "C" fn(sink: *mut c_void, text: *const u8, len: usize);
pub type Control = unsafe extern "C" fn(*const c_char, Reply, *mut c_void) -> bool;

/// Hands `reply` the answer and returns true, or the reason there is none and returns false.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuda_sim_control(
    request: *const c_char,
    reply: Reply,
    sink: *mut c_void,
) -> bool {
    // SAFETY: the caller passes a C string.
    let answer = serve(&unsafe { CStr::from_ptr(request) }.to_string_lossy());
    let (Ok(text) | Err(text)) = &answer;
    // SAFETY: the caller passes a function that takes its sink and borrowed text.
    unsafe { reply(sink, text.as_ptr(), text.len()) };
    answer.is_ok()
}

fn lines<T: ToString>(items: &[T]) -> String {
    items.iter().map(|item| item.to_string() + "\n").collect()
}

fn serve(request: &str) -> Result<String, String> {
    let (verb, argument) = request.split_once(' ').unwrap_or((request, ""));
    if verb == "calls-after-fork" {
        return Ok(CALLS_AFTER_FORK.load(Relaxed).to_string());
    }
    let mut call = Call::lock();
    match verb {
        "violations" => return Ok(lines(&call.violations)),
        "take-violations" => return Ok(lines(&std::mem::take(&mut call.violations))),
        "leaks" => return Ok(lines(&call.leaks())),
        "fired" => return Ok(lines(&call.faults.fired)),
        "calls" if is_known(argument) => return Ok(call.faults.count(argument).to_string()),
        "take-queried-events" => {
            let events = std::mem::take(&mut call.queried_events);
            return Ok(lines(&Vec::from_iter(events)));
        }
        "pinned" => return Ok(call.memory.pinned().to_string()),
        "waiters" => return Ok(call.waiters.to_string()),
        "pending" => {
            return Ok(call
                .streams
                .values()
                .map(|s| s.ops.len())
                .sum::<usize>()
                .to_string());
        }
        "ignore-environment" => *call = Machine::default(),
        "set" => call.configure(argument)?,
        "clear-faults" => call.faults.clear(),
        "hold" => call.hold(argument.parse().ok()),
        "release" => call.end_hold(argument.parse().ok()),
        "finish" => call.wait(&call.tails(None)),
        "kill" => call.kill_all(argument.parse().map_err(|_| "not a status code")?),
        _ => return Err(format!("cannot answer {request:?}")),
    }
    call.wake();
    Ok(String::new())
}
