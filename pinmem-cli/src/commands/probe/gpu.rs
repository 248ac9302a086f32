//! Asks the driver what one GPU can do, and then tests those answers. It runs in a child.

#![allow(unsafe_code)]

use std::ptr::null_mut;

use cuda_sys::Driver;
use cuda_sys::driver::{CUcomputemode, CUdevice_attribute as Attribute};

use super::default_path;
use super::kernel_test::KernelTests;
use crate::child::task::Sink;
use crate::gpu::query::Handle;
use crate::gpu::status::{CallError, call};
use crate::os::system::System;
use crate::report::probe::{self, ComputeMode, Device, Test, Version};

/// All that is known so far of one part. A later event replaces an earlier one.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum Event {
    Driver(probe::Driver),
    Device(Box<Device>),
}

pub(super) fn examine(driver: Driver, index: u32, sink: &Sink<Event>) -> Device {
    let mut gpu = Gpu {
        driver,
        sink,
        report: Device {
            index,
            ..Device::default()
        },
    };
    gpu.report.error = gpu
        .describe()
        .and_then(|handle| gpu.test(handle))
        .err()
        .map(Into::into);
    gpu.send();
    gpu.report
}

struct Gpu<'a> {
    driver: Driver,
    sink: &'a Sink<Event>,
    report: Device,
}

impl Gpu<'_> {
    fn send(&self) {
        self.sink.send(Event::Device(Box::new(self.report.clone())));
    }

    /// Any step may crash or hang the process, so what is known so far is sent before each.
    fn step(&self, what: &str) {
        self.send();
        self.sink.step(what);
    }

    fn describe(&mut self) -> Result<Handle, CallError> {
        self.step("reading its properties");
        let handle = Handle::new(self.driver, self.report.index as i32)?;
        // A driver that is older than an attribute refuses to give it, which leaves it unknown.
        let number = |which| u32::try_from(handle.attribute(which).ok()?).ok();
        let flag = |which| number(which).map(|value| value != 0);
        let major = number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        let minor = number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        let version = major.zip(minor).map(|(a, b)| cuda_sys::Version::new(a, b));
        let mode = number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE).map(CUcomputemode);
        self.report = Device {
            compute_mode: match mode {
                Some(CUcomputemode::CU_COMPUTEMODE_DEFAULT) => Some(ComputeMode::Default),
                Some(CUcomputemode::CU_COMPUTEMODE_PROHIBITED) => Some(ComputeMode::Prohibited),
                Some(CUcomputemode::CU_COMPUTEMODE_EXCLUSIVE_PROCESS) => {
                    Some(ComputeMode::ExclusiveProcess)
                }
                _ => None,
            },
            name: handle.name(),
            uuid: handle.uuid(),
            pci_bus_id: handle.bus_id(),
            memory_bytes: handle.total_memory(),
            compute_capability: version.map(Version),
            integrated: flag(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED),
            uva: flag(Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING),
            mapped: flag(Attribute::CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY),
            register: flag(Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED),
            register_read_only: flag(
                Attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
            ),
            host_pointer_for_registered: flag(
                Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
            ),
            managed: flag(Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY),
            pageable_access: flag(Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS),
            host_page_tables: flag(
                Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
            ),
            copy_engines: number(Attribute::CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT),
            ..self.report.clone()
        };
        self.locate();
        Ok(handle)
    }

    fn locate(&mut self) {
        if let Some(bus_id) = &self.report.pci_bus_id {
            let system = System::new();
            self.report.pcie = system.link(bus_id);
            self.report.numa_node = system.numa_node(bus_id);
        }
    }

    fn test(&mut self, handle: Handle) -> Result<(), CallError> {
        let driver = self.driver;
        self.step("creating a context");
        let context = handle.retain_primary(self.report.uva == Some(true))?;
        // SAFETY: the context was just retained.
        unsafe { call!(driver.cuCtxSetCurrent(context)) }?;
        // An old driver may have a feature without its attribute, so only a "no" skips a test.
        let claims = [self.report.mapped, self.report.uva, self.report.register];
        let [mapped, uva, register] = claims.map(|claim| claim != Some(false));

        self.step("loading the test kernel");
        let tests = KernelTests::new(driver, mapped);
        self.step("pinning a page");
        let page = tests.allocate()?;
        let run_if = |claimed: bool, test: &dyn Fn() -> Test| match claimed {
            true => test(),
            false => Test::Unsupported,
        };
        self.step("the test of mapping");
        self.report.tests.mapped = run_if(mapped, &|| tests.mapped(&page));
        self.step("the test of UVA");
        self.report.tests.uva = run_if(uva, &|| tests.unified(&page));
        self.step("the test of registration");
        self.report.tests.register = run_if(register, &|| tests.registered());
        let earlier = &self.report.tests;
        // A kernel's fault makes every later call fail, which would say nothing about the library.
        if ![&earlier.mapped, &earlier.uva]
            .iter()
            .any(|test| matches!(test, Test::Failed(_)))
        {
            self.step("pinning the library's default buffer");
            self.report.default_path = Some(default_path::test(
                self.report.index,
                &self.report.tests.register,
            ));
        }
        // An idle link may be slowed or narrowed, so look again now that it has been used.
        self.locate();

        self.step("releasing the context");
        tests.free(page);
        // SAFETY: nothing uses the context from here on. Should a call fail, the process's exit
        // releases it.
        unsafe {
            let _ = call!(driver.cuCtxSetCurrent(null_mut()));
            let _ = call!(driver.cuDevicePrimaryCtxRelease_v2(handle.raw));
        }
        Ok(())
    }
}
