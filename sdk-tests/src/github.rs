use http::{Uri, header::USER_AGENT};
use hyper_util::{
    client::legacy::{Client, connect::Connect},
    rt::TokioExecutor,
};
use octocrab::service::middleware::{base_uri::BaseUriLayer, extra_headers::ExtraHeadersLayer};
use octocrab::{AuthState, Octocrab, OctocrabBuilder};
use tower::{Layer, service_fn};
use tower_steady::{BoxError, Policy, Preset};

pub fn client<C>(connector: C, api: Uri, auth: AuthState) -> Result<Octocrab, BoxError>
where
    C: Connect + Clone + Send + Sync + 'static,
{
    let stack = Policy::new("github").preset(Preset::GitHub).max_attempts(4).build()?;
    let github = stack.layer(Client::builder(TokioExecutor::new()).build(connector));
    Ok(OctocrabBuilder::new_empty()
        .with_service(service_fn(move |request| github.send(request)))
        .with_layer(&BaseUriLayer::new(api))
        .with_layer(&ExtraHeadersLayer::new(vec![(USER_AGENT, "my-app".parse()?)].into()))
        .with_auth(auth)
        .build()?)
}
