//! Finding this machine's graphics devices, and choosing one.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use serde::Serialize;

/// The features without which no kernel can be loaded.
pub const FEATURES: wgpu::Features =
    wgpu::Features::PASSTHROUGH_SHADERS.union(wgpu::Features::IMMEDIATES);
/// A shader's addresses leave their top bits for flags.
const LARGEST_BINDING: u64 = (1 << 31) - 256;

/// What `--gpu` asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    Auto,
    #[default]
    Off,
    /// A device's number, or a part of its name.
    Named(String),
}

impl FromStr for Choice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.trim().to_lowercase().as_str() {
            "" | "auto" => Self::Auto,
            "off" | "none" | "cpu" => Self::Off,
            // colibri takes a list of devices, of which coli uses the first.
            name => Self::Named(name.split_once(',').map_or(name, |(first, _)| first).to_owned()),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Software,
    Integrated,
    Discrete,
}

/// What is known of a device before it is opened.
#[derive(Clone, Debug, Serialize)]
pub struct Description {
    pub index: usize,
    pub name: String,
    pub driver: String,
    pub kind: Kind,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// The largest buffer that a kernel can be given.
    pub binding_bytes: u64,
    /// It has an instruction for the dot product of four int8 pairs.
    pub packed_dot: bool,
}

impl Description {
    /// Whether its memory is this machine's RAM.
    pub fn is_unified(&self) -> bool {
        self.kind != Kind::Discrete
    }

    /// How much of it to use without `--vram`.
    pub fn default_vram(&self) -> u64 {
        self.free_bytes / 10 * 9
    }
}

impl fmt::Display for Description {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ({})", self.name, self.driver)
    }
}

pub struct Adapter {
    pub description: Description,
    pub raw: wgpu::Adapter,
}

/// What only the driver's own interface tells.
struct Details {
    total_bytes: u64,
    free_bytes: u64,
    packed_dot: bool,
}

/// The devices that can run the kernels. There are none where no driver is installed.
pub fn enumerate() -> Vec<Adapter> {
    let backends = wgpu::Backends::VULKAN | wgpu::Backends::METAL;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let all = pollster::block_on(instance.enumerate_adapters(backends)).into_iter();
    let capable = all.filter(|raw| {
        raw.features().contains(FEATURES)
            && raw.limits().max_compute_invocations_per_workgroup >= 256
    });
    let known = capable.filter_map(|raw| Some((details(&raw)?, raw)));
    let describe = |(index, (details, raw)): (usize, (Details, wgpu::Adapter))| {
        let (info, limits) = (raw.get_info(), raw.limits());
        let Details { total_bytes, free_bytes, packed_dot } = details;
        let binding = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let description = Description {
            index,
            driver: format!("{:?} {} {}", info.backend, info.driver, info.driver_info)
                .trim()
                .into(),
            name: info.name,
            kind: match info.device_type {
                wgpu::DeviceType::DiscreteGpu | wgpu::DeviceType::VirtualGpu => Kind::Discrete,
                wgpu::DeviceType::Cpu => Kind::Software,
                _ => Kind::Integrated,
            },
            total_bytes,
            free_bytes,
            binding_bytes: binding.min(LARGEST_BINDING) / 256 * 256,
            packed_dot,
        };
        Adapter { description, raw }
    };
    known.enumerate().map(describe).collect()
}

/// Whether there may be a card. Loading a software driver only to pass it over takes 100 ms.
pub fn may_have_hardware() -> bool {
    let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"];
    !cfg!(target_os = "linux") || nodes.iter().any(|node| std::path::Path::new(node).exists())
}

/// The index of the chosen device.
pub fn choose(choice: &Choice, devices: &[Description]) -> Result<Option<usize>> {
    let best = |suits: &dyn Fn(&Description) -> bool| {
        let suitable = devices.iter().rev().filter(|device| suits(device));
        suitable.max_by_key(|device| (device.kind, device.total_bytes)).map(|device| device.index)
    };
    let name = match choice {
        Choice::Off => return Ok(None),
        Choice::Auto => return Ok(best(&|device| device.kind != Kind::Software)),
        Choice::Named(name) => name,
    };
    // A small number is an index, and a large one a model's number.
    let found = match name.parse::<usize>() {
        Ok(index @ ..64) => best(&|device| device.index == index),
        _ => best(&|device| device.name.to_lowercase().contains(name)),
    };
    found.map(Some).ok_or_else(|| match devices {
        [] => anyhow!(
            "--gpu {name}: no Vulkan or Metal device was found; install the card's driver, or use --gpu off"
        ),
        _ => {
            let listed = devices.iter().map(|device| format!("\n  {}: {device}", device.index));
            anyhow!("--gpu {name} names no device; use auto, off or one of:{}", listed.collect::<String>())
        }
    })
}

#[cfg(not(target_vendor = "apple"))]
fn details(adapter: &wgpu::Adapter) -> Option<Details> {
    use ash::{ext, khr, vk};

    // SAFETY: the handles are only queried, while the adapter keeps them alive.
    let raw = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (capabilities, instance) = (raw.physical_device_capabilities(), raw.shared_instance());
    let version = capabilities.properties().api_version.min(instance.instance_api_version());
    if version < vk::API_VERSION_1_1 {
        return None;
    }
    let has_budget = capabilities.supports_extension(ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        memory = memory.push_next(&mut budget);
    }
    let mut dot = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default();
    let mut features = vk::PhysicalDeviceFeatures2::default();
    if version >= vk::API_VERSION_1_3
        || capabilities.supports_extension(khr::shader_integer_dot_product::NAME)
    {
        features = features.push_next(&mut dot);
    }
    let (instance, device) = (instance.raw_instance(), raw.raw_physical_device());
    // SAFETY: Vulkan 1.1 has both calls, and only supported structures are chained.
    unsafe {
        instance.get_physical_device_memory_properties2(device, &mut memory);
        instance.get_physical_device_features2(device, &mut features);
    }
    let properties = memory.memory_properties;
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
    let free = budget.heap_budget[index].saturating_sub(budget.heap_usage[index]);
    Some(Details {
        total_bytes: heap.size,
        free_bytes: if has_budget { free } else { heap.size },
        packed_dot: dot.shader_integer_dot_product != 0,
    })
}

#[cfg(target_vendor = "apple")]
fn details(adapter: &wgpu::Adapter) -> Option<Details> {
    use objc2_metal::MTLDevice;

    // SAFETY: the device is only queried, while the adapter keeps it alive.
    let raw = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let total_bytes = raw.raw_device().recommendedMaxWorkingSetSize();
    let free_bytes = total_bytes.saturating_sub(raw.raw_device().currentAllocatedSize() as u64);
    Some(Details { total_bytes, free_bytes, packed_dot: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_takes_the_largest_discrete_card_and_a_name_takes_any() {
        let all = [
            ("llvmpipe (LLVM 20)", Kind::Software, 128),
            ("Intel Iris Xe", Kind::Integrated, 64),
            ("NVIDIA RTX 3060", Kind::Discrete, 12),
            ("NVIDIA RTX 4090", Kind::Discrete, 24),
        ];
        let describe =
            |(index, (name, kind, total_bytes)): (usize, (&str, Kind, u64))| Description {
                index,
                name: name.into(),
                driver: "Vulkan".into(),
                kind,
                total_bytes,
                free_bytes: 0,
                binding_bytes: 0,
                packed_dot: true,
            };
        let devices: Vec<_> = all.into_iter().enumerate().map(describe).collect();
        let chosen = |text: &str, count: usize| choose(&text.parse().unwrap(), &devices[..count]);
        let picks = ["auto", "none", "2,3", "3060", "Nvidia", "llvmpipe"]
            .map(|text| chosen(text, 4).unwrap());
        assert_eq!(picks, [Some(3), None, Some(2), Some(2), Some(3), Some(0)]);
        assert_eq!([2, 1, 0].map(|count| chosen("auto", count).unwrap()), [Some(1), None, None]);
        assert!(chosen("radeon", 4).unwrap_err().to_string().contains("1: Intel Iris Xe (Vulkan)"));
        assert!(chosen("0", 0).unwrap_err().to_string().contains("install the card's driver"));
    }
}
