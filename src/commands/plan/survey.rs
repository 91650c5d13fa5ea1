//! The list of what this machine can run.

use anyhow::Result;
use coli_models::Quant;
use coli_plan::{DiskProbe, Effort, Range, Rates, Shape, Subject, Verdict, Way};
use indicatif::DecimalBytes;
use serde::Serialize;

use super::{Host, two_digits};
use crate::output;

#[derive(Serialize)]
pub struct Survey {
    ram_ceiling: u64,
    vram: Option<u64>,
    /// Both lists have the smallest download first.
    runs: Vec<Runs>,
    too_large: Vec<TooLarge>,
}

#[derive(Serialize)]
struct Runs {
    model: &'static str,
    download_bytes: u64,
    is_downloaded: bool,
    quant: Option<&'static str>,
    decode_tok_s: Range,
    /// Some experts are read from disk as they are needed.
    streams: bool,
    command: String,
}

/// Each figure is there only if it is what stands in the way.
#[derive(Serialize)]
struct TooLarge {
    model: &'static str,
    ram_bytes: Option<u64>,
    disk_bytes: Option<u64>,
    longest_context: Option<usize>,
}

impl Survey {
    /// Without `quant`, each model is tried as stored and in int4.
    pub fn new(quant: Option<Quant>, host: &Host) -> Result<Self> {
        let ways = |shape: Shape| {
            let subject = Subject::of_shape(&shape)?;
            let asked = subject.workload(quant, host.threads);
            let smaller = subject.smaller_than(&asked, host.threads).filter(|_| quant.is_none());
            let way = |workload| Ok(Way { space: host.space(&subject, &workload)?, workload });
            let ways = [asked].into_iter().chain(smaller).map(way).collect::<Result<Vec<_>>>()?;
            Ok((shape.name(), ways))
        };
        let mut models = Shape::all().map(ways).collect::<Result<Vec<_>>>()?;
        models.sort_by_key(|(_, ways)| ways[0].workload.download_bytes);
        let workloads = models.iter().flat_map(|(_, ways)| ways).map(|way| &way.workload);
        let rates = Rates::measure(workloads, host.cores(), Effort::QUICK)?;
        let disk = DiskProbe::new(Vec::new(), host.state_dir.clone(), Effort::QUICK);

        let (mut runs, mut too_large) = (Vec::new(), Vec::new());
        for (model, ways) in models {
            match Verdict::new(&ways, &host.setup, &rates, || disk.speed())? {
                Verdict::Runs { quant, plan } => runs.extend(plan.forecast.map(|forecast| {
                    let flag = quant.map(|quant| format!(" --quant {quant}")).unwrap_or_default();
                    Runs {
                        model,
                        download_bytes: plan.disk.model,
                        is_downloaded: host.is_this_machine && ways[0].space.is_downloaded(),
                        quant: quant.map(Quant::name),
                        decode_tok_s: forecast.decode_tok_s,
                        streams: forecast.streams(),
                        command: format!("coli chat {model}{flag}"),
                    }
                })),
                Verdict::Lacks { ram: ram_bytes, disk: disk_bytes, context: longest_context } => {
                    too_large.push(TooLarge { model, ram_bytes, disk_bytes, longest_context });
                }
            }
        }
        let vram = host.setup.coordinator.card.map(|card| card.vram);
        Ok(Self { ram_ceiling: host.setup.ceiling(), vram, runs, too_large })
    }

    pub fn text(&self) -> String {
        let gpu = self.vram.map(|vram| format!(" and {} on its GPU", DecimalBytes(vram)));
        let machine = format!(
            "With {} of RAM for coli{}, this machine can run",
            DecimalBytes(self.ram_ceiling),
            gpu.unwrap_or_default()
        );
        let mut parts = Vec::new();
        if self.runs.is_empty() {
            parts.push(format!("{machine} none of the models that coli knows by name."));
        } else {
            let heading = ["MODEL", "DOWNLOAD", "TOKENS/S", "EXPERTS", "COMMAND"].map(String::from);
            let rows = [heading].into_iter().chain(self.runs.iter().map(Runs::row));
            parts.extend([format!("{machine}:"), output::table(rows)]);
        }
        if !self.too_large.is_empty() {
            let heading = ["TOO LARGE", "IT NEEDS"].map(String::from);
            let rows = self.too_large.iter().map(TooLarge::row);
            parts.push(output::table([heading].into_iter().chain(rows)));
        }
        parts.push(
            "The speeds are predictions. --quant rounds the weights, in a copy that takes more disk.\n\
             `coli plan MODEL` says more about one model, and `coli --help` lists the commands."
                .into(),
        );
        parts.join("\n\n")
    }
}

impl Runs {
    fn row(&self) -> [String; 5] {
        [
            self.model.into(),
            if self.is_downloaded {
                "done".into()
            } else {
                DecimalBytes(self.download_bytes).to_string()
            },
            two_digits(self.decode_tok_s.expected),
            if self.streams { "from disk" } else { "in memory" }.into(),
            self.command.clone(),
        ]
    }
}

impl TooLarge {
    fn row(&self) -> [String; 2] {
        let needs = [
            self.ram_bytes.map(|bytes| format!("{} of RAM", DecimalBytes(bytes))),
            self.disk_bytes.map(|bytes| format!("{} of free disk", DecimalBytes(bytes))),
            self.longest_context.map(|tokens| format!("a --ctx of {tokens} or less")),
        ];
        [self.model.into(), needs.into_iter().flatten().collect::<Vec<_>>().join(" and ")]
    }
}
