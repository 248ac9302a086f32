//! What an address means to a context.
//!
//! A device address is the host address of the bytes with a tag above bit 48: none where host and
//! device agree, 1 for device memory, and 2 + the GPU's number for host memory mapped elsewhere.
//! Where registrations are mapped apart, their tags differ too.
//! So the host faults on a device address, and a kernel on a host address that is not its own.

use super::{
    Handle, Machine,
    context::MAP_HOST,
    memory::{DEVICE_MAP, Kind, PORTABLE, Region, WRITE_COMBINED},
};
use crate::status::*;

const TAG: u32 = 48;

pub fn untagged(address: usize) -> usize {
    address & ((1 << TAG) - 1)
}

pub fn device_memory(host: usize) -> usize {
    host | 1 << TAG
}

/// The answers to the pointer queries.
pub struct Attributes {
    pub kind: Kind,
    pub context: Handle,
    pub gpu: usize,
    pub host: Option<usize>,
    pub device: Option<usize>,
    pub start: usize,
    pub len: usize,
    pub id: u64,
}

impl Machine {
    fn knows(&self, context: Handle, region: &Region) -> bool {
        self.settings.uva || region.context == context || region.flags & PORTABLE != 0
    }

    /// The pinned or managed memory at a host address, as far as `context` knows.
    pub fn host_region(&self, context: Handle, address: usize) -> Option<&Region> {
        let region = self.memory.containing(address)?;
        (region.kind != Kind::Device && self.knows(context, region)).then_some(region)
    }

    /// Where `context` sees the region's first byte.
    fn device_start(&self, context: Handle, region: &Region) -> Option<usize> {
        let (settings, viewer) = (&self.settings, self.contexts.get(&context)?);
        let mapped =
            region.flags & DEVICE_MAP != 0 && (settings.uva || viewer.flags & MAP_HOST != 0);
        let moves_combined = !settings.combined_pointer;
        match region.kind {
            _ if !self.knows(context, region) => None,
            Kind::Device => Some(device_memory(region.start)),
            Kind::Managed => Some(region.start),
            _ if !mapped => None,
            Kind::Allocated
                if settings.uva && !(moves_combined && region.flags & WRITE_COMBINED != 0) =>
            {
                Some(region.start)
            }
            Kind::Registered if settings.uva && settings.host_pointer => Some(region.start),
            Kind::Registered if !settings.contiguous => {
                // The interpreter keeps the highest tags of one byte for itself, so this stays below.
                let scatter = region.id as usize % 23 * 8;
                Some(region.start | (2 + viewer.gpu + scatter) << TAG)
            }
            _ => Some(region.start | (2 + viewer.gpu) << TAG),
        }
    }

    /// The memory at a device address.
    pub fn device_region(&self, context: Handle, address: usize) -> Option<&Region> {
        let region = self.memory.containing(untagged(address))?;
        (self.device_start(context, region)? >> TAG == address >> TAG).then_some(region)
    }

    pub fn host_flags(&mut self, address: usize) -> Status<u32> {
        let context = self.current()?;
        let region = self
            .host_region(context, address)
            .filter(|region| region.is_host());
        region.map(|region| region.flags & 7).ok_or(INVALID_VALUE)
    }

    pub fn host_device_pointer(&mut self, address: usize, flags: u32) -> Status<usize> {
        let context = self.current()?;
        require(flags == 0, INVALID_VALUE)?;
        require(self.settings.mapping, NOT_SUPPORTED)?;
        let region = self.host_region(context, address).ok_or(INVALID_VALUE)?;
        Ok(self.device_start(context, region).ok_or(INVALID_VALUE)? + (address - region.start))
    }

    pub fn pointer_attributes(&mut self, address: usize) -> Option<Attributes> {
        let owner = self.memory.containing(untagged(address))?.context;
        let viewer = self.bound().unwrap_or(owner);
        let region = self
            .host_region(viewer, address)
            .or(self.device_region(viewer, address))?;
        let offset = untagged(address) - region.start;
        let context = if region.is_host() { viewer } else { owner };
        Some(Attributes {
            kind: region.kind,
            context,
            gpu: self.contexts[&context].gpu,
            host: (region.kind != Kind::Device).then_some(region.start + offset),
            device: self
                .device_start(viewer, region)
                .map(|start| start + offset),
            start: address - offset,
            len: region.len,
            id: region.id,
        })
    }
}
