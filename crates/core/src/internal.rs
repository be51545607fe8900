//! How the tower-steady crates pass a call's context and settings to each other.
//!
//! **This module has no stable API.** Any release may change it, and `tower-steady` does not
//! re-export it.

pub use crate::{
    context::{
        call_log::{
            CallLog, EarlierEnding, LogEntry, LoggedWrite, OutboundWrite, PendingEntry,
            RecordedReply, RequestSummary,
        },
        lost::{LostWrite, LostWrites},
        scope::{CallScope, ChildCall, EnteredScope, next_key},
    },
    settings::{CallKey, CallSettings, ReadKey, Timing},
};
