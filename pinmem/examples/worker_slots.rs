//! A data loader whose worker processes write their batches straight into pinned memory.
//!
//! `cargo run --release -p pinmem --features memmap2 --example worker_slots`. Linux only.
//!
//! Each worker has two slots of one shared buffer, and fills one while the other is uploaded. A line
//! on its standard input gives it a slot, and a line on its standard output gives the slot back.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, mem, process};

use memmap2::MmapOptions;
use pinmem::{AllocOptions, BoxError, Device, DeviceBuffer, Stream};

const WORKERS: usize = 3;
const SLOTS: usize = 2 * WORKERS;
const SLOT_BYTES: usize = 1 << 20;
const BATCHES: usize = 20;

/// Stands in for reading and decoding.
fn samples(batch: usize) -> impl Iterator<Item = u8> {
    (batch..).map(|n| (n % 251) as u8).take(SLOT_BYTES)
}

fn main() -> Result<(), BoxError> {
    match env::args().nth(1) {
        Some(path) => work(&path),
        None => train(),
    }
}

fn work(path: &str) -> Result<(), BoxError> {
    let file = File::options().read(true).write(true).open(path)?;
    let slots = MmapOptions::new().map_raw(&file)?;
    for line in io::stdin().lines() {
        let batch: usize = line?.parse()?;
        // SAFETY: the slot lies in the file, and is ours until we answer.
        let slot = unsafe {
            let start = slots.as_mut_ptr().add(batch % SLOTS * SLOT_BYTES);
            std::slice::from_raw_parts_mut(start, SLOT_BYTES)
        };
        slot.iter_mut()
            .zip(samples(batch))
            .for_each(|(byte, sample)| *byte = sample);
        println!("{batch}");
    }
    Ok(())
}

fn train() -> Result<(), BoxError> {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let mut gpu = DeviceBuffer::zeroed(&device, SLOT_BYTES)?;

    // SAFETY: a slot is used here only between its worker's answer and the next request for it.
    let (mut rest, file) =
        unsafe { AllocOptions::new().shared_file::<u8>(&device, SLOTS * SLOT_BYTES) }?;
    let mut slots = Vec::new();
    for _ in 0..SLOTS {
        let later = rest.split_off(SLOT_BYTES)?;
        slots.push(mem::replace(&mut rest, later));
    }

    let mut workers = Vec::new();
    for _ in 0..WORKERS {
        workers.push(Worker::spawn(&file)?);
    }
    for batch in 0..SLOTS {
        workers[batch % WORKERS].request(batch)?;
    }
    for batch in 0..BATCHES {
        let worker = &mut workers[batch % WORKERS];
        worker.wait_for(batch)?;
        stream.upload_blocking(&slots[batch % SLOTS], &mut gpu)?;
        if batch + SLOTS < BATCHES {
            worker.request(batch + SLOTS)?;
        }
        if !gpu.to_vec()?.into_iter().eq(samples(batch)) {
            return Err(format!("batch {batch} reached the GPU wrong").into());
        }
    }
    // Waiting closes a worker's input, which ends it.
    for mut worker in workers {
        worker.process.wait()?;
    }
    let name = device.name();
    println!("verified: {BATCHES} batches from {WORKERS} processes on {name}");
    Ok(())
}

struct Worker {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    fn spawn(file: &File) -> Result<Self, BoxError> {
        let mut command = Command::new(env::current_exe()?);
        command.arg(format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()));
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(process.stdout.take().ok_or("no pipe")?);
        Ok(Self { process, answers })
    }

    fn request(&mut self, batch: usize) -> Result<(), BoxError> {
        let requests = self.process.stdin.as_mut().ok_or("no pipe")?;
        Ok(requests.write_all(format!("{batch}\n").as_bytes())?)
    }

    fn wait_for(&mut self, batch: usize) -> Result<(), BoxError> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        match line.trim().parse() == Ok(batch) {
            true => Ok(()),
            false => Err(format!("a worker ended before batch {batch}").into()),
        }
    }
}
