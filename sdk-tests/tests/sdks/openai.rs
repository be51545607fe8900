use async_openai::config::OpenAIConfig;
use serde_json::{Value, json};
use tower_steady::BoxError;

use crate::support::*;

type Client = async_openai::Client<OpenAIConfig>;

/// Sets every field that would otherwise come from the environment.
fn config(url: String) -> OpenAIConfig {
    OpenAIConfig::new()
        .with_api_base(url + "/v1")
        .with_api_key("test")
        .with_org_id("")
        .with_project_id("")
}

fn alone(url: String) -> Client {
    Client::build(reqwest::Client::builder().no_proxy().build().unwrap(), config(url))
}

fn steady(url: String) -> Client {
    tower_steady_sdk_tests::openai::client(reqwest::Client::builder().no_proxy(), config(url))
        .unwrap()
}

fn read(client: fn(String) -> Client) -> impl Call {
    async move |url| -> Result<(), BoxError> {
        let _: Value = client(url).chat().list_byot().await?;
        Ok(())
    }
}

fn complete(client: fn(String) -> Client) -> impl Call {
    async move |url| -> Result<(), BoxError> {
        let _: Value = client(url).chat().create_byot(json!({"model": "m"})).await?;
        Ok(())
    }
}

fn start_batch(client: fn(String) -> Client) -> impl Call {
    async move |url| -> Result<(), BoxError> {
        let _: Value = client(url).batches().create_byot(json!({"input_file_id": "f"})).await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_recovers_from_all_that_it_safely_does_alone() {
    assert_eq!(lost_recoveries("{}", read(alone), read(steady)).await, [""; 0]);
    assert_eq!(lost_recoveries("{}", complete(alone), complete(steady)).await, [""; 0]);
    let lost = lost_recoveries("{}", start_batch(alone), start_batch(steady)).await;
    are_unsafe(&lost, "{}", start_batch(alone), start_batch(steady)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_write_is_unknown() {
    reports_each_outcome("{}", complete(steady)).await;
    reports_each_outcome("{}", start_batch(steady)).await;
}

#[tokio::test]
async fn a_completion_is_held_through_a_long_silence() {
    let open = async |url| {
        steady(url).chat().create_stream_byot::<_, Value>(json!({"stream": true})).await.unwrap()
    };
    assert!(holds_through(590, "data: {}\n\n", open).await);
    assert!(!holds_through(610, "data: {}\n\n", open).await);
}
