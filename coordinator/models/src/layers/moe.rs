//! The coordinator's part of a mixture of experts: the router and the shared experts.

use anyhow::Result;
use coli_checkpoint::expert::ExpertNames;
use coli_device::ops::{Norm, Unary};
use coli_device::{Device, Tensor, Weight};
use coli_kernels::{Activation, Rows};
use smallvec::SmallVec;

use super::mlp::Mlp;
use super::router::{Choice, Route, Router, Routing, Scoring};
use crate::scope::{ExpertShape, Scope};

pub struct Moe {
    pub router: Router,
    pub shared: Vec<Mlp>,
    /// The sigmoid of this gate weighs the shared experts.
    pub shared_gate: Option<Weight>,
    pub latent: Option<Latent>,
    /// With these, the layer's input is the stream as it is.
    pub norms: Option<OwnNorms>,
}

/// The norms of a layer whose shared and routed experts each have their own.
pub struct OwnNorms {
    pub before_shared: Norm,
    pub after_shared: Norm,
    pub before_routed: Norm,
    pub after_routed: Norm,
}

/// A narrower space in which the routed experts work.
pub struct Latent {
    pub down: Weight,
    pub norm: Option<Norm>,
    pub up: Weight,
}

/// What a layer's first matmul gives.
pub struct Projections {
    /// The router's, and then any of the next layer's.
    pub logits: Vec<Tensor>,
    /// What the routed experts multiply, if that is not the layer's input itself.
    pub routed_input: Option<Tensor>,
    /// The first products of the shared experts, if they were started.
    pub shared: Vec<Tensor>,
}

impl Moe {
    pub fn new(router: Router, shared: impl IntoIterator<Item = Mlp>) -> Self {
        let shared = shared.into_iter().collect();
        Self { router, shared, shared_gate: None, latent: None, norms: None }
    }

    /// Multiplies `x` by the router, and in the same matmul by whatever else is ready: a router alone
    /// has too few rows for many threads. `next` is the next layer's router, with its input.
    pub fn project(
        &self,
        device: &dyn Device,
        x: &Tensor,
        next: Option<(&Router, &Tensor)>,
        starts_shared: bool,
    ) -> Projections {
        let routers = || [(&self.router, x)].into_iter().chain(next);
        let normed: SmallVec<[_; 2]> = routers().map(|(own, x)| own.input(device, x)).collect();
        let routed = self.norms.as_ref().map(|norms| device.normed(&norms.before_routed, x));
        let gates = routers()
            .zip(&normed)
            .map(|((own, x), normed)| (&own.gate, normed.as_ref().unwrap_or(x)));
        let narrowing =
            self.latent.iter().map(|latent| (&latent.down, routed.as_ref().unwrap_or(x)));
        let shared = self.first_shared_weights().filter(|_| starts_shared && self.norms.is_none());
        let all: SmallVec<[_; 6]> =
            gates.chain(narrowing).chain(shared.map(|own| (own, x))).collect();
        let mut products = device.matmul(&all).into_iter();
        drop(all);
        Projections {
            logits: routers()
                .zip(&mut products)
                .map(|((own, _), sums)| own.add_bias(device, sums))
                .collect(),
            routed_input: if self.latent.is_some() { products.next() } else { routed },
            shared: products.collect(),
        }
    }

    /// The first shared expert's gate and up projections, and then any gate of all the shared ones.
    fn first_shared_weights(&self) -> impl Iterator<Item = &Weight> {
        self.shared.iter().take(1).flat_map(|mlp| [&mlp.gate, &mlp.up]).chain(&self.shared_gate)
    }

    /// The weighted sum of the shared experts, if there are any. `started` is [`Projections::shared`].
    pub fn run_shared(
        &self,
        device: &dyn Device,
        x: &Tensor,
        mut started: Vec<Tensor>,
        routes: &[Route],
    ) -> Option<Tensor> {
        self.shared.first()?;
        let normed = self.norms.as_ref().map(|norms| device.normed(&norms.before_shared, x));
        let x = normed.as_ref().unwrap_or(x);
        if started.is_empty() {
            started =
                device.matmul(&Vec::from_iter(self.first_shared_weights().map(|own| (own, x))));
        }
        let weights = if let Some(mut weights) = started.pop_if(|_| self.shared_gate.is_some()) {
            device.map(Unary::Sigmoid, &mut weights);
            Some(weights)
        } else {
            let routed: Vec<_> = routes.iter().flat_map(|route| &route.shared).copied().collect();
            (!routed.is_empty()).then(|| device.write(Rows::from_values(self.shared.len(), routed)))
        };
        let (mut first, mut sum) = (<[Tensor; 2]>::try_from(started).ok(), None);
        for (expert, mlp) in self.shared.iter().enumerate() {
            let mut output = match first.take() {
                Some(products) => mlp.finish(device, products),
                None => mlp.forward(device, x),
            };
            weights.iter().for_each(|weights| device.scale_rows(&mut output, weights, expert));
            sum.iter().for_each(|sum| device.add(&mut output, sum));
            sum = Some(output);
        }
        if let (Some(norms), Some(sum)) = (&self.norms, &mut sum) {
            device.norm(&norms.after_shared, sum);
        }
        sum
    }

    pub fn merge(&self, device: &dyn Device, mut routed: Tensor, shared: Option<Tensor>) -> Tensor {
        if let Some(Latent { norm, up, .. }) = &self.latent {
            norm.iter().for_each(|norm| device.norm(norm, &mut routed));
            routed = device.linear(up, &routed);
        }
        self.norms.iter().for_each(|norms| device.norm(&norms.after_routed, &mut routed));
        shared.iter().for_each(|shared| device.add(&mut routed, shared));
        routed
    }

    pub fn scratch_values(&self) -> usize {
        let normed = self.norms.as_ref().map_or(0, |norms| 2 * norms.before_routed.group);
        normed + self.shared.first().map_or(0, |mlp| mlp.scratch_values() + 2 * mlp.down.rows)
    }
}

/// A layer's SwiGLU experts, chosen by a softmax.
#[derive(Clone, Copy)]
pub struct SoftmaxExperts {
    pub count: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub inner: usize,
    pub renormalise: bool,
}

impl SoftmaxExperts {
    /// `router` and `names` are relative to `scope`.
    pub fn declare(
        self,
        scope: &Scope,
        layer: usize,
        router: &str,
        names: ExpertNames,
    ) -> Result<Moe> {
        let Self { count, top_k, hidden, inner, renormalise } = self;
        let shape = ExpertShape { count, width: hidden, inner, activation: Activation::Silu };
        scope.experts(layer, shape, names);
        let routing = Routing::new(count, top_k, Scoring::Softmax, renormalise);
        Ok(Moe::new(Router::new(&scope.at(router), hidden, routing, Choice::Scores)?, None))
    }
}
