//! A decode loop on tokio: each step is one graph, and paused requests are swapped out beside it.
//!
//! A step uploads a row for each running request, runs the model, and downloads the sampled tokens.
//! There is a graph for each batch size, and all take turns on the same buffers. A request owns its
//! pages of the KV cache, so it can be swapped on a stream of high priority while the others run.
#![allow(unsafe_code)]

mod support;

use std::collections::VecDeque;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use pinmem::{BoxError, Device, DeviceBuffer, Graphs, Pieces, PinnedBuffer, Priority, Stream};
use support::{Kernel, param};
use tokio::task::JoinSet;

const BATCH_SIZES: [usize; 3] = [1, 2, 4];
const LARGEST_BATCH: usize = 4;
const VOCABULARY: u32 = 32_003;
const REQUESTS: usize = 7;
const TOKENS_PER_REQUEST: usize = 24;
/// A request is swapped out and in again after this many tokens.
const TOKENS_PER_TURN: usize = 5;
const LAYERS: usize = 16;
/// The words in a request's page of one layer: 8 KiB.
const PAGE: usize = 2048;

/// What the model is told of one request. A row of zeros pads a batch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    token: u64,
    /// The device address of the request's first page.
    page: u64,
}

/// Stands in for a model: it adds the token to the page's first word, and samples from the sum.
const PTX: &std::ffi::CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry decode(.param .u64 rows_param, .param .u64 sampled_param, .param .u32 words_param) {
    .reg .u64 %row, %sampled, %index, %page;
    .reg .u32 %thread, %token, %sum, %words;
    .reg .pred %is_padding;
    ld.param.u64 %row, [rows_param];
    ld.param.u64 %sampled, [sampled_param];
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %index, %thread;
    mad.lo.u64 %row, %index, 16, %row;
    mad.lo.u64 %sampled, %index, 4, %sampled;
    ld.u64 %page, [%row+8];
    setp.eq.u64 %is_padding, %page, 0;
    @%is_padding ret;
    ld.u32 %token, [%row];
    ld.u32 %sum, [%page];
    add.u32 %sum, %sum, %token;
    st.u32 [%page], %sum;
    mad.lo.u32 %token, %sum, 31, 7;
    ld.param.u32 %words, [words_param];
    rem.u32 %token, %token, %words;
    st.u32 [%sampled], %token;
    ret;
}";

/// The rows and the sampled tokens, each on the host and on the GPU.
type Step = Graphs<(
    PinnedBuffer<Row>,
    DeviceBuffer<Row>,
    DeviceBuffer<u32>,
    PinnedBuffer<u32>,
)>;

fn record(device: &Device, model: &Kernel) -> pinmem::Result<Step> {
    let buffers = (
        PinnedBuffer::zeroed(device, LARGEST_BATCH)?,
        DeviceBuffer::zeroed(device, LARGEST_BATCH)?,
        DeviceBuffer::zeroed(device, LARGEST_BATCH)?,
        PinnedBuffer::zeroed(device, LARGEST_BATCH)?,
    );
    let mut step = Step::new(device, buffers);
    for batch in BATCH_SIZES {
        step.record(
            batch,
            |r, (rows, mut gpu_rows, mut gpu_sampled, sampled)| {
                r.upload(&rows[..batch], gpu_rows.slice_mut(..batch)?)?;
                r.lend((&gpu_rows, &mut gpu_sampled), |(rows, sampled)| {
                    let params = &mut [rows.as_param(), sampled.as_param(), param(&VOCABULARY)];
                    // SAFETY: the parameters match the kernel's, which outlives the graphs. `decode`
                    // names only pages that it holds until the step has ended.
                    unsafe { model.launch(r.stream(), batch as u32, params) }
                })?;
                r.download(gpu_sampled.slice(..batch)?, &mut sampled[..batch])
            },
        )?;
    }
    Ok(step)
}

struct Request {
    /// The first is its prompt.
    tokens: Vec<u32>,
    pages: Vec<DeviceBuffer<u32>>,
    /// Where all its pages go while it is paused. Side by side, they cost the model's kernels least.
    slot: PinnedBuffer<u32>,
}

/// Gives each request of `batch` its next token.
async fn decode(stream: &Stream, mut step: Step, batch: &mut [Request]) -> Result<Step, BoxError> {
    let size = step.keys().find(|&size| size >= batch.len());
    let (rows, ..) = step.buffers();
    rows.fill(Row::zeroed());
    for (row, request) in rows.iter_mut().zip(&*batch) {
        row.page = request.pages[0].address();
        row.token = request.tokens[request.tokens.len() - 1].into();
    }
    let running = stream.launch(step, size.ok_or("the batch is too large")?)?;
    // The graphs do not own the pages, so this keeps them, even if the task is cancelled.
    let pages = Vec::from_iter(batch.iter_mut().map(|it| std::mem::take(&mut it.pages)));
    let pages = stream.hold(pages)?.into_future();
    let (mut step, pages) = (running.await?, pages.await?);

    let (.., sampled) = step.buffers();
    for ((request, pages), &token) in batch.iter_mut().zip(pages).zip(&*sampled) {
        request.pages = pages;
        request.tokens.push(token);
    }
    Ok(step)
}

/// Pauses a request and resumes it. A server would give its pages to another request in between.
async fn swap(stream: Stream, request: Request) -> pinmem::Result<Request> {
    let Request {
        tokens,
        pages,
        slot,
    } = request;
    let (mut pages, slot) = stream.download(Pieces::new(pages), slot)?.await?;
    pages.rotate_left(1);
    let (slot, pages) = stream.upload(slot, Pieces::new(pages))?.await?;
    Ok(Request {
        tokens,
        pages,
        slot,
    })
}

/// Gives the finished requests, and the number of steps.
async fn serve(
    device: &Device,
    mut step: Step,
    requests: Vec<Request>,
) -> Result<(Vec<Request>, usize), BoxError> {
    let (stream, swaps) = (
        Stream::new(device)?,
        Stream::with_priority(device, Priority::High)?,
    );
    let (mut ready, mut paused, mut finished) =
        (VecDeque::from(requests), JoinSet::new(), Vec::new());
    let mut steps = 0;
    while finished.len() < REQUESTS {
        let resumed = match ready.is_empty() {
            true => paused.join_next().await,
            false => paused.try_join_next(),
        };
        ready.extend(resumed.transpose()?.transpose()?);

        let mut batch = Vec::from_iter(ready.drain(..ready.len().min(LARGEST_BATCH)));
        step = decode(&stream, step, &mut batch).await?;
        steps += 1;
        for request in batch {
            match request.tokens.len() {
                TOKENS_PER_REQUEST => finished.push(request),
                len if len % TOKENS_PER_TURN == 0 => _ = paused.spawn(swap(swaps.clone(), request)),
                _ => ready.push_back(request),
            }
        }
    }
    Ok((finished, steps))
}

fn main() -> Result<(), BoxError> {
    let device = Device::new(0)?;
    let model = Kernel::load(&device, PTX, c"decode")?;
    let step = record(&device, &model)?;

    let layer = |_| Ok(DeviceBuffer::zeroed(&device, REQUESTS * PAGE)?.into_chunks(PAGE)?);
    let mut layers = (0..LAYERS).map(layer).collect::<pinmem::Result<Vec<_>>>()?;
    let slots =
        PinnedBuffer::zeroed(&device, REQUESTS * LAYERS * PAGE)?.into_chunks(LAYERS * PAGE)?;
    let requests = Vec::from_iter(slots.into_iter().zip(1..).map(|(slot, prompt)| Request {
        tokens: vec![prompt],
        pages: layers.iter_mut().filter_map(Vec::pop).collect(),
        slot,
    }));

    let (runtime, start) = (
        tokio::runtime::Builder::new_current_thread().build()?,
        Instant::now(),
    );
    let (finished, steps) = runtime.block_on(serve(&device, step, requests))?;
    let time = start.elapsed();
    for Request { tokens, .. } in finished {
        let mut sum = 0;
        for pair in tokens.windows(2) {
            sum += pair[0];
            if pair[1] != (sum * 31 + 7) % VOCABULARY {
                return Err(format!("request {} got the wrong tokens", tokens[0]).into());
            }
        }
    }
    println!(
        "verified: {REQUESTS} requests in {steps} steps and {time:.1?} on {}",
        device.name()
    );
    Ok(())
}
