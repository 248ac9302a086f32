//! The machine to play, read from comma-separated `key=value` settings.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use crate::faults::{Effect, Fault, Faults};

pub struct Settings {
    pub gpus: usize,
    pub bad_gpu: Option<usize>,
    pub busy_gpu: Option<usize>,
    pub visible: Option<String>,
    pub name: String,
    pub pci: Vec<String>,
    pub attributes: BTreeMap<u32, i32>,
    pub memory: usize,
    pub pin_limit: usize,
    pub uva: bool,
    pub mapping: bool,
    pub register: bool,
    pub register_read_only: bool,
    pub host_pointer: bool,
    pub combined_pointer: bool,
    pub contiguous: bool,
    pub managed: bool,
    pub green: bool,
    pub corrupt: bool,
    pub hardware_kills: bool,
    pub driver: i32,
    pub runtime: Option<i32>,
    pub init: u32,
    pub polls: u32,
    pub log: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            gpus: 1,
            bad_gpu: None,
            busy_gpu: None,
            visible: None,
            name: "Test GPU".into(),
            pci: Vec::new(),
            attributes: BTreeMap::new(),
            memory: 16 << 30,
            pin_limit: 64 << 30,
            uva: true,
            mapping: true,
            register: true,
            register_read_only: true,
            host_pointer: true,
            combined_pointer: true,
            contiguous: true,
            managed: true,
            green: false,
            corrupt: false,
            hardware_kills: true,
            driver: 13_000,
            runtime: None,
            init: 0,
            polls: 3,
            log: None,
        }
    }
}

impl Settings {
    pub fn apply(&mut self, text: &str, faults: &mut Faults) -> Result<(), String> {
        for item in text
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
        {
            let (key, value) = item.split_once('=').unwrap_or((item, "1"));
            self.set(key, &value.replace("%2C", ","), faults)
                .ok_or_else(|| {
                    format!("cannot use the setting {item:?}; docs/simulator.md lists them")
                })?;
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: &str, faults: &mut Faults) -> Option<()> {
        match key {
            "gpus" => self.gpus = value.parse().ok().filter(|&n| n <= 64)?,
            "bad-gpu" => self.bad_gpu = Some(value.parse().ok()?),
            "busy-gpu" => self.busy_gpu = Some(value.parse().ok()?),
            "visible" => self.visible = Some(value.replace('/', ",")),
            "name" => self.name = value.into(),
            "pci" => self.pci = value.split('/').map(String::from).collect(),
            "attribute" => {
                let (number, value) = value.split_once(':')?;
                self.attributes
                    .insert(number.parse().ok()?, value.parse().ok()?);
            }
            "memory" => self.memory = size(value)?,
            "pin-limit" => self.pin_limit = size(value)?,
            "uva" => self.uva = switch(value)?,
            "mapping" => self.mapping = switch(value)?,
            "register" => self.register = switch(value)?,
            "register-read-only" => self.register_read_only = switch(value)?,
            "contiguous" => self.contiguous = switch(value)?,
            "host-pointer" => self.host_pointer = switch(value)?,
            "combined-pointer" => self.combined_pointer = switch(value)?,
            "managed" => self.managed = switch(value)?,
            "green" => self.green = switch(value)?,
            "corrupt" => self.corrupt = switch(value)?,
            "hardware-kills" => self.hardware_kills = switch(value)?,
            "driver" => self.driver = version(value)?,
            "runtime" => self.runtime = Some(version(value)?),
            "init" => self.init = value.parse().ok()?,
            "polls" => self.polls = value.parse().ok()?,
            "log" => self.log = Some(value.into()),
            "fail" | "delay" | "hang" | "crash" => {
                let fault = Fault::parse(value)?;
                let effect = match key {
                    "fail" => Effect::Fail(fault.number()),
                    "delay" => Effect::Delay(Duration::from_millis(fault.number().into())),
                    "hang" => Effect::Hang,
                    _ => Effect::Crash,
                };
                faults.arm(fault, effect);
            }
            _ => return None,
        }
        Some(())
    }

    pub fn runtime_version(&self) -> i32 {
        self.runtime.unwrap_or(self.driver)
    }
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "on" => Some(true),
        "0" | "off" => Some(false),
        _ => None,
    }
}

fn size(text: &str) -> Option<usize> {
    let units = [('K', 1 << 10), ('M', 1 << 20), ('G', 1 << 30)];
    let scaled = units
        .iter()
        .find_map(|&(unit, scale)| Some((text.strip_suffix(unit)?, scale)));
    let (digits, scale) = scaled.unwrap_or((text, 1));
    digits.parse::<usize>().ok()?.checked_mul(scale)
}

fn version(text: &str) -> Option<i32> {
    let (major, minor) = text.split_once('.')?;
    let (major, minor) = (major.parse::<u8>().ok()?, minor.parse::<u8>().ok()?);
    Some(i32::from(major) * 1000 + i32::from(minor) * 10)
}
