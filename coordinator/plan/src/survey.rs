//! Whether one machine runs a model, and which way is best. Nothing here does I/O.

use anyhow::Result;
use coli_models::Quant;

use crate::probe::Rates;
use crate::space::Space;
use crate::workload::Workload;
use crate::{Plan, Setup};

/// At this many tokens a second text comes faster than it is read, so the weights stay as stored.
const FAST_ENOUGH: f64 = 10.0;

/// A model with or without `--quant`.
pub struct Way {
    pub workload: Workload,
    pub space: Space,
}

pub enum Verdict {
    Runs {
        quant: Option<Quant>,
        plan: Box<Plan>,
    },
    /// What the machine falls short of: bytes of RAM and of disk, or tokens that the model takes.
    Lacks {
        ram: Option<u64>,
        disk: Option<u64>,
        context: Option<usize>,
    },
}

impl Verdict {
    /// `ways` has the most faithful first. `own_disk` is as for [`Plan::new`].
    pub fn new(
        ways: &[Way],
        setup: &Setup,
        rates: &Rates,
        own_disk: impl Fn() -> Result<f64>,
    ) -> Result<Self> {
        let mut verdict = None;
        for Way { workload, space } in ways {
            let (_, needs) = setup.place(workload, rates);
            let ram = Some(setup.least_ram(&needs)).filter(|&least| least > setup.ceiling());
            let disk = space.shortfall().map(|shortfall| shortfall.needed);
            let context = Some(needs.model_context).filter(|&most| Some(most) < setup.context);
            let own = match (ram, disk, context) {
                (None, None, None) => Self::Runs {
                    quant: workload.quant,
                    plan: Box::new(Plan::new(workload, setup, rates, &own_disk)?),
                },
                _ => Self::Lacks { ram, disk, context },
            };
            if verdict.as_ref().is_none_or(|earlier| own.is_better_than(earlier)) {
                verdict = Some(own);
            }
        }
        Ok(verdict.expect("a model has a way to run"))
    }

    /// Whether rounding the weights further pays. It never saves disk.
    fn is_better_than(&self, faithful: &Self) -> bool {
        match (self, faithful) {
            (Self::Runs { plan, .. }, Self::Runs { plan: other, .. }) => {
                other.decode_speed() < FAST_ENOUGH && plan.is_worth_rounding(other)
            }
            (Self::Runs { .. }, _) | (_, Self::Lacks { ram: Some(_), .. }) => true,
            _ => false,
        }
    }
}
