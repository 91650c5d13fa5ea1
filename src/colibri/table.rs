//! What each of colibri's flags and variables means here.

/// Turns colibri's value into ours, or gives `None` if it has no counterpart.
pub type Translation = fn(&str) -> Option<&str>;

#[derive(Clone, Copy)]
pub enum Meaning {
    /// Sets our flag of this name.
    Sets(&'static str, Translation),
    /// Sets our switch `on` if the value is true, and `off` if it is false.
    Switches { on: Option<&'static str>, off: Option<&'static str> },
    /// Only points to our flag of this name. The flag lowers quality, so a variable that may have
    /// been exported for another program must not set it.
    Lossy(&'static str),
    /// What the setting achieves happens anyway, for this reason.
    NotNeeded(&'static str),
    /// The setting is ignored, for this reason.
    NotSupported(&'static str),
}

use Meaning::{Lossy, NotNeeded, NotSupported, Sets, Switches};

/// Names are separated by spaces. `--flag=` takes a value, `--flag` does not, the rest are
/// variables, and `*` ends a prefix. The first match counts, and coli's own names come before all.
#[rustfmt::skip]
const TABLE: &[(&str, Meaning)] = &[
    ("RAM_GB --ram=", Sets("ram", number)),
    ("OMP_NUM_THREADS", Sets("threads", outermost)),
    ("CAP --cap=", Sets("cap", whole)),
    ("CTX --ctx=", Sets("ctx", whole)),
    ("COLI_PREFILL_CHUNK", Sets("chunk", whole)),
    ("NGEN --ngen=", Sets("ngen", whole)),
    ("--temp=", Sets("temp", number)),
    ("NUCLEUS", Sets("top-p", number)),
    ("SEED", Sets("seed", |seed| whole(seed.strip_prefix('-').unwrap_or(seed)).and(Some(seed)))),
    ("DRAFT", Sets("draft", |depth| if depth == "-1" { Some("auto") } else { whole(depth) })),
    ("MTP", Sets("draft", |on| truth(on).map(|on| if on { "auto" } else { "0" }))),
    ("DIRECT", Sets("direct", |on| truth(on).map(|on| if on { "on" } else { "off" }))),
    ("--ebits=", Sets("quant", bits)),
    ("--topp=", Sets("expert-top-p", number)),
    ("--topk=", Sets("expert-top-k", whole)),
    ("K3_BITS", Lossy("quant")),
    ("TOPP", Lossy("expert-top-p")),
    ("TOPK", Lossy("expert-top-k")),
    ("EXPERT_BUDGET", Lossy("expert-budget")),
    ("ROUTE_J", Lossy("route-j")),
    ("ROUTE_M", Lossy("route-m")),
    ("CACHE_ROUTE", Lossy("cache-route")),
    ("THINK COLI_THINK", Switches { on: Some("think"), off: Some("no-think") }),
    ("PROF", Switches { on: Some("profile"), off: None }),
    ("PREFETCH PILOT PILOT_REAL", Switches { on: None, off: Some("no-lookahead") }),
    ("PIN PIN_GB AUTOPIN REPIN CAP_RAISE K3_EXPERT_GB --repin=",
        NotNeeded("the cache takes all the RAM that --ram leaves, and keeps the most used experts")),
    ("COLI_USAGE* USAGE_SAVE --usage=",
        NotNeeded("expert heat is kept in the state folder, starting from the model's .coli_usage")),
    ("MLOCK RSS_GUARD_GB COLI_RAM_OVERCOMMIT", NotNeeded("--ram is a ceiling on the whole process")),
    ("PIPE PIPE_WORKERS COLI_PIPE_BLOCK URING COLI_MMAP", NotNeeded("reads always overlap arithmetic")),
    ("OMP_PROC_BIND OMP_PLACES COLI_NO_OMP_TUNE", NotNeeded("coli does not use OpenMP")),
    ("COLI_NUMA", NotNeeded("weights are always interleaved over memory nodes")),
    ("COLI_DISK_WEIGHTS", NotNeeded("mirrors share the reads by measured speed")),
    ("COLI_POLICY --policy= --auto-tier --no-tune-profile",
        NotNeeded("placement is automatic and never changes the answer")),
    ("KVSAVE COLI_KV_SHARE", NotNeeded("prompts' shared beginnings are always reused")),
    ("--io-bits= --xbits= --dbits= --group-size= --no-mtp",
        NotSupported("--quant chooses each tensor's format by its role")),
    ("COLI_MODEL_DIRS --source-dir=",
        NotSupported("keep or link all shards in one folder, and add drives with --mirror")),
    ("KV8 KV_TQ", NotSupported("the KV cache holds 16-bit values")),
    ("GRAMMAR SCHEMA", NotSupported("use response_format with `coli serve`")),
    ("CHAT_TEMPLATE", NotSupported("the model's own format is used; --raw turns it off")),
    ("CLUSTER_WORKERS CLUSTER_COORDINATOR --cluster-workers= --cluster-coordinator=",
        NotSupported("workers dial the coordinator; see --cluster-listen and `coli worker`")),
    ("COLI_RAW COLI_COLOR COLI_SHOW_THINK COLI_TOOL_SALVAGE",
        NotSupported("replies are parsed and shown in one way")),
    ("COLI_DEBUG", NotSupported("use --log debug")),
    ("COLI_CUDA COLI_METAL COLI_VULKAN", Sets("gpu", |on| truth(on).map(|on| if on { "auto" } else { "off" }))),
    ("COLI_GPUS --gpu=", Sets("gpu", |device| Some(device))),
    ("CUDA_EXPERT_GB --vram=", Sets("vram", number)),
    ("COLI_CUDA_* COLI_GPU_* CUDA_DENSE COLI_METAL_* COLI_VK_*", NotNeeded("the GPU is filled and tuned by itself")),
    ("K3_* GLM53_* V4_* INK_*", NotNeeded("all families take the same flags")),
];

/// What the table says of one name.
pub struct Entry {
    pub meaning: Meaning,
    /// Whether the name is a flag that is followed by a value.
    pub takes_value: bool,
}

/// Finds a variable, or a flag with its two dashes.
pub fn lookup(name: &str) -> Option<Entry> {
    let matches = |pattern: &&str| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == pattern.trim_end_matches('='),
    };
    TABLE.iter().find_map(|&(names, meaning)| {
        Some(Entry { meaning, takes_value: names.split(' ').find(matches)?.ends_with('=') })
    })
}

pub fn truth(value: &str) -> Option<bool> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" | "none" => Some(false),
        _ => None,
    }
}

fn number(value: &str) -> Option<&str> {
    crate::quantity::amount(value).ok().map(|_| value)
}

fn whole(value: &str) -> Option<&str> {
    value.parse::<u64>().ok().map(|_| value)
}

/// OpenMP takes a list, with one count for each level of nesting.
fn outermost(value: &str) -> Option<&str> {
    whole(value.split(',').next()?)
}

fn bits(value: &str) -> Option<&str> {
    match value {
        "4" => Some("int4"),
        "8" => Some("int8"),
        _ => None,
    }
}
