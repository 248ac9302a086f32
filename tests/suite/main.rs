//! The suite. It runs on the simulated CUDA library, or with `PINMEM_TEST_GPU=1` on a real GPU.
#![cfg(target_os = "linux")]

#[macro_use]
mod support;

mod arena;
mod batch;
mod bench;
mod buffer;
mod check;
mod checkpoints;
mod cli;
mod compare;
mod detached_leases;
mod device;
mod device_pool;
mod examples;
mod faults;
mod future;
mod graphs;
mod growable;
mod in_pieces;
mod interop;
mod lend;
mod opencl;
mod parts;
mod pool;
mod pool_queue;
mod probe;
mod race;
mod register;
mod run;
mod shared_slices;
mod simulator;
mod staging;
mod transfer;
mod waiting;
