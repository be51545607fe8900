use super::*;

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// A repeatable call that has made one attempt.
fn call(limit: Option<Duration>) -> (Course, Moment) {
    let started = Moment::now();
    let deadline = limit.map(|limit| Deadline::total(started, limit));
    let history = History { attempts: 1, ..History::default() };
    let course = Course { safety: Safety::Repeatable, started, deadline, ..Course::default() };
    (Course { history, ..course }, started)
}

fn keyed(window: Duration) -> Option<Pooled<Keyed>> {
    Some(Keyed::new(IdempotencyKey::random(), Some(window)))
}

fn ended(verdict: Verdict, sent_at: Moment) -> Ended {
    Ended { verdict, sent_at, answered: true, below: Below::default() }
}

/// The wait that follows an attempt that ends at once, at the top of its backoff.
fn wait_after(course: &mut Course, verdict: Verdict, now: Moment) -> Result<Duration, Stop> {
    let ask = course.next(&RetryPolicy::default(), &ended(verdict, now), now, [1.0, 0.0])?;
    course.history.attempts += 1;
    Ok(Moment::from(ask.not_before) - now)
}

#[test]
fn polls_use_up_no_attempts_and_do_not_lengthen_the_backoff() {
    let ((mut course, now), busy) = (call(None), Verdict::unknown().transient());
    for _ in 0..5 {
        assert_eq!(wait_after(&mut course, Verdict::in_progress(), now), Ok(POLL_INTERVAL));
    }
    let waits = [(); 3].map(|()| wait_after(&mut course, busy, now));
    assert_eq!(waits, [Ok(100 * MS), Ok(200 * MS), Err(Stop::Attempts)]);
}

#[test]
fn with_no_deadline_running_work_is_polled_for_a_minute() {
    let (mut course, start) = call(None);
    let mut poll_at = |second| wait_after(&mut course, Verdict::in_progress(), start + second);
    assert_eq!(poll_at(59 * SECOND), Ok(POLL_INTERVAL));
    assert_eq!(poll_at(59 * SECOND + MS), Err(Stop::Deadline));
}

#[test]
fn a_retry_may_go_until_a_twentieth_of_the_window_is_left() {
    for (hint, allowed) in [(19 * SECOND, true), (19 * SECOND + MS, false)] {
        let (mut course, now) = call(None);
        course.keyed = keyed(20 * SECOND);
        let wait = wait_after(&mut course, Verdict::unknown().transient().retry_after(hint), now);
        assert_eq!(wait, if allowed { Ok(hint) } else { Err(Stop::UnsafeToRepeat) });
    }
}

#[test]
fn a_retry_that_wakes_late_is_not_sent() {
    let (mut course, start) = call(Some(2 * SECOND));
    assert_eq!(course.check_in_time(start + 2 * SECOND), Err(Stop::Deadline));
    course.keyed = keyed(SECOND);
    assert_eq!(course.check_in_time(start + SECOND), Err(Stop::UnsafeToRepeat));
    assert_eq!(course.check_in_time(start + SECOND - MS), Ok(()));
}

#[test]
fn an_attempt_times_out_only_with_useful_time_left() {
    for (limit, useful) in [(SECOND, 50 * MS), (10 * SECOND, 100 * MS)] {
        let (course, now) = call(Some(limit));
        for (timeout, applies) in [(limit - useful - MS, true), (limit - useful, false)] {
            let policy = RetryPolicy { attempt_timeout: Some(timeout), ..RetryPolicy::default() };
            assert_eq!(course.attempt_timeout(&policy, now), applies.then_some(now + timeout));
        }
    }
}

#[test]
fn a_final_failure_is_healthy_only_if_it_is_a_refusal() {
    let (course, now) = call(None);
    let signals = [Verdict::refused(), Verdict::unknown(), Verdict::not_sent()]
        .map(|verdict| course.signal(&ended(verdict, now), now));
    assert_eq!(signals, [Signal::Healthy, Signal::Neutral, Signal::Neutral]);
}

#[test]
fn calls_made_inside_an_attempt_speak_for_it() {
    let (mut course, now) = call(None);
    let below = Below { writes: 1, retrying: 1, ..Below::default() };
    let ended = Ended { below, ..ended(Verdict::not_sent().transient(), now) };
    let next = course.next(&RetryPolicy::default(), &ended, now, [0.0; 2]);
    assert_eq!(next.err(), Some(Stop::ServerSaidNo));
    assert!(course.report(Stop::ServerSaidNo, below).outcome.is_unknown());
}
