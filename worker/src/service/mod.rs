//! A worker process: joins a coordinator, holds its share and answers calls.
