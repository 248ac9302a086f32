//! Batches and rows whose parts cross from one pinned piece into the next.

use std::thread;

use pinmem::{Pieces, Rows};

use super::{PIECE, existing_memory, new_memory};
use crate::support::{Rig, assert_same, eventually, pattern, wipe};

fn rigs() -> [Rig; 3] {
    let apart = Rig::simulated("host-pointer=0,contiguous=0");
    [Rig::new(), apart, Rig::simulated("driver=11.8,uva=0")]
}

#[test]
fn blocks_cross_by_the_kernel_and_by_the_copy_engines() {
    // Three of these blocks lie across the ends of pieces, and the others make a launch worthwhile.
    const BLOCK: usize = 3008;
    let across = [1, 2, 3].map(|n| n * PIECE / BLOCK);
    let blocks = [across, [0, 1, 2], [70, 9, 50]].concat();
    let data = pattern(4 * PIECE, 1);
    let chosen = blocks.iter().map(|block| &data[block * BLOCK..][..BLOCK]);
    let packed = Vec::from_iter(chosen).concat();
    for (rig, engines_only) in rigs().iter().flat_map(|rig| [(rig, false), (rig, true)]) {
        let mut new = new_memory().copy_of(&rig.device, &data).unwrap();
        let mut existing = (existing_memory().register(&rig.device, data.clone())).unwrap();
        for host in [&mut *new, &mut *existing] {
            let mut gpu = rig.gpu::<u8>(packed.len());
            let mut from = Pieces::blocks([&*host], BLOCK, blocks.clone());
            if engines_only {
                from = from.copy_engines_only();
            }
            rig.stream.upload_blocking(from, &mut gpu).unwrap();
            assert_same(&gpu.to_vec().unwrap(), &packed);

            for block in &blocks {
                wipe(&mut host[block * BLOCK..][..BLOCK]);
            }
            let mut to = Pieces::blocks([&mut *host], BLOCK, blocks.clone());
            if engines_only {
                to = to.copy_engines_only();
            }
            rig.stream.download_blocking(&gpu, to).unwrap();
            assert_same(host, &data);
        }
    }
}

#[test]
fn neighbours_are_merged_within_a_piece_only() {
    for rig in rigs() {
        let data = pattern(3 * PIECE, 2);
        let host = new_memory().copy_of(&rig.device, &data).unwrap();
        let (parts, gpu) = (host.into_chunks(5000).unwrap(), rig.gpu::<u8>(data.len()));
        let upload = rig.stream.upload(Pieces::new(parts), gpu).unwrap();
        assert_same(&upload.wait().unwrap().1.to_vec().unwrap(), &data);
    }
}

#[test]
fn rows_cross_in_both_directions() {
    let (width, pitch, count) = (1008, 1024 + 16, 130);
    let data = pattern(pitch * count, 3);
    let packed = Vec::from_iter(data.chunks(pitch).map(|row| &row[..width])).concat();
    for rig in rigs() {
        let mut host = new_memory().copy_of(&rig.device, &data).unwrap();
        let mut gpu = rig.gpu::<u8>(packed.len());
        let from = Rows::new(&host, width, pitch);
        rig.stream.upload_blocking(from, &mut gpu).unwrap();
        assert_same(&gpu.to_vec().unwrap(), &packed);

        (host.chunks_mut(pitch)).for_each(|row| wipe(&mut row[..width]));
        let to = Rows::new(&mut host, width, pitch);
        rig.stream.download_blocking(&gpu, to).unwrap();
        assert_same(&host, &data);
    }
}

#[test]
fn rows_arrive_although_another_thread_pins_them_just_before_the_copy() {
    let (rig, data) = (Rig::simulated(""), pattern(2 * PIECE, 4));
    let packed = Vec::from_iter(data.chunks(1024).map(|row| &row[..512])).concat();
    let mut gpu = rig.gpu::<u8>(packed.len());
    rig.sim().set("delay=cuMemcpy2DAsync:500");
    thread::scope(|threads| {
        threads.spawn(|| {
            let rows = Rows::new(&data[..], 512, 1024);
            rig.stream.upload_blocking(rows, &mut gpu).unwrap();
        });
        eventually("the copy is called", || {
            rig.sim().calls("cuMemcpy2DAsync") > 0
        });
        let pinned = existing_memory().with_read_only_slice(&rig.device, &data, |_| Ok(()));
        pinned.unwrap();
    });
    assert_same(&gpu.to_vec().unwrap(), &packed);
}
