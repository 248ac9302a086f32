//! Allocating, registering and releasing memory.

use std::{collections::BTreeMap, ops::Range};

use super::{Handle, Machine, Work, copy_number, pointer};
use crate::{
    call::Call,
    os::{self, BLOCK, Pages},
    report::ViolationKind,
    status::*,
};

pub const PORTABLE: u32 = 1;
pub const DEVICE_MAP: u32 = 2;
/// For registration the same bit means I/O memory.
pub const WRITE_COMBINED: u32 = 4;
pub const READ_ONLY: u32 = 8;
const USES_HOST_PAGE_TABLES: u32 = 100;
const GRAIN: usize = 512;
const CONTEXT_COST: usize = 526 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allocated,
    Registered,
    Device,
    Managed,
}

/// One allocation or registration, at the host address of its bytes.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: usize,
    pub len: usize,
    pub kind: Kind,
    pub flags: u32,
    pub context: Handle,
    pub id: u64,
    /// A stream-ordered free is on its way.
    pub doomed: bool,
    /// The memory pool that it came from.
    pub pool: Option<Handle>,
}

impl Region {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Allocated | Kind::Registered)
    }
}

/// Pages from which regions are carved. It goes with the last of them.
struct Block {
    pages: Pages,
    kind: Kind,
    flags: u32,
    context: Handle,
    /// Bytes from here on have never been handed out.
    fresh: usize,
}

#[derive(Default)]
pub struct Memory {
    pub regions: BTreeMap<usize, Region>,
    blocks: BTreeMap<usize, Block>,
    /// Where regions once started, to tell a second free from a wild one.
    released: BTreeMap<usize, Kind>,
}

/// The first place from `start` on where `len` bytes fit between ascending `taken` ranges.
fn first_fit(mut start: usize, len: usize, taken: impl Iterator<Item = Range<usize>>) -> usize {
    for range in taken {
        if start + len <= range.start {
            break;
        }
        start = range.end.next_multiple_of(GRAIN);
    }
    start
}

impl Memory {
    pub fn containing(&self, address: usize) -> Option<&Region> {
        self.overlapping(address..address.saturating_add(1))
    }

    fn overlapping(&self, range: Range<usize>) -> Option<&Region> {
        let (_, region) = self.regions.range(..range.end).next_back()?;
        (region.range().end > range.start).then_some(region)
    }

    /// Finds room in a block like the one wanted. The region then has that block's flags.
    fn carve(&mut self, wanted: &Region) -> Option<(usize, u32)> {
        self.blocks.iter_mut().find_map(|(&base, block)| {
            let alike = (
                block.kind,
                block.context,
                block.flags & WRITE_COMBINED,
                block.pages.len,
            ) == (
                wanted.kind,
                wanted.context,
                wanted.flags & WRITE_COMBINED,
                BLOCK,
            );
            let taken = self
                .regions
                .range(base..base + BLOCK)
                .map(|(_, region)| region.range());
            let start = alike.then(|| first_fit(base, wanted.len, taken))?;
            let end = start - base + wanted.len;
            (end <= BLOCK).then(|| {
                block.pages.dirty(block.fresh..end);
                block.fresh = block.fresh.max(end);
                (start, block.flags)
            })
        })
    }

    /// Each loaded copy has an address zone of its own, so it reuses addresses predictably.
    fn add_block(&mut self, wanted: &Region) -> Status<usize> {
        let len = wanted.len.next_multiple_of(BLOCK);
        let zone = (1 << 45) + (copy_number() << 33);
        let taken = self
            .blocks
            .range(zone..)
            .map(|(&base, block)| base..base + block.pages.len);
        let shared = wanted.kind == Kind::Allocated;
        let pages = Pages::map(first_fit(zone, len, taken), len, shared).ok_or(OUT_OF_MEMORY)?;
        if wanted.kind == Kind::Device || wanted.len < BLOCK {
            pages.dirty(0..wanted.len.min(BLOCK));
        }
        let (
            start,
            Region {
                kind,
                flags,
                context,
                len: fresh,
                ..
            },
        ) = (pages.start, *wanted);
        self.blocks.insert(
            start,
            Block {
                pages,
                kind,
                flags,
                context,
                fresh,
            },
        );
        Ok(start)
    }

    pub fn remove(&mut self, start: usize) {
        self.released.extend(
            self.regions
                .remove(&start)
                .map(|region| (start, region.kind)),
        );
        if let Some((&base, block)) = self.blocks.range(..=start).next_back()
            && self
                .regions
                .range(base..base + block.pages.len)
                .next()
                .is_none()
        {
            self.blocks.remove(&base);
        }
    }

    /// Removes a context's memory. What came from a pool passes to the `heir`, if there is one.
    pub fn forget_context(&mut self, context: Handle, heir: Option<Handle>) {
        let lasts = |region: &Region| heir.is_some() && region.pool.is_some() && !region.doomed;
        let ours = self.regions.values_mut().filter(|it| it.context == context);
        ours.filter(|it| lasts(it))
            .for_each(|it| it.context = heir.unwrap_or(context));
        let owned = self
            .regions
            .values()
            .filter(|region| region.context == context && !lasts(region));
        for start in owned.map(|region| region.start).collect::<Vec<_>>() {
            self.remove(start);
        }
    }

    /// Bytes of pinned host memory, or of device memory, in the contexts chosen.
    fn total(&self, host: bool, chosen: impl Fn(Handle) -> bool) -> usize {
        let regions = self
            .regions
            .values()
            .filter(|r| r.is_host() == host && chosen(r.context));
        regions.map(|region| region.len).sum()
    }

    pub fn pinned(&self) -> usize {
        self.total(true, |_| true)
    }
}

impl Machine {
    /// Contexts take device memory, and so do the page tables of pinned memory.
    pub fn free_device_memory(&self, context: Handle) -> usize {
        let gpu = self.contexts[&context].gpu;
        let here = |handle| self.contexts[&handle].gpu == gpu;
        let contexts = self
            .contexts
            .values()
            .filter(|c| c.gpu == gpu && c.id.is_some())
            .count();
        let tables = (self.memory.total(true, here) >> 30) * BLOCK;
        let used = contexts * CONTEXT_COST
            + tables
            + self.memory.total(false, here)
            + self.idle_in_pools(gpu);
        self.settings.memory.saturating_sub(used)
    }

    fn new_region(&mut self, kind: Kind, len: usize, flags: u32) -> Status<Region> {
        let (context, id) = (self.current()?, self.new_handle() as u64);
        let region = Region {
            start: 0,
            len,
            kind,
            flags,
            context,
            id,
            doomed: false,
            pool: None,
        };
        let room = if region.is_host() {
            self.settings.pin_limit.saturating_sub(self.memory.pinned())
        } else {
            self.free_device_memory(context)
        };
        require(len <= room && len < 1 << 46, OUT_OF_MEMORY).map(|()| region)
    }

    /// Gives the host address of the bytes.
    fn allocate(&mut self, kind: Kind, len: usize, flags: u32) -> Status<usize> {
        let mut region = self.new_region(kind, len, flags)?;
        (region.start, region.flags) = match self.memory.carve(&region) {
            Some(carved) => carved,
            None => (self.memory.add_block(&region)?, flags),
        };
        self.memory.regions.insert(region.start, region);
        Ok(region.start)
    }

    /// With unified addressing all pinned memory is mapped, asked for or not.
    fn effective_flags(&self, flags: u32) -> u32 {
        match (self.settings.mapping, self.settings.uva) {
            (false, _) => flags & !DEVICE_MAP,
            (true, true) => flags | DEVICE_MAP,
            (true, false) => flags,
        }
    }

    pub fn alloc_host(&mut self, len: usize, flags: u32) -> Status<usize> {
        self.current()?;
        require(flags < 8, INVALID_VALUE)?;
        self.unsafe_during_capture()?;
        if len == 0 {
            return Ok(0);
        }
        self.allocate(Kind::Allocated, len, self.effective_flags(flags))
    }

    pub fn alloc_device(&mut self, len: usize) -> Status<usize> {
        self.current()?;
        require(len > 0, INVALID_VALUE)?;
        self.allocate(Kind::Device, len, 0)
            .map(pointer::device_memory)
    }

    pub fn alloc_managed(&mut self, len: usize, flags: u32) -> Status<usize> {
        self.current()?;
        require(self.settings.managed && self.settings.uva, NOT_SUPPORTED)?;
        require(len > 0 && matches!(flags, 1 | 2), INVALID_VALUE)?;
        self.unsafe_during_capture()?;
        self.allocate(Kind::Managed, len, 0)
    }

    pub fn register(&mut self, start: usize, len: usize, flags: u32) -> Status {
        self.current()?;
        let end = start.checked_add(len).ok_or(INVALID_VALUE)?;
        // This machine has no I/O memory, so that flag is wrong for every range.
        require(
            start != 0 && len != 0 && flags & !0b1011 == 0,
            INVALID_VALUE,
        )?;
        let read_only = flags & READ_ONLY != 0;
        let settings = &self.settings;
        require(
            settings.register && (settings.register_read_only || !read_only),
            NOT_SUPPORTED,
        )?;
        self.unsafe_during_capture()?;
        if let Some(other) = self.memory.overlapping(start..end) {
            let registered = other.kind == Kind::Registered;
            return Err(if registered {
                ALREADY_REGISTERED
            } else {
                INVALID_VALUE
            });
        }
        // A page is pinned either for reading or for writing.
        let pages = start / 4096 * 4096..end.saturating_add(4095) / 4096 * 4096;
        let neighbours = [pages.start..start, end..pages.end.max(end)];
        for edge in neighbours.into_iter().filter(|edge| !edge.is_empty()) {
            let other = self.memory.overlapping(edge);
            require(
                other.is_none_or(|other| other.flags & READ_ONLY == flags & READ_ONLY),
                INVALID_VALUE,
            )?;
        }
        for map in os::mappings(start..end).ok_or(INVALID_VALUE)? {
            // A GPU that uses the host's page tables pins nothing, and so takes any mapping.
            let any = self.settings.attributes.get(&USES_HOST_PAGE_TABLES) == Some(&1);
            require(
                map.readable && (map.writable || read_only || any),
                INVALID_VALUE,
            )?;
            if any {
                continue;
            }
            require(!(map.on_disk && map.shared && map.writable), INVALID_VALUE)?;
            if map.on_disk && !map.shared && !map.writable {
                let message =
                    format!("registering {start:#x}, a private read-only map of a disk file");
                self.violate(ViolationKind::WouldHang, message);
                return Err(UNKNOWN);
            }
        }
        require(len < 512 << 30, OUT_OF_MEMORY)?;
        let region = self.new_region(Kind::Registered, len, self.effective_flags(flags))?;
        self.memory
            .regions
            .insert(start, Region { start, ..region });
        Ok(())
    }

    /// The region of one of these kinds that starts at `start`.
    fn releasable(&mut self, start: usize, kinds: &[Kind], unknown: u32) -> Status<Region> {
        match self
            .memory
            .containing(start)
            .filter(|region| !region.doomed)
        {
            Some(region) if region.start == start && kinds.contains(&region.kind) => Ok(*region),
            Some(_) => Err(INVALID_VALUE),
            None => {
                if self
                    .memory
                    .released
                    .get(&start)
                    .is_some_and(|kind| kinds.contains(kind))
                {
                    let message = format!("{} of {start:#x}, which is already gone", self.function);
                    self.violate(ViolationKind::DoubleFree, message);
                }
                Err(unknown)
            }
        }
    }

    pub fn check_unused(&mut self, region: &Region, by: &str) {
        if self.users(region).any(|(_, op)| !op.from_blocking_call) {
            let Region { start, len, .. } = region;
            let message = format!("{by} of {len} bytes at {start:#x}, which unfinished work uses");
            self.violate(ViolationKind::ReleasedInFlight, message);
        }
    }

    pub fn free_async(&mut self, address: usize, stream: Handle) -> Status {
        let stream = self.stream(stream)?;
        require(self.streams[&stream].capture.is_none(), NOT_SUPPORTED)?;
        if address != 0 {
            let region =
                self.releasable(pointer::untagged(address), &[Kind::Device], INVALID_VALUE)?;
            self.memory.regions.insert(
                region.start,
                Region {
                    doomed: true,
                    ..region
                },
            );
            self.memory.released.insert(region.start, region.kind);
            self.enqueue(stream, Work::Free(region), false)?;
        }
        Ok(())
    }
}

impl Call {
    /// Waits for all work, as the real driver does without promising to.
    fn release(&mut self, start: usize, kinds: &[Kind], unknown: u32) -> Status {
        self.unsafe_during_capture()?;
        let region = self.releasable(start, kinds, unknown)?;
        self.health(region.context)?;
        let function = self.function;
        self.check_unused(&region, function);
        self.releasing += 1;
        self.wait(&self.tails(None));
        self.releasing -= 1;
        self.function = function;
        self.health(region.context)?;
        self.releasable(start, kinds, unknown)?;
        // Work queued during the wait would otherwise run on unmapped pages.
        self.check_unused(&region, function);
        self.wait(
            &self
                .users(&region)
                .map(|(position, _)| position)
                .collect::<Vec<_>>(),
        );
        self.memory.remove(start);
        self.trim_pools();
        Ok(())
    }

    pub fn free_host(&mut self, start: usize) -> Status {
        if start == 0 {
            Ok(())
        } else {
            self.release(start, &[Kind::Allocated], INVALID_VALUE)
        }
    }

    pub fn unregister(&mut self, start: usize) -> Status {
        require(start != 0, INVALID_VALUE)?;
        self.release(start, &[Kind::Registered], NOT_REGISTERED)
    }

    pub fn free_device(&mut self, address: usize) -> Status {
        if address == 0 {
            return Ok(());
        }
        self.release(
            pointer::untagged(address),
            &[Kind::Device, Kind::Managed],
            INVALID_VALUE,
        )
    }
}
