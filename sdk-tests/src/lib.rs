//! The glue that fits a stack under each SDK. `docs/sdks.md` shows these files word for word.

pub mod github;
pub mod kubernetes;
pub mod openai;
