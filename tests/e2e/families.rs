//! One harness for every family's tiny checkpoint.

use crate::support::{Sandbox, bits, fixture, read_f32};

fn matches_the_reference(name: &str) {
    let (sandbox, model) = (Sandbox::new(), fixture(name));
    let expected = read_f32(&model.join("logits.f32"));
    for chunk in ["0", "1"] {
        let logits = sandbox.logits(&model, &["--exact", "--chunk", chunk]);
        assert_eq!(logits.len(), expected.len());
        let worst = logits
            .iter()
            .zip(&expected)
            .map(|(ours, theirs)| (ours - theirs).abs())
            .fold(0.0, f32::max);
        assert!(worst <= 2e-3, "off by {worst} with --chunk {chunk}");
    }
}

fn placement_changes_no_bit(name: &str) {
    let (sandbox, model) = (Sandbox::new(), fixture(name));
    let expected = bits(&sandbox.logits(&model, &["--threads", "2"]));
    for flags in [
        ["--chunk", "1", "--threads", "1"],
        ["--chunk", "7", "--threads", "5"],
        ["--chunk", "20", "--cap", "0"],
    ] {
        assert!(bits(&sandbox.logits(&model, &flags)) == expected, "{flags:?}");
    }
}

macro_rules! families {
    ($($module:ident: $fixture:literal,)*) => {$(
        mod $module {
            #[test]
            fn matches_the_reference() {
                super::matches_the_reference($fixture);
            }

            #[test]
            fn placement_changes_no_bit() {
                super::placement_changes_no_bit($fixture);
            }
        }
    )*};
}

families! {
    granitemoe: "granitemoe",
    olmoe: "olmoe",
}
