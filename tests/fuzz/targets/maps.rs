//! `/proc/self/maps` and `smaps`, as pinmem and cuda-sys read them. A zero byte separates that text
//! from the text of `mountinfo`.
#![no_main]

#[path = "../../../cuda-sys/src/attempt.rs"]
mod attempt;
#[path = "../../../cuda-sys/src/file_header.rs"]
mod file_header;
#[path = "../../../cuda-sys/src/search/listings.rs"]
mod listings;
#[path = "../../../pinmem/src/os/maps.rs"]
mod maps;
#[path = "../../../cuda-sys/src/version.rs"]
mod version;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let (listing, mounts) = text.split_once('\0').unwrap_or((&text, ""));

    // Asking for a range must give what asking for everything gives there.
    let mut expected = maps::parse(listing, &|| mounts, &(0..usize::MAX));
    let middle = expected.get(expected.len() / 2);
    let start = middle.map_or(0, |mapping| mapping.range.start);
    let wanted = start..start.saturating_add(1 << 20);
    expected.retain(|mapping| mapping.range.start < wanted.end && wanted.start < mapping.range.end);
    assert_eq!(maps::parse(listing, &|| mounts, &wanted), expected);

    for file in listings::mapped_files(listing) {
        assert!(file.starts_with('/') && !file.contains('\n'));
    }
});
