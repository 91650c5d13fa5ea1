//! Failures that tests inject, since no real card fails on request.

use std::str::FromStr;

use anyhow::{Error, Result, bail};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// The device is destroyed before this submission.
    Loss(u64),
    /// The wait for this read-back times out.
    Hang(u64),
    /// Allocations fail beyond this many bytes in all.
    Memory(u64),
    /// The scratch buffer is full from this submission on.
    Scratch(u64),
    /// Every expert reaches the card with wrong bits.
    Bit,
    /// The driver's square root is not corrected, which the self-test must find.
    Driver,
    /// The self-test's process aborts.
    Crash,
    /// A software device counts as a discrete card, so that `auto` times it.
    Hardware,
}

impl Fault {
    pub const VARIABLE: &str = "COLI_FAULT_GPU";

    pub fn from_env() -> Result<Self> {
        std::env::var(Self::VARIABLE).map_or(Ok(Self::None), |text| text.parse())
    }
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, count) = text.split_once(':').unwrap_or((text, ""));
        Ok(match (kind, count.parse()) {
            ("", _) => Self::None,
            ("loss", Ok(count)) => Self::Loss(count),
            ("hang", Ok(count)) => Self::Hang(count),
            ("memory", Ok(bytes)) => Self::Memory(bytes),
            ("scratch", Ok(count)) => Self::Scratch(count),
            ("bit", _) => Self::Bit,
            ("driver", _) => Self::Driver,
            ("crash", _) => Self::Crash,
            ("hardware", _) => Self::Hardware,
            _ => bail!("{}={text} names no fault; unset it", Self::VARIABLE),
        })
    }
}
