//! Encodes the images that jobs wait for, one at a time and a band at a time, between the layers of
//! steps.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Instant;

use anyhow::{Result, anyhow};

use crate::Engine;
use crate::vision::{Encoded, ImageEncoding, Key, Shown};

pub struct Encoder {
    current: Option<(Key, Work)>,
    /// Until then the steps have the engine, so that they get as much time as the last band took.
    yields_until: Instant,
}

enum Work {
    /// Another thread reads the tower and cuts the patches.
    Starting(Receiver<Result<ImageEncoding>>),
    Running(Box<Result<ImageEncoding>>),
}

/// An image that has been encoded, or has failed.
pub struct Ended {
    pub key: Key,
    pub rows: Result<Arc<Encoded>>,
}

impl Encoder {
    pub fn new() -> Self {
        Self { current: None, yields_until: Instant::now() }
    }

    /// Goes on with the current image if it is among those `wanted`, and else turns to the first of
    /// them. `wake` is called once that has a band to run.
    pub fn choose<'a>(
        &mut self,
        mut wanted: impl Iterator<Item = &'a Shown> + Clone,
        engine: &Arc<Engine>,
        wake: impl FnOnce() + Send + 'static,
    ) {
        if self.current.take_if(|(key, _)| wanted.clone().all(|image| image.key != *key)).is_some()
        {
            coli_host::release_free_memory();
        }
        if self.current.is_some() {
            return;
        }
        let Some(image) = wanted.next().cloned() else { return engine.rest_tower() };
        let (key, engine, (sender, receiver)) = (image.key, Arc::clone(engine), mpsc::channel());
        let thread = std::thread::Builder::new().name("image".into()).spawn(move || {
            // Sending fails only when the image is wanted no longer.
            drop(sender.send(engine.start_encoding(image)));
            drop(engine);
            wake();
        });
        let failed = |error: std::io::Error| Work::Running(Box::new(Err(error.into())));
        self.current = Some((key, thread.map_or_else(failed, |_| Work::Starting(receiver))));
    }

    /// Whether [`Self::advance`] should come before the next layer of a step.
    pub fn is_due(&mut self, has_step: bool) -> bool {
        let Some((_, work)) = &mut self.current else { return false };
        if let Work::Starting(receiver) = work {
            *work = Work::Running(Box::new(match receiver.try_recv() {
                Ok(started) => started,
                Err(TryRecvError::Empty) => return false,
                Err(TryRecvError::Disconnected) => Err(anyhow!("cannot prepare an image")),
            }));
        }
        !has_step || Instant::now() >= self.yields_until
    }

    /// Runs a band, and tells what became of the image if that was its last.
    pub fn advance(&mut self, engine: &Engine) -> Option<Ended> {
        let Some((key, Work::Running(encoding))) = self.current.take() else { return None };
        let mut encoding = match *encoding {
            Ok(encoding) => encoding,
            Err(error) => return Some(Ended { key, rows: Err(error) }),
        };
        let started = Instant::now();
        let rows = encoding.advance(engine).transpose();
        self.yields_until = Instant::now() + started.elapsed();
        let Some(rows) = rows else {
            self.current = Some((key, Work::Running(Box::new(Ok(encoding)))));
            return None;
        };
        drop(encoding);
        coli_host::release_free_memory();
        Some(Ended { key, rows })
    }
}
