use std::time::Duration;

/// What sending a request twice would do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Safety {
    /// The request has no effect. Its outcome is never unknown, and it may be hedged.
    Read,
    /// Sending the request twice does the same as sending it once.
    Repeatable,
    /// The request could apply twice, unless it has a key that the dependency honours.
    #[default]
    Write,
}

/// What one attempt did to the dependency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// The operation is done.
    Succeeded,
    /// The attempt never reached the application.
    NotSent,
    /// The attempt arrived, and is known to have changed nothing.
    NotApplied,
    /// The attempt was refused, with no promise that it is safe to send again.
    Refused,
    /// The dependency's record of this key says that it was refused, which also speaks for
    /// earlier attempts.
    RefusalReplayed,
    /// The attempt may have applied.
    Unknown,
}

/// Whether another attempt could go better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// No: it would end the same way.
    Final,
    /// Yes: the failure is likely to pass.
    Transient,
    /// Yes, but the dependency is overloaded.
    Throttled,
    /// An earlier attempt under this key is still running: ask again for its result.
    InProgress,
    /// Yes, at once: what was refused, such as a token, has been replaced. This holds once in a
    /// call, and spends neither an attempt nor the budget.
    Resend,
}

/// A classifier's judgement of one attempt.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_core::{Advice, Verdict};
/// let busy = Verdict::not_applied().throttled().retry_after(Duration::from_secs(2));
/// assert_eq!(busy.advice, Advice::Throttled);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// What the attempt did.
    pub effect: Effect,
    /// Whether another could go better.
    pub advice: Advice,
    /// The least time that the server asked to be left alone.
    pub hint: Option<Duration>,
    /// Whether the server said not to retry.
    pub vetoed: bool,
    /// Whether an attempt that was not sent to the application still reached the server. Its
    /// retry is then load, and is charged to the budget.
    pub turned_away: bool,
    /// Whether the failure says nothing against the dependency's health.
    pub blameless: bool,
    /// Whether the dependency says to send the request again, even if it may have applied.
    pub repeatable: bool,
}

impl Verdict {
    /// A final verdict with this effect.
    pub const fn new(effect: Effect) -> Self {
        Self {
            effect,
            advice: Advice::Final,
            hint: None,
            vetoed: false,
            turned_away: false,
            blameless: false,
            repeatable: false,
        }
    }

    /// The operation is done.
    pub const fn succeeded() -> Self {
        Self::new(Effect::Succeeded)
    }

    /// The attempt provably never arrived.
    pub const fn not_sent() -> Self {
        Self::new(Effect::NotSent)
    }

    /// The attempt arrived and provably changed nothing, so even a plain write may be repeated.
    pub const fn not_applied() -> Self {
        Self::new(Effect::NotApplied)
    }

    /// The dependency refused the attempt.
    pub const fn refused() -> Self {
        Self::new(Effect::Refused)
    }

    /// The dependency's record of this key says that it was refused, so no attempt applied.
    pub const fn refusal_replayed() -> Self {
        Self::new(Effect::RefusalReplayed)
    }

    /// The attempt may have applied.
    pub const fn unknown() -> Self {
        Self::new(Effect::Unknown)
    }

    /// An earlier attempt under the same key is still running.
    pub const fn in_progress() -> Self {
        Self { advice: Advice::InProgress, ..Self::unknown() }
    }

    /// Marks the failure as likely to pass.
    pub const fn transient(self) -> Self {
        Self { advice: Advice::Transient, ..self }
    }

    /// Marks the failure as likely to pass, and as a sign of overload.
    pub const fn throttled(self) -> Self {
        Self { advice: Advice::Throttled, ..self }
    }

    /// Lets even a plain write be sent again after this failure. The outcome stays in doubt.
    pub const fn repeatable(self) -> Self {
        Self { repeatable: true, ..self }
    }

    /// Sets the least wait before another attempt.
    pub const fn retry_after(self, hint: Duration) -> Self {
        Self { hint: Some(hint), ..self }
    }

    /// Says that the attempt may have applied after all. A refusal stays a sign of health.
    pub const fn in_doubt(self) -> Self {
        let refused = !matches!(self.effect, Effect::NotSent | Effect::Unknown);
        let blameless = self.blameless || refused && matches!(self.advice, Advice::Final);
        Self { effect: Effect::Unknown, blameless, ..self }
    }

    /// Keeps the failure from counting against the dependency's health, as for a local error.
    pub const fn blameless(self) -> Self {
        Self { blameless: true, ..self }
    }

    /// Forbids another attempt, while the failure still counts against the dependency's health.
    pub const fn veto(self) -> Self {
        Self { vetoed: true, ..self }
    }
}
