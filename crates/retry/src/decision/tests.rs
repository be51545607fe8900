use super::*;

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// A repeatable call that has made one attempt.
fn call(limit: Option<Duration>) -> (CallFacts, Timestamp) {
    let started = Timestamp::now();
    let deadline = limit.map(|limit| Deadline::new(DeadlineKind::Caller, started, limit));
    let history = History { attempts: 1, ..History::default() };
    let state = CallFacts { safety: Safety::Repeatable, started, deadline, ..CallFacts::default() };
    (CallFacts { history, ..state }, started)
}

fn failed(verdict: Verdict, sent_at: Timestamp) -> FailedAttempt {
    FailedAttempt { verdict, sent_at, answered: true, children: ChildEffects::default() }
}

/// The wait that follows an attempt that ends at once, at the top of its backoff.
fn wait_after(state: &mut CallFacts, verdict: Verdict, now: Timestamp) -> Result<Duration, Stop> {
    let pending =
        state.plan_retry(&RetryPolicy::default(), &failed(verdict, now), now, [1.0, 0.0])?;
    state.history.attempts += 1;
    Ok(pending.not_before - now)
}

#[test]
fn polls_use_up_no_attempts_and_do_not_lengthen_the_backoff() {
    let ((mut state, now), busy) = (call(None), Verdict::unknown().transient());
    for _ in 0..5 {
        assert_eq!(wait_after(&mut state, Verdict::in_progress(), now), Ok(POLL_INTERVAL));
    }
    let waits = [(); 3].map(|()| wait_after(&mut state, busy, now));
    assert_eq!(waits, [Ok(100 * MS), Ok(200 * MS), Err(Stop::Attempts)]);
}

#[test]
fn with_no_deadline_running_work_is_polled_for_a_minute() {
    let (mut state, start) = call(None);
    let mut poll_at = |second| wait_after(&mut state, Verdict::in_progress(), start + second);
    assert_eq!(poll_at(59 * SECOND), Ok(POLL_INTERVAL));
    assert_eq!(poll_at(59 * SECOND + MS), Err(Stop::Deadline));
}

#[test]
fn a_retry_may_go_until_a_twentieth_of_the_window_is_left() {
    for (hint, allowed) in [(19 * SECOND, true), (19 * SECOND + MS, false)] {
        let (mut state, now) = call(None);
        state.window = Some(20 * SECOND);
        let wait = wait_after(&mut state, Verdict::unknown().transient().retry_after(hint), now);
        assert_eq!(wait, if allowed { Ok(hint) } else { Err(Stop::UnsafeToRepeat) });
    }
}

#[test]
fn a_retry_that_wakes_after_the_window_is_not_sent() {
    let ((mut state, start), children) = (call(None), ChildEffects::default());
    state.window = Some(SECOND);
    assert_eq!(state.check_retry(children, start + SECOND), Err(Stop::UnsafeToRepeat));
    assert_eq!(state.check_retry(children, start + SECOND - MS), Ok(()));
}

#[test]
fn a_final_failure_counts_against_health_unless_it_is_a_refusal_or_blameless() {
    let (state, now) = call(None);
    let local = Verdict::unknown().blameless();
    let signals = [Verdict::refused(), Verdict::unknown(), Verdict::not_sent(), local]
        .map(|verdict| state.signal(&failed(verdict, now), now));
    assert_eq!(signals, [Signal::Healthy, Signal::Failed, Signal::Failed, Signal::Neutral]);
}

#[test]
fn a_timeout_counts_only_if_the_attempt_had_half_of_the_calls_time() {
    let (mut state, start) = call(None);
    state.deadline = Some(Deadline::new(DeadlineKind::Dependency, start, 2 * SECOND));
    let signal = |sent_at, now| state.signal(&failed(Verdict::unknown().throttled(), sent_at), now);
    assert_eq!(signal(start + SECOND, start + 2 * SECOND), Signal::TimedOut);
    assert_eq!(signal(start + SECOND + MS, start + 2 * SECOND), Signal::Neutral);
    assert_eq!(signal(start, start + SECOND), Signal::Throttled);
}

#[test]
fn calls_made_inside_an_attempt_speak_for_it() {
    let (mut state, now) = call(None);
    let child = Report::new(Outcome::Unknown { key: None }, 3, Some(Stop::Attempts));
    let children = ChildEffects::default().including(&child);
    let failed = FailedAttempt { children, ..failed(Verdict::not_sent().transient(), now) };
    let next = state.plan_retry(&RetryPolicy::default(), &failed, now, [0.0; 2]);
    assert_eq!(next.err(), Some(Stop::ServerSaidNo));
    assert!(state.report(Stop::ServerSaidNo, children).outcome.is_unknown());
}
