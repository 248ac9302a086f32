//! Copies from device memory to device memory.

use pinmem::{DeviceBuffer, ErrorKind, Pieces, Rows};

use crate::support::{Rig, assert_same, open, pattern, race_size, refused};

#[test]
fn a_copy_follows_the_work_on_its_source_and_holds_back_that_on_its_destination() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 1));
    let [up, across, down] = [(); 3].map(|()| rig.new_stream());
    let [first, second] = [(); 2].map(|()| rig.gpu::<u8>(data.len()));
    let (input, output) = (rig.pinned(&data), rig.host(data.len()));
    rig.delay(&up);
    let (_input, first) = up.upload(input, first).unwrap().split();
    let (_first, second) = across.copy(first, second).unwrap().split();
    let (_, output) = down.download(second, output).unwrap().wait().unwrap();
    assert_same(&output, &data);
}

#[test]
fn blocks_and_rows_move_by_every_method() {
    let (rig, data) = (Rig::new(), pattern(4 << 20, 2));
    let source = rig.uploaded(&data);
    for (len, engines_only) in [(1001, false), (4096, false), (4096, true), (1 << 20, false)] {
        let count = (data.len() / len).min(40);
        let mut dest = rig.gpu::<u8>(count * len);
        let blocks = Pieces::blocks([&source], len, (0..count).rev());
        let blocks = if engines_only {
            blocks.copy_engines_only()
        } else {
            blocks
        };
        rig.stream.copy_blocking(blocks, &mut dest).unwrap();
        let expected = Vec::from_iter(data[..count * len].rchunks(len)).concat();
        assert_same(&dest.to_vec().unwrap(), &expected);
    }
    let mut padded = rig.gpu::<u8>(3 * 4);
    let rows = Rows::new(source.slice(..30).unwrap(), 2, 10);
    let copied =
        (rig.stream).scope(|s| s.copy(rows, Rows::new(&mut padded, 2, 4).fill(9)).map(drop));
    copied.unwrap();
    let expected = [0, 10, 20]
        .map(|at| [data[at], data[at + 1], 9, 9])
        .concat();
    assert_eq!(padded.to_vec().unwrap(), expected);
}

#[test]
fn ends_of_another_length_or_gpu_are_refused() {
    let rig = Rig::simulated("gpus=2");
    let elsewhere = DeviceBuffer::<u8>::zeroed(&open(&rig.machine, 1), 4).unwrap();
    let copied = rig.stream.copy(rig.gpu::<u8>(4), elsewhere);
    refused(copied, ErrorKind::WrongDevice, "GPU 1");
    let copied = rig.stream.copy(rig.gpu::<u8>(4), rig.gpu(5));
    refused(copied, ErrorKind::LengthMismatch, "has 4 elements");
}
