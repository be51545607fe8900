//! Operations that version 0.2 left half done, and the stored form of today's logs.

use sqlx::{AssertSqlSafe, Executor};
use tower_steady::{CallOptions, server::Resolution};

use crate::{
    bank::*,
    databases::{Database, Sqlite},
    storage::side_file,
};

/// A log of one charge of 5, under "the logged key", with this token.
const FIRST_FORMAT: &str = include_str!("fixtures/sqlite-3.sql");
const TOKEN: i64 = -5013571491971523931;

async fn database_with(log: &str) -> Sqlite {
    let database = Sqlite::new().await;
    side_file(&database).await.execute(AssertSqlSafe(log)).await.unwrap();
    database
}

#[tokio::test]
async fn a_call_that_is_named_in_the_same_deploy_keeps_its_key_through_another_failure() {
    let (database, bank) = (database_with(FIRST_FORMAT).await, Bank::new());
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        run.bank.post_with("/charges", "5", CallOptions::new().step("charge")).await.unwrap();
        run.fail_once().await
    });
    assert_eq!([shop.order().await, shop.order().await], ["503 unknown", "201"]);
    assert_eq!((bank.keys(), shop.unresolved().await.len()), (vec!["the logged key".into()], 0));
}

/// Version 0.2 kept no refusals, so the charge in its log may have been a fallback.
#[tokio::test]
async fn a_call_that_the_old_log_lacks_is_not_sent_before_the_one_that_it_has() {
    let (database, bank) = (database_with(FIRST_FORMAT).await, Bank::new());
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        _ = run.bank.post_with("/charges", "card a", CallOptions::new().step("first card")).await;
        run.answer(201).await
    });
    assert_eq!((&*shop.order().await, bank.applied().len()), ("500 unknown", 0));
    let [listed] = &shop.unresolved().await[..] else { panic!("one is listed") };
    assert!(shop.layer.resolve(&listed.id, Resolution::Refused("refunded".into())).await.unwrap());
    assert_eq!((&*shop.order().await, shop.unresolved().await.len()), ("410", 0));
}

/// Version 0.2 could send the second under the first's key.
#[tokio::test]
async fn a_call_that_the_old_log_cannot_tell_from_another_is_not_sent() {
    let (database, bank) = (database_with(FIRST_FORMAT).await, Bank::new());
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        for account in ["a", "b"] {
            let mut request = request("/charges", "5");
            request.headers_mut().insert("account", account.parse().unwrap());
            _ = run.bank.client.send(request).await;
        }
        run.answer(201).await
    });
    for _ in 0..2 {
        assert_eq!(shop.order().await, "500 unknown");
    }
    assert_eq!(
        (bank.applied(), shop.unresolved().await.len()),
        (vec!["/charges 5 for a".into()], 1)
    );
}

#[tokio::test]
async fn an_old_log_that_its_record_settled_is_not_listed() {
    let database = Sqlite::new().await;
    let shop =
        Shop::new(database.instance().await, &Bank::new(), async |run| run.answer(201).await);
    shop.order().await;
    side_file(&database).await.execute(FIRST_FORMAT).await.unwrap();
    for (token, listed) in [(0, 1), (TOKEN + 1, 0)] {
        database.execute(&format!("UPDATE steady_records SET token = {token}")).await;
        assert_eq!(shop.unresolved().await.len(), listed);
    }
}

/// The fixture pins the layout of a head and a page, and the hashes that a request is known by.
#[tokio::test]
async fn a_log_of_the_second_format_still_opens() {
    let (tables, _) = FIRST_FORMAT.split_once("INSERT INTO steady_records").unwrap();
    let database =
        database_with(&[tables, include_str!("fixtures/sqlite-log-2.sql")].concat()).await;
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        let price: u32 = run.operation.remember("price", async { Ok(6) }).await.unwrap();
        let mut declined = request("/charges", "card a");
        declined.headers_mut().insert("account", "a".parse().unwrap());
        assert_eq!(run.bank.client.send(declined).await.unwrap().status(), 402);
        let batch = async {
            for line in (0..8).rev() {
                let (name, body) = (format!("line {line}"), format!(r#"{{"amount":{price}}}"#));
                run.bank
                    .post_with("/transfers?to=ada", &body, CallOptions::new().step(name))
                    .await
                    .unwrap();
            }
            Ok(())
        };
        run.operation.remember("batch", batch).await.unwrap();
        run.answer(201).await
    });
    let listed = shop.unresolved().await.remove(0).calls;
    assert_eq!(shop.order().await, "201");
    let keys: Vec<_> = listed.iter().map(|call| call.key.as_ref().unwrap().as_str()).collect();
    assert_eq!((keys.len(), shop.unresolved().await.len()), (8, 0));
    assert_eq!(bank.keys(), keys);
}
