//! What a backend did, beside what its callers were told.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use tower_steady::Outcome;

/// Each write has a path of its own, by which its effects are counted.
#[derive(Clone, Default)]
pub(crate) struct Effects(Arc<Mutex<HashMap<String, Write>>>);

#[derive(Default)]
struct Write {
    effects: u32,
    outcome: Option<Outcome>,
}

impl Effects {
    pub(crate) fn apply(&self, path: &str) {
        self.0.lock().unwrap().entry(path.to_owned()).or_default().effects += 1;
    }

    pub(crate) fn count(&self, path: &str) -> u32 {
        self.0.lock().unwrap().get(path).map_or(0, |write| write.effects)
    }

    pub(crate) fn report(&self, path: &str, outcome: Outcome) {
        self.0.lock().unwrap().entry(path.to_owned()).or_default().outcome = Some(outcome);
    }

    /// Fails if a write applied twice or has an untrue outcome. Counts the writes by outcome.
    #[track_caller]
    pub(crate) fn assert_truthful(&self) -> BTreeMap<&'static str, usize> {
        let (mut outcomes, mut untrue) = (BTreeMap::new(), Vec::new());
        for (path, Write { effects, outcome }) in &*self.0.lock().unwrap() {
            let name = outcome.as_ref().map_or("unreported", Outcome::as_str);
            *outcomes.entry(name).or_default() += 1;
            if !matches!(
                (outcome, effects),
                (Some(Outcome::Succeeded), 1)
                    | (Some(Outcome::NotSent | Outcome::Failed), 0)
                    | (Some(Outcome::Unknown { .. }), 0 | 1)
            ) {
                untrue.push(format!("{path}: {name}, applied {effects}"));
            }
        }
        untrue.sort();
        assert!(
            untrue.is_empty(),
            "{} untrue: {:#?}",
            untrue.len(),
            &untrue[..untrue.len().min(30)]
        );
        outcomes
    }
}
