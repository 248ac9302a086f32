//! The child's two tasks: listing one API's devices, and measuring one case on one of them.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use pinmem::{Device, PinnedBuffer};
use serde::{Deserialize, Serialize};

use super::buffers::{ClEnd, ClHostBuffer, DeviceEnd, Memory, PAGE};
use super::devices;
use crate::child::task::{Sink, Task};
use crate::commands::bench::raw::{Allocation, Allocator};
use crate::commands::bench::timing::{gb_per_s, seconds, timed};
use crate::commands::bench::{buffers::pageable, pattern};
use crate::gpu::query;
use crate::report::check::Bandwidth;
use crate::report::id::Direction;
use crate::report::opencl::{self, Api, Case, Figures, HostPtr};
use crate::report::statistics::median;
use crate::size::MIB;

/// After one untimed copy. Five are the fewest of which `bench` takes a median.
const SAMPLES: usize = 5;
/// The first copies of a process make the driver set things up, so this much is copied beforehand.
const WARM_UP: usize = 4 * MIB;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ListDevices(pub Api);

impl Task for ListDevices {
    const NAME: &'static str = "opencl-devices";
    type Event = opencl::Device;

    fn run(self, sink: &Sink<opencl::Device>) -> Result<()> {
        sink.step("listing the devices");
        let found = match self.0 {
            Api::Cuda => devices::of_cuda()?,
            Api::OpenCl => devices::of_opencl()?,
        };
        found.into_iter().for_each(|device| sink.send(device));
        Ok(())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RunCase {
    pub case: Case,
    pub device: u32,
    pub bytes: usize,
    /// CUDA's number for the device, if it is one of CUDA's GPUs.
    pub same_gpu: Option<u32>,
    /// The CUDA GPU through which memory is pinned.
    pub pin_with: Option<u32>,
}

enum HostEnd {
    Memory(Memory),
    OpenCl(ClHostBuffer),
}

impl HostEnd {
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Memory(memory) => memory,
            Self::OpenCl(buffer) => buffer.bytes(),
        }
    }
}

impl Task for RunCase {
    const NAME: &'static str = "opencl";
    type Event = Figures;

    fn run(self, sink: &Sink<Figures>) -> Result<()> {
        sink.step("making a context");
        let pins = matches!(self.case, Case::Pinmem(_));
        let index = self.same_gpu.or(self.pin_with.filter(|_| pins));
        match index.map(|index| Device::new(index as usize)).transpose()? {
            Some(cuda) => cuda.with_context(|| self.measure(Some(&cuda), sink))?,
            None => self.measure(None, sink),
        }
    }
}

impl RunCase {
    /// `cuda`'s context is current.
    fn measure(&self, cuda: Option<&Device>, sink: &Sink<Figures>) -> Result<()> {
        let mut gpu = match self.case.api() {
            Api::Cuda => DeviceEnd::cuda(cuda.context("no CUDA GPU")?, self.bytes)?,
            Api::OpenCl => {
                let found = devices::opencl_handles()?
                    .into_iter()
                    .nth(self.device as usize);
                let (_, device) = found.context("OpenCL no longer shows this device")?;
                DeviceEnd::OpenCl(ClEnd::new(device, self.bytes)?)
            }
        };
        for direction in Direction::BOTH {
            gpu.copy(direction, &mut vec![0; self.bytes.min(WARM_UP)])?;
        }
        // OpenCL cannot tell how much memory is free, but CUDA sees what both APIs take.
        let meter = cuda.filter(|_| self.same_gpu.is_some());
        let free = || {
            meter
                .map(|cuda| query::free_memory(cuda.driver()))
                .transpose()
        };
        let before = free()?;

        sink.step("pinning");
        let (mut host, pin_time) = self.pin(cuda, &gpu)?;
        let pinned = free()?;
        pattern::fill(host.bytes());
        sink.step("uploading");
        let h2d_gb_per_s = self.rate(&mut host, &mut gpu, Direction::Up)?;
        // The data can now be right in the end only if it has crossed both ways.
        pattern::poison(host.bytes());
        sink.step("downloading");
        let d2h_gb_per_s = self.rate(&mut host, &mut gpu, Direction::Down)?;
        pattern::verify(host.bytes(), 0)?;

        let taken = before.zip(pinned.min(free()?));
        sink.send(Figures {
            bandwidth: Bandwidth {
                h2d_gb_per_s,
                d2h_gb_per_s,
            },
            pin_ms: pin_time.map(|time| seconds(time) * 1e3),
            device_memory_bytes: taken.map(|(before, least)| before.saturating_sub(least) as u64),
        });
        sink.step("releasing the buffers");
        Ok(())
    }

    /// The host's end, and the time until it could be written, if it is pinned.
    fn pin(&self, cuda: Option<&Device>, gpu: &DeviceEnd) -> Result<(HostEnd, Option<Duration>)> {
        let bytes = self.bytes;
        Ok(match (self.case, cuda, gpu) {
            (Case::Pageable(_), ..) => (HostEnd::Memory(Box::new(pageable(bytes)?)), None),
            (Case::Pinmem(_), Some(cuda), _) => {
                let (buffer, time) = timed(|| PinnedBuffer::zeroed(cuda, bytes))?;
                (HostEnd::Memory(Box::new(buffer)), Some(time))
            }
            (Case::HostAlloc, Some(cuda), _) => {
                let allocator = Allocator::Driver(cuda.driver(), 0);
                let (memory, time) = timed(|| Allocation::new(allocator, bytes))?;
                (HostEnd::Memory(Box::new(memory.zeroed())), Some(time))
            }
            (Case::Map(flag) | Case::Copy(flag), _, DeviceEnd::OpenCl(end)) => {
                let own = (flag == HostPtr::Use).then(|| pageable(bytes + PAGE));
                let own = own.transpose()?.map(Vec::leak);
                let (buffer, time) = timed(|| ClHostBuffer::new(end, bytes, own))?;
                (HostEnd::OpenCl(buffer), Some(time))
            }
            (case, ..) => bail!("{case} cannot run on this device"),
        })
    }

    /// The median GB/s in one direction.
    fn rate(&self, host: &mut HostEnd, gpu: &mut DeviceEnd, direction: Direction) -> Result<f64> {
        let mut copy = || match (self.case, &mut *host, &mut *gpu) {
            (Case::Copy(_), HostEnd::OpenCl(buffer), DeviceEnd::OpenCl(end)) => {
                buffer.copy(end, direction)
            }
            (_, host, gpu) => Ok(timed(|| gpu.copy(direction, host.bytes()))?.1),
        };
        copy()?;
        let samples = (0..SAMPLES).map(|_| Ok(gb_per_s(self.bytes, copy()?)));
        Ok(median(&samples.collect::<Result<Vec<_>>>()?))
    }
}
