//! A retry budget for one dependency.
//!
//! A [`BudgetLayer`] goes outside a retry layer, which then asks its [`Budget`] before each retry.

mod budget;
mod builder;
mod layer;

pub use budget::Budget;
pub use builder::BudgetBuilder;
pub use layer::{BudgetLayer, BudgetService, ResponseFuture};
