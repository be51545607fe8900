//! What is particular to JetStream: naming a message's task, and answering the broker.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_nats::{
    HeaderMap,
    header::NATS_MESSAGE_ID,
    jetstream::{
        self, AckKind, Message,
        consumer::{PullConsumer, pull},
        stream,
    },
};
use tower_steady::{
    BoxError,
    once::{Handled, Task},
};

/// A dead letter keeps its message's id and first time of publication in these headers. To redrive
/// it, publish it to `NAME.new` with all its headers. It has no `Nats-Msg-Id`, since the stream
/// would drop that as a duplicate of the original.
const ORIGINAL_ID: &str = "Original-Msg-Id";
const FIRST_PUBLISHED: &str = "First-Published-Ms";

/// A message that is delivered more often than this is set aside unrun.
const MAX_DELIVERIES: i64 = 20;

/// Creates, or finds, a stream for `NAME.new` and `NAME.dead`, and a consumer of the first.
pub async fn open(
    broker: &jetstream::Context,
    name: &str,
    ack_wait: Duration,
) -> Result<(stream::Stream, PullConsumer), BoxError> {
    let stream = stream::Config {
        name: name.into(),
        subjects: vec![format!("{name}.*")],
        // JetStream drops a republished id for a while. Here it is brief, so that some get past.
        duplicate_window: Duration::from_millis(100),
        ..Default::default()
    };
    let consumer = pull::Config {
        durable_name: Some("workers".into()),
        filter_subject: format!("{name}.new"),
        ack_wait,
        // The broker's own limit makes no dead letter, so it only backs up ours.
        max_deliver: 2 * MAX_DELIVERIES,
        ..Default::default()
    };
    let stream = broker.get_or_create_stream(stream).await?;
    let consumer = stream.get_or_create_consumer("workers", consumer).await?;
    Ok((stream, consumer))
}

/// The publisher's id also catches a message published twice, which the stream's sequence number
/// would not.
pub fn identify(message: &Message) -> Result<Task, BoxError> {
    let info = message.info()?;
    if info.delivered > MAX_DELIVERIES {
        return Err(format!("it was delivered more than {MAX_DELIVERIES} times").into());
    }
    let key = id(message).ok_or("it has no Nats-Msg-Id")?.parse()?;
    Ok(Task::new(info.stream, key).payload(&message.payload).issued_at(first_published(message)?))
}

fn id(message: &Message) -> Option<&str> {
    let headers = message.headers.as_ref()?;
    Some(headers.get(ORIGINAL_ID).or(headers.get(NATS_MESSAGE_ID))?.as_str())
}

/// The broker's time starts again with each publish, so an old message would pass for a new one.
fn first_published(message: &Message) -> Result<SystemTime, BoxError> {
    let millis = match message.headers.as_ref().and_then(|headers| headers.get(FIRST_PUBLISHED)) {
        Some(millis) => millis.as_str().parse()?,
        None => unix_millis(message.info()?.published.into())?,
    };
    Ok(UNIX_EPOCH + Duration::from_millis(millis))
}

fn unix_millis(time: SystemTime) -> Result<u64, BoxError> {
    Ok(time.duration_since(UNIX_EPOCH)?.as_millis().try_into()?)
}

/// The message's own headers, without those that instruct the broker.
fn dead_letter_headers(message: &Message) -> Result<HeaderMap, BoxError> {
    let mut headers = HeaderMap::new();
    let own = message.headers.iter().flat_map(HeaderMap::iter);
    for (name, values) in own.filter(|(name, _)| !name.to_string().starts_with("Nats-")) {
        values.iter().for_each(|value| headers.append(name.clone(), value.clone()));
    }
    if let Some(id) = id(message) {
        headers.insert(ORIGINAL_ID, id);
    }
    if headers.get(FIRST_PUBLISHED).is_none() {
        headers.insert(FIRST_PUBLISHED, unix_millis(first_published(message)?)?.to_string());
    }
    Ok(headers)
}

/// If this fails, the broker delivers the message again, which is safe.
pub async fn answer<T>(message: &Message, handled: &Handled<T>) -> Result<(), BoxError> {
    let kind = match handled {
        Handled::Acknowledge { .. } => AckKind::Ack,
        Handled::Redeliver { after, .. } => AckKind::Nak(Some(*after)),
        Handled::SetAside(_) => {
            // The copy must be stored before the broker is told to give up on the original.
            let dead = format!("{}.dead", message.info()?.stream);
            let (headers, payload) = (dead_letter_headers(message)?, message.payload.clone());
            message.context.publish_with_headers(dead, headers, payload).await?.await?;
            AckKind::Term
        }
    };
    message.ack_with(kind).await
}

/// Waits until every message has been acknowledged or set aside.
pub async fn drained(consumer: &PullConsumer) -> Result<(), BoxError> {
    loop {
        let info = consumer.get_info().await?;
        if info.num_pending == 0 && info.num_ack_pending == 0 {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
