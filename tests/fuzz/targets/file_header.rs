//! The ELF and Windows headers that cuda-sys reads before it loads a file.
#![no_main]

#[path = "../../../cuda-sys/src/attempt.rs"]
mod attempt;
#[path = "../../../cuda-sys/src/file_header.rs"]
mod file_header;
#[path = "../../../cuda-sys/src/version.rs"]
mod version;

use file_header::{elf_is_native, pe_is_native};

libfuzzer_sys::fuzz_target!(|head: &[u8]| {
    let accepted = |length| elf_is_native(head, length) == Some(true);
    if accepted(head.len() as u64) {
        // The loader crashes on a segment past the end of the file, so none may be accepted.
        let word = |at: usize| u64::from_le_bytes(head[at..at + 8].try_into().unwrap());
        let (table, count) = (word(32) as usize, u16::from_le_bytes([head[56], head[57]]));
        for entry in (0..usize::from(count)).map(|index| table + index * 56) {
            let (offset, size) = (word(entry + 8), word(entry + 32));
            assert!(size == 0 || u128::from(offset) + u128::from(size) <= head.len() as u128);
        }
        assert!(accepted(u64::MAX));
    }
    assert!(elf_is_native(head, u64::MAX).is_none() || head.starts_with(b"\x7fELF"));
    assert!(pe_is_native(head).is_none() || head.starts_with(b"MZ"));
});
