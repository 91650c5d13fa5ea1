//! Experts on disk and in RAM, within a byte budget.
