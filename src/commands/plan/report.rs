//! The plan for one model.

use anyhow::Result;
use coli_models::Quant;
use coli_plan::{
    DiskProbe, Effort, Forecast, LONG_PROMPT_TOKENS, OnCard, PROMPT_TOKENS, Placed, Plan, Range,
    Rates, Shortfall, Subject,
};
use indicatif::DecimalBytes;
use serde::Serialize;

use super::{Host, two_digits};
use crate::commands::info::short_count;
use crate::output;

#[derive(Serialize)]
pub struct Report {
    model: String,
    /// Where the formats come from, if not from the model's own headers.
    assumed: Option<String>,
    #[serde(flatten)]
    plan: Plan,
    disk_shortfall: Option<Shortfall>,
    advice: Option<Advice>,
    /// The size of an int4 container, if it fits a disk that the download does not.
    #[serde(skip)]
    container_bytes: Option<u64>,
}

/// What rounding the weights would give.
#[derive(Serialize)]
struct Advice {
    quant: &'static str,
    decode_tok_s: f64,
    disk_bytes: u64,
}

impl Report {
    pub fn new(model: String, subject: Subject, quant: Option<Quant>, host: &Host) -> Result<Self> {
        let asked = subject.workload(quant, host.threads);
        let smaller = subject.smaller_than(&asked, host.threads);
        let disk_shortfall = host.space(&subject, &asked)?.shortfall();
        let disk =
            DiskProbe::new(subject.local_files.clone(), host.state_dir.clone(), Effort::FULL);
        let assumed = subject.assumption.clone();
        drop(subject);
        coli_host::release_free_memory();

        let rates = Rates::measure(smaller.iter().chain([&asked]), host.cores(), Effort::FULL)?;
        let plan_for = |workload| Plan::new(workload, &host.setup, &rates, || disk.speed());
        let (plan, int4) = (plan_for(&asked)?, smaller.as_ref().map(plan_for).transpose()?);
        let container_bytes = int4.as_ref().unwrap_or(&plan).disk.converted;
        let is_whole = container_bytes > plan.disk.dense_only;
        let container_bytes = Some(container_bytes)
            .filter(|&bytes| is_whole && disk_shortfall.as_ref().is_some_and(|it| bytes < it.free));
        let advice = int4.filter(|int4| int4.is_worth_rounding(&plan)).map(|int4| Advice {
            quant: Quant::Int4.name(),
            decode_tok_s: int4.decode_speed(),
            disk_bytes: int4.disk.converted,
        });
        Ok(Self { model, assumed, plan, disk_shortfall, advice, container_bytes })
    }

    pub fn text(&self) -> String {
        output::table(self.rows().iter().map(|(name, text)| [*name, text]))
    }

    fn shortfall_text(&self, Shortfall { folder, needed, free }: &Shortfall) -> String {
        let [needed, free] = [*needed, *free].map(DecimalBytes);
        let convert = self.container_bytes.map(|bytes| {
            let (model, bytes) = (&self.model, DecimalBytes(bytes));
            format!("\n`coli convert --repo {model} --model FOLDER` keeps only {bytes} of int4")
        });
        format!(
            "{} needs {needed} more, but has {free} free; make room, or point HF_HOME and --state-dir at a larger disk{}",
            folder.display(),
            convert.unwrap_or_default()
        )
    }

    fn rows(&self) -> Vec<(&str, String)> {
        let Plan { family, routed_parameters, bytes_per_token, ram, disk, gpu, refusal, forecast } =
            &self.plan;
        let mut rows = vec![(
            "model",
            format!(
                "{}: {family}, {} routed parameters; a token reads {} of weights",
                self.model,
                short_count(*routed_parameters),
                DecimalBytes(*bytes_per_token)
            ),
        )];
        rows.extend(self.assumed.clone().map(|assumed| ("assumed", assumed)));
        let [model, dense_only, converted] =
            [disk.model, disk.dense_only, disk.converted].map(DecimalBytes);
        let more = if disk.converted > 0 {
            format!(", and {converted} more for --quant")
        } else {
            String::new()
        };
        rows.push(("disk", format!("{model} ({dense_only} with --dense-only){more}")));
        rows.extend(
            self.disk_shortfall.iter().map(|it| ("disk too small", self.shortfall_text(it))),
        );
        let [ceiling, least, resident, dense, experts, context] = [
            ram.ceiling,
            ram.least,
            ram.resident,
            ram.dense,
            ram.experts,
            ram.per_context_token * 1000,
        ]
        .map(DecimalBytes);
        rows.push((
            "RAM",
            format!("{least} to start, {resident} to hold every expert; the ceiling is {ceiling}"),
        ));
        rows.push((
            "",
            format!(
                "dense weights {dense}, experts {experts}, each 1,000 tokens of context {context}"
            ),
        ));
        rows.extend(gpu.map(|gpu| ("GPU", card_text(gpu))));
        rows.extend(refusal.clone().map(|refusal| ("cannot run", refusal)));
        if let Some(forecast) = forecast {
            rows.extend(forecast_rows(forecast));
            let text = bottleneck_text(forecast, self.advice.is_some(), gpu.is_some());
            rows.push(("bottleneck", text));
        }
        rows.extend(self.advice.iter().map(|Advice { quant, decode_tok_s, disk_bytes }| {
            let (speed, disk) = (two_digits(*decode_tok_s), DecimalBytes(*disk_bytes));
            let text = format!("--quant {quant} rounds the weights, and likely decodes {speed} tok/s in this RAM; its copy takes {disk}");
            ("advice", text)
        }));
        rows
    }
}

fn card_text(OnCard { vram, layers, head, dense, experts, speed, is_timed }: OnCard) -> String {
    let [vram, dense, experts, speed] = [vram, dense, experts, speed as u64].map(DecimalBytes);
    let (head, source) =
        (if head { " and the head" } else { "" }, if is_timed { "as timed" } else { "assumed" });
    format!(
        "{vram} hold {layers} layers{head} ({dense}) and {experts} of experts, read at {speed}/s, {source}"
    )
}

fn forecast_rows(forecast: &Forecast) -> Vec<(&'static str, String)> {
    let Forecast { context, placement, hit_rate, decode_tok_s, prefill_tok_s, .. } = forecast;
    let mut rows = vec![("context", format!("up to {context} tokens"))];
    rows.extend(
        placement.iter().enumerate().map(|(index, placed)| {
            (if index == 0 { "placement" } else { "" }, placed_text(placed))
        }),
    );
    if forecast.dense_remote_share > 0.0 {
        let share = forecast.dense_remote_share * 100.0;
        rows.push(("dense slices", format!("workers multiply {share:.0}% of the dense weights")));
    }
    if forecast.streams() {
        let [low, expected, high] =
            [hit_rate.low, hit_rate.expected, hit_rate.high].map(|rate| rate * 100.0);
        rows.push(("hit rate", format!("{low:.0}% to {high:.0}%, likely {expected:.0}%")));
    }
    rows.push(("decode", format!("{}, predicted for a short context", speed_text(decode_tok_s))));
    rows.push((
        "prefill",
        format!("{}, predicted for {PROMPT_TOKENS} tokens", speed_text(prefill_tok_s)),
    ));
    let long_prompt = match forecast.long_prompt_seconds {
        Some(Range { low, expected, high }) => {
            let [low, expected, high] = [low, expected, high].map(wait_text);
            format!(
                "{low} to {high}, likely {expected}, before the answer to {LONG_PROMPT_TOKENS} new tokens"
            )
        }
        None => format!("{LONG_PROMPT_TOKENS} tokens do not fit the context"),
    };
    rows.push(("long prompt", long_prompt));
    rows
}

/// `--quant` comes first where it helps, since it costs no hardware.
fn bottleneck_text(forecast: &Forecast, quant_helps: bool, has_gpu: bool) -> String {
    let Forecast { seconds, bottleneck, .. } = forecast;
    let (time, what, remedy) = match *bottleneck {
        "disk" => (seconds.disk, "reading experts from disk", "more RAM, faster drives or workers"),
        "network" => (seconds.network, "the network", "a faster link with a shorter round trip"),
        "experts" => (seconds.experts, "reading experts from RAM", "faster memory or workers"),
        _ if has_gpu => (seconds.dense, "reading the dense weights", "a larger or faster GPU"),
        _ => (
            seconds.dense,
            "reading the dense weights",
            "a GPU, faster memory or workers on a fast link",
        ),
    };
    let first = if quant_helps { "--quant, and then " } else { "" };
    let share = time / seconds.total() * 100.0;
    format!("{what}, {share:.0}% of a token's time; {first}{remedy} would help")
}

fn wait_text(seconds: f64) -> String {
    match seconds {
        ..100.0 => format!("{} s", two_digits(seconds)),
        ..6000.0 => format!("{} min", two_digits(seconds / 60.0)),
        _ => format!("{} h", two_digits(seconds / 3600.0)),
    }
}

fn placed_text(placed: &Placed) -> String {
    let Placed { role, count, share, .. } = placed;
    let who = if *count > 1 { format!("each of {count} {role}s") } else { format!("the {role}") };
    let [stored, cached, memory] =
        [placed.stored_bytes, placed.cached_bytes, placed.memory_speed as u64].map(DecimalBytes);
    let disk = placed.disk_speed.map(|speed| format!(" at {}/s", DecimalBytes(speed as u64)));
    let slices = (placed.slice_bytes > 0)
        .then(|| format!(", and {} of dense slices", DecimalBytes(placed.slice_bytes)));
    let gpu =
        (placed.gpu_bytes > 0).then(|| format!(", {} on its GPU", DecimalBytes(placed.gpu_bytes)));
    format!(
        "{who} runs {:.0}% of the experts: {stored} on disk{}, {cached} in RAM at {memory}/s{}{}",
        share * 100.0,
        disk.unwrap_or_default(),
        gpu.unwrap_or_default(),
        slices.unwrap_or_default()
    )
}

fn speed_text(range: &Range) -> String {
    let [low, expected, high] = [range.low, range.expected, range.high].map(two_digits);
    format!("{low} to {high} tok/s, likely {expected}")
}
