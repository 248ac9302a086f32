//! `/etc/ld.so.cache`, which cuda-sys searches for CUDA's libraries.
#![no_main]

#[path = "../../../cuda-sys/src/attempt.rs"]
mod attempt;
#[path = "../../../cuda-sys/src/file_header.rs"]
mod file_header;
#[path = "../../../cuda-sys/src/search/glob.rs"]
mod glob;
#[path = "../../../cuda-sys/src/search/listings.rs"]
mod listings;
#[path = "../../../cuda-sys/src/version.rs"]
mod version;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let paths = listings::loader_cache_paths(file);
    // Each path needs an entry of 24 bytes, whatever count the header claims.
    assert!(paths.len() <= file.len() / 24);
    for path in &paths {
        // A relative path would lead to the current directory.
        assert!(path.starts_with('/') && !path.contains('\0'));
        let end = path.as_bytes().as_ptr_range().end.addr() - file.as_ptr().addr();
        assert_eq!(file[end], 0, "{path} was cut short");
    }
    for found in glob::with_file_name(paths, "libcudart*.so*") {
        let name = found.file_name().unwrap().to_str().unwrap();
        assert!(name.starts_with("libcudart") && name.contains(".so"));
    }
});
