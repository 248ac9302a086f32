//! Copies and fills: checking their ends, and how long the caller waits for them.
#![allow(unsafe_code)]

use super::{Handle, Kind, Machine, Work, memory::READ_ONLY, pointer::untagged};
use crate::{call::Call, status::*};

/// This much of a pageable upload is still in the driver's buffer when the call returns.
const STAGING: usize = 64 << 10;

/// An address, and what the function takes it for.
#[derive(Clone, Copy)]
pub enum Side {
    Host(usize),
    Device(usize),
    Either(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Blocking,
    Async(Handle),
}

impl Machine {
    /// The host address of one end, and its kind unless it is pageable.
    pub fn locate(
        &mut self,
        side: Side,
        len: usize,
        written: bool,
    ) -> Status<(usize, Option<Kind>)> {
        let context = self.current()?;
        let (address, region) = match side {
            Side::Host(at) => (at, self.host_region(context, at)),
            Side::Device(at) => (
                at,
                Some(self.device_region(context, at).ok_or(INVALID_VALUE)?),
            ),
            Side::Either(at) => {
                require(self.settings.uva, INVALID_VALUE)?;
                (
                    at,
                    self.host_region(context, at)
                        .or(self.device_region(context, at)),
                )
            }
        };
        let Some(region) = region else {
            let plausible = address != 0 && untagged(address) == address && len < 1 << 46;
            return require(plausible, INVALID_VALUE).map(|()| (address, None));
        };
        require(len <= region.range().end - untagged(address), INVALID_VALUE)?;
        require(!written || region.flags & READ_ONLY == 0, INVALID_VALUE)?;
        Ok((untagged(address), Some(region.kind)))
    }

    pub fn stream_for(&mut self, mode: Mode) -> Status<Handle> {
        self.current()?;
        self.stream(if let Mode::Async(stream) = mode {
            stream
        } else {
            0
        })
    }
}

impl Call {
    /// # Safety
    /// An end that is pageable must be valid for `len` bytes, and a registered one still mapped.
    pub unsafe fn copy(&mut self, to: Side, from: Side, len: usize, mode: Mode) -> Status {
        let stream = self.stream_for(mode)?;
        if len == 0 {
            return Ok(());
        }
        let (target, source) = (self.locate(to, len, true)?, self.locate(from, len, false)?);
        let ((to, to_kind), (from, from_kind)) = (target, source);
        let (context, blocking) = (self.streams[&stream].context, mode == Mode::Blocking);
        let on_device = |kind| matches!(kind, Some(Kind::Device | Kind::Managed));

        // A graph reads pageable memory anew in each launch.
        if from_kind.is_none() && to_kind == Some(Kind::Device) && !self.captures(stream)? {
            let head = len.saturating_sub(STAGING);
            if head > 0 {
                let work = Work::Copy {
                    to,
                    from,
                    len: head,
                    sample: None,
                };
                let end = self.enqueue(stream, work, true)?;
                self.wait(end.as_slice());
                self.health(context)?;
            }
            // SAFETY: the caller's promise.
            let tail =
                unsafe { std::slice::from_raw_parts((from + head) as *const u8, len - head) };
            let work = Work::Staged {
                to: to + head,
                bytes: tail.to_vec(),
            };
            return self.enqueue(stream, work, blocking).map(drop);
        }

        let waits = from_kind.is_none()
            || to_kind.is_none()
            || (!on_device(to_kind) && !on_device(from_kind))
            || (blocking && (to_kind, from_kind) != (Some(Kind::Device), Some(Kind::Device)));
        // SAFETY: the source lies in a live region.
        let sample =
            (!waits && !on_device(from_kind)).then(|| unsafe { self.sample_source(from, len) });
        let end = self.enqueue(
            stream,
            Work::Copy {
                to,
                from,
                len,
                sample,
            },
            blocking,
        )?;
        if waits {
            self.wait(end.as_slice());
        }
        self.health(context)
    }

    /// Even the blocking form returns at once for device memory.
    pub fn fill(&mut self, to: usize, pattern: &[u8], count: usize, mode: Mode) -> Status {
        let stream = self.stream_for(mode)?;
        if count == 0 {
            return Ok(());
        }
        let len = count.checked_mul(pattern.len()).ok_or(INVALID_VALUE)?;
        require(to.is_multiple_of(pattern.len()), INVALID_VALUE)?;
        let (to, kind) = self.locate(Side::Device(to), len, true)?;
        let blocking = mode == Mode::Blocking;
        let end = self.enqueue(
            stream,
            Work::Fill {
                to,
                len,
                pattern: pattern.into(),
            },
            blocking,
        )?;
        if blocking && kind != Some(Kind::Device) {
            self.wait(end.as_slice());
        }
        Ok(())
    }

    /// Managed memory lives in one place here, so there is nothing to move.
    pub fn prefetch(&mut self, address: usize, len: usize, device: i32, stream: Handle) -> Status {
        self.stream_for(Mode::Async(stream))?;
        if device != -1 {
            self.gpu(device)?;
        }
        let (_, kind) = self.locate(Side::Device(address), len, false)?;
        require(kind == Some(Kind::Managed), INVALID_VALUE)
    }
}
