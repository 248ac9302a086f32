//! Runs the candle snippet of docs/interop.md, which `build.rs` takes from the page.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    include!(concat!(env!("OUT_DIR"), "/snippet.rs"));
    Ok(())
}
