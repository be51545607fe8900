//! A settings file's text, and where each field stands in it.

use std::{fmt, fs::File, io::Read, ops::Range, path::Path};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::SettingsError;

const MAX_SIZE: usize = 4 << 20;

pub(super) struct Source {
    pub(super) file: String,
    pub(super) text: String,
}

impl Source {
    pub(super) fn load(path: &Path) -> Result<Self, SettingsError> {
        let mut source = Self { file: path.display().to_string(), text: String::new() };
        let mut file = File::open(path).map_err(|error| source.error_at(None, error))?;
        let read = file.by_ref().take(MAX_SIZE as u64 + 1).read_to_string(&mut source.text);
        read.map_err(|error| source.error_at(None, error))?;
        source.within_limit()
    }

    pub(super) fn within_limit(self) -> Result<Self, SettingsError> {
        if self.text.len() > MAX_SIZE {
            return Err(self.error_at(None, "the file is larger than 4 MiB"));
        }
        Ok(self)
    }

    pub(super) fn parse(&self) -> Result<Spanned<DeTable<'_>>, SettingsError> {
        DeTable::parse(&self.text).map_err(|error| self.error_at(error.span(), error.message()))
    }

    pub(super) fn table<'a>(
        &self,
        value: Spanned<DeValue<'a>>,
    ) -> Result<DeTable<'a>, SettingsError> {
        let span = value.span();
        match value.into_inner() {
            DeValue::Table(table) => Ok(table),
            other => {
                let problem = format!("invalid type: {}, expected a table", other.type_str());
                Err(self.error_at(Some(span), problem))
            }
        }
    }

    /// An error at a place in the text, with the field that stands there.
    pub(super) fn error_at(
        &self,
        span: Option<Range<usize>>,
        problem: impl fmt::Display,
    ) -> SettingsError {
        let mut error = SettingsError::new(&[], problem);
        error.file = Some(self.file.clone());
        // An empty span at the start stands for the whole file.
        let Some(Range { start, end }) = span.filter(|span| span.end > 0) else { return error };
        let before = &self.text.as_bytes()[..start];
        let line_start = before.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let keys = self.keys().into_iter().filter(|(at, _)| (line_start..end).contains(at));
        // A value follows its key, and a table's header holds it. An inline table holds others.
        let is_header = matches!(before[line_start..].trim_ascii(), b"" | b"\xef\xbb\xbf");
        error.field = keys.filter(|(at, _)| is_header || *at <= start).max().unwrap_or_default().1;
        // A key's second use is in no table, but it is the text at fault.
        if error.problem == "duplicate key" {
            error.field = self.text.get(start..end).map(Into::into).into_iter().collect();
        }
        error.line = Some(self.line(start));
        error
    }

    /// Gives `error` the line of its field, or of the nearest table around it.
    pub(super) fn locate(&self, mut error: SettingsError) -> SettingsError {
        let around = self.keys().into_iter().filter(|(_, field)| error.field.starts_with(field));
        error.line = around.max_by_key(|(_, field)| field.len()).map(|(at, _)| self.line(at));
        error.file = Some(self.file.clone());
        error
    }

    fn line(&self, at: usize) -> usize {
        1 + self.text.bytes().take(at).filter(|&byte| byte == b'\n').count()
    }

    /// Each key's offset and whole name, as far as the text can be parsed.
    fn keys(&self) -> Vec<(usize, Vec<String>)> {
        let (root, _) = DeTable::parse_recoverable(&self.text);
        let (mut keys, mut tables) = (Vec::new(), vec![(Vec::new(), root.get_ref())]);
        while let Some((name, table)) = tables.pop() {
            for (key, value) in table {
                let field = [&name[..], &[key.get_ref().to_string()]].concat();
                tables.extend(value.get_ref().as_table().map(|table| (field.clone(), table)));
                keys.push((key.span().start, field));
            }
        }
        keys
    }
}
