//! One connection to a coordinator, from the handshake until it ends.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use coli_proto::wire::{HeldSlices, Leaving, Pong, Purpose, Welcome};
use coli_proto::{Dialer, Link, Message, Reactor, Refused, SILENCE_LIMIT};
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::fetch::{Fetcher, Share};
use super::model::Model;
use super::{Config, calls, slices};

const LEAST_REPORT_PAUSE: Duration = Duration::from_millis(100);
/// Listing a large model's holdings takes a while; the pause between listings is this many times
/// as long.
const REPORT_THRIFT: u32 = 100;

pub struct Worker {
    pub config: Arc<Config>,
    pub leaving: watch::Receiver<bool>,
    reactor: Arc<Reactor>,
    /// Outlives sessions, so that a coordinator's restart finds the cache warm.
    model: Option<Arc<Model>>,
}

pub struct Session {
    id: u64,
    dialer: Dialer,
    control: Link,
    model: Arc<Model>,
}

/// Between the control link and the tasks that act on what it says.
#[derive(Default)]
struct Channels {
    shares: watch::Sender<Option<Arc<Share>>>,
    slice_shares: watch::Sender<Option<Arc<slices::fetch::Share>>>,
    held_slices: watch::Sender<HeldSlices>,
    holdings_changed: Notify,
    accepted: Notify,
}

impl Worker {
    pub fn new(config: Config, reactor: Reactor, leaving: watch::Receiver<bool>) -> Self {
        Self { config: Arc::new(config), leaving, reactor: Arc::new(reactor), model: None }
    }

    pub async fn join(&mut self) -> Result<Session> {
        let (dialer, mut control) = self.config.contact.dial(Purpose::Control).await?;
        let Message::Welcome(welcome) = control.receiver.recv_within(SILENCE_LIMIT).await? else {
            bail!("the coordinator did not answer the greeting");
        };
        let id = welcome.session;
        let model = match self.model_for(welcome).await {
            Ok(model) => model,
            Err(error) => {
                let reason = format!("{error:#}");
                control.refuse(&reason).await;
                bail!(Refused(reason));
            }
        };
        control.sender.send(Message::Offer(model.offer())).await?;
        Ok(Session { id, dialer, control, model })
    }

    async fn model_for(&mut self, welcome: Welcome) -> Result<Arc<Model>> {
        // Another model's cache is freed before the new one is made.
        let kept = self.model.take().filter(|model| model.is_described_by(&welcome));
        let config = self.config.clone();
        let model = match kept {
            Some(model) => model,
            None => Arc::new(spawn_blocking(move || Model::open(&config, welcome)).await??),
        };
        Ok(self.model.insert(model).clone())
    }

    /// Works until the session ends, and returns why it did.
    pub async fn serve(&self, session: Session) -> anyhow::Error {
        let Session { id, ref dialer, mut control, model } = session;
        let channels = Channels::default();
        let fetcher =
            Fetcher { dialer, session: id, model: &model, changed: &channels.holdings_changed };
        let (slices, store, reports) = (&model.slices, &*model.store, &channels.held_slices);
        let slice_fetcher = slices::fetch::Fetcher { dialer, session: id, slices, store, reports };
        let computing = async {
            channels.accepted.notified().await;
            tracing::info!("joined {} over {}", dialer.address, dialer.transport);
            self.compute(dialer.clone(), id, model.clone()).await
        };
        let heard = self.converse(&mut control, &model, &channels);
        tokio::select! {
            biased;
            Err(error) = heard => error,
            error = computing => error,
            never = fetcher.run(channels.shares.subscribe()) => match never {},
            never = slice_fetcher.run(channels.slice_shares.subscribe()) => match never {},
        }
    }

    /// Answers heartbeats, takes shares and reports holdings.
    async fn converse(
        &self,
        control: &mut Link,
        model: &Model,
        channels: &Channels,
    ) -> Result<Infallible> {
        let Channels { shares, slice_shares, held_slices, holdings_changed, accepted } = channels;
        let mut held_slices = held_slices.subscribe();
        let mut leaving = self.leaving.clone();
        let mut reported = None;
        let mut pause = LEAST_REPORT_PAUSE;
        let mut tick = pin!(sleep(pause));
        // Counted in ticks, so that a worker that was itself suspended does not blame the peer.
        let mut silence = Duration::ZERO;
        loop {
            let report_due = async {
                tokio::select! {
                    () = &mut tick => pause,
                    () = holdings_changed.notified() => Duration::ZERO,
                }
            };
            let reply = tokio::select! {
                message = control.receiver.recv() => {
                    silence = Duration::ZERO;
                    match message? {
                        Message::Ping(ping) => {
                            accepted.notify_one();
                            Message::Pong(Pong { stamp: ping.stamp, padding: ping.padding.len() as u32 })
                        }
                        Message::Share(share) => {
                            shares.send_replace(Some(Arc::new(Share::check(share, &model.keys)?)));
                            continue;
                        }
                        Message::SliceShare(share) => {
                            let share = slices::fetch::Share::check(share, &model.slices)?;
                            slice_shares.send_replace(Some(Arc::new(share)));
                            continue;
                        }
                        _ => bail!("the coordinator sent an unexpected message"),
                    }
                }
                waited = report_due => {
                    silence += waited;
                    if silence > SILENCE_LIMIT {
                        bail!("nothing was heard for {} s", SILENCE_LIMIT.as_secs());
                    }
                    let (start, holdings) = (Instant::now(), model.holdings());
                    pause = (start.elapsed() * REPORT_THRIFT).clamp(LEAST_REPORT_PAUSE, SILENCE_LIMIT / 5);
                    tick.as_mut().reset(Instant::now() + pause);
                    if reported.as_ref() == Some(&holdings) {
                        continue;
                    }
                    Message::Holdings(reported.insert(holdings).clone())
                }
                Ok(()) = held_slices.changed() => {
                    Message::HeldSlices(held_slices.borrow_and_update().clone())
                }
                Ok(()) = leaving.changed() => Message::Leaving(Leaving {}),
            };
            control.sender.send(reply).await?;
        }
    }

    /// Runs the calls thread, which stops when this future is dropped.
    async fn compute(&self, dialer: Dialer, session: u64, model: Arc<Model>) -> anyhow::Error {
        let reactor = self.reactor.clone();
        let (mut ended, outcome) = oneshot::channel();
        let thread = std::thread::Builder::new().name("calls".into()).spawn(move || {
            let Err(error) = calls::serve(&reactor, &dialer, session, &model, &mut ended);
            ended.send(error).ok();
        });
        match thread {
            Ok(_) => outcome.await.unwrap_or_else(|_| anyhow!("the computing thread stopped")),
            Err(error) => error.into(),
        }
    }
}
