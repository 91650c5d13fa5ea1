//! What a model needs and how fast it should run.
