//! What the client stack adds to a call, in nanoseconds, beside its peers in the same run.
//!
//! `cargo bench --bench overhead -- TEXT` runs only the rows that hold `TEXT`.

mod clients;
mod features;
mod generic;
mod harness;
mod loopback;
mod peers;
mod table;
mod web;

use harness::{Load, Tasks};
use table::{Table, Target};

const ONE: Load = Load::new(1, Tasks::OnePerThread);
const TWO: Load = Load::new(2, Tasks::OnePerThread);

fn main() {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let mut table = Table::start(filter);
    let post = || web::whole_stack(4, 1 << 10);

    // The whole stack
    table.row("`u64`", ONE, Target::OfFastest(1.25), generic::whole_stack);
    table.row("`u64`", TWO, Target::None, generic::whole_stack);
    table.row("POST from the builder", ONE, Target::OfFastest(1.0), web::from_the_builder);
    table.row("POST from the builder", TWO, Target::OfFastest(0.75), web::from_the_builder);
    table.row("POST", ONE, Target::OfFastest(1.0), post);
    table.row("POST", TWO, Target::OfFastest(0.75), post);
    table.row("POST", Load::new(2, Tasks::OnePerCall), Target::None, post);
    table.row("reqwest-middleware", ONE, Target::OfFastest(1.0), clients::reqwest_middleware);
    table.row("tonic, unary", ONE, Target::OfFastest(1.0), clients::tonic);

    // Small and large
    for calls in [10_000, 100_000] {
        let load = Load { rounds: 11, ..Load::new(1, Tasks::InFlight(calls)) };
        table.row("POST", load, Target::None, post);
    }
    table.row("POST, 1 header, no body", ONE, Target::None, || web::whole_stack(1, 0));
    table.row("POST, 40 headers, 1 MiB", ONE, Target::None, || web::whole_stack(40, 1 << 20));
    table.row("POST, 96 KiB streamed", ONE, Target::None, || web::streamed(6));
    table.row("POST, 960 KiB streamed", ONE, Target::None, || web::streamed(60));
    table.row("POST, 1000 dependencies", ONE, Target::None, || web::dependencies(1_000));

    // Each feature
    for count in [3, 1_000, 10_000] {
        let work = format!("{count} endpoints");
        table.row(&work, ONE, Target::OfFastest(0.5), || features::endpoints(count));
    }
    table.row("After slow calls", ONE, Target::None, features::limit);
    for keys in [1, 10_000] {
        table.row(&format!("Rate limit, keys: {keys}"), ONE, Target::None, || {
            features::rate_limit(keys)
        });
    }
    table.row("A preset", ONE, Target::None, features::preset);
    table.row("Credentials", ONE, Target::None, features::credentials);
    generic::hedging(&mut table, ONE);
    generic::with_a_recorder(&mut table, ONE);
    table.row("`InboundLayer`", ONE, Target::None, web::inbound);

    let server = loopback::server();
    // What is added is small beside the noise of sockets.
    let sockets = |calls| Load { rounds: 301, ..Load::new(1, Tasks::InFlight(calls)) };
    table.row("hyper on loopback", sockets(32), Target::Throughput(0.96), || {
        loopback::hyper(server.clone())
    });
    table.row("reqwest on loopback", sockets(32), Target::OfFastest(1.0), || {
        clients::reqwest(&server)
    });

    // Failures come last, since every clock read is slower once a clock has been paused.
    generic::failures(&mut table, Tasks::InFlight(1_000));
    for calls in [1_000, 10_000] {
        generic::restart(&mut table, calls);
    }

    println!("\ntargets met: {} of {}", table.met, table.targets);
}
