//! The state behind the routes.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use coli_engine::scheduler::{Rejected, Scheduler};

use crate::error::ApiError;
use crate::guard::Access;
use crate::limits::Limits;
use crate::memory::Pool;

pub struct Config {
    /// The name that the API gives the model. Requests may name any.
    pub model_id: String,
    /// The longest reply, whatever a request asks.
    pub max_tokens: usize,
    pub state_dir: PathBuf,
    pub access: Access,
    pub limits: Limits,
}

/// A server answers probes from the start, and generates once it has a scheduler.
pub struct Server {
    pub(crate) config: Config,
    pub(crate) memory: Arc<Pool>,
    pub(crate) started: DateTime<Utc>,
    scheduler: OnceLock<Arc<Scheduler>>,
}

impl Server {
    pub fn new(config: Config) -> Arc<Self> {
        let memory = Pool::new(config.limits.request_bytes);
        Arc::new(Self { config, memory, started: Utc::now(), scheduler: OnceLock::new() })
    }

    /// Ends the loading phase. A server keeps the first scheduler that it is given.
    pub fn set_ready(&self, scheduler: Arc<Scheduler>) {
        self.scheduler.get_or_init(|| scheduler);
    }

    pub fn model_id(&self) -> &str {
        &self.config.model_id
    }

    /// There is no scheduler while the model loads.
    pub(crate) fn scheduler(&self) -> Option<&Arc<Scheduler>> {
        self.scheduler.get()
    }

    /// The scheduler, if the model has loaded and its loop still runs.
    pub(crate) fn running_scheduler(&self) -> Result<&Arc<Scheduler>, ApiError> {
        match self.scheduler() {
            Some(scheduler) if scheduler.is_running() => Ok(scheduler),
            Some(_) => Err(Rejected::Stopped.into()),
            None => {
                let message = "the model is still loading; /health shows how far it has come";
                Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).code("model_loading"))
            }
        }
    }

    /// The scheduler, if it runs and every expert can be computed somewhere.
    pub(crate) fn ready_scheduler(&self) -> Result<&Arc<Scheduler>, ApiError> {
        let scheduler = self.running_scheduler()?;
        scheduler.engine().experts().check_available()?;
        Ok(scheduler)
    }
}
