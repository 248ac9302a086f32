//! Seeded programs of raw calls, right and wrong, which print all that they can see.

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hasher};
use std::ptr::null_mut;
use std::{thread, time::Duration};

use cuda_sys::driver::{CUpointer_attribute, CUstream, CUstreamCaptureMode};
use fastrand::Rng;

use super::MIB;
use super::client::{Client, DEVICE_BYTES, Form, LARGE, shared_bytes};
use crate::support::{on_gpu, pattern};

pub struct Program {
    rng: Rng,
    client: Client,
    /// The legacy stream and the thread's own, one that takes turns with the first, and one that does not.
    streams: [CUstream; 4],
    pinned: Vec<&'static mut [u8]>,
    is_primary: bool,
}

impl Program {
    pub fn new(seed: u64) -> Self {
        Self::on(Rng::with_seed(seed), Client::start(), true)
    }

    fn on(rng: Rng, client: Client, is_primary: bool) -> Self {
        let streams = [
            1 as CUstream,
            2 as CUstream,
            client.stream(0),
            client.stream(1),
        ];
        Self {
            rng,
            client,
            streams,
            pinned: Vec::new(),
            is_primary,
        }
    }

    pub fn run(mut self, steps: usize) {
        for step in 0..steps {
            let seen = match self.rng.u8(..20) {
                0..3 => self.allocate(),
                3..6 => self.ask_and_misuse(),
                6 => self.free(),
                7..9 => self.capture(),
                9 => self.copy_wrongly(),
                10 => {
                    self = self.next_context();
                    "a new context".into()
                }
                _ => self.copy(),
            };
            let is_current = self.client.current() == self.client.context;
            println!("saw {step}: {seen}, in its context: {is_current}");
        }
        self.end();
    }

    fn allocate(&mut self) -> String {
        // Smaller allocations report the flags of whichever block has room.
        let bytes = self
            .rng
            .choice([2 * MIB, 4 * MIB, 4 * MIB + 100, 6 * MIB])
            .unwrap();
        let flags = self.rng.choice([0, 0, 1, 2, 3, 4]).unwrap();
        self.pinned.push(self.client.pinned(bytes, flags));
        format!("{bytes} bytes with flags {flags}")
    }

    fn ask_and_misuse(&mut self) -> String {
        let (cu, Some(memory)) = (self.client.cu, self.rng.choice(&mut self.pinned)) else {
            return self.allocate();
        };
        let start = memory.as_mut_ptr().cast::<c_void>();
        let inside = start.wrapping_byte_add(self.rng.usize(1..memory.len()));
        let (mut flags, mut mapped) = (0, 0);
        let statuses = [
            status!(cu.cuMemHostGetFlags(&mut flags, inside)),
            status!(cu.cuMemHostGetDevicePointer_v2(&mut mapped, inside, 0)),
            status!(cu.cuMemHostUnregister(start)),
            status!(cu.cuMemHostUnregister(inside)),
            status!(cu.cuMemHostRegister_v2(inside, 1, 0)),
            status!(cu.cuMemFreeHost(inside)),
        ];
        // Addresses differ from run to run, so each is given from the allocation's start.
        let attributes = [2, 3, 4, 8, 9, 11, 12, 13].map(|attribute| {
            let (mut value, attribute) = (0u64, CUpointer_attribute(attribute));
            let status = status!(cu.cuPointerGetAttribute(
                (&raw mut value).cast(),
                attribute,
                inside as u64
            ));
            (status, value.checked_sub(start as u64).unwrap_or(value))
        });
        let is_same = mapped == inside as u64;
        format!("{statuses:?}, flags {flags}, same address {is_same}, {attributes:?}")
    }

    fn free(&mut self) -> String {
        let (cu, Some(memory)) = (self.client.cu, self.pinned.pop()) else {
            return self.allocate();
        };
        let start = memory.as_mut_ptr() as usize;
        let free = move || status!(cu.cuMemFreeHost(start as _));
        // Another thread has no context.
        let status = if self.rng.bool() {
            free()
        } else {
            thread::spawn(free).join().unwrap()
        };
        format!(
            "free {status}, then {}",
            status!(cu.cuMemHostGetFlags(&mut 0, start as _))
        )
    }

    /// A form of copy, the stream that it runs on, and one whose work it must follow.
    fn form(&mut self) -> (Form, CUstream, CUstream) {
        let [legacy, own, blocking, apart] = self.streams;
        let given = [
            None,
            Some(0),
            Some(1),
            Some(2),
            Some(blocking as usize),
            Some(apart as usize),
        ];
        let form = Form {
            is_inferred: self.rng.bool(),
            is_per_thread: self.rng.bool(),
            stream: self.rng.choice(given).unwrap(),
            is_looked_up: self.rng.bool(),
        };
        let stream = match form.stream.unwrap_or(0) {
            0 if form.is_per_thread => own,
            0 => legacy,
            given => given as CUstream,
        };
        let earlier = match stream {
            _ if stream == apart || self.rng.bool() => stream,
            _ if stream == legacy => blocking,
            _ => legacy,
        };
        (form, stream, earlier)
    }

    /// A copy between a slow fill that it must follow, and another that must follow it.
    fn copy(&mut self) -> String {
        unsafe extern "C" fn pause(_: *mut c_void) {
            thread::sleep(Duration::from_millis(3));
        }
        let (form, stream, earlier) = self.form();
        let Client { cu, gpu, .. } = self.client;
        let sizes = [
            0,
            64,
            MIB - 1,
            MIB,
            3 * MIB + 5,
            LARGE,
            LARGE + 1,
            LARGE + 4095,
        ];
        let (bytes, offset) = (self.rng.choice(sizes).unwrap(), self.rng.usize(..4096));
        let mut pageable = vec![0; DEVICE_BYTES];
        let pinned = self
            .pinned
            .last_mut()
            .filter(|it| it.len() == DEVICE_BYTES && self.rng.bool());
        let all = pinned.map_or(&mut pageable[..], |pinned| pinned);
        all.copy_from_slice(&pattern(DEVICE_BYTES, self.rng.u64(..)));
        let host = &mut all[self.rng.usize(..4096)..][..bytes];

        ok!(cu.cuLaunchHostFunc(earlier, Some(pause), null_mut()));
        ok!(cu.cuMemsetD8Async(gpu + 2 * MIB as u64, self.rng.u8(..), MIB, earlier));
        let is_upload = self.rng.bool();
        let status = match is_upload {
            true => self.client.upload(form, offset, host),
            false => self.client.download(form, offset, host),
        };
        ok!(cu.cuMemsetD8Async(gpu + 2 * MIB as u64, self.rng.u8(..), 4096, stream));
        ok!(cu.cuCtxSynchronize());
        let on_host = digest(all);
        let Form {
            is_inferred,
            is_per_thread,
            ..
        } = form;
        let which = self.streams.iter().position(|&it| it == stream);
        let what = (is_upload, bytes, is_inferred, is_per_thread, which);
        format!(
            "copy {what:?} gave {status}, {on_host:x} and {:x}",
            self.on_gpu()
        )
    }

    /// A copy that runs past the device's memory, or has no memory, must move nothing.
    fn copy_wrongly(&mut self) -> String {
        let ((form, ..), mut host) = (self.form(), pattern(LARGE, 1));
        let (client, address) = (&self.client, host.as_ptr() as u64);
        let statuses = [
            client.upload(form, 2 * MIB, &host),
            client.download(form, 2 * MIB, &mut host),
            client.copy(form, "HtoD", 0, address, LARGE),
            client.copy(form, "DtoH", 0, client.gpu, LARGE),
        ];
        ok!(client.cu.cuCtxSynchronize());
        format!(
            "wrong copies gave {statuses:?}, {:x} and {:x}",
            digest(&host),
            self.on_gpu()
        )
    }

    /// One call during a capture, which CUDA may refuse, capture or run.
    fn capture(&mut self) -> String {
        let (cu, [.., other, stream]) = (self.client.cu, self.streams);
        let (mode, call) = (CUstreamCaptureMode(self.rng.u32(..3)), self.rng.u8(..4));
        let (host, mut graph, mut start) =
            (pattern(LARGE, self.rng.u64(..)), null_mut(), null_mut());
        let on = |stream: CUstream| Form {
            stream: Some(stream as usize),
            ..Form::default()
        };
        let freed = self.client.pinned(LARGE, 0).as_mut_ptr().cast();
        ok!(cu.cuStreamBeginCapture_v2(stream, mode));
        let status = match call {
            0 => self.client.upload(on(stream), 0, &host),
            1 => self.client.upload(on(other), 0, &host),
            2 => status!(cu.cuMemHostAlloc(&mut start, LARGE, 0)),
            _ => status!(cu.cuMemFreeHost(freed)),
        };
        let ended = status!(cu.cuStreamEndCapture(stream, &mut graph));
        if ended == 0 {
            ok!(cu.cuGraphDestroy(graph));
        }
        ok!(cu.cuCtxSynchronize());
        let is_left = status!(cu.cuMemHostGetFlags(&mut 0, freed)) == 0;
        for left in [start, if is_left { freed } else { null_mut() }] {
            ok!(cu.cuMemFreeHost(left));
        }
        format!(
            "call {call} in mode {} gave {status} and {ended}, {is_left}, {:x}",
            mode.0,
            self.on_gpu()
        )
    }

    fn on_gpu(&self) -> u64 {
        let mut all = vec![0; DEVICE_BYTES];
        // Copies of this size are left to the driver.
        for (index, part) in all.chunks_mut(MIB / 2).enumerate() {
            assert_eq!(
                self.client.download(Form::default(), index * MIB / 2, part),
                0
            );
        }
        digest(&all)
    }

    fn next_context(self) -> Self {
        let (cu, mut gpus) = (self.client.cu, 0);
        let mut rng = self.end();
        ok!(cu.cuDeviceGetCount(&mut gpus));
        match rng.bool() {
            true => Self::on(rng, Client::start(), true),
            false => Self::on(rng, Client::create(cu, gpus - 1), false),
        }
    }

    /// Ends the context with its allocations still there, which go with it.
    fn end(mut self) -> Rng {
        let cu = self.client.cu;
        if !self.is_primary {
            ok!(cu.cuCtxDestroy_v2(self.client.context));
        } else {
            if self.rng.bool() && !on_gpu() {
                ok!(cu.cuDevicePrimaryCtxReset_v2(0));
            }
            ok!(cu.cuDevicePrimaryCtxRelease_v2(0));
            ok!(cu.cuCtxSetCurrent(null_mut()));
        }
        println!("saw {} MiB still mapped", shared_bytes() / MIB);
        self.rng
    }
}

fn digest(bytes: &[u8]) -> u64 {
    // Hashing all is slow in a debug build. The ends of the copies and fills lie near whole MiB.
    let mut hasher = DefaultHasher::new();
    for part in bytes.chunks(MIB) {
        hasher.write(&part[..part.len().min(12 << 10)]);
        part.iter()
            .step_by(4093)
            .for_each(|&byte| hasher.write_u8(byte));
    }
    hasher.finish()
}
