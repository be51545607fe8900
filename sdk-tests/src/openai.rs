use async_openai::{Client, config::OpenAIConfig, middleware::HttpRequestFactory};
use tower::service_fn;
use tower_steady::{BoxError, Policy, Preset};

pub fn client(
    http: reqwest::ClientBuilder,
    config: OpenAIConfig,
) -> Result<Client<OpenAIConfig>, BoxError> {
    let stack = Policy::new("openai").preset(Preset::OpenAi).max_attempts(4).build()?;
    let openai = stack.reqwest(http)?;
    let send = service_fn(move |request: HttpRequestFactory| {
        let openai = openai.clone();
        async move { Ok::<_, BoxError>(openai.execute(request.build().await?, None).await?) }
    });
    Ok(Client::with_config(config).with_http_service(send))
}
