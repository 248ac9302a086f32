//! Offloads the KV caches of paused requests to host memory, and restores them.
//!
//! Each layer's cache is one device allocation, and the host tier is one pinned buffer. Both are
//! split into owned pages. A request holds its own pages, wherever they lie, so requests on several
//! threads can swap at the same time, each with one call in each direction.

use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use pinmem::{BoxError, Device, DeviceBuffer, Pieces, PinnedBuffer, Priority, Stream};

const LAYERS: usize = 4;
/// Half-precision values in a page of one layer: 4 KiB.
const PAGE: usize = 2048;
const WORKERS: usize = 4;
const REQUESTS_PER_WORKER: usize = 3;

/// Pages that no request holds.
struct FreeList<P>(Mutex<Vec<P>>);

impl<P> FreeList<P> {
    /// Shuffles the pages, as a cache that has been in use for a while would have them.
    fn new(mut pages: Vec<P>) -> Self {
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
        Self(Mutex::new(pages))
    }

    fn take(&self, count: usize) -> Result<Vec<P>, BoxError> {
        let mut free = self.0.lock().unwrap();
        let keep = free.len().checked_sub(count).ok_or("out of pages")?;
        Ok(free.split_off(keep))
    }

    fn give_back(&self, pages: Vec<P>) {
        self.0.lock().unwrap().extend(pages);
    }
}

struct Cache {
    gpu: FreeList<DeviceBuffer<u16>>,
    host: FreeList<PinnedBuffer<u16>>,
}

impl Cache {
    fn new(device: &Device, pages_per_layer: usize) -> pinmem::Result<Self> {
        let mut gpu = Vec::new();
        for _ in 0..LAYERS {
            gpu.extend(DeviceBuffer::zeroed(device, pages_per_layer * PAGE)?.into_chunks(PAGE)?);
        }
        let host = PinnedBuffer::zeroed(device, gpu.len() * PAGE)?.into_chunks(PAGE)?;
        Ok(Self {
            gpu: FreeList::new(gpu),
            host: FreeList::new(host),
        })
    }

    /// Moves a request's pages to the host tier. In an async server, `.await` replaces `.wait()`.
    fn offload(
        &self,
        stream: &Stream,
        pages: Vec<DeviceBuffer<u16>>,
    ) -> Result<Vec<PinnedBuffer<u16>>, BoxError> {
        let blocks = self.host.take(pages.len())?;
        let transfer = stream.download(Pieces::new(pages), Pieces::new(blocks))?;
        let (pages, blocks) = transfer.wait()?;
        self.gpu.give_back(pages);
        Ok(blocks)
    }

    /// Brings them back, into whichever pages are free by now.
    fn restore(
        &self,
        stream: &Stream,
        blocks: Vec<PinnedBuffer<u16>>,
    ) -> Result<Vec<DeviceBuffer<u16>>, BoxError> {
        let pages = self.gpu.take(blocks.len())?;
        let transfer = stream.upload(Pieces::new(blocks), Pieces::new(pages))?;
        let (blocks, pages) = transfer.wait()?;
        self.host.give_back(blocks);
        Ok(pages)
    }
}

/// Runs requests of `count` pages that are each paused once, and checks what they get back.
fn serve(device: &Device, cache: &Cache, worker: usize, count: usize) -> Result<(), BoxError> {
    // A request waits for its swaps, so they should not queue behind the model's kernels.
    let stream = Stream::with_priority(device, Priority::High)?;
    let mut expected = PinnedBuffer::<u16>::zeroed(device, count * PAGE)?;
    let mut found = PinnedBuffer::<u16>::zeroed(device, count * PAGE)?;
    for request in (0..REQUESTS_PER_WORKER).map(|n| n * WORKERS + worker) {
        // One scattering upload stands in for the model, which would fill the pages.
        fastrand::Rng::with_seed(request as u64).fill(expected.as_bytes_mut());
        let mut pages = cache.gpu.take(count)?;
        stream.upload_blocking(&expected, Pieces::new(&mut pages))?;

        let paused = cache.offload(&stream, pages)?;
        let pages = cache.restore(&stream, paused)?;

        stream.download_blocking(Pieces::new(&pages), &mut found)?;
        if found != expected {
            return Err(format!("request {request} got the wrong cache back").into());
        }
        cache.gpu.give_back(pages);
    }
    Ok(())
}

/// The argument is the number of pages that a request has in each layer.
fn main() -> Result<(), BoxError> {
    let pages: usize = std::env::args().nth(1).map_or(Ok(8), |n| n.parse())?;
    let device = Device::new(0)?;
    let cache = Cache::new(&device, pages.saturating_mul(WORKERS))?;

    let start = Instant::now();
    thread::scope(|threads| {
        let (device, cache) = (&device, &cache);
        let spawn = |worker| threads.spawn(move || serve(device, cache, worker, pages * LAYERS));
        let workers: Vec<_> = (0..WORKERS).map(spawn).collect();
        workers.into_iter().try_for_each(|w| w.join().unwrap())
    })?;
    println!(
        "verified: {} requests of {} pages were offloaded and restored in {:.1?} on {}",
        WORKERS * REQUESTS_PER_WORKER,
        pages * LAYERS,
        start.elapsed(),
        device.name()
    );
    Ok(())
}
