//! `coli bench report` and `coli bench scaling`.

use crate::support::{Outcome, Sandbox, fixture};

#[test]
fn a_report_is_one_markdown_block_that_names_nothing_private() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["granitemoe"], "secret-project");
    let flags = ["--threads", "2", "--ram", "0.1", "--prompt-tokens", "8", "--ngen", "4"];
    let report =
        sandbox.coli(["bench", "report", "--model"]).arg(&model).args(flags).succeeds().stdout;
    assert!(report.starts_with("### coli "), "{report}");
    for fact in ["Machine", "Cores", "RAM", "Kernels", "Devices", "Model: granitemoe"] {
        assert!(report.contains(&format!("\n- {fact}")), "{report}");
    }
    let rows: Vec<_> = report.lines().filter(|line| line.starts_with("| ")).collect();
    assert!(
        rows[1].starts_with("| Tuned") && rows[rows.len() - 1].starts_with("| 1 |"),
        "{report}"
    );
    assert!(
        rows.iter().all(|row| row.split('|').filter(|cell| !cell.trim().is_empty()).count() == 6)
    );
    let folder = sandbox.path("").file_name().unwrap().to_string_lossy().into_owned();
    assert!(!report.contains("secret") && !report.contains(&folder), "{report}");
}

#[test]
fn a_simulation_says_what_it_is_and_accounts_for_all_of_its_time() {
    let sandbox = Sandbox::new();
    let scaling = |flags: &[&str]| {
        let mut command =
            sandbox.coli(["bench", "scaling", "--depth", "200", "--prompt-tokens", "20"]);
        command
            .args(["--ngen", "2", "--rounds", "1", "--model"])
            .arg(fixture("qwen3.6"))
            .args(flags);
        command
    };
    assert!(scaling(&[]).succeeds().stdout.starts_with("SIMULATION"));
    let json = scaling(&["--json", "--cores", "4,128", "--regions", "99"]).json();
    let results = json["results"].as_array().unwrap();
    let names = results
        .iter()
        .map(|result| format!("{} {}", result["phase"].as_str().unwrap(), result["cores"]));
    assert_eq!(Vec::from_iter(names), ["decode 4", "decode 128", "prefill 4", "prefill 128"]);
    for result in results {
        let shares = result["regions"].as_array().unwrap().iter().flat_map(|region| {
            ["busy", "uneven", "barriers", "serial_before"]
                .map(|part| region[part].as_f64().unwrap())
        });
        assert!((shares.sum::<f64>() - 1.0).abs() < 1e-6, "{result}");
    }
    scaling(&["--cap", "1"]).fails_with(&["every expert in this machine's RAM", "--ram"]);
}
