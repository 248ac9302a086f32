//! The part of `bench copy` that goes through pinmem's asynchronous calls.

use std::mem;

use anyhow::{Result, bail};
use pinmem::{DeviceBuffer, PinnedBuffer, Stream};

use crate::commands::bench::buffers::{BufferPair, CopyKernel, HostBuffer};
use crate::commands::bench::timing::{Case, timed};
use crate::report::id::{Direction, Id, Style};

type Buffers = (PinnedBuffer<u8>, DeviceBuffer<u8>);

/// The cases for [`Style::OF_COPIES`], on a pinned pair.
pub(crate) fn copies(pair: &BufferPair, direction: Direction) -> [Case<'_>; 3] {
    let stream = &pair.stream;
    let owned = move |(host, gpu)| {
        Ok(match direction {
            Direction::Up => stream.upload(host, gpu)?.wait()?,
            Direction::Down => swap(stream.download(gpu, host)?.wait()?),
        })
    };
    let scoped = move |(mut host, mut gpu): Buffers| {
        stream.scope(|scope| match direction {
            Direction::Up => scope.upload(&host, &mut gpu).map(drop),
            Direction::Down => scope.download(&gpu, &mut host).map(drop),
        })?;
        Ok((host, gpu))
    };
    let awaited = move |(host, gpu)| {
        Ok(match direction {
            Direction::Up => pollster::block_on(stream.upload(host, gpu)?.into_future())?,
            Direction::Down => swap(pollster::block_on(
                stream.download(gpu, host)?.into_future(),
            )?),
        })
    };
    [
        case(pair, direction, Style::Owned, owned),
        case(pair, direction, Style::Scoped, scoped),
        case(pair, direction, Style::Awaited, awaited),
    ]
}

/// The case that lends both buffers of a pinned pair to the kernel that copies.
pub(crate) fn lent<'a>(
    pair: &'a BufferPair,
    kernel: &'a CopyKernel,
    direction: Direction,
) -> Case<'a> {
    let work = move |buffers| lend(&pair.stream, kernel, direction, buffers);
    case(pair, direction, Style::Lent, work)
}

#[allow(unsafe_code)]
fn lend(
    stream: &Stream,
    kernel: &CopyKernel,
    direction: Direction,
    buffers: Buffers,
) -> Result<Buffers> {
    let transfer = stream.lend(buffers, |(host, gpu)| {
        // SAFETY: both buffers have that length, and are lent until the stream's work has ended.
        Ok(unsafe { kernel.start(stream, direction, host.address(), gpu.address(), gpu.len()) }?)
    });
    Ok(transfer?.wait()?)
}

/// Owned calls take the buffers, so the pair gives them up for the length of a sample.
fn case<'a>(
    pair: &'a BufferPair,
    direction: Direction,
    style: Style,
    work: impl Fn(Buffers) -> Result<Buffers> + 'a,
) -> Case<'a> {
    let run = move |times| {
        let (mut host, mut gpu) = (pair.host.borrow_mut(), pair.gpu.borrow_mut());
        let HostBuffer::Pinned(host) = &mut *host else {
            bail!("only pinned memory can be owned by a transfer");
        };
        let device = pair.stream.device();
        let buffers = (
            mem::replace(host, PinnedBuffer::zeroed(device, 0)?),
            mem::replace(&mut *gpu, DeviceBuffer::zeroed(device, 0)?),
        );
        let (buffers, time) = timed(|| (0..times).try_fold(buffers, |buffers, _| work(buffers)))?;
        (*host, *gpu) = buffers;
        Ok(time)
    };
    Case::self_timed(Id::Styled(direction, style), run).fills(pair.destination(direction))
}

fn swap<A, B>((a, b): (A, B)) -> (B, A) {
    (b, a)
}
