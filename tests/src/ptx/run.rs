//! Running a kernel, a turn at a time.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    sync::{Arc, atomic},
    time::{Instant, SystemTime},
};

use super::{Action, Address, Kernel, LANE, LOCALS, Operand, PARAMS, Type};
use crate::status::*;

/// Instructions in a kernel's turn, during which the machine stays locked, and in a thread's.
const KERNEL_TURN: u32 = 50_000;
const THREAD_TURN: u32 = 5_000;

/// Memory that a kernel may use. It must stay mapped at `host` for the rest of the turn.
#[derive(Clone, Copy, Default)]
pub struct Window {
    pub device: usize,
    pub host: usize,
    pub len: usize,
    pub writable: bool,
}

pub struct Launch {
    kernel: Arc<Kernel>,
    grid: [u64; 3],
    block: [u64; 3],
    params: Vec<u8>,
    started: u64,
    suspended: VecDeque<Thread>,
    /// Whether any thread has read the clock or slept, which ties the kernel's end to real time.
    timed: bool,
    busy: std::time::Duration,
}

struct Thread {
    next: usize,
    registers: Vec<u64>,
    locals: Vec<u8>,
    read_clock: bool,
}

enum Stop {
    Exited,
    Idle,
    TurnOver,
}

/// What the threads of one turn share.
struct Turn<'a> {
    start: Instant,
    params: &'a [u8],
    lookup: &'a dyn Fn(usize) -> Option<Window>,
    recent: [Window; 2],
    steps: u32,
}

impl Launch {
    pub fn new(kernel: Arc<Kernel>, shape: [[u32; 3]; 2], params: Vec<u8>) -> Status<Self> {
        let [grid, block] = shape.map(|axes| axes.map(u64::from));
        let limits = [i32::MAX as u64, 65_535, 65_535, 1024, 1024, 64];
        let fits = grid
            .iter()
            .chain(&block)
            .zip(limits)
            .all(|(n, limit)| (1..=limit).contains(n));
        require(fits && block.iter().product::<u64>() <= 1024, INVALID_VALUE)?;
        let (suspended, busy) = Default::default();
        Ok(Self {
            kernel,
            grid,
            block,
            params,
            started: 0,
            suspended,
            timed: false,
            busy,
        })
    }

    /// The same launch, from its start.
    pub fn again(&self) -> Self {
        Self {
            kernel: self.kernel.clone(),
            params: self.params.clone(),
            started: 0,
            suspended: VecDeque::new(),
            timed: false,
            busy: Default::default(),
            ..*self
        }
    }

    /// The arguments, as words that might be addresses.
    pub fn words(&self) -> impl Iterator<Item = usize> {
        self.params
            .chunks(8)
            .filter_map(|word| word.try_into().ok().map(usize::from_ne_bytes))
    }

    fn thread(&self, number: u64) -> Thread {
        let place = |n: u64, [x, y, _]: [u64; 3]| [n % x, n / x % y, n / x / y];
        let per_block = self.block[0] * self.block[1] * self.block[2];
        let (thread, block) = (number % per_block, number / per_block);
        let special = [
            place(thread, self.block),
            self.block,
            place(block, self.grid),
            self.grid,
        ];
        let mut registers = vec![0; self.kernel.registers];
        registers[..LANE].copy_from_slice(special.as_flattened());
        registers[LANE] = thread % 32;
        Thread {
            next: 0,
            registers,
            locals: vec![0; self.kernel.local_bytes],
            read_clock: false,
        }
    }

    /// Takes a turn of a kernel that counts as running since `start`; gives its end if it ended.
    pub fn resume(
        &mut self,
        start: Instant,
        lookup: &dyn Fn(usize) -> Option<Window>,
    ) -> Status<Option<Instant>> {
        let began = Instant::now();
        let threads = self
            .grid
            .iter()
            .chain(&self.block)
            .fold(1, |n: u64, &m| n.saturating_mul(m));
        let mut turn = Turn {
            start,
            params: &self.params,
            lookup,
            recent: Default::default(),
            steps: 0,
        };
        let mut idle = 0;
        // Twice round, since a timed spin reads the clock once before it can see that time is up.
        while turn.steps < KERNEL_TURN
            && (self.started < threads || idle <= 2 * self.suspended.len())
        {
            let mut thread = if self.started < threads {
                self.started += 1;
                self.thread(self.started - 1)
            } else if let Some(thread) = self.suspended.pop_front() {
                thread
            } else {
                break;
            };
            match thread.run(&self.kernel, &mut turn)? {
                Stop::Exited => {
                    idle = 0;
                    continue;
                }
                Stop::Idle => (idle, self.timed) = (idle + 1, true),
                Stop::TurnOver => {}
            }
            self.suspended.push_back(thread);
        }
        self.busy += began.elapsed();
        let ended = self.started == threads && self.suspended.is_empty();
        Ok(ended.then(|| {
            if self.timed {
                Instant::now()
            } else {
                start + self.busy
            }
        }))
    }
}

impl Thread {
    fn value(&self, operand: Operand) -> u64 {
        match operand {
            Operand::Register(index) => self.registers[index],
            Operand::Constant(value) => value,
        }
    }

    /// The host address of `len` bytes that this thread may use.
    fn locate(&mut self, at: Address, len: usize, write: bool, turn: &mut Turn) -> Status<*mut u8> {
        let address = self.value(at.base).wrapping_add(at.offset) as usize;
        let covers = |w: &Window| address >= w.device && address - w.device + len <= w.len;
        let window = match address as u64 {
            LOCALS.. => {
                let (host, len) = (self.locals.as_mut_ptr() as usize, self.locals.len());
                Window {
                    device: LOCALS as usize,
                    host,
                    len,
                    writable: true,
                }
            }
            PARAMS.. => {
                let (host, len) = (turn.params.as_ptr() as usize, turn.params.len());
                Window {
                    device: PARAMS as usize,
                    host,
                    len,
                    writable: false,
                }
            }
            _ if covers(&turn.recent[0]) => turn.recent[0],
            _ if covers(&turn.recent[1]) => turn.recent[1],
            _ => {
                turn.recent = [
                    (turn.lookup)(address).ok_or(ILLEGAL_ADDRESS)?,
                    turn.recent[0],
                ];
                turn.recent[0]
            }
        };
        require(
            covers(&window) && (window.writable || !write),
            ILLEGAL_ADDRESS,
        )?;
        require(address.is_multiple_of(len), MISALIGNED_ADDRESS)?;
        Ok((window.host + (address - window.device)) as *mut u8)
    }

    fn run(&mut self, kernel: &Kernel, turn: &mut Turn) -> Status<Stop> {
        let end = turn.steps + THREAD_TURN;
        while turn.steps < end {
            turn.steps += 1;
            if self.next >= kernel.code.len() {
                return Ok(Stop::Exited);
            }
            let instruction = &kernel.code[self.next];
            self.next += 1;
            if let Some((predicate, wanted)) = instruction.guard
                && (self.registers[predicate] & 1 == 1) != wanted
            {
                continue;
            }
            match instruction.action {
                Action::Compute {
                    op,
                    ty,
                    to,
                    from: [a, b, c],
                } => {
                    self.registers[to] = op.apply(ty, self.value(a), self.value(b), self.value(c));
                }
                Action::Load { ty, ref to, at } => {
                    let size = ty.bits() as usize / 8;
                    let at = self.locate(at, size * to.len(), false, turn)?;
                    for (lane, &to) in to.iter().enumerate() {
                        // SAFETY: `locate` checked all lanes.
                        self.registers[to] = unsafe { load(at.add(lane * size), ty) };
                    }
                }
                Action::Store { ty, ref from, at } => {
                    let size = ty.bits() as usize / 8;
                    let at = self.locate(at, size * from.len(), true, turn)?;
                    for (lane, &from) in from.iter().enumerate() {
                        // SAFETY: `locate` checked all lanes.
                        unsafe { store(at.add(lane * size), ty, self.value(from)) };
                    }
                }
                Action::Atomic {
                    op,
                    ty,
                    to,
                    at,
                    from: [b, c],
                } => {
                    let at = self.locate(at, ty.bits() as usize / 8, true, turn)?;
                    // SAFETY: `locate` checked it.
                    let old = unsafe { load(at, ty) };
                    // SAFETY: likewise.
                    unsafe { store(at, ty, op.apply(ty, old, self.value(b), self.value(c))) };
                    if let Some(to) = to {
                        self.registers[to] = old;
                    }
                }
                Action::Clock { to } => {
                    // The first reading is backdated, so a timed spin counts from the launch.
                    let first = !std::mem::replace(&mut self.read_clock, true);
                    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                    let time = if first {
                        now.saturating_sub(turn.start.elapsed())
                    } else {
                        now
                    };
                    self.registers[to] = time.as_nanos() as u64;
                    return Ok(Stop::Idle);
                }
                Action::Branch(target) => self.next = target,
                Action::Sleep => return Ok(Stop::Idle),
                Action::Fence => atomic::fence(atomic::Ordering::SeqCst),
                Action::Trap => return Err(LAUNCH_FAILED),
                Action::Exit => return Ok(Stop::Exited),
            }
        }
        Ok(Stop::TurnOver)
    }
}

/// # Safety
/// `at` must be readable and aligned for `ty`. Volatile, because the host may be changing it.
unsafe fn load(at: *const u8, ty: Type) -> u64 {
    // SAFETY: the caller's promise.
    let bits = unsafe {
        match ty.bits() {
            8 => at.read_volatile().into(),
            16 => at.cast::<u16>().read_volatile().into(),
            32 => at.cast::<u32>().read_volatile().into(),
            _ => at.cast::<u64>().read_volatile(),
        }
    };
    ty.read(bits) as u64
}

/// # Safety
/// `at` must be writable and aligned for `ty`.
unsafe fn store(at: *mut u8, ty: Type, value: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        match ty.bits() {
            8 => at.write_volatile(value as u8),
            16 => at.cast::<u16>().write_volatile(value as u16),
            32 => at.cast::<u32>().write_volatile(value as u32),
            _ => at.cast::<u64>().write_volatile(value),
        }
    }
}
