//! A server on tokio that takes bodies of unknown length to the GPU and back, under a cap on pinned
//! memory and beside long kernels. The pool's queue is all the flow control that it has.
//!
//! Its clients are threads of the same program, on the loopback interface. It runs on one executor
//! thread, so anything that blocked would hold up a timer, and it reports the worst such stall.
//!
//! `server [REQUESTS]` sets how many requests each client makes.
#![allow(unsafe_code)]

mod support;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, net, thread};

use pinmem::{BoxError, Device, DeviceBuffer, Pool, PoolOptions, Stream};
use support::{Kernel, param};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// Spins for so many nanoseconds.
const PTX: &std::ffi::CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 time_param) {
    .reg .u64 %end, %now;
    .reg .pred %more;
    ld.param.u64 %end, [time_param];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
AGAIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %more, %now, %end;
    @%more bra AGAIN;
    ret;
}";

const CAP: usize = 32 << 20;
const LARGEST_BODY: usize = 4 << 20;
/// Together they send twice the cap, on average.
const CLIENTS: u64 = 32;
const READ_SIZE: usize = 64 << 10;
const KERNEL_TIME: Duration = Duration::from_millis(20);
/// No wait is longer than this, and no client starts a request after this long.
const PATIENCE: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(1);
const STALL_LIMIT: Duration = Duration::from_millis(10);

struct Server {
    pool: Pool,
    stream: Stream,
}

impl Server {
    /// Reads a body until the client stops sending, and answers with what comes back from the GPU.
    async fn answer(&self, mut socket: TcpStream) -> Result<(), BoxError> {
        let mut body = self.pool.growable();
        loop {
            // At the cap this waits, and the client's sending waits with it.
            body.reserve_async(READ_SIZE).await?;
            let mut piece = (&mut socket).take(READ_SIZE as u64);
            if piece.read_buf(&mut body).await? == 0 {
                break;
            }
            if body.len() > LARGEST_BODY {
                return Err("the body is too large".into());
            }
            // A socket that always has more would keep the other tasks from running.
            tokio::task::yield_now().await;
        }
        let body = body.finish_async().await?;
        let gpu = DeviceBuffer::zeroed_on(&self.stream, body.len())?;
        let (mut body, gpu) = self.stream.upload(body, gpu)?.await?;
        // A model would run here. The answer reuses the lease: a task that waited for a second one
        // while it held the first could hold up the queue.
        body.fill(0);
        let (_, answer) = self.stream.download(gpu, body)?.await?;
        for piece in answer.chunks(READ_SIZE) {
            socket.write_all(piece).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn listen(self: Arc<Self>, listener: TcpListener) {
        while let Ok((socket, _)) = listener.accept().await {
            let server = self.clone();
            tokio::spawn(async move {
                if let Err(error) = server.answer(socket).await {
                    eprintln!("server: {error}");
                }
            });
        }
    }
}

fn request(address: SocketAddr, body: &[u8]) -> Result<(), BoxError> {
    let mut socket = net::TcpStream::connect_timeout(&address, PATIENCE)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.write_all(body)?;
    socket.shutdown(Shutdown::Write)?;
    let mut answer = Vec::with_capacity(body.len());
    socket.read_to_end(&mut answer)?;
    match answer == body {
        true => Ok(()),
        false => Err("a body came back wrong".into()),
    }
}

/// Makes up to `requests` requests with parts of `data`, and says which succeeded.
fn client(address: SocketAddr, data: &[u8], seed: u64, requests: usize) -> Vec<bool> {
    let (mut rng, began) = (fastrand::Rng::with_seed(seed), Instant::now());
    let send = |_| {
        let body = &data[rng.usize(..LARGEST_BODY)..][..rng.usize(1..=LARGEST_BODY)];
        let outcome = request(address, body);
        outcome
            .map_err(|error| eprintln!("client: {error}"))
            .is_ok()
    };
    let in_time = (0..requests).take_while(|_| began.elapsed() < PATIENCE);
    in_time.map(send).collect()
}

/// Keeps the GPU busy until `stop`, so that whatever waits for the whole GPU stalls. Counts kernels.
fn run_kernels(device: &Device, ready: impl FnOnce(), stop: &AtomicBool) -> Result<u32, BoxError> {
    let (stream, kernel) = (Stream::new(device)?, Kernel::load(device, PTX, c"spin")?);
    let (nanoseconds, mut count) = (KERNEL_TIME.as_nanos() as u64, 0);
    ready();
    while !stop.load(Relaxed) {
        // SAFETY: the kernel takes one 64-bit number, and touches no memory.
        let launch = || unsafe { kernel.launch(&stream, 1, &mut [param(&nanoseconds)]) };
        device.with_context(launch)??;
        stream.synchronize()?;
        count += 1;
    }
    Ok(count)
}

/// Ticks until `done`, and gives the most by which a tick was late.
async fn worst_stall(done: impl Fn() -> bool) -> Duration {
    let mut worst = Duration::ZERO;
    while !done() {
        let due = Instant::now() + TICK;
        tokio::time::sleep_until(due.into()).await;
        worst = worst.max(due.elapsed());
    }
    worst
}

fn main() -> Result<(), BoxError> {
    let device = Device::new(0)?;
    let simulated = device.name().ends_with("(simulated)");
    let requests = match env::args().nth(1) {
        Some(text) => (text.parse()).map_err(|_| "REQUESTS must be a whole number")?,
        None if simulated => 1,
        None => 40,
    };
    let options = PoolOptions::new().max_bytes(CAP).wait_timeout(PATIENCE);
    let server = Arc::new(Server {
        // Pinning holds up other threads' CUDA calls, so it is done before the first request.
        pool: options.reserve(CAP).build(&device)?,
        stream: Stream::new(&device)?,
    });
    // So is the first use of CUDA's pool of device memory, which sets it up.
    drop(DeviceBuffer::<u8>::zeroed_on(&server.stream, CAP)?);
    // Timers are looked at after every poll, so a tick is late by one poll and not by a batch.
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().event_interval(1).build()?;
    // Linux doubles a process's table of open files as it fills. With several threads each doubling
    // sleeps for tens of milliseconds, which would stall `accept`, so the table is grown now.
    let null = || std::fs::File::open("/dev/null").ok();
    drop(Vec::from_iter((0..8 * CLIENTS).map_while(|_| null())));
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
    let address = listener.local_addr()?;
    runtime.spawn(server.clone().listen(listener));

    let mut data = vec![0; 2 * LARGEST_BODY];
    fastrand::Rng::with_seed(0).fill(&mut data);
    let (data, stop, began) = (&data, &AtomicBool::new(false), Instant::now());
    let (stall, outcomes, kernels) = thread::scope(|threads| {
        let (loading, loaded) = std::sync::mpsc::channel::<()>();
        let kernels = threads.spawn(|| run_kernels(&device, || drop(loading), stop));
        let _ = loaded.recv();
        let start = |seed| threads.spawn(move || client(address, data, seed, requests));
        let clients: Vec<_> = (1..=CLIENTS).map(start).collect();
        let stall = runtime.block_on(worst_stall(|| clients.iter().all(|it| it.is_finished())));
        stop.store(true, Relaxed);
        let outcomes = clients.into_iter().flat_map(|it| it.join().unwrap());
        (stall, Vec::from_iter(outcomes), kernels.join().unwrap())
    });

    let (total, failed) = (outcomes.len(), outcomes.iter().filter(|ok| !**ok).count());
    let (time, kernels, held) = (
        began.elapsed(),
        kernels?,
        server.pool.stats().peak_held >> 20,
    );
    println!("{total} requests in {time:.1?} beside {kernels} kernels, with {held} MiB pinned");
    println!("failed requests: {failed}\nworst stall of the executor: {stall:.1?}");
    if failed > 0 {
        return Err(format!("{failed} requests failed").into());
    }
    // The simulator runs copies and kernels on the CPU, so its timings mean nothing.
    if stall >= STALL_LIMIT && !simulated {
        return Err(format!("the executor stalled for {STALL_LIMIT:?} or more").into());
    }
    println!("verified: {total} bodies through {}", device.name());
    Ok(())
}
