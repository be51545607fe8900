//! The limits of settings files and service configs.

use std::{fs, path::Path};

use tower_steady::{Registry, settings::Settings};

use super::{MIB, capped};

/// Loads `settings` when `file` has `text` and is padded to 4 MiB, and again when it has 1 GiB.
fn takes_four_mib(file: &Path, text: &str, settings: &Path, dependencies: usize) {
    fs::write(file, text.to_owned() + &" ".repeat(4 * MIB - text.len())).unwrap();
    capped(128 * MIB, async {
        let registry = Registry::new();
        registry.load(&<Settings>::load(settings).unwrap().dependencies).unwrap();
        assert_eq!(registry.names().len(), dependencies);
    });
    fs::File::options().write(true).open(file).unwrap().set_len(1 << 30).unwrap();
    capped(16 * MIB, async {
        assert!(<Settings>::load(settings).unwrap_err().to_string().contains("larger than 4 MiB"));
    });
}

#[test]
fn a_settings_file_may_have_four_mib() {
    let tables: String =
        (0..2000).map(|n| format!("[dependency.d{n}]\ndeadline = '5s'\n")).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    takes_four_mib(file.path(), &tables, file.path(), 2000);
}

#[test]
fn so_may_the_service_config_that_it_names() {
    let folder = tempfile::tempdir().unwrap();
    let (settings, config) = (folder.path().join("app.toml"), folder.path().join("a.json"));
    fs::write(&settings, "dependency.a.service_config = 'a.json'").unwrap();
    let names: Vec<_> = (0..50_000).map(|n| format!(r#"{{"service":"s{n}"}}"#)).collect();
    let text = format!(r#"{{"methodConfig":[{{"name":[{}],"timeout":"1s"}}]}}"#, names.join(","));
    takes_four_mib(&config, &text, &settings, 1);
}
