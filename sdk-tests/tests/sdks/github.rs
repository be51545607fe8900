use http_body_util::BodyExt;
use hyper_util::client::legacy::connect::HttpConnector;
use octocrab::{AuthState, Octocrab};
use serde_json::{Value, json};
use tower_steady::BoxError;

use crate::support::*;

fn alone(url: String) -> Octocrab {
    Octocrab::builder().base_uri(url).unwrap().build().unwrap()
}

fn steady(url: String) -> Octocrab {
    tower_steady_sdk_tests::github::client(
        HttpConnector::new(),
        url.parse().unwrap(),
        AuthState::None,
    )
    .unwrap()
}

fn read(client: fn(String) -> Octocrab) -> impl Call {
    async move |url| -> Result<(), BoxError> {
        client(url).get::<Value, _, ()>("/repos/o/r/issues", None).await?;
        Ok(())
    }
}

fn write(client: fn(String) -> Octocrab) -> impl Call {
    async move |url| -> Result<(), BoxError> {
        client(url).post::<_, Value>("/repos/o/r/issues", Some(&json!({"title": "t"}))).await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_recovers_from_all_that_it_safely_does_alone() {
    assert_eq!(lost_recoveries("{}", read(alone), read(steady)).await, [""; 0]);
    let lost = lost_recoveries("{}", write(alone), write(steady)).await;
    are_unsafe(&lost, "{}", write(alone), write(steady)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_write_is_unknown() {
    reports_each_outcome("{}", write(steady)).await;
}

#[tokio::test]
async fn a_download_is_held_through_a_long_silence() {
    let open = async |url| steady(url)._get("/archive").await.unwrap().into_data_stream();
    assert!(holds_through(110, "piece", open).await);
    assert!(!holds_through(130, "piece", open).await);
}
