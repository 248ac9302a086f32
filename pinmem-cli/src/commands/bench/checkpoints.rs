//! The checkpoints that `bench load` generates.

use std::io::{self, Write};
use std::path::PathBuf;

use serde_json::{Map, json};

use super::{pattern, plan::CHECKPOINT, session::Session};
use crate::report::id::Load;
use crate::size::{KIB, MIB};

/// A file is written and checked in parts of this size, with a heartbeat for each.
pub(super) const PART: usize = 4 * MIB;

/// The bytes in a row of the two matrices of a 70-billion-weight model that ranks share by columns,
/// which have 8,192 and 28,672 columns of 16 bits, and the rows of each.
const ROW_BYTES: [usize; 2] = [2 * 8192, 2 * 28_672];
const ROWS: usize = 8192;

/// The size of a small tensor, and the most of them. It is no multiple of 256, so they have gaps
/// between them on the GPU, which is the harder case.
const SMALL: usize = 100_000;
const MOST_SMALL: usize = 30_000;

/// The shapes, in bytes, of tensors that have at most `bytes` in all. None if that is too few.
pub(super) fn shapes(load: Load, bytes: usize) -> Vec<Vec<usize>> {
    match load {
        Load::Checkpoint | Load::Host => {
            Vec::from_iter(model_sizes(bytes).into_iter().map(|it| vec![it]))
        }
        Load::Small => vec![vec![SMALL]; MOST_SMALL.min(bytes / SMALL)],
        Load::Columns => {
            let rows = bytes / ROW_BYTES.iter().sum::<usize>();
            let pair = ROW_BYTES.map(|row| vec![rows.min(ROWS), row]);
            Vec::from_iter(
                pair.into_iter()
                    .cycle()
                    .take(2 * (rows / ROWS).max(rows.min(1))),
            )
        }
    }
}

/// The sizes of tensors that have `bytes` in all, in the proportions of a language model. For
/// [`CHECKPOINT`] bytes they are two embeddings of 500 MiB, 1,040 weights of 3 MiB, and 32 norms of
/// 4 KiB.
fn model_sizes(bytes: usize) -> Vec<usize> {
    let scaled = |size: usize| (size as u128 * bytes as u128 / CHECKPOINT as u128) as usize;
    let groups = [(1, 500 * MIB), (1040, 3 * MIB), (32, 4 * KIB)];
    let mut sizes = groups
        .map(|(count, size)| vec![scaled(size); count])
        .concat();
    sizes.push(bytes - sizes.iter().sum::<usize>());
    sizes
}

/// A new temporary file, and a path that opens it. On Linux the file has no name of its own, so
/// that not even a killed run leaves gigabytes behind.
#[cfg(target_os = "linux")]
pub(super) fn temporary_file() -> io::Result<(impl Write, PathBuf)> {
    use std::os::fd::AsRawFd;

    let file = tempfile::tempfile()?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, path.into()))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn temporary_file() -> io::Result<(impl Write, PathBuf)> {
    let file = tempfile::NamedTempFile::new()?;
    let path = file.path().to_owned();
    Ok((file, path))
}

/// Writes a safetensors file with tensors of these shapes, which hold the test data.
pub(super) fn generate(
    session: &Session,
    file: &mut impl Write,
    shapes: &[Vec<usize>],
) -> io::Result<()> {
    let (mut header, mut bytes) = (Map::new(), 0);
    for (number, shape) in shapes.iter().enumerate() {
        let end = bytes + shape.iter().product::<usize>();
        let entry = json!({ "dtype": "U8", "shape": shape, "data_offsets": [bytes, end] });
        header.insert(format!("layers.{number}.weight"), entry);
        bytes = end;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    let mut part = vec![0; PART];
    for start in (0..bytes).step_by(PART) {
        session.heartbeat("writing a temporary checkpoint");
        let part = &mut part[..PART.min(bytes - start)];
        pattern::write(part, start);
        file.write_all(part)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tensors_add_up_to_any_size() {
        for bytes in [1, 20_001, 32 * MIB, CHECKPOINT - 1, 100 * CHECKPOINT] {
            assert_eq!(model_sizes(bytes).iter().sum::<usize>(), bytes);
        }
        let sizes = model_sizes(CHECKPOINT);
        let count = |size| sizes.iter().filter(|&&it| it == size).count();
        assert_eq!([500 * MIB, 3 * MIB, 4 * KIB].map(count), [2, 1040, 32]);
    }

    #[test]
    fn the_other_checkpoints_have_their_documented_shapes_and_shrink_to_fit() {
        let pair = [vec![8192, 16_384], vec![8192, 57_344]];
        assert_eq!(shapes(Load::Columns, CHECKPOINT), vec![pair; 7].concat());
        assert_eq!(shapes(Load::Columns, 200_000), [[2, 16_384], [2, 57_344]]);
        assert_eq!(shapes(Load::Small, CHECKPOINT), vec![[100_000]; 30_000]);
        assert!(shapes(Load::Columns, 70_000).is_empty() && shapes(Load::Small, 70_000).is_empty());
    }
}
