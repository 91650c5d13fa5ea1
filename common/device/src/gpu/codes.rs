//! The numbers by which the host and the shaders name things.

use coli_kernels::format::Element;

/// A missing address.
pub const NONE: u32 = u32::MAX;
/// Workgroups are laid out in rows of this many, since a row may have no more than 65,535.
pub const GRID_WIDTH: u32 = 1 << 15;
/// Marks the address of an expert's output that has two bf16 values in a word.
pub const PACKED: u32 = 1 << 31;
/// Marks the address of an expert's output that is still to be rounded to bf16.
pub const UNROUNDED: u32 = 1 << 30;

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident { $($variant:ident $wgsl:ident,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub enum $name { $($variant),* }
        )*

        /// The same names as WGSL constants.
        pub fn declarations() -> String {
            let named = [
                $($((stringify!($wgsl), $name::$variant as u32),)*)*
                ("GRID_WIDTH", GRID_WIDTH),
                ("PACKED", PACKED),
                ("UNROUNDED", UNROUNDED),
            ];
            named.map(|(name, code)| format!("const {name} = {code}u;\n")).concat()
        }
    };
}

codes! {
    /// The instructions of `rows.wgsl`.
    Opcode {
        Map MAP,
        Reduce REDUCE,
        RoundInt8 ROUND_INT8,
        PackBf16 PACK_BF16,
        Gather GATHER,
        AddBiases ADD_BIASES,
        Combine COMBINE,
        Rope ROPE,
        Hadamard HADAMARD,
        Softmax SOFTMAX,
        HyperGains HYPER_GAINS,
        KvAppend KV_APPEND,
        Convolve CONVOLVE,
        Pool POOL,
        SaveRecent SAVE_RECENT,
        SelectTop SELECT_TOP,
        BlockPeaks BLOCK_PEAKS,
    }
    /// What [`Opcode::Map`] computes; `elementwise.wgsl` has the formulas.
    Function {
        Copy COPY,
        Subtract SUBTRACT,
        Multiply MULTIPLY,
        MultiplyPlusOne MULTIPLY_PLUS_ONE,
        MultiplyAdd MULTIPLY_ADD,
        Clamp CLAMP,
        SoftCap SOFT_CAP,
        ToBf16 TO_BF16,
        SigmoidTimes SIGMOID_TIMES,
        Swiglu SWIGLU,
        ClampedSwiglu CLAMPED_SWIGLU,
        Situ SITU,
        OffsetSwiglu OFFSET_SWIGLU,
        Geglu GEGLU,
        Gelu GELU,
        Agreement AGREEMENT,
        BoundedDecay BOUNDED_DECAY,
        SoftplusDecay SOFTPLUS_DECAY,
    }
    /// What [`Opcode::Reduce`] makes of a dot product.
    Reduction {
        Dot DOT,
        Mean MEAN,
        InverseRms INVERSE_RMS,
        InverseLength INVERSE_LENGTH,
    }
    /// How an operand's address follows from a value's place in its row.
    Addressing {
        Flat FLAT,
        Strided STRIDED,
        PerGroup PER_GROUP,
        Constant CONSTANT,
    }
    /// Which entries of a KV cache a query sees.
    View {
        Absent ABSENT,
        Causal CAUSAL,
        Window WINDOW,
        Groups GROUPS,
        Tokens TOKENS,
        TokensAndTail TOKENS_AND_TAIL,
    }
    /// The types of number in a KV cache.
    Number {
        F32 F32,
        F16 F16,
        Bf16 BF16,
    }
}

impl From<Element> for Number {
    fn from(element: Element) -> Self {
        match element {
            Element::F32 => Self::F32,
            Element::F16 => Self::F16,
            Element::Bf16 => Self::Bf16,
            Element::Fp8 => unreachable!("no KV cache holds FP8"),
        }
    }
}

/// Makes an array of 32-bit arguments from sizes, addresses and codes.
macro_rules! words {
    ($($word:expr),* $(,)?) => { [$($crate::gpu::codes::word($word as u64)),*] };
}
pub(super) use words;

/// A size that does not fit stands for one without a limit.
pub fn word(number: u64) -> u32 {
    u32::try_from(number).unwrap_or(NONE)
}
