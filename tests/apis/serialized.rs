//! The serialized form of keys and reports, which users store.

use tower_steady::{IdempotencyKey, Outcome, Report, Stop};

#[test]
fn keys_and_reports_keep_their_serialized_form() {
    let unknown = Report::new(
        Outcome::Unknown { key: "order-17".parse().ok() },
        2,
        Some(Stop::UnsafeToRepeat),
    );
    for (report, json) in [
        (Report::PLAIN_SUCCESS, r#"{"outcome":"succeeded","attempts":1,"stop":null}"#),
        (
            unknown,
            r#"{"outcome":{"unknown":{"key":"order-17"}},"attempts":2,"stop":"unsafe-to-repeat"}"#,
        ),
    ] {
        assert_eq!(serde_json::to_string(&report).unwrap(), json);
        assert_eq!(serde_json::from_str::<Report>(json).unwrap(), report);
    }
    for stop in Stop::ALL {
        assert_eq!(serde_json::to_value(stop).unwrap(), stop.as_str());
    }
    let error = serde_json::from_str::<IdempotencyKey>("\"\"").unwrap_err();
    assert!(error.to_string().contains("1 to 255 bytes"), "{error}");
}
