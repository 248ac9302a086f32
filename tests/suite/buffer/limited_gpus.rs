//! Allocating on a GPU that lacks unified addressing, mapping or registration.

use std::ptr;

use pinmem::{
    AllocFlags, AllocOptions, Api, Arena, ErrorKind, HugePages, Method, Origin, PinnedMemory, Pool,
    Registered, Stager,
};

use super::{METHODS, MIB};
use crate::support::{Rig, assert_same, pattern, refused};

#[test]
fn without_unified_addressing_the_driver_is_asked_for_the_address() {
    let rig = Rig::simulated("uva=0");
    for (method, origin) in METHODS {
        let options = AllocOptions::new().method(method);
        let host = options.zeroed::<u8>(&rig.device, 2 * MIB).unwrap();
        let address = host.device_address(&rig.device).unwrap();
        assert_ne!(address, host.as_ptr() as u64);
        let info = rig.device.pointer_info(&host[9]).unwrap();
        assert_eq!(
            (info.origin, info.device_address),
            (Some(origin), Some(address + 9))
        );

        let unmapped = options.flags(AllocFlags::PORTABLE);
        let unmapped = unmapped.zeroed::<u8>(&rig.device, 2 * MIB).unwrap();
        refused(
            unmapped.device_address(&rig.device),
            ErrorKind::InvalidInput,
            "MAPPED",
        );
        let info = rig.device.pointer_info(&unmapped[0]).unwrap();
        assert_eq!((info.is_pinned(), info.device_address), (true, None));
    }
}

#[test]
fn the_defaults_fit_a_gpu_that_cannot_map_or_register() {
    let rig = Rig::simulated("mapping=0,register=0");
    let host = rig.host::<u8>(4 * MIB);
    assert_eq!(host.flags(), AllocFlags::PORTABLE);
    assert_eq!(host.origin(), Some(Origin::Allocated(Api::Driver)));
    assert_eq!(
        rig.device.pointer_info(&host[0]).unwrap().device_address,
        None
    );

    let (new, unsupported) = (AllocOptions::new, ErrorKind::Unsupported);
    refused(host.device_address(&rig.device), unsupported, "cannot map");
    refused(
        new().flags(AllocFlags::MAPPED).zeroed::<u8>(&rig.device, 1),
        unsupported,
        "MAPPED",
    );
    refused(
        new().method(Method::Pages).zeroed::<u8>(&rig.device, 1),
        unsupported,
        "register",
    );
}

/// Checks that the default pins through `cuMemHostAlloc` at every size and by every route.
fn every_default_is_allocated_by_the_driver(rig: &Rig) {
    let (device, pool) = (&rig.device, Pool::new(&rig.device));
    for len in [9 * MIB, 64, MIB, 2 * MIB] {
        let data = pattern(len, 4);
        let mut lease = pool.lease::<u8>(len).unwrap();
        lease.copy_from_slice(&data);
        for host in [rig.pinned(&data), lease] {
            assert_eq!(host.origin(), Some(Origin::Allocated(Api::Driver)));
            assert_eq!(host.device_address(device).unwrap(), host.as_ptr() as u64);
            assert_same(&host, &data);
        }
        let mut arena = Arena::new(device, len).unwrap();
        let link = arena.alloc(7u8).unwrap();
        let on_host = ptr::from_ref(arena.get(link).unwrap());
        assert_eq!(link.address(), on_host as u64);

        let mut gpu = rig.gpu(len);
        let mut stager = Stager::new(device);
        stager.upload(&rig.stream, &data, &mut gpu).unwrap();
        assert_same(&gpu.to_vec().unwrap(), &data);
    }
}

#[test]
fn the_default_keeps_its_host_address_where_registered_memory_does_not() {
    let rig = Rig::simulated("host-pointer=0");
    every_default_is_allocated_by_the_driver(&rig);
    assert_eq!(rig.sim().calls("cuMemHostRegister"), 0);

    let new = AllocOptions::new;
    for tuned in [
        new().method(Method::Pages),
        new().huge_pages(HugePages::Off),
    ] {
        let host = tuned.zeroed::<u8>(&rig.device, 2 * MIB).unwrap();
        assert_eq!(host.origin(), Some(Origin::Pages));
    }
    // Without unified addressing no method gives the host's address, so the fastest is used.
    let rig = Rig::simulated("uva=0");
    assert_eq!(rig.host::<u8>(2 * MIB).origin(), Some(Origin::Pages));
}

#[test]
fn the_default_asks_only_once_of_a_gpu_that_refuses_the_registration_it_claims() {
    for code in [801, 800, 304] {
        let rig = Rig::simulated(&format!("fail=cuMemHostRegister:{code}"));
        every_default_is_allocated_by_the_driver(&rig);
        assert_eq!(rig.sim().calls("cuMemHostRegister"), 1);

        // What only registration can give is refused, with the way out.
        let (device, new) = (&rig.device, AllocOptions::new);
        for tuned in [
            new().method(Method::Pages),
            new().huge_pages(HugePages::Off),
        ] {
            let error = tuned.zeroed::<u8>(device, 1).unwrap_err();
            assert_eq!(error.code(), Some(code));
            assert!(error.to_string().contains("at their defaults"), "{error}");
        }
        let rejected = Registered::new(device, vec![1u8; 64]).unwrap_err();
        assert_eq!(rejected.error().code(), Some(code));
        assert!(rejected.to_string().contains("PinnedBuffer"), "{rejected}");
    }
}
