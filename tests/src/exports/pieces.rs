//! Driver API: many copies in one call.

use super::{Ptr, memory::copy};
use crate::{
    call::Call,
    model::{
        Handle, Kind,
        Mode::Async,
        Side::{self, Device, Either, Host},
    },
    report::ViolationKind,
    status::*,
};

/// Users report that the real driver crashes at about this many copies in one call.
const TOO_MANY_COPIES: usize = 50_000;

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct End {
    x: usize,
    y: usize,
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Strided {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

impl End {
    fn row(&self, row: usize) -> Status<Side> {
        let offset = (self.y + row) * self.pitch + self.x;
        match self.kind {
            1 => Ok(Host(self.host + offset)),
            2 => Ok(Device(self.device + offset)),
            4 => Ok(Either(self.device + offset)),
            _ => Err(INVALID_VALUE),
        }
    }
}

fn strided(c: &mut Call, rows: Strided, stream: Handle) -> Status {
    c.stream_for(Async(stream))?;
    let (width, Some(last)) = (rows.width, rows.height.checked_sub(1)) else {
        return Ok(());
    };
    for (end, written) in [(&rows.from, false), (&rows.to, true)] {
        require((width..1 << 31).contains(&end.pitch), INVALID_VALUE)?;
        c.locate(end.row(0)?, last * end.pitch + width, written)?;
    }
    (0..=last).try_for_each(|n| copy(c, rows.to.row(n)?, rows.from.row(n)?, width, Async(stream)))
}

/// Checks all pieces first. Their order is not promised, so they are queued backwards.
fn batch(c: &mut Call, pieces: &[[usize; 3]], stream: Handle) -> Status {
    let handle = c.stream_for(Async(stream))?;
    c.refuse_capture(handle)?;
    if pieces.len() >= TOO_MANY_COPIES {
        let message = format!("{} copies in one batch", pieces.len());
        c.violate(ViolationKind::WouldHang, message);
    }
    for &[to, from, len] in pieces {
        for (at, written) in [(to, true), (from, false)] {
            let (host, kind) = c.locate(Either(at), len, written)?;
            // Users report a fault where a host address is not the device's address too.
            let is_pinned = matches!(kind, Some(Kind::Registered | Kind::Allocated));
            if is_pinned && host == at && c.host_device_pointer(at, 0).is_ok_and(|it| it != at) {
                c.kill_current(ILLEGAL_ADDRESS);
                return Ok(());
            }
        }
    }
    let mut pieces = pieces.iter().rev();
    pieces.try_for_each(|&[to, from, len]| copy(c, Either(to), Either(from), len, Async(stream)))
}

exports! {
    Init cuMemcpy2DAsync_v2(c, rows: Ptr<Strided>, stream: Handle) {
        strided(c, rows.get()?, stream)
    }
    Init cuMemcpyBatchAsync(
        c, to: Ptr<usize>, from: Ptr<usize>, sizes: Ptr<usize>, count: usize,
        access_order: Ptr<u32>, _first: Ptr<usize>, attributes: usize, _failed: Ptr<usize>,
        stream: Handle
    ) {
        require(c.settings.driver >= 12_080, NOT_SUPPORTED)?;
        require(stream > 1 && count > 0 && attributes > 0, INVALID_VALUE)?;
        require((1..=3).contains(&access_order.get()?), INVALID_VALUE)?;
        // The last word of the attributes has the flag that asks for the copy engines.
        if c.settings.driver >= 13_010 && access_order.at(5).get()? & 1 == 0 {
            c.faults.on_call("cuLaunchKernel");
        }
        let piece = |i| Ok([to.at(i).get()?, from.at(i).get()?, sizes.at(i).get()?]);
        batch(c, &(0..count).map(piece).collect::<Status<Vec<_>>>()?, stream)
    }
}
