//! The coordinator's side of each link: the handshake, heartbeats, and answers to calls.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coli_kernels::NUMERICS_VERSION;
use coli_proto::wire::{self, Hello, Offer, Purpose};
use coli_proto::{
    Link, Listener, MATMUL_BYTES, Message, PROTOCOL_VERSION, Receiver, Refused, SILENCE_LIMIT,
    Sender,
};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, timeout};

use super::policy::member::{HEARTBEAT, Standing};
use super::state::{Arrival, Outbox, State};
use super::{Coordinator, link_rate, weights};

/// A worker opens and checks its copy of the model before it answers, perhaps over the internet.
const OFFER_TIMEOUT: Duration = Duration::from_secs(600);
/// Round trips measured before a worker is given a share.
const FIRST_PINGS: usize = 12;

pub async fn accept(coordinator: Arc<Coordinator>, mut listener: Listener) {
    loop {
        let link = tokio::select! {
            Some(link) = listener.accept() => link,
            () = coordinator.closing.notified() => return listener.close().await,
        };
        let (coordinator, peer) = (coordinator.clone(), link.peer);
        tokio::spawn(async move {
            match greet(&coordinator, link).await {
                Err(error) if error.is::<Refused>() => tracing::warn!("refused {peer}: {error}"),
                Err(error) => tracing::debug!("link from {peer} ended: {error:#}"),
                Ok(()) => {}
            }
        });
    }
}

async fn refuse(link: Link, reason: String) -> Result<()> {
    tracing::warn!("refused {}: {reason}", link.peer);
    link.refuse(&reason).await;
    Ok(())
}

async fn greet(coordinator: &Arc<Coordinator>, mut link: Link) -> Result<()> {
    let Message::Hello(greeting) = link.receiver.recv_within(SILENCE_LIMIT).await? else {
        bail!("no greeting");
    };
    if let Some(reason) = version_conflict(&greeting) {
        return refuse(link, reason).await;
    }
    match greeting.purpose() {
        Purpose::Control => work_with(coordinator, link).await,
        Purpose::Calls => {
            let awaited = coordinator.state.lock().awaited.remove(&greeting.session);
            awaited.and_then(|handshake| handshake.send(link).ok()).context("no such session")
        }
        Purpose::Weights => {
            ensure!(
                coordinator.state.lock().worker_in(greeting.session).is_some(),
                "no such session"
            );
            weights::serve(coordinator, link).await
        }
        Purpose::Status => {
            let json = serde_json::to_string(&coordinator.status())?;
            link.sender.send(Message::Report(wire::Report { json })).await?;
            link.receiver.until_closed().await;
            Ok(())
        }
        Purpose::Unspecified => bail!("an unknown kind of link"),
    }
}

fn version_conflict(theirs: &Hello) -> Option<String> {
    let (kind, theirs, ours) = match theirs.protocol == PROTOCOL_VERSION {
        true => ("numerics", theirs.numerics, NUMERICS_VERSION),
        false => ("protocol", theirs.protocol, PROTOCOL_VERSION),
    };
    (theirs != ours).then(|| {
        format!(
            "the worker has {kind} version {theirs} and the coordinator {ours}; install the same \
             release of coli on both"
        )
    })
}

/// One worker's session, from its welcome to its departure.
async fn work_with(coordinator: &Arc<Coordinator>, mut control: Link) -> Result<()> {
    let session = RandomState::new().hash_one(control.peer);
    let welcome = wire::Welcome { session, ..coordinator.welcome.clone() };
    control.sender.send(Message::Welcome(welcome)).await?;
    let Message::Offer(mut offer) = control.receiver.recv_within(OFFER_TIMEOUT).await? else {
        bail!("no offer");
    };
    if is_in_use(coordinator, offer.id).await {
        let reason = "a running worker has the same identity, so one store is a copy of the \
                      other; delete the file `worker` in the copy";
        return refuse(control, reason.into()).await;
    }
    let (arrived, calls_link) = oneshot::channel();
    coordinator.state.lock().awaited.insert(session, arrived);
    let measured = measure(coordinator, &mut control, &mut offer);
    let ready = async { anyhow::Ok((measured.await?, calls_link.await?)) };
    let ready = timeout(SILENCE_LIMIT, ready).await;
    coordinator.state.lock().awaited.remove(&session);
    let (Measured { round_trips, link_rate }, mut link) = ready??;
    link.receiver.set_limit(MATMUL_BYTES + (1 << 10));

    let ((calls, queued_calls), (share, shares)) =
        (mpsc::unbounded_channel(), watch::channel(None));
    let (address, transport) = (control.peer, control.transport);
    let (slices, slice_shares) = watch::channel(None);
    let outbox = Outbox { session, calls, share, slices };
    let arrival = Arrival { offer, address, transport, round_trips, link_rate, outbox };
    let admitted = coordinator.state.lock().admit(arrival, coordinator.now());
    let worker = match admitted {
        Ok(worker) => worker,
        Err(error) => return refuse(control, format!("{error:#}")).await,
    };
    let name = coordinator.state.lock().peers[worker].name.clone();
    tracing::info!("worker {name} joined from {address} over {transport}");
    coordinator.changed.notify_one();

    let seat = Seat { coordinator: coordinator.clone(), session };
    // Each direction of the calls link is a task, so that a message wakes nothing else.
    let (mut calls, hearing) = (JoinSet::new(), seat.clone());
    let Link { sender, receiver, .. } = link;
    calls.spawn(hearing.hear_answers(receiver));
    calls.spawn(forward(queued_calls, sender));
    let Err(error) = tokio::select! {
        Some(ended) = calls.join_next() => ended.unwrap_or_else(|error| Err(error.into())),
        ended = seat.hear_reports(&mut control.receiver) => ended,
        ended = instruct(&seat, shares, slice_shares, &mut control.sender) => ended,
        ended = seat.watch_over() => ended,
    };
    let was_leaving = seat.with(|state, worker| {
        let was_leaving = state.members[worker].standing == Standing::Leaving;
        state.disconnect(worker, coordinator.now());
        Ok(was_leaving)
    })?;
    if was_leaving {
        tracing::info!("worker {name} left");
    } else {
        tracing::warn!("lost worker {name} ({error:#}); its experts go to other copies");
    }
    coordinator.changed.notify_one();
    Ok(())
}

/// Tells a cloned store from a worker that restarted before its old session timed out.
async fn is_in_use(coordinator: &Coordinator, id: u64) -> bool {
    let heard = || {
        let state = coordinator.state.lock();
        let worker = state.worker_with_id(id)?;
        state.members[worker].is_connected().then(|| state.peers[worker].heard)
    };
    let Some(before) = heard() else { return false };
    tokio::time::sleep(Duration::from_secs_f64(4.0 * HEARTBEAT)).await;
    heard().is_some_and(|after| after > before + 1)
}

struct Measured {
    round_trips: Vec<f64>,
    link_rate: f64,
}

/// Measures the link. The first ping also tells the worker to dial its calls link.
async fn measure(
    coordinator: &Coordinator,
    control: &mut Link,
    offer: &mut Offer,
) -> Result<Measured> {
    let mut round_trips = Vec::new();
    for _ in 0..FIRST_PINGS {
        round_trips.push(round_trip(control, offer, 0).await?);
    }
    let bare = round_trips.iter().copied().fold(f64::INFINITY, f64::min);
    let (mut link_rate, model_bytes) = (1.0, coordinator.keys.catalog().resident_bytes());
    // A shaped link lets a small burst through at any speed, so only the largest pings count.
    for padding in
        link_rate::PADDINGS.into_iter().filter(|_| coordinator.config.matmul_rate.is_some())
    {
        let mut seconds = f64::INFINITY;
        for _ in 0..link_rate::TRIES {
            seconds = seconds.min(round_trip(control, offer, padding).await?);
        }
        link_rate = link_rate::rate(padding, seconds, bare);
        // A tiny model sends no message as large as the next ping.
        if seconds - bare > link_rate::SLOW_SECONDS || 64 * padding as u64 > model_bytes {
            break;
        }
    }
    Ok(Measured { round_trips, link_rate })
}

async fn round_trip(control: &mut Link, offer: &mut Offer, padding: usize) -> Result<f64> {
    let (ping, sent) = (link_rate::ping(0, padding), Instant::now());
    control.sender.send(ping).await?;
    loop {
        match control.receiver.recv().await? {
            Message::Pong(_) => return Ok(sent.elapsed().as_secs_f64()),
            Message::Holdings(holdings) => offer.holdings = Some(holdings),
            _ => bail!("the worker left during the handshake"),
        }
    }
}

async fn forward(
    mut calls: mpsc::UnboundedReceiver<Message>,
    mut link: Sender,
) -> Result<Infallible> {
    loop {
        link.send(calls.recv().await.context("it joined again")?).await?;
    }
}

/// Sends heartbeats, shares and slices.
async fn instruct(
    seat: &Seat,
    mut shares: watch::Receiver<Option<wire::Share>>,
    mut slices: watch::Receiver<Option<wire::SliceShare>>,
    control: &mut Sender,
) -> Result<Infallible> {
    let (mut heartbeats, mut measured_at) = (heartbeats(), Instant::now());
    let coordinator = &*seat.coordinator;
    let mut ping = || {
        let is_due =
            coordinator.config.matmul_rate.is_some() && measured_at.elapsed() > link_rate::REPEAT;
        let mut padding = 0;
        if is_due && !weights::is_answering(coordinator) {
            measured_at = Instant::now();
            padding =
                link_rate::padding_for(seat.with(|state, w| Ok(state.peers[w].slices.link_rate))?);
        }
        anyhow::Ok(link_rate::ping(coordinator.start.elapsed().as_micros() as u64, padding))
    };
    loop {
        let message = tokio::select! {
            _ = heartbeats.tick() => Some(ping()?),
            Ok(()) = slices.changed() => slices.borrow_and_update().clone().map(Message::SliceShare),
            Ok(()) = shares.changed() => shares.borrow_and_update().clone().map(Message::Share),
        };
        if let Some(message) = message {
            control.send(message).await?;
        }
    }
}

fn heartbeats() -> tokio::time::Interval {
    let mut interval = tokio::time::interval(Duration::from_secs_f64(HEARTBEAT));
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

/// A session's hold on its place among the members, which a newer session may take over.
#[derive(Clone)]
struct Seat {
    coordinator: Arc<Coordinator>,
    session: u64,
}

impl Seat {
    fn with<T>(&self, act: impl FnOnce(&mut State, usize) -> Result<T>) -> Result<T> {
        let mut state = self.coordinator.state.lock();
        let worker = state.worker_in(self.session).context("it joined again")?;
        act(&mut state, worker)
    }

    async fn hear_answers(self, mut link: Receiver) -> Result<Infallible> {
        loop {
            let message = link.recv().await?;
            let keys = &self.coordinator.keys;
            self.with(|state, worker| state.hear(worker, message, keys, self.coordinator.now()))?;
        }
    }

    async fn hear_reports(&self, control: &mut Receiver) -> Result<Infallible> {
        loop {
            let message = control.recv().await?;
            self.with(|state, worker| {
                state.peers[worker].heard += 1;
                let member = &mut state.members[worker];
                member.heard();
                match message {
                    Message::Pong(pong) => {
                        let round_trip = self.coordinator.now() - pong.stamp as f64 / 1e6;
                        let (padding, bare) = (pong.padding as usize, member.speed.round_trip());
                        let best = &mut state.peers[worker].slices.link_rate;
                        *best = best.max(link_rate::rate(padding, round_trip, bare));
                        member.speed.heard_heartbeat(round_trip.max(0.0));
                    }
                    Message::Holdings(holdings) => {
                        state.update_holdings(worker, &holdings, self.coordinator.now())?
                    }
                    Message::HeldSlices(held) => state.peers[worker].slices.update(&held)?,
                    Message::Leaving(_) => member.standing = Standing::Leaving,
                    _ => bail!("it sent an unexpected message"),
                }
                Ok(())
            })?;
        }
    }

    /// Counts heartbeats apart from sending them, which a dead link would hold up.
    async fn watch_over(&self) -> Result<Infallible> {
        let mut heartbeats = heartbeats();
        loop {
            heartbeats.tick().await;
            self.with(|state, worker| {
                let member = &mut state.members[worker];
                let before = member.standing;
                ensure!(member.pinged(), "no heartbeat for {} s", SILENCE_LIMIT.as_secs());
                if member.standing != before {
                    let name = &state.peers[worker].name;
                    tracing::warn!("worker {name} is not answering; its calls go to other copies");
                }
                let is_busy = || state.calls.values().any(|call| call.waits_for(worker));
                ensure!(before != Standing::Leaving || is_busy(), "it has drained");
                Ok(())
            })?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_refused_by_name() {
        let ours =
            Hello { protocol: PROTOCOL_VERSION, numerics: NUMERICS_VERSION, ..Hello::default() };
        assert_eq!(version_conflict(&ours), None);
        let reason = |hello| version_conflict(&hello).unwrap();
        assert!(reason(Hello { protocol: 77, ..ours }).contains("protocol version 77"));
        assert!(reason(Hello { numerics: 78, ..ours }).contains("numerics version 78"));
    }
}
