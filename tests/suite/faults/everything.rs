//! One live value of every type that has something to do when it is dropped.

use std::sync::Arc;

use pinmem::{
    AllocOptions, Api, Arena, Device, DeviceBuffer, Event, Method, PinnedBuffer, Pool,
    RegisterOptions, Registered, RegisteredReadOnly, Result, Stager, StagerOptions, Stream,
    Transfer, TransferFuture, WriteCombinedBuffer,
};

use super::{KIB, MIB};
use crate::support::{Machine, eventually, open, pattern};

/// Enough for a stager to use its threads.
pub const LEN: usize = 768 * KIB;

type Ends = (PinnedBuffer<u8>, DeviceBuffer<u8>);

/// Whatever holds bytes holds `data`.
pub struct Everything {
    pub data: Vec<u8>,
    pub future: TransferFuture<Ends>,
    pub transfer: Transfer<Ends>,
    pub events: [Event; 2],
    /// From the driver, the runtime, the tuned path and the pool.
    pub buffers: [PinnedBuffer<u8>; 4],
    pub combined: WriteCombinedBuffer<u8>,
    pub registered: [Registered<Vec<u8>>; 2],
    pub read_only: RegisteredReadOnly<Vec<u8>>,
    pub gpu: DeviceBuffer<u8>,
    pub arena: Arena,
    pub stager: Stager,
    /// It has one block cached and one parked.
    pub pool: Pool,
    pub stream: Stream,
    pub device: Device,
}

impl Everything {
    #[track_caller]
    pub fn new(machine: &Machine, seed: u64) -> Self {
        Self::on(open(machine, 0), pattern(LEN, seed)).expect("one of everything")
    }

    fn on(device: Device, data: Vec<u8>) -> Result<Self> {
        let (stream, pool) = (Stream::new(&device)?, Pool::new(&device));
        let pinned = |method| AllocOptions::new().method(method).copy_of(&device, &data);
        let registered = |api| {
            RegisterOptions::new()
                .api(api)
                .register(&device, data.clone())
        };
        let upload = |host| {
            Ok::<_, pinmem::Error>(stream.upload(host, DeviceBuffer::zeroed(&device, LEN)?)?)
        };

        let mut lease = pool.lease(LEN)?;
        lease.copy_from_slice(&data);
        let (parked, gpu) = upload(pool.lease(LEN)?)?.split();
        drop(pool.lease::<u8>(KIB)?);
        parked.detach();
        let mut gpu = gpu.wait()?;
        let mut stager = StagerOptions::new()
            .threads(3)
            .max_bytes(2 * MIB)
            .build(&device)?;
        stager.upload(&stream, &data, &mut gpu)?;
        let mut combined = WriteCombinedBuffer::zeroed(&device, LEN)?;
        combined.write(0, &data)?;
        Ok(Self {
            buffers: [
                pinned(Method::Driver)?,
                pinned(Method::Runtime)?,
                pinned(Method::Pages)?,
                lease,
            ],
            registered: [registered(Api::Driver)?, registered(Api::Runtime)?],
            read_only: RegisteredReadOnly::new(&device, data.clone())?,
            arena: Arena::new(&device, KIB)?,
            future: upload(pinned(Method::Pages)?)?.into_future(),
            transfer: upload(pinned(Method::Driver)?)?,
            events: [stream.record()?, stream.record_timed()?],
            data,
            combined,
            gpu,
            stager,
            pool,
            stream,
            device,
        })
    }

    /// Checks that each value still holds its bytes, and that the GPU still sees those pages.
    #[track_caller]
    pub fn check(&mut self) {
        self.copy_around().expect("everything still works");
    }

    fn copy_around(&mut self) -> Result<()> {
        let (stream, gpu, other) = (&self.stream, &mut self.gpu, pattern(LEN, u64::MAX));
        assert!(gpu.to_vec()? == self.data, "device memory changed");
        let buffers = self.buffers.iter_mut().map(|buffer| &mut buffer[..]);
        let registered = self.registered.iter_mut().map(|memory| &mut memory[..]);
        for (index, host) in buffers.chain(registered).enumerate() {
            assert!(*host == self.data[..], "host memory {index} changed");
            let info = self.device.pointer_info(host.as_ptr())?;
            assert!(info.is_pinned(), "host memory {index} is no longer pinned");
            // A write first, since that is what would part the host's page from the GPU's.
            host.copy_from_slice(&other);
            stream.upload_blocking(&*host, &mut *gpu)?;
            assert!(gpu.to_vec()? == other, "the GPU misses writes to {index}");
            self.stager.upload(stream, &self.data, &mut *gpu)?;
            stream.download_blocking(&*gpu, &mut *host)?;
            assert!(*host == self.data[..], "the host misses writes to {index}");
        }
        stream.upload_blocking(&self.combined, &mut *gpu)?;
        assert!(gpu.to_vec()? == self.data, "write-combined memory changed");
        stream.upload_blocking(&self.read_only, &mut *gpu)?;
        assert!(gpu.to_vec()? == self.data, "read-only memory changed");
        self.pool.lease::<u8>(LEN)?;
        self.events.iter().try_for_each(Event::wait)
    }
}

/// Waits for the thread that releases detached buffers, by giving it one more from a machine of
/// its own. That thread takes finished transfers in order.
pub struct Releaser {
    buffer: Arc<PinnedBuffer<u8>>,
    stream: Stream,
    machine: Machine,
}

impl Releaser {
    pub fn new() -> Self {
        // The thread lets go of the last event a moment after the buffer.
        let machine = Machine::simulated("").allow_leaks();
        let device = open(&machine, 0);
        Self {
            buffer: Arc::new(PinnedBuffer::zeroed(&device, 1).unwrap()),
            stream: Stream::new(&device).unwrap(),
            machine,
        }
    }

    /// Returns once every transfer that was finished and detached by now has been dealt with.
    pub fn catch_up(&self) {
        // The thread polls each stream when it is due, which is within 2 ms, and in no order that a
        // test can rely on. So one round starts after that time, and a second shows that it is over.
        std::thread::sleep(std::time::Duration::from_millis(2));
        self.await_a_round();
        self.await_a_round();
    }

    fn await_a_round(&self) {
        let loan = self.stream.lend(self.buffer.clone(), |_| Ok(())).unwrap();
        self.machine.sim().finish();
        loan.detach();
        eventually("detached buffers are released", || {
            Arc::strong_count(&self.buffer) == 1
        });
    }
}

/// Lets a simulated machine finish, and waits until what was detached on it is released.
pub fn finish_and_release(machine: &Machine) {
    if let Some(sim) = machine.simulator() {
        sim.finish();
        Releaser::new().catch_up();
    }
}
