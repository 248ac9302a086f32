//! Strided copies, and the fill of their padding.

use std::fmt::Debug;

use pinmem::{ErrorKind, Part, Pieces, Pod, RegisterOptions, Rows};

use crate::support::{Rig, assert_same, pattern, refused};

/// The bytes of `count` rows, end to end.
fn packed(all: &[u8], width: usize, pitch: usize, count: usize) -> Vec<u8> {
    let rows = all.chunks(pitch).take(count);
    rows.flat_map(|row| &row[..width]).copied().collect()
}

#[test]
fn rows_arrive_with_any_pitch_on_either_side() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    for seed in 0..60 {
        let (width, count) = (rng.usize(1..700), rng.usize(1..20));
        // Rows of different widths take the general way.
        let [host_width, gpu_width] = [[width; 2], [width, 2 * width]][usize::from(seed % 4 == 0)];
        let (host_count, gpu_count) = (count * gpu_width / width, count);
        let mut end = |width: usize, count: usize| {
            let pitch = width + rng.usize(..2) * rng.usize(..100);
            (pitch, pattern((count - 1) * pitch + width, rng.u64(..)))
        };
        let (host_pitch, mut host_model) = end(host_width, host_count);
        let (gpu_pitch, mut gpu_model) = end(gpu_width, gpu_count);
        let (mut pinned, mut pageable) = (rig.pinned(&host_model), host_model.clone());
        let host = if seed % 3 == 0 {
            &mut pageable[..]
        } else {
            &mut pinned
        };
        let mut gpu = rig.uploaded(&gpu_model);

        let from = Rows::new(&*host, host_width, host_pitch);
        let to = Rows::new(&mut gpu, gpu_width, gpu_pitch);
        rig.stream.upload_blocking(from, to).unwrap();
        let bytes = packed(&host_model, host_width, host_pitch, host_count);
        for (row, new) in gpu_model.chunks_mut(gpu_pitch).zip(bytes.chunks(gpu_width)) {
            row[..gpu_width].copy_from_slice(new);
        }
        assert_same(&gpu.to_vec().unwrap(), &gpu_model);

        host.fill(7);
        let from = Rows::new(&gpu, gpu_width, gpu_pitch);
        let to = Rows::new(&mut *host, host_width, host_pitch);
        rig.stream.download_blocking(from, to).unwrap();
        (host_model.chunks_mut(host_pitch)).for_each(|row| row[host_width..].fill(7));
        assert_same(host, &host_model);
    }
}

#[test]
fn regular_rows_are_one_call_to_the_driver() {
    let rig = Rig::simulated("");
    let (host, gpu) = (rig.pinned(&pattern(6000, 1)), rig.gpu::<u8>(100 * 64));
    let transfer = rig.stream.upload(host, Rows::new(gpu, 60, 64)).unwrap();
    let (host, gpu) = transfer.wait().unwrap();
    let made = ["cuMemcpy2DAsync_v2", "cuMemcpyHtoDAsync_v2"].map(|name| rig.sim().calls(name));
    assert_eq!(made, [1, 0]);
    assert_same(&packed(&gpu.to_vec().unwrap(), 60, 64, 100), &host);
}

#[test]
fn rows_can_cross_the_end_of_a_registration() {
    let (rig, data) = (Rig::new(), pattern(100 * 100, 2));
    let mut gpu = rig.gpu::<u8>(100 * 90);
    let copied = RegisterOptions::new().with_read_only_slice(&rig.device, &data[..5050], |_| {
        rig.stream
            .upload_blocking(Rows::new(&data, 90, 100), &mut gpu)
    });
    copied.unwrap();
    assert_same(&gpu.to_vec().unwrap(), &packed(&data, 90, 100, 100));
}

/// Pads rows within a buffer whose first and last elements must not change.
fn pads<T: Pod + PartialEq + Debug>(rig: &Rig, [edge, data, padding]: [T; 3]) {
    let mut gpu = rig.uploaded(&[edge; 1002]);
    let rows = Rows::new(Part::new(&mut gpu, 1..1001), 7, 10).fill(padding);
    rig.stream.upload_blocking(&[data; 700], rows).unwrap();
    let row = [&[data; 7][..], &[padding; 3]].concat();
    let expected = [&[edge][..], &row.repeat(100), &[edge]].concat();
    assert_eq!(gpu.to_vec().unwrap(), expected);
}

#[test]
fn padding_gets_its_value_whatever_the_type() {
    let rig = Rig::new();
    pads(&rig, [1u8, 2, 3]);
    pads(&rig, [1u16, 2, 0x3f80]);
    pads(&rig, [1.0f32, 2.0, f32::NEG_INFINITY]);
    pads(&rig, [1i64, 2, -100]);
    pads(&rig, [1i64, 2, 0]);
    pads(&rig, [[1u8; 3], [2; 3], [10, 20, 30]]);

    let mut bytes = rig.gpu::<u8>(9);
    let misaligned = Part::new(&mut bytes, 1..).cast::<u32>();
    let second = Pieces::ranges([misaligned], [(0, 1..2)]).fill(u32::from_ne_bytes([1, 2, 3, 4]));
    rig.stream.upload_blocking(&[u32::MAX], second).unwrap();
    assert_eq!(bytes.to_vec().unwrap(), [0, 1, 2, 3, 4, 255, 255, 255, 255]);
}

#[test]
fn impossible_rows_are_refused() {
    let rig = Rig::new();
    let mut gpu = rig.gpu::<u8>(10);
    let mut upload = |width, pitch| {
        let rows = Rows::new(&mut gpu, width, pitch);
        rig.stream.upload_blocking(&[1; 4], rows)
    };
    refused(
        upload(0, 0),
        ErrorKind::InvalidInput,
        "width must be at least 1",
    );
    refused(
        upload(4, 3),
        ErrorKind::InvalidInput,
        "pitch at least the width",
    );
    refused(
        upload(11, 11),
        ErrorKind::LengthMismatch,
        "destination has 0",
    );
    refused(upload(2, 4), ErrorKind::LengthMismatch, "destination has 6");
    upload(4, usize::MAX).unwrap();
    assert_eq!(gpu.to_vec().unwrap()[3..5], [1, 0]);
}
