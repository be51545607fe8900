use std::time::Duration;

use hyper_util::{
    client::legacy::{Client, connect::Connect},
    rt::TokioExecutor,
};
use kube::{Config, client::ConfigExt};
use tower::{BoxError, ServiceBuilder, service_fn};
use tower_steady::{Classifier, Policy, Verdict};

pub fn client<C>(connector: C, config: &Config) -> Result<kube::Client, BoxError>
where
    C: Connect + Clone + Send + Sync + 'static,
{
    // The API server answers 429 before it does any work.
    let turned_away = Classifier::new(|result| {
        let busy = Verdict::not_applied().throttled().retry_after(Duration::from_millis(500));
        (result.ok()?.status == 429).then_some(busy)
    });
    // A quiet watch is silent until it ends, which kube asks for after 290 seconds.
    let policy = Policy::new("kubernetes").idle_timeout(Duration::from_secs(300));
    let api = ServiceBuilder::new()
        .layer(policy.classifier(turned_away).max_attempts(10).build()?)
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(Client::builder(TokioExecutor::new()).build(connector));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .service(service_fn(move |request| api.send(request)));
    Ok(kube::Client::new(service, &config.default_namespace))
}
