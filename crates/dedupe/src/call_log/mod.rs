//! The call log: a durable entry for each write and step of transactional work, made before it
//! starts. It outlasts a rollback or a crash, and gives a rerun its keys and its results.
//!
//! - `format` and `first_format` are what is stored, and `storage` stores it.
//! - `history` adds a log's events up, and `summary` answers questions about the whole.
//! - `entry` and `names` describe a call, and `calls` decides what a run does with it.
//! - `run_log` is one run's use of all these, for `write` (a stack's calls) and `step`.
//! - `amend` adds an operator's findings.

mod amend;
mod calls;
mod entry;
mod first_format;
mod format;
mod history;
mod names;
mod run_log;
mod step;
mod storage;
mod summary;
mod write;

pub(crate) use self::{
    amend::amend,
    entry::StepEffect,
    format::Head,
    run_log::{Halt, LeaseLimits, RunLog},
    step::run_step,
    storage::{IdleHold, SaveError, Storage, StoredLog},
    write::StackLog,
};
pub use self::{step::StepError, summary::LoggedCall};
