//! Machines as people describe them.

use std::str::FromStr;

use crate::card::Card;

const KEYS: &str = "count, ram (GB), memory (GB/s), cores, compute (GB/s), vram (GB), vram-speed (GB/s), disk (MB/s), link (Gbit/s) and rtt (ms)";
const MOST_WORKERS: f64 = 1024.0;

/// A machine's speeds, in bytes a second. What is left out is as on this machine.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Machine {
    /// The ceiling, in bytes.
    pub ram: Option<u64>,
    pub memory_speed: Option<f64>,
    pub cores: Option<usize>,
    /// Its `--compute-limit`.
    pub compute_limit: Option<f64>,
    pub disk_speed: Option<f64>,
    /// Unlike the rest, this is not taken over from this machine.
    pub card: Option<Card>,
}

/// Some workers of one kind, from text such as `count=4,ram=64,disk=3000,link=10`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Workers {
    pub count: usize,
    pub machine: Machine,
    /// The speed of its link, in bytes a second.
    pub link_speed: f64,
    /// The round trip to the coordinator, in seconds.
    pub round_trip: f64,
}

impl FromStr for Workers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut workers = Self {
            count: 1,
            machine: Machine::default(),
            link_speed: 1e9 / 8.0,
            round_trip: 0.3e-3,
        };
        let (mut vram, mut rated) = (None, None);
        for field in text.split(',').map(str::trim).filter(|field| !field.is_empty()) {
            let (key, value) =
                field.split_once('=').ok_or_else(|| format!("write key=number, for {KEYS}"))?;
            let value = value.trim().parse().ok().filter(|value| (1e-6..1e9).contains(value));
            let value: f64 =
                value.ok_or_else(|| format!("{key} must be a positive number, without a unit"))?;
            let whole = || match value.fract() == 0.0 && value <= MOST_WORKERS {
                true => Ok(value as usize),
                false => Err(format!("{key} must be a whole number up to {MOST_WORKERS}")),
            };
            match key.trim() {
                "count" => workers.count = whole()?,
                "cores" => workers.machine.cores = Some(whole()?),
                "ram" => workers.machine.ram = Some((value * 1e9) as u64),
                "memory" => workers.machine.memory_speed = Some(value * 1e9),
                "compute" => workers.machine.compute_limit = Some(value * 1e9),
                "vram" => vram = Some((value * 1e9) as u64),
                "vram-speed" => rated = Some(value * 1e9),
                "disk" => workers.machine.disk_speed = Some(value * 1e6),
                "link" => workers.link_speed = value * 1e9 / 8.0,
                "rtt" => workers.round_trip = value * 1e-3,
                _ => return Err(format!("there is no key {key:?}; the keys are {KEYS}")),
            }
        }
        if vram.is_none() && rated.is_some() {
            return Err("vram-speed needs vram".into());
        }
        workers.machine.card = vram.map(|vram| Card::described(vram, rated));
        Ok(workers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn descriptions_are_read_in_their_units() {
        let workers: Workers =
            "count=4, ram=0.5,memory=50,cores=8,compute=2,disk=3000,link=10,rtt=2,vram=8"
                .parse()
                .unwrap();
        let machine = Machine {
            ram: Some(500_000_000),
            memory_speed: Some(5e10),
            cores: Some(8),
            compute_limit: Some(2e9),
            disk_speed: Some(3e9),
            card: Some(Card::described(8_000_000_000, None)),
        };
        assert_eq!(workers, Workers { count: 4, machine, link_speed: 1.25e9, round_trip: 0.002 });
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["64", "ram=64GB", "ram=0", "ram=nan", "count=1.5", "count=5000", "gpu=1"] {
            assert!(text.parse::<Workers>().is_err(), "{text}");
        }
    }
}
