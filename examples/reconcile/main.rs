//! A client dies in the middle of a charge. Its successor finds that in the journal, and settles it.

use std::time::Duration;

use clap::Parser;
use futures_util::FutureExt;
use tokio::time::sleep;
use tower_steady::{BoxError, IdempotencyKey, Outcome};
use tower_steady_examples::payments;
use tower_steady_examples::reconcile::client::Client;
use tower_steady_test::{Fault, Proxy};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// Cuts three charges short, and fails unless the journal and the server end in agreement.
#[derive(Parser)]
struct Args {}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    Args::parse();
    all_crashes().await
}

async fn all_crashes() -> Result<(), BoxError> {
    let brief = Duration::from_secs(1);
    tokio::try_join!(
        crash("charged, but never told", Fault::StallReply(DAY), DAY, 1),
        crash("never arrived", Fault::Stall(DAY), DAY, 1),
        crash("never arrived, and the window passed", Fault::Stall(DAY), brief, 0),
    )?;
    Ok(())
}

async fn crash(
    name: &str,
    fault: Fault,
    window: Duration,
    expected: usize,
) -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let store = format!("sqlite://{}", folder.path().join("server.db").display());
    let server = Proxy::to_service(payments::app(&store, Duration::ZERO).await?.router, [fault]);
    let (file, url) = (folder.path().join("journal.db"), server.url(""));
    let key = IdempotencyKey::derive("charge", "order-17");

    let doomed = Client::start(&file, &url, window).await?;
    tokio::select! {
        outcome = doomed.charge(&key, 1200) => return Err(format!("it lived: {outcome:?}").into()),
        () = server.wait_for(1).then(|()| sleep(Duration::from_millis(300))) => {}
    }
    drop(doomed);

    let client = Client::start(&file, &url, window).await?;
    for entry in client.journal.unresolved().await? {
        let (outcome, how) = client.reconcile(&entry).await?;
        println!("{name}: {}, by {how}", outcome.as_str());
    }

    let charges = client.amounts_charged().await?.len();
    let agreed = if charges == 0 { Outcome::Failed } else { Outcome::Succeeded };
    if charges != expected || client.journal.outcome(&key).await? != Some(agreed) {
        return Err(format!("{name}: charged {charges} times, or the journal disagrees").into());
    }
    Ok(())
}

#[tokio::test]
async fn the_journal_ends_in_agreement_with_the_server() {
    all_crashes().await.unwrap();
}
