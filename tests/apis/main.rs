//! Presets, rate-limit hints, credentials and reloads, against the signals of real APIs.
