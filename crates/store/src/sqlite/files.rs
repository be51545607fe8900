//! Creating database files that other users cannot read, since records hold replies.

use std::{fs::OpenOptions, path::Path};

/// Creates an empty database unless the file exists. Only its owner may read it. If it lies
/// `beside` another database, so may whoever can write to that one. SQLite gives the same
/// permissions to its WAL.
pub(super) fn create_private(path: &Path, beside: Option<&Path>) {
    let name = path.to_string_lossy();
    if name == ":memory:" || name.starts_with("file:") {
        return;
    }
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    // If this fails, the file exists, or SQLite will fail too and say why.
    let Ok(_file) = options.write(true).create_new(true).open(path) else { return };
    #[cfg(unix)]
    if let Some(Ok(database)) = beside.map(Path::metadata) {
        use std::{fs::Permissions, os::unix::fs::PermissionsExt};
        let writers = database.permissions().mode() & 0o022;
        _ = _file.set_permissions(Permissions::from_mode(0o600 | writers | writers << 1));
    }
    #[cfg(not(unix))]
    let _ = beside;
}
