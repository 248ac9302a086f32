//! What staging and saving need of a file and the standard library does not offer.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

/// How a file was opened.
#[derive(Default)]
pub(crate) struct Flags {
    /// If it is open for direct I/O: the multiple that offsets, lengths and addresses must be.
    pub direct_align: Option<usize>,
    pub append: bool,
}

pub(crate) use system::*;

#[cfg(target_os = "linux")]
mod system {
    use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_getfl, fcntl_setfl, statx};

    use super::{File, Flags, io};
    use crate::os::pages::page_size;
    use crate::sync::{Mutex, lock};

    /// Held while a file's `O_DIRECT` is off. Another transfer that looked then would take the file
    /// for an ordinary one, and fail once the flag was back.
    static SWITCHING: Mutex<()> = Mutex::new(());

    pub fn flags(file: &File) -> io::Result<Flags> {
        let _switching = lock(&SWITCHING);
        let flags = fcntl_getfl(file)?;
        Ok(Flags {
            direct_align: flags.contains(OFlags::DIRECT).then(|| direct_align(file)),
            append: flags.contains(OFlags::APPEND),
        })
    }

    /// File systems can state this from Linux 6.1 on. Those that do not, as older Lustre, need a
    /// page at most.
    fn direct_align(file: &File) -> usize {
        let stat = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
        match stat.map(|it| it.stx_dio_offset_align.max(it.stx_dio_mem_align)) {
            Ok(stated @ 1..) => (stated as usize).next_power_of_two(),
            _ => page_size(),
        }
    }

    /// Turns direct I/O on or off. A file system without it refuses to turn it on.
    pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
        let mut flags = fcntl_getfl(file)?;
        flags.set(OFlags::DIRECT, direct);
        Ok(fcntl_setfl(file, flags)?)
    }

    /// Has `call` reach a direct file through the page cache.
    pub fn without_direct<T>(file: &File, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _switching = lock(&SWITCHING);
        set_direct(file, false)?;
        let result = call();
        set_direct(file, true)?;
        result
    }

    /// Takes the room for a new file at once. It fails only for lack of room: not every file system
    /// can do it, and any other trouble shows in the writes.
    #[cfg(feature = "safetensors")]
    pub fn reserve(file: &File, bytes: u64) -> io::Result<()> {
        use rustix::fs::{FallocateFlags, fallocate};
        use rustix::io::Errno;

        match fallocate(file, FallocateFlags::empty(), 0, bytes) {
            Err(cause @ (Errno::NOSPC | Errno::DQUOT)) => Err(cause.into()),
            _ => Ok(()),
        }
    }

    /// Dropping a file ignores errors, but this is where NFS reports a write beyond a quota.
    #[cfg(feature = "safetensors")]
    pub fn close(file: File) -> io::Result<()> {
        // SAFETY: the descriptor was the file's, which has given it up.
        match unsafe { libc::close(std::os::fd::IntoRawFd::into_raw_fd(file)) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    #[cfg(feature = "safetensors")]
    pub fn host_name() -> Option<Vec<u8>> {
        Some(rustix::system::uname().nodename().to_bytes().to_vec())
    }
}

/// Other systems do not tell how a file was opened, and can do without the rest.
#[cfg(not(target_os = "linux"))]
#[allow(dead_code, reason = "some serve only the `safetensors` feature")]
mod system {
    use super::{File, Flags, io};

    pub fn flags(_: &File) -> io::Result<Flags> {
        Ok(Flags::default())
    }

    pub fn set_direct(_: &File, _direct: bool) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn without_direct<T>(_: &File, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        call()
    }

    pub fn reserve(_: &File, _bytes: u64) -> io::Result<()> {
        Ok(())
    }

    pub fn close(_: File) -> io::Result<()> {
        Ok(())
    }

    pub fn host_name() -> Option<Vec<u8>> {
        None
    }
}
