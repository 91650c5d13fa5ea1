//! Translating WGSL for a driver. wgpu's own way allows fast maths, so the result is patched to
//! forbid that and is passed through.

use anyhow::{Context, Result, anyhow};
use naga::back::{msl, spv};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

const ENTRY: &str = "main";
/// The scratch buffer, the arguments and the bank.
pub const BINDINGS: u32 = 3;
/// The host checks every shape.
const UNCHECKED: BoundsCheckPolicies = BoundsCheckPolicies {
    index: BoundsCheckPolicy::Unchecked,
    buffer: BoundsCheckPolicy::Unchecked,
    image_load: BoundsCheckPolicy::Unchecked,
    binding_array: BoundsCheckPolicy::Unchecked,
};

const SPIRV_HEADER_WORDS: usize = 5;
const OP_EXT_INST: u32 = 12;
const OP_TYPE_ARRAY: u32 = 28;
const OP_DECORATE: u32 = 71;
/// Negation, addition, subtraction, multiplication, division, and a vector times a scalar.
const FLOAT_ARITHMETIC: [u32; 6] = [127, 129, 131, 133, 136, 142];
const GLSL_FMA: u32 = 50;
const ARRAY_STRIDE: u32 = 6;
const NO_CONTRACTION: u32 = 42;

pub struct Shader {
    module: naga::Module,
    info: ModuleInfo,
}

impl Shader {
    pub fn parse(wgsl: &str) -> Result<Self> {
        let mut module = naga::front::wgsl::parse_str(wgsl)
            .map_err(|error| anyhow!(error.emit_to_string(wgsl)))?;
        // Barriers follow branches on arguments, which are uniform although naga cannot know it.
        let flags = ValidationFlags::all() - ValidationFlags::CONTROL_FLOW_UNIFORMITY;
        let validate = |module: &naga::Module| {
            let outcome = Validator::new(flags, Capabilities::all()).validate(module);
            outcome.map_err(|error| anyhow!(error.emit_to_string(wgsl)))
        };
        validate(&module)?;
        naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
        Ok(Self { info: validate(&module)?, module })
    }

    pub fn workgroup_size(&self) -> u32 {
        self.module.entry_points[0].workgroup_size[0]
    }

    /// SPIR-V 1.3, whose entry point is `main`.
    pub fn spirv(&self) -> Result<Vec<u32>> {
        let options = spv::Options {
            lang_version: (1, 3),
            flags: spv::WriterFlags::empty(),
            bounds_check_policies: UNCHECKED,
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            force_loop_bounding: false,
            emit_int_div_checks: false,
            ..spv::Options::default()
        };
        Ok(patch_spirv(&spv::write_vec(&self.module, &self.info, &options, None)?))
    }

    /// Metal's source, and the name of its entry point.
    pub fn msl(&self) -> Result<(String, String)> {
        // wgpu gives the immediates the first slot, and the bindings those that follow.
        let binding = |binding: u32| {
            let (buffer, mutable) = (Some(1 + binding as u8), binding != 1);
            let target = msl::BindTarget { buffer, mutable, ..Default::default() };
            (naga::ResourceBinding { group: 0, binding }, target)
        };
        let resources = msl::EntryPointResources {
            resources: (0..BINDINGS).map(binding).collect(),
            immediates_buffer: Some(0),
            sizes_buffer: Some(1 + BINDINGS as u8),
        };
        let options = msl::Options {
            lang_version: (2, 3),
            per_entry_point_map: [(ENTRY.to_owned(), resources)].into(),
            fake_missing_bindings: false,
            bounds_check_policies: UNCHECKED,
            zero_initialize_workgroup_memory: false,
            force_loop_bounding: false,
            emit_int_div_checks: false,
            ..msl::Options::default()
        };
        let (source, mut names) =
            msl::write_string(&self.module, &self.info, &options, &Default::default())?;
        Ok((patch_msl(&source)?, names.entry_point_names.remove(0)?))
    }
}

fn instructions(mut words: &[u32]) -> impl Iterator<Item = &[u32]> {
    std::iter::from_fn(move || words.split_off(..(*words.first()? >> 16) as usize))
}

/// Forbids contracting any float arithmetic. It also takes the stride off fixed arrays: none lies in
/// a buffer, and elsewhere a stride is invalid and has crashed compilers.
fn patch_spirv(module: &[u32]) -> Vec<u32> {
    let (header, body) = module.split_at(SPIRV_HEADER_WORDS);
    let (mut decorations, mut arrays) = (Vec::new(), Vec::new());
    for words in instructions(body) {
        let opcode = words[0] & 0xffff;
        if FLOAT_ARITHMETIC.contains(&opcode) || opcode == OP_EXT_INST && words[4] == GLSL_FMA {
            decorations.extend([3 << 16 | OP_DECORATE, words[2], NO_CONTRACTION]);
        } else if opcode == OP_TYPE_ARRAY {
            arrays.push(words[1]);
        }
    }
    let mut patched = header.to_vec();
    for words in instructions(body) {
        if words[0] & 0xffff == OP_DECORATE {
            patched.append(&mut decorations);
            if words[2] == ARRAY_STRIDE && arrays.contains(&words[1]) {
                continue;
            }
        }
        patched.extend(words);
    }
    patched
}

/// Turns fast maths off. A passed-through kernel is given neither threadgroup memory nor the sizes of
/// its buffers, so those arguments become variables.
fn patch_msl(source: &str) -> Result<String> {
    let (before, kernel) = source.split_at(source.rfind("kernel void").context("no kernel")?);
    let (arguments, body) = kernel.split_once(") {\n").context("no kernel body")?;
    let (mut kept, mut sizes, mut variables) = (String::new(), "", String::new());
    for line in arguments.lines() {
        let argument = line.trim_start_matches([',', ' ']);
        if argument.starts_with("threadgroup ") {
            variables += &format!("    {};\n", argument.replace('&', ""));
        } else if argument.contains("_mslBufferSizes") {
            sizes = "constant _mslBufferSizes _buffer_sizes = {};\n";
        } else {
            kept += &format!("{line}\n");
        }
    }
    // Attributes may stand before the word `kernel`, on its line.
    let (before, attributes) = before.split_at(before.rfind('\n').map_or(0, |end| end + 1));
    let pragmas = "#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n";
    Ok([pragmas, before, sizes, attributes, &kept, ") {\n", &variables, body].concat())
}
