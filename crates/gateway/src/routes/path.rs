//! Paths that a dependency may read otherwise than they are written.
//!
//! Servers differ in whether they decode `%70`, merge `//`, ignore case or `;a=b`, and resolve
//! `..`. The gateway changes no path. It refuses one whose reading would decide which settings apply.

use percent_encoding::percent_decode_str;

/// A path that has settings of its own.
pub(super) struct Pattern {
    written: String,
    loose: Vec<u8>,
    /// Whether it also covers all that is below it.
    is_prefix: bool,
}

impl Pattern {
    /// `prefix` has no final slash.
    pub(super) fn prefix(prefix: &str) -> Self {
        Self { written: prefix.into(), loose: loosen(prefix), is_prefix: true }
    }

    /// A route's path covers what is below it if it ends in a slash.
    pub(super) fn route(path: &str) -> Self {
        Self { is_prefix: path.ends_with('/'), ..Self::prefix(path) }
    }

    pub(super) fn covers(&self, path: &str) -> bool {
        self.leads(self.written.as_bytes(), path.as_bytes())
    }

    fn leads(&self, start: &[u8], path: &[u8]) -> bool {
        path.strip_prefix(start).is_some_and(|below| {
            matches!(below, b"" | b"/")
                || self.is_prefix && (start.ends_with(b"/") || below.starts_with(b"/"))
        })
    }

    fn covers_all(&self) -> bool {
        self.is_prefix && self.written.len() <= 1
    }
}

/// Whether some server would put `path` under other `patterns` than it is written under.
pub(super) fn is_ambiguous<'a>(
    path: &str,
    patterns: impl Iterator<Item = &'a Pattern> + Clone,
) -> bool {
    let mut patterns = patterns.filter(|pattern| !pattern.covers_all());
    if patterns.clone().next().is_none() {
        return false;
    }
    let loose = loosen(path);
    // Patterns that differ only in case say that the dependency tells them apart.
    let all = patterns.clone();
    let is_matched =
        |pattern: &Pattern| all.clone().any(|it| it.loose == pattern.loose && it.covers(path));
    // Where `..` leads depends on which of the other steps come before it.
    loose.split(|&byte| byte == b'/').any(|segment| segment == b"..")
        || patterns.any(|pattern| pattern.leads(&pattern.loose, &loose) && !is_matched(pattern))
}

/// The path as the most lenient server reads it, with each `..` left in place.
fn loosen(path: &str) -> Vec<u8> {
    let decoded = std::borrow::Cow::from(percent_decode_str(path));
    let mut segments = decoded.split(|byte| b"/\\".contains(byte)).skip(1).peekable();
    let mut loose = Vec::with_capacity(path.len());
    while let Some(segment) = segments.next() {
        let name = segment
            .split(|&byte| byte == b';')
            .next()
            .filter(|&name| name != b".")
            .unwrap_or_default();
        if !name.is_empty() || segments.peek().is_none() {
            loose.push(b'/');
            loose.extend(name.iter().map(u8::to_ascii_lowercase));
        }
    }
    loose
}
