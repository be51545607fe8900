//! One stack for each dependency.

use std::time::Duration;

use tonic::transport::Channel;
use tower_steady::{
    BoxError, Credentials, Endpoints, PerEndpoint, Policy, SteadyChannel,
    reqwest::{Client, RequestBuilder},
};

use crate::{generated::stock_client::StockClient, server::Config};

/// How long each dependency remembers a key.
pub(crate) const WINDOW: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub(crate) struct Clients {
    pub(crate) payments: Api,
    pub(crate) stock: StockClient<SteadyChannel<PerEndpoint<Channel>>>,
    pub(crate) mail: Api,
}

/// A client and its base URL.
#[derive(Clone)]
pub(crate) struct Api(Client, String);

impl Api {
    pub(crate) fn post(&self, path: &str) -> RequestBuilder {
        self.0.post(format!("{}{path}", self.1))
    }
}

fn policy(name: &str) -> Policy {
    Policy::new(name).deadline(Duration::from_secs(2)).dedupe_window(WINDOW)
}

impl Clients {
    pub(crate) fn new(config: &Config) -> Result<Self, BoxError> {
        let payments = policy("payments").build()?.reqwest(reqwest::Client::builder())?;
        let (anonymous, token_url) = (payments.clone(), format!("{}/token", config.payments));
        let token = Credentials::bearer(move || {
            let asking = anonymous.get(&token_url).send();
            async { Ok::<_, BoxError>(asking.await?.error_for_status()?.text().await?) }
        });

        let stock = policy("stock")
            .endpoints(Endpoints::new(&config.stock)?)
            .keyed("/stock.Stock/Reserve")
            .keyed("/stock.Stock/Release")
            .collect_up_to(64 << 10);
        let channels = PerEndpoint::new(|at| Ok(Channel::builder(at.address_uri()).connect_lazy()));

        let mail = policy("mail").build()?.reqwest(reqwest::Client::builder())?;
        Ok(Self {
            payments: Api(payments.credentials(token), config.payments.clone()),
            stock: StockClient::new(stock.build()?.tonic(channels)),
            mail: Api(mail, config.mail.clone()),
        })
    }
}
