//! Seeded properties, each checked against a plain model, and limits tried from both sides.

mod allowance;
mod fingerprints;
mod limits;
mod replay;

use std::env;

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus as Dice};

/// One generator for each case: `usual` of them, or `PROPERTY_CASES`. A failure's output ends
/// with its seed.
fn cases(usual: u64) -> impl Iterator<Item = Dice> {
    let count = env::var("PROPERTY_CASES").map_or(usual, |text| text.parse().expect("a count"));
    (0..count).inspect(|seed| println!("seed {seed}")).map(Dice::seed_from_u64)
}
