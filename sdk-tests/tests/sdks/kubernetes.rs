use hyper_util::client::legacy::connect::HttpConnector;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, Config};
use tower_steady::BoxError;

use crate::support::*;

const MAP: &str = r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"a"}}"#;

fn alone(url: String) -> Api<ConfigMap> {
    Api::default_namespaced(Client::try_from(Config::new(url.parse().unwrap())).unwrap())
}

fn steady(url: String) -> Api<ConfigMap> {
    let config = Config::new(url.parse().unwrap());
    Api::default_namespaced(
        tower_steady_sdk_tests::kubernetes::client(HttpConnector::new(), &config).unwrap(),
    )
}

fn read(client: fn(String) -> Api<ConfigMap>) -> impl Call {
    async move |url| -> Result<(), BoxError> {
        client(url).get("a").await?;
        Ok(())
    }
}

fn write(client: fn(String) -> Api<ConfigMap>) -> impl Call {
    async move |url| -> Result<(), BoxError> {
        client(url).create(&Default::default(), &ConfigMap::default()).await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_recovers_from_all_that_it_safely_does_alone() {
    assert_eq!(lost_recoveries(MAP, read(alone), read(steady)).await, [""; 0]);
    let lost = lost_recoveries(MAP, write(alone), write(steady)).await;
    are_unsafe(&lost, MAP, write(alone), write(steady)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_write_is_unknown() {
    reports_each_outcome(MAP, write(steady)).await;
}

#[tokio::test]
async fn a_watch_is_held_through_a_long_silence() {
    let event = "{\"type\":\"ADDED\",\"object\":{\"metadata\":{\"name\":\"a\"}}}\n";
    let open = async |url| steady(url).watch(&Default::default(), "0").await.unwrap();
    assert!(holds_through(290, event, open).await);
    assert!(!holds_through(310, event, open).await);
}
