//! The one owner of a pinned range, under every public kind of pinned memory.
#![allow(unsafe_code)]

use std::mem;
use std::ptr::NonNull;

use super::explain;
use super::registration::{Registration, Request, unless_gone};
use crate::api::pinned_ranges::{Listed, Listing};
use crate::device::Device;
use crate::error::Result;
use crate::flags::{AllocFlags, Api, Origin};
use crate::os::fork;
use crate::os::maps::Mapping;
use crate::os::page_cache::PinnedCache;
use crate::os::pages::Pages;

/// A pinned range. It gives no access to the bytes; the types above it do.
#[allow(missing_debug_implementations)]
pub struct Region {
    pub(crate) device: Device,
    pub(crate) flags: AllocFlags,
    pub(crate) start: NonNull<u8>,
    /// `None` when empty or released.
    pin: Option<Backing>,
}

/// How a region was pinned, and so how it is released.
enum Backing {
    /// CUDA's allocation, which begins at or before `start`.
    Allocated {
        api: Api,
        base: NonNull<u8>,
        _listed: Listed,
    },
    /// Our own mapping, registered through the driver.
    Pages(Registration, Pages),
    /// The caller's memory.
    Registered {
        registration: Registration,
        _cache: PinnedCache,
    },
}

// SAFETY: the pointers are only handed to CUDA, which takes them on any thread.
unsafe impl Send for Region {}
// SAFETY: `&Region` changes nothing.
unsafe impl Sync for Region {}

impl Region {
    /// A region of no bytes. CUDA is not asked, since it answers with a null pointer or an error.
    pub(crate) fn empty(device: &Device, start: NonNull<u8>, flags: AllocFlags) -> Result<Self> {
        fork::refuse_in_child()?;
        Ok(Self::unpinned(device, start, flags))
    }

    fn unpinned(device: &Device, start: NonNull<u8>, flags: AllocFlags) -> Self {
        Self {
            device: device.clone(),
            flags,
            start,
            pin: None,
        }
    }

    fn owning(mut self, backing: Backing) -> Self {
        self.pin = Some(backing);
        self
    }

    /// Has CUDA allocate `bytes` (not zero), whose contents are unspecified.
    pub(super) fn allocate(
        device: &Device,
        api: Api,
        bytes: usize,
        align: usize,
        flags: AllocFlags,
    ) -> Result<Self> {
        /// Driver 580 was seen to align its allocations to this many bytes.
        const USUAL_ALIGN: usize = 512;
        let current = device.enter()?;
        // CUDA promises no alignment, but the usual one is enough for most types. So the exact size
        // is tried first, and extra bytes are asked for only if the result is misaligned.
        let mut slack = if align <= USUAL_ALIGN { 0 } else { align };
        loop {
            let base = current.host_alloc(api, bytes + slack, flags);
            let base = base.map_err(|error| explain::note_size(error, bytes))?;
            let skip = base.align_offset(align);
            if skip <= slack {
                // SAFETY: `skip` is within the slack.
                let region = Self::unpinned(device, unsafe { base.add(skip) }, flags);
                let first = region.start.addr().get();
                let _listed =
                    Listed::new(Listing::whole(first..first + bytes, Origin::Allocated(api)));
                return Ok(region.owning(Backing::Allocated { api, base, _listed }));
            }
            // SAFETY: allocated just above and never used.
            unsafe { current.host_free(api, base) }?;
            slack = align;
        }
    }

    /// Registers the first `bytes` (not zero) of our own pages, at once or in sections of `section`
    /// bytes. Before each, `prepare` is called with the offset of its end.
    pub(super) fn from_pages(
        device: &Device,
        pages: Pages,
        bytes: usize,
        flags: AllocFlags,
        section: Option<usize>,
        prepare: impl FnMut(usize) -> Result<()>,
    ) -> Result<Self> {
        let start = pages.start();
        let request = Request {
            api: Api::Driver,
            start,
            bytes,
            flags: flags.for_registration(),
            section,
            forks: None,
        };
        let mut registration = Registration::new(request, Origin::Pages);
        // SAFETY: the region owns the pages, and unregisters before it unmaps.
        let outcome = unsafe { registration.register(device, prepare) };
        // After an error the region is dropped, which releases the sections that were registered.
        let region =
            Self::unpinned(device, start, flags).owning(Backing::Pages(registration, pages));
        outcome.map(|()| region)
    }

    /// Registers someone else's memory. The page cache in `mappings` is counted as pinned meanwhile.
    /// Before each section, `prepare` is called with the offset of its end.
    ///
    /// If a later section fails, others may have begun to copy from the earlier ones. So `quiesce` is
    /// called with their size in bytes before they are released.
    ///
    /// # Safety
    /// The range stays mapped until [`release`](Self::release) succeeds or the region drops. Once
    /// `quiesce` has returned, the GPU does not use those bytes.
    pub(super) unsafe fn register(
        device: &Device,
        request: Request,
        mappings: &[Mapping],
        prepare: impl FnMut(usize) -> Result<()>,
        quiesce: &dyn Fn(usize),
    ) -> Result<Self> {
        let mut registration = Registration::new(request, Origin::Registered(request.api));
        // SAFETY: the caller's promise.
        let outcome = unsafe { registration.register(device, prepare) };
        if let (Err(_), pinned @ 1..) = (&outcome, registration.pinned_bytes()) {
            quiesce(pinned);
        }
        let first = request.start.addr().get();
        let backing = |_cache| Backing::Registered {
            registration,
            _cache,
        };
        let region = Self::unpinned(
            device,
            request.start,
            AllocFlags::of_registration(request.flags),
        );
        let Err(error) = outcome else {
            return Ok(region.owning(backing(PinnedCache::new(
                mappings,
                &(first..first + request.bytes),
            ))));
        };
        Err(
            match region.owning(backing(PinnedCache::default())).release() {
                Ok(()) => error,
                Err(refusal) => error.note(format_args!(
                    "then {}, so a part of the memory stays registered and must never be freed",
                    refusal.problem()
                )),
            },
        )
    }

    pub(crate) fn origin(&self) -> Option<Origin> {
        self.pin.as_ref().map(|backing| match backing {
            Backing::Allocated { api, .. } => Origin::Allocated(*api),
            Backing::Pages(registration, _) | Backing::Registered { registration, .. } => {
                registration.origin()
            }
        })
    }

    /// Checks that `device` may use this memory.
    pub(crate) fn check_usable_with(&self, device: &Device) -> Result<()> {
        if self.flags.contains(AllocFlags::PORTABLE) && self.device.driver() == device.driver() {
            return self.device.check_not_reset(device);
        }
        self.device
            .check_usable_with(device, "pinned memory that is not portable")
    }

    /// Unpins the range, and frees it if it is ours. After an error it stays pinned for good, and
    /// whoever owns registered memory must leak it: CUDA would go on using the old pages for
    /// whatever came to live at that address.
    pub(super) fn release(&mut self) -> Result<()> {
        let Some(mut backing) = self.pin.take() else {
            return Ok(());
        };
        let device = &self.device;
        // SAFETY: we pinned it with this device. Every transfer holds or borrows the region's owner
        // until it ends, so neither the GPU nor the host uses the memory any more.
        let outcome = unsafe {
            match &mut backing {
                Backing::Allocated { api, base, .. } => {
                    unless_gone(device, |current| current.host_free(*api, *base))
                }
                Backing::Pages(registration, pages) => {
                    registration.unregister(device, |offsets| pages.discard(offsets))
                }
                Backing::Registered { registration, .. } => registration.unregister(device, drop),
            }
        };
        if outcome.is_err() {
            mem::forget(backing);
        }
        outcome
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
