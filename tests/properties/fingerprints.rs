//! Two documents have one fingerprint exactly when they mean the same.

use rand::{
    RngExt,
    seq::{IndexedRandom, SliceRandom},
};
use serde_json::Value;
use tower_steady::dedupe::Fingerprint;

use crate::{Dice, cases};

/// Few enough that unrelated documents are often nearly the same. Some are long enough to fold.
fn text(dice: &mut Dice) -> String {
    let piece = ["", "a", "b", "ab", "\"", "\\", "é", "😀", "\0", "1", "]"].choose(dice).unwrap();
    piece.repeat(*[1, 1, 1, 2, 600].choose(dice).unwrap())
}

fn document(dice: &mut Dice, depth: u32) -> Value {
    let size = dice.random_range(0..4);
    match dice.random_range(if depth == 0 { 0..4 } else { 2..8 }) {
        0 => Value::Null,
        1 => dice.random::<bool>().into(),
        2 => (*[0, 1, -1, 11, i64::MAX, i64::MAX - 1].choose(dice).unwrap()).into(),
        3 => text(dice).into(),
        4 | 5 => (0..size).map(|_| document(dice, depth - 1)).collect(),
        _ => (0..size).map(|_| (text(dice), document(dice, depth - 1))).collect(),
    }
}

/// Replaces one part, perhaps with its equal.
fn edit(dice: &mut Dice, value: &mut Value) {
    let mut parts: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(members) => members.values_mut().collect(),
        _ => Vec::new(),
    };
    parts.shuffle(dice);
    match parts.pop().filter(|_| dice.random_ratio(4, 5)) {
        Some(part) => edit(dice, part),
        None => *value = document(dice, 1),
    }
}

/// Writes it with any order of members, white space and escapes.
fn spell(dice: &mut Dice, value: &Value) -> String {
    let bare = match value {
        Value::String(text) if dice.random() => {
            let units: String = text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
            format!("\"{units}\"")
        }
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| spell(dice, item)).collect();
            format!("[{}]", items.join(","))
        }
        Value::Object(members) => {
            let member = |(name, value): (&String, _)| {
                format!("{}:{}", spell(dice, &name.as_str().into()), spell(dice, value))
            };
            let mut members: Vec<_> = members.iter().map(member).collect();
            members.shuffle(dice);
            format!("{{{}}}", members.join(","))
        }
        other => other.to_string(),
    };
    let mut space = || *["", "", " ", "\r\n", "\t"].choose(dice).unwrap();
    format!("{}{bare}{}", space(), space())
}

#[test]
fn json_has_one_fingerprint_for_each_meaning() {
    for mut dice in cases(600) {
        let one = document(&mut dice, 3);
        let mut other = one.clone();
        if dice.random() {
            edit(&mut dice, &mut other);
        }
        let texts = [&one, &other].map(|value| spell(&mut dice, value));
        let [first, second] =
            texts.each_ref().map(|text| Fingerprint::builder().json(text).finish());
        assert_eq!(first == second, one == other, "{texts:?}");
    }
}

#[test]
fn where_one_part_ends_and_the_next_begins_matters() {
    for mut dice in cases(600) {
        let bytes = vec![*b"=*\0".choose(&mut dice).unwrap(); dice.random_range(0..2100)];
        let first = dice.random_range(0..=bytes.len());
        let second = (first + dice.random_range(0..4)).min(bytes.len());
        let cut = |at| Fingerprint::builder().bytes(&bytes[..at]).bytes(&bytes[at..]).finish();
        assert_eq!(cut(first) == cut(second), first == second);
    }
}
