//! What is particular to JetStream: naming a message's task, and answering the broker.

use std::time::Duration;

use async_nats::{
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

/// Creates, or finds, a stream for `NAME.new` and `NAME.dead`, and a consumer of the first.
pub(crate) async fn open(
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
        ..Default::default()
    };
    let stream = broker.get_or_create_stream(stream).await?;
    let consumer = stream.get_or_create_consumer("workers", consumer).await?;
    Ok((stream, consumer))
}

/// The publisher's id also catches a message published twice, which the stream's sequence number
/// would not.
pub(crate) fn identify(message: &Message) -> Result<Task, BoxError> {
    let id = message.headers.as_ref().and_then(|headers| headers.get(NATS_MESSAGE_ID));
    let key = id.ok_or("it has no Nats-Msg-Id")?.as_str().parse()?;
    let info = message.info()?;
    Ok(Task::new(info.stream, key).payload(&message.payload).issued_at(info.published))
}

/// If this fails, the broker delivers the message again, which is safe.
pub(crate) async fn answer<T>(message: &Message, handled: &Handled<T>) -> Result<(), BoxError> {
    let kind = match handled {
        Handled::Acknowledge { .. } => AckKind::Ack,
        Handled::Redeliver { after, .. } => AckKind::Nak(Some(*after)),
        Handled::SetAside(_) => {
            // The copy must be stored before the broker is told to give up on the original.
            let dead = format!("{}.dead", message.info()?.stream);
            message.context.publish(dead, message.payload.clone()).await?.await?;
            AckKind::Term
        }
    };
    message.ack_with(kind).await
}

/// Waits until every message has been acknowledged or set aside.
pub(crate) async fn drained(consumer: &PullConsumer) -> Result<(), BoxError> {
    loop {
        let info = consumer.get_info().await?;
        if info.num_pending == 0 && info.num_ack_pending == 0 {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
