//! The tables of `bench` that set one way to call beside another.

use super::View;
use crate::render::page::Page;
use crate::report::id::Direction::{Down, Up};
use crate::report::id::MemoryKind::{Pageable, Pinned, Raw, ZeroCopy};
use crate::report::id::{BatchMethod, Direction, Id, Style};

const WAYS: [(Direction, &str); 2] = [(Up, "uploads"), (Down, "downloads")];

impl View<'_> {
    pub(super) fn styles(self, page: &mut Page) {
        for (way, name) in WAYS {
            let mut columns = Vec::new();
            for style in Style::OF_COPIES.into_iter().chain([Style::Lent]) {
                let baseline = if style == Style::Lent { ZeroCopy } else { Raw };
                columns.push(self.medians(style.name(), Id::Styled(way, style)));
                columns.push(self.ratios(Id::Styled(way, style), Id::Copy(way, baseline)));
            }
            let heading = format!("Asynchronous {name}, GB/s, and ratios to raw calls");
            self.by_size(page, &heading, columns);
        }
    }

    pub(super) fn latency(self, page: &mut Page) {
        for (way, name) in WAYS {
            let kinds = [
                ("pageable", Pageable),
                ("pinned", Pinned),
                ("mapped", ZeroCopy),
            ];
            let columns = kinds.map(|(title, kind)| self.medians(title, Id::Latency(way, kind)));
            let mut columns = Vec::from(columns);
            columns.push(self.medians("kernel alone", Id::KernelLatency));
            self.by_size(page, &format!("Latency of small {name}, µs"), columns);
        }
    }

    pub(super) fn batch(self, page: &mut Page) {
        let pieces = [
            ("batch call", BatchMethod::Driver),
            ("loop", BatchMethod::Loop),
            ("contiguous", BatchMethod::Contiguous),
        ];
        let rows = [("cuMemcpy2DAsync", BatchMethod::DriverRows)];
        for (what, by, ours, baselines) in [
            (
                "Scattered",
                "size of piece",
                BatchMethod::Pieces,
                &pieces[..],
            ),
            ("Strided", "width of row", BatchMethod::Rows, &rows),
        ] {
            for (way, name) in WAYS {
                let id = Id::Batch(way, ours);
                let mut columns = vec![self.medians("pinmem", id)];
                for &(title, baseline) in baselines {
                    columns.push(self.medians(title, Id::Batch(way, baseline)));
                    columns.push(self.ratios(id, Id::Batch(way, baseline)));
                }
                self.by_size(page, &format!("{what} {name} by {by}, GB/s"), columns);
            }
        }
    }
}
