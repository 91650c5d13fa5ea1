//! Sending workers their shares and slices, without getting in the way of calls.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use coli_checkpoint::checksum;
use coli_proto::wire::{Failure, Piece};
use coli_proto::{Link, Message, PAYLOAD_BYTES, SILENCE_LIMIT, Sender};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::timeout;

use super::Coordinator;

/// Bounds the memory that transfers take.
const RECORDS_IN_FLIGHT: usize = 4;
/// While an answer is being computed, all transfers together send one such piece for each pause:
/// about a quarter of a gigabit link, in bursts too short to queue a call for long.
const POLITE_BYTES: usize = 64 << 10;
const POLITE_PAUSE: Duration = Duration::from_millis(1);
/// The engine counts as working for this many seconds after a call.
const BUSY_SECONDS: f64 = 0.5;

pub struct Gate {
    records: Semaphore,
    turn: Mutex<()>,
}

impl Default for Gate {
    fn default() -> Self {
        Self { records: Semaphore::new(RECORDS_IN_FLIGHT), turn: Mutex::new(()) }
    }
}

pub async fn serve(coordinator: &Arc<Coordinator>, mut link: Link) -> Result<()> {
    loop {
        let fetch = match link.receiver.recv().await? {
            Message::Fetch(fetch) => fetch,
            Message::FetchSlice(slice) => {
                send(coordinator, &mut link.sender, coordinator.dense.panels(slice)?, None).await?;
                continue;
            }
            _ => bail!("not a fetch"),
        };
        let id = coordinator.keys.id(coordinator.keys.checked(fetch.expert)?);
        let _permit = coordinator.weights.records.acquire().await?;
        let store = coordinator.store.clone();
        let read = move || store.read(id).map(|record| (checksum(&record), record));
        match tokio::task::spawn_blocking(read).await? {
            Ok((checksum, _)) if fetch.checksum == Some(checksum) => {
                let piece = Piece { data: Bytes::new(), checksum: Some(checksum) };
                timeout(SILENCE_LIMIT, link.sender.send(Message::Piece(piece))).await??;
            }
            Ok((checksum, record)) => {
                send(coordinator, &mut link.sender, &record, Some(checksum)).await?
            }
            Err(error) => {
                let failure = Failure { id: fetch.expert.into(), reason: format!("{error:#}") };
                timeout(SILENCE_LIMIT, link.sender.send(Message::Failure(failure))).await??;
            }
        }
    }
}

async fn send(
    coordinator: &Coordinator,
    link: &mut Sender,
    mut record: &[u8],
    checksum: Option<u64>,
) -> Result<()> {
    while !record.is_empty() {
        let mut size = PAYLOAD_BYTES;
        if is_answering(coordinator) {
            let _turn = coordinator.weights.turn.lock().await;
            tokio::time::sleep(POLITE_PAUSE).await;
            size = POLITE_BYTES;
        }
        let data = Bytes::copy_from_slice(&record[..size.min(record.len())]);
        record = &record[data.len()..];
        let piece = Piece { data, checksum: checksum.filter(|_| record.is_empty()) };
        timeout(SILENCE_LIMIT, link.send(Message::Piece(piece))).await??;
    }
    Ok(())
}

pub fn is_answering(coordinator: &Coordinator) -> bool {
    let state = coordinator.state.lock();
    !state.calls.is_empty()
        || state.last_collected.is_some_and(|last| coordinator.now() < last.at + BUSY_SECONDS)
}
