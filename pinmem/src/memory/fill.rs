//! Writing the first contents of new memory, on several threads.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::slice;

use super::admission::Admission;
use crate::error::Result;
use crate::os::{pages, parallel};

/// The state that new memory is in.
#[derive(Clone, Copy)]
pub(super) enum Fresh<'a> {
    /// CUDA's allocation, which is in RAM and may hold old bytes.
    Dirty,
    /// Pages of our own, which are zero and not yet in RAM.
    Untouched(&'a Admission),
    /// The same, but shared, so that they become huge only when they are collapsed.
    ToCollapse(&'a Admission),
    /// The same, from the hugetlb pool.
    Hugetlb,
}

/// Copies `data` in, or zeroes. Pages that are zero already are still faulted in here, because the
/// driver would do that on one thread while holding up every launch in the process.
///
/// # Safety
/// `bytes` at `start` are writable and in the given state, and nothing else uses them.
pub(super) unsafe fn fill(
    start: NonNull<u8>,
    bytes: usize,
    state: Fresh<'_>,
    data: Option<&[u8]>,
    threads: Option<usize>,
) -> Result<()> {
    // SAFETY: the caller's promise; `MaybeUninit` asks nothing of the contents.
    let all = unsafe { slice::from_raw_parts_mut(start.as_ptr().cast(), bytes) };
    parallel::for_each_run(all, threads, |offset, run| {
        let mut done = 0;
        while done < run.len() {
            let rest = &mut run[done..];
            let len = match state {
                Fresh::Dirty => rest.len(),
                Fresh::Untouched(admission) => admission.next_step(rest.len())?,
                Fresh::ToCollapse(admission) => {
                    let len = admission.next_step(rest.len())?;
                    pages::collapse(&mut rest[..len]);
                    len
                }
                Fresh::Hugetlb => pages::populate_hugetlb(rest).map(|()| rest.len())?,
            };
            write(
                &mut rest[..len],
                state,
                data.map(|data| &data[offset + done..]),
            );
            done += len;
        }
        Ok(())
    })
}

fn write(to: &mut [MaybeUninit<u8>], state: Fresh<'_>, data: Option<&[u8]>) {
    match (data.map(|data| &data[..to.len()]), state) {
        // SAFETY: both slices have that length, and one is borrowed exclusively.
        (Some(data), _) => unsafe {
            ptr::copy_nonoverlapping(data.as_ptr(), to.as_mut_ptr().cast(), data.len())
        },
        (None, Fresh::Dirty) => to.fill(MaybeUninit::new(0)),
        (None, Fresh::Untouched(_) | Fresh::ToCollapse(_)) => {
            for byte in to.iter_mut().step_by(pages::page_size()) {
                // SAFETY: the pointer comes from an exclusive reference.
                unsafe { byte.as_mut_ptr().write_volatile(0) }
            }
        }
        (None, Fresh::Hugetlb) => {}
    }
}
