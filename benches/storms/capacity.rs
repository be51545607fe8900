//! Standing queues and bad replicas, where calls can be saved and not only spared retries.

use std::time::Duration;

use rand::RngExt;

use super::{
    Bound::{Failed, Load},
    Scenario,
    server::{
        Answer::{Hang, NoConnection, Refused, Unavailable},
        Reply, Server,
    },
};

/// The first endpoint's connections time out after 3 s.
fn drops_syns(server: &mut Server) -> Reply {
    if server.endpoint == 0 { Reply { answer: NoConnection, after: 3.0 } } else { Reply::OK }
}

/// Queues and replicas. Those marked † have no attempt timeout.
pub fn capacity_scenarios() -> Vec<Scenario> {
    let new = Scenario::new;
    let one_in_three = |name, server| new(name, &[Failed(0.01)], server).three_endpoints();
    vec![
        new("1.5 s pauses", &[Failed(0.1)], |s| {
            Reply::OK.slow(0.01 + (1.5 - s.since_restart()).max(0.0))
        })
        .forcing(0.0),
        new("1.5 s hangs", &[Failed(0.5), Load(1.10)], |s| {
            Reply::unless(s.since_restart() < 1.5, Hang)
        })
        .forcing(0.0),
        Scenario::slowdown(),
        new("Queue, 1.2× overloaded †", &[Failed(20.0)], |s| s.queue_at(1_000.0 / 1.2))
            .traffic(1_000.0, 1, 120.0)
            .without_attempt_timeout()
            .forcing(13.0),
        Scenario::sustained_overload(),
        new("An 8 s pause †", &[Failed(3.5)], |s| Reply::OK.slow(0.01 + (8.0 - s.now).max(0.0)))
            .traffic(1_000.0, 1, 120.0)
            .without_attempt_timeout()
            .forcing(2.5),
        new("Replies turn to 4 s †", &[Failed(0.0)], |_| Reply::OK.slow(4.0))
            .without_attempt_timeout()
            .forcing(0.0),
        new("Replies turn to 1.5 s", &[Failed(0.0), Load(1.01)], |_| Reply::OK.slow(1.5))
            .forcing(0.0),
        new("30% never answered †", &[Failed(30.5)], |s| Reply::unless(s.chance(0.3), Hang))
            .without_attempt_timeout()
            .forcing(30.0),
        new("A fifth never answered", &[Failed(5.0), Load(1.21)], |s| {
            Reply::unless(s.chance(0.2), Hang)
        }),
        new("Half of connections refused", &[Failed(13.0)], |s| {
            Reply::unless(s.chance(0.5), Refused)
        }),
        one_in_three("One endpoint of three refuses", |s| Reply::unless(s.endpoint == 0, Refused)),
        one_in_three("One endpoint of three answers 503", |s| {
            Reply::unless(s.endpoint == 0, Unavailable)
        }),
        one_in_three("One endpoint of three hangs", |s| Reply::unless(s.endpoint == 0, Hang)),
        one_in_three("One endpoint of three drops SYNs", drops_syns),
        new("Rolling restart of three endpoints", &[Failed(0.0)], |s| {
            Reply::unless((s.now / 5.0) as u16 % 3 == s.endpoint && s.now % 5.0 < 4.0, Refused)
        })
        .three_endpoints(),
    ]
}

/// The same troubles at other rates, deadlines, fleet sizes and mixes of latency.
pub fn varied_scenarios() -> Vec<Scenario> {
    let new = Scenario::new;
    let queue = |name, bounds, server| Scenario {
        name,
        bounds,
        server,
        forced: None,
        ..Scenario::sustained_overload()
    };
    vec![
        Scenario {
            name: "Queue, 2× overloaded, 50 clients †",
            clients: 50,
            bounds: &[Failed(60.0)],
            ..Scenario::sustained_overload()
        },
        Scenario {
            name: "Queue, 2× overloaded, 500 clients †",
            bounds: &[Failed(64.9)],
            ..Scenario::sustained_overload().fleet()
        },
        Scenario {
            name: "Queue, 2× overloaded, attempt timeout",
            attempt_timeout: Some(Duration::from_secs(1)),
            ..Scenario::sustained_overload()
        },
        new("Queue, 2× overloaded, 20 calls/s †", &[Failed(56.0)], |s| s.queue_at(10.0))
            .traffic(20.0, 1, 600.0)
            .without_attempt_timeout()
            .forcing(50.0),
        Scenario {
            deadline: Duration::from_millis(500),
            ..queue("Queue, 2× overloaded, 0.5 s deadline †", &[Failed(56.0)], |s| {
                s.queue_at(500.0)
            })
        },
        Scenario {
            deadline: Duration::from_secs(30),
            ..queue("Queue, 2× overloaded, 30 s deadline †", &[Failed(56.0)], |s| {
                s.queue_at(50.0)
            })
            .traffic(100.0, 1, 720.0)
        },
        queue("Queue, 5× overloaded †", &[Failed(85.0)], |s| s.queue_at(200.0)),
        queue("Queue, 2× overloaded, replies of up to 1 s †", &[Failed(58.0)], |s| {
            let reply = s.queue_at(500.0);
            reply.slow(reply.after + s.rng.random_range(0.0..1.0))
        }),
        queue("Queue, 1.2× overloaded, 10 ms away †", &[Failed(20.0)], |s| {
            let reply = s.queue_at(1_000.0 / 1.2);
            reply.slow(reply.after + 0.01)
        }),
        Scenario {
            name: "Slowdown, 10 ms away",
            server: |s| {
                let reply = s.queue(10.0);
                reply.slow(reply.after + 0.01)
            },
            ..Scenario::slowdown()
        },
        queue("Queue, 2× overloaded, a tenth bypass it †", &[Failed(52.0)], |s| {
            if s.chance(0.1) { Reply::OK } else { s.queue_at(450.0) }
        }),
        queue("Three queues, 2× overloaded †", &[Failed(58.0)], |s| s.queue_at(500.0 / 3.0))
            .three_endpoints()
            .forcing(48.0),
        new("One endpoint of three hangs †", &[Failed(0.1)], |s| {
            Reply::unless(s.endpoint == 0, Hang)
        })
        .three_endpoints()
        .without_attempt_timeout(),
        new("One endpoint of three hangs, 500 clients", &[Failed(0.1)], |s| {
            Reply::unless(s.endpoint == 0, Hang)
        })
        .three_endpoints()
        .fleet(),
        new("One endpoint of three answers 503, 500 clients", &[Failed(0.1)], |s| {
            Reply::unless(s.endpoint == 0, Unavailable)
        })
        .three_endpoints()
        .fleet(),
        new("One endpoint of three fails half", &[Failed(0.1)], |s| {
            Reply::unless(s.endpoint == 0 && s.chance(0.5), Unavailable)
        })
        .three_endpoints(),
        new("Healthy, half are 4.5 s long polls †", &[Failed(0.0)], |s| {
            Reply::OK.slow(if s.chance(0.5) { 4.5 } else { s.latency() })
        })
        .without_attempt_timeout()
        .forcing(0.0),
        new("Healthy, 10,000 at once from idle", &[Failed(0.0)], |s| s.queue_at(2_500.0))
            .traffic(0.0, 10_000, 1.0)
            .forcing(0.0),
    ]
}
