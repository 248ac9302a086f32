//! Finds a PCI device in sysfs.

use std::path::Path;

/// A bus id as sysfs spells it: in lower case, with a domain of four digits or more.
///
/// NVIDIA's libraries write upper case, and may pad the domain to eight digits.
pub fn sysfs_name(bus_id: &str) -> Option<String> {
    let number = |part| u32::from_str_radix(part, 16).ok();
    let parts: Option<Vec<_>> = bus_id.split([':', '.']).map(number).collect();
    let [domain, bus, device, function] = parts?.try_into().ok()?;
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
}

/// The NUMA node of the PCI device at `bus_id`, on the system whose `/` is `root`.
///
/// Where the kernel knows no node it writes -1, which gives `None`.
pub fn numa_node(root: &Path, bus_id: &str) -> Option<u32> {
    let file = format!("sys/bus/pci/devices/{}/numa_node", sysfs_name(bus_id)?);
    let text = std::fs::read_to_string(root.join(file)).ok()?;
    text.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::sysfs_name;

    #[test]
    fn bus_ids_are_spelled_as_in_sysfs() {
        assert_eq!(sysfs_name("00000000:3B:00.0").unwrap(), "0000:3b:00.0");
        assert_eq!(sysfs_name("A1B2:00:00.0").unwrap(), "a1b2:00:00.0");
        assert_eq!(sysfs_name("../../etc"), None);
        assert_eq!(sysfs_name(""), None);
    }
}
