//! Every Rust snippet in the README and the manual is a doctest.

macro_rules! pages {
    ($($name:ident $path:literal)*) => { $(#[doc = include_str!($path)] mod $name {})* };
}

pages! {
    readme "../../README.md"
    crates "../../crates/README.md"
    billing "../../docs/billing.md"
    budgets "../../docs/budgets.md"
    calls "../../docs/calls.md"
    checkout "../../docs/checkout.md"
    clients "../../docs/clients.md"
    deadlines "../../docs/deadlines.md"
    endpoints "../../docs/endpoints.md"
    gateway "../../docs/gateway.md"
    outbox "../../docs/outbox.md"
    outcomes "../../docs/outcomes.md"
    migrating "../../docs/migrating.md"
    queues "../../docs/queues.md"
    rate_limits "../../docs/rate-limits.md"
    resolving "../../docs/resolving.md"
    retries "../../docs/retries.md"
    servers "../../docs/servers.md"
    settings "../../docs/settings.md"
    stores "../../docs/stores.md"
    testing "../../docs/testing.md"
    webhooks "../../docs/webhooks.md"
}
