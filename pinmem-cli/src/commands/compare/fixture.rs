//! What a case works with. It records all that the case pins, so that it can be released
//! afterwards.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{mem, slice};

use serde::{Deserialize, Serialize};

use super::api::{AllocCall, Api, pointer};
use super::blocked::{Blocked, CaseResult};
use super::gpu::{self, DeviceMemory, Gpu};
use crate::gpu::status::Status;

/// A multiple of every supported page size.
const PAGE: usize = 64 << 10;

/// The samples of one noisy figure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Series {
    pub name: String,
    pub unit: String,
    pub samples: Vec<f64>,
}

#[derive(Debug)]
pub(super) struct Fixture {
    /// The API under test.
    pub api: Api,
    /// Contexts and device memory, which go through the driver in every column.
    pub gpu: Gpu,
    /// The most that may be pinned at once, in bytes.
    pub budget: usize,
    /// Live allocations, with their lengths.
    allocated: BTreeMap<usize, usize>,
    registered: BTreeSet<usize>,
    /// Every address that the current case has had pinned.
    history: BTreeSet<usize>,
    pageable: Vec<Vec<u8>>,
    measured: Vec<Series>,
}

impl Fixture {
    pub fn new(api: Api, gpu: Gpu, budget: usize) -> Self {
        Self {
            api,
            gpu,
            budget,
            allocated: BTreeMap::new(),
            registered: BTreeSet::new(),
            history: BTreeSet::new(),
            pageable: Vec::new(),
            measured: Vec::new(),
        }
    }

    /// Brings the thread to where ordinary cases start: in the primary context, no error pending.
    pub fn enter(&mut self) -> CaseResult<()> {
        self.gpu.enter_primary()?;
        self.api.warm_up(self.gpu.index)?;
        self.api.take_last_error()?;
        Ok(())
    }

    /// Releases what the case left, and asks the driver whether all of it has gone. A small
    /// allocation takes the flags of a leftover neighbour, so after `false` the process must
    /// run no further case.
    pub fn clean_up(&mut self) -> CaseResult<bool> {
        if !self.history.is_empty() {
            self.gpu.enter_primary()?;
        }
        let driver = Api::Driver(self.gpu.driver);
        let mut clean = true;
        for address in mem::take(&mut self.registered) {
            clean &= self.api.unregister(address)?.is_success();
        }
        for address in mem::take(&mut self.allocated).into_keys() {
            clean &= self.api.free(address)?.is_success();
        }
        for address in mem::take(&mut self.history) {
            clean &= !driver.flags(address)?.0.is_success();
        }
        if clean {
            self.pageable.clear();
        }
        Ok(clean && !gpu::has_leaked())
    }

    /// Runs `work` with another API in place of the one under test.
    pub fn through<T>(&mut self, api: Api, work: impl FnOnce(&mut Self) -> T) -> T {
        let own = mem::replace(&mut self.api, api);
        let result = work(self);
        self.api = own;
        result
    }

    /// Runs `work` in a context of its own, which is then destroyed with all allocated in it.
    pub fn in_new_context<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> CaseResult<T>,
    ) -> CaseResult<T> {
        let context = self.gpu.new_context()?;
        let outer = self.allocated.clone();
        let result = work(self);
        self.allocated
            .retain(|address, _| outer.contains_key(address));
        drop(context);
        self.gpu.enter_primary()?;
        result
    }

    pub fn try_alloc(&mut self, bytes: usize, call: AllocCall) -> CaseResult<(Status, usize)> {
        let (status, address) = self.api.alloc(bytes, call)?;
        if status.is_success() && address != 0 {
            self.allocated.insert(address, bytes);
            self.history.insert(address);
        }
        Ok((status, address))
    }

    /// An allocation that the case needs in order to go on.
    pub fn alloc(&mut self, bytes: usize, call: AllocCall) -> CaseResult<usize> {
        let (status, address) = self.try_alloc(bytes, call)?;
        status.or_blocked("allocating").map(|()| address)
    }

    pub fn free(&mut self, address: usize) -> CaseResult<Status> {
        let status = self.api.free(address)?;
        if status.is_success() {
            self.allocated
                .retain(|&start, &mut len| !(start..start + len.max(1)).contains(&address));
        }
        Ok(status)
    }

    pub fn register(&mut self, address: usize, bytes: usize, flags: u32) -> CaseResult<Status> {
        let status = self.api.register(address, bytes, flags)?;
        if status.is_success() {
            self.registered.insert(address);
            self.history.insert(address);
        }
        Ok(status)
    }

    /// A registration that the case needs in order to go on.
    pub fn must_register(&mut self, address: usize, bytes: usize) -> CaseResult<()> {
        self.register(address, bytes, 0)?.or_blocked("registering")
    }

    pub fn unregister(&mut self, address: usize) -> CaseResult<Status> {
        let status = self.api.unregister(address)?;
        if status.is_success() {
            self.registered.remove(&address);
        }
        Ok(status)
    }

    /// Ordinary memory that starts a page, shares none, is faulted in and outlives the case.
    pub fn pageable(&mut self, bytes: usize) -> usize {
        let mut memory = vec![1_u8; bytes.next_multiple_of(PAGE) + PAGE];
        let address = memory
            .as_mut_ptr()
            .expose_provenance()
            .next_multiple_of(PAGE);
        self.pageable.push(memory);
        address
    }

    /// The contents of the live allocation that starts at `address`.
    pub fn bytes(&mut self, address: usize) -> CaseResult<&mut [u8]> {
        let len = *self
            .allocated
            .get(&address)
            .ok_or_else(|| Blocked::new("no memory to read"))?;
        // SAFETY: CUDA mapped `len` bytes here. Freeing them takes `&mut self`, and every copy
        // has ended by the time `upload` returns.
        Ok(unsafe { slice::from_raw_parts_mut(pointer(address).cast(), len) })
    }

    /// Fills `target` from memory of this fixture, and waits for the copy.
    pub fn upload(&self, target: &DeviceMemory, address: usize) -> CaseResult<Status> {
        let allocated = self.allocated.iter().map(|(&start, &len)| (start, len));
        let pageable = self
            .pageable
            .iter()
            .map(|memory| (memory.as_ptr().addr(), memory.len()));
        let holds = |(start, len)| start <= address && address + target.bytes() <= start + len;
        if !allocated.chain(pageable).any(holds) {
            return Err(Blocked::new("no memory to copy from"));
        }
        // SAFETY: the range was just found to lie in live memory, which `&self` keeps alive.
        unsafe { target.fill_from(pointer(address)) }
    }

    /// Adds a sample to the figure called `name`.
    pub fn measure(&mut self, name: &str, unit: &str, sample: f64) {
        match self.measured.iter_mut().find(|series| series.name == name) {
            Some(series) => series.samples.push(sample),
            None => self.measured.push(Series {
                name: name.to_owned(),
                unit: unit.to_owned(),
                samples: vec![sample],
            }),
        }
    }

    pub fn measure_time(&mut self, name: &str, time: Duration) {
        self.measure(name, "ms", time.as_secs_f64() * 1e3);
    }

    pub fn take_measurements(&mut self) -> Vec<Series> {
        mem::take(&mut self.measured)
    }
}
