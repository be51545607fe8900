//! Comparing the shop's orders with its dependencies' books. Each customer's item is unique.

use std::collections::HashSet;

use serde_json::Value;
use tower_steady::BoxError;

use super::dependencies::{Books, Effects};

pub(super) fn ensure(holds: bool, otherwise: impl Into<BoxError>) -> Result<(), BoxError> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

pub(super) fn distinct<'a>(
    what: &str,
    items: impl IntoIterator<Item = &'a String>,
) -> Result<HashSet<&'a String>, BoxError> {
    let mut seen = HashSet::new();
    let doubled: Vec<_> = items.into_iter().filter(|&item| !seen.insert(item)).collect();
    ensure(doubled.is_empty(), format!("{what} were doubled: {doubled:?}")).map(|()| seen)
}

/// Checks that each effect with no order is in the admin service's `listing`, and counts them.
pub(super) fn strays_are_listed(
    effects: &Effects,
    orders: &HashSet<&String>,
    listing: &[Value],
) -> Result<usize, BoxError> {
    let calls = listing.iter().filter_map(|operation| operation["calls"].as_array()).flatten();
    let listed: HashSet<_> = calls.filter_map(|call| call["key"].as_str()).collect();
    let strays: Vec<_> = effects.standing().filter(|(_, item)| !orders.contains(item)).collect();
    for (key, item) in &strays {
        ensure(listed.contains(&**key), format!("{item} has an effect, no order and no trace"))?;
    }
    Ok(strays.len())
}

/// Checks that each order has one charge, one hold and one mail, and that nothing else has any.
pub(super) fn books_match(books: &Books, orders: &HashSet<&String>) -> Result<(), BoxError> {
    for (what, effects) in
        [("charges", &books.charges), ("holds", &books.holds), ("mails", &books.mails)]
    {
        let made = distinct(what, effects.made.iter().map(|(_, item)| item))?.len();
        let standing: HashSet<_> = effects.standing().map(|(_, item)| item).collect();
        let wrong: Vec<_> = standing.symmetric_difference(orders).collect();
        ensure(wrong.is_empty(), format!("{what} and orders differ in {wrong:?}"))?;
        println!("{what}: {made} made, none twice; {} stand, one for each order", standing.len());
    }
    Ok(())
}
