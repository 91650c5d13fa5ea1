//! colibri's containers name no format, so it follows from a matrix's two byte counts.

use anyhow::{Result, bail};
use coli_kernels::format::{BlockScale, Encoding};

const GROUPS: [u16; 8] = [16, 32, 48, 64, 96, 128, 192, 256];

/// In colibri's own order of preference, but for 64: nothing else has been published, so it wins
/// where a short row makes two group sizes look alike.
fn candidates(cols: usize) -> impl Iterator<Item = (&'static str, Encoding)> {
    let integer = |bits, group| Encoding::Colibri { bits, group };
    let groups = [64].into_iter().chain(GROUPS).filter(move |&group| usize::from(group) <= cols);
    [("e8-iq3-lattice", Encoding::E8), ("int8-row", integer(8, 0)), ("int4-row", integer(4, 0))]
        .into_iter()
        .chain(groups.map(move |group| ("int4-grouped", integer(4, group))))
        .chain([
            ("int2-row", integer(2, 0)),
            ("int3-g64", integer(3, 64)),
            ("fp8-e4m3-b128", Encoding::Fp8(BlockScale::F32)),
        ])
}

pub(super) fn identify(
    (rows, cols): (usize, usize),
    weight_bytes: u64,
    scale_bytes: u64,
    stamp: Option<&str>,
) -> Result<Encoding> {
    if stamp == Some("int4-rans256-g0") {
        bail!(
            "it is in colibri's entropy-coded archive form int4-rans256-g0; unpack it with colibri first"
        );
    }
    let fits = |&(name, encoding): &(&str, Encoding)| {
        let weights = rows * encoding.row_bytes(cols);
        // E8 has its scales inline, and one float as a tag.
        let scales =
            if encoding == Encoding::E8 { 4 } else { encoding.stored_bytes(rows, cols) - weights };
        // One group in a row is the same thing as a scale per row.
        let named = |stamp| stamp == name || (stamp == "int4-grouped" && name == "int4-row");
        encoding.is_valid(cols)
            && (weights as u64, scales as u64) == (weight_bytes, scale_bytes)
            && stamp.is_none_or(named)
    };
    match (candidates(cols).find(fits), stamp) {
        (Some((_, encoding)), _) => Ok(encoding),
        (None, Some(stamp)) => bail!("it is stamped {stamp:?}, which contradicts its sizes"),
        (None, None) => bail!(
            "{weight_bytes} bytes and {} scales fit no format at the shape {rows} x {cols} that the config implies",
            scale_bytes / 4
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn published_sizes_are_told_apart() {
        let expert =
            |weights, scales: u64| identify((2048, 6144), weights, scales * 4, None).unwrap();
        assert_eq!(expert(6_291_456, 196_608), Encoding::Colibri { bits: 4, group: 64 });
        assert_eq!(expert(6_291_456, 2048), Encoding::Colibri { bits: 4, group: 0 });
        assert_eq!(expert(4_718_592, 196_608), Encoding::Colibri { bits: 3, group: 64 });
        assert_eq!(expert(3_145_728, 2048), Encoding::Colibri { bits: 2, group: 0 });
        assert_eq!(expert(2048 * 24 * 98, 1), Encoding::E8);
        assert!(identify((2048, 6144), 6_291_456, 4 * 2047, None).is_err());
    }

    #[test]
    fn a_stamp_breaks_a_tie_and_may_not_contradict() {
        let o_proj = |stamp| identify((6144, 16384), 6144 * 16384, 6144 * 4, stamp);
        assert_eq!(o_proj(None).unwrap(), Encoding::Colibri { bits: 8, group: 0 });
        assert_eq!(o_proj(Some("fp8-e4m3-b128")).unwrap(), Encoding::Fp8(BlockScale::F32));
        assert!(o_proj(Some("int4-row")).unwrap_err().to_string().contains("contradicts"));
        assert!(o_proj(Some("int4-rans256-g0")).unwrap_err().to_string().contains("archive"));
    }
}
