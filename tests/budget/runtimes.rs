//! A call's timer belongs to its own runtime, and leaves nothing behind there.

use std::{convert::Infallible, future::pending, sync::Arc, thread, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    runtime::{Builder, Runtime},
    sync::oneshot,
    task::yield_now,
    time::{Instant, timeout},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::DeadlineLayer;

use crate::support::ms;

fn quick_call(limit: Duration) -> BoxFuture<'static, ()> {
    let quick = service_fn(|()| async {
        yield_now().await;
        Ok::<_, Infallible>(())
    });
    DeadlineLayer::new(limit).layer(quick).oneshot(()).map(Result::unwrap).boxed()
}

fn multi_thread() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

#[test]
fn a_deadline_does_not_wait_on_a_runtime_that_the_thread_used_before() {
    // Nothing drives the first runtime's timers once its `block_on` has returned.
    let idle = Builder::new_current_thread().enable_time().build().unwrap();
    idle.handle().block_on(quick_call(ms(20)));

    let hangs = service_fn(|()| pending::<Result<(), Infallible>>());
    let call =
        async { timeout(ms(5_000), DeadlineLayer::new(ms(50)).layer(hangs).oneshot(())).await };
    let start = Instant::now();
    assert!(multi_thread().block_on(call).unwrap().unwrap_err().is_timeout());
    assert!(start.elapsed() < ms(5_000));
}

#[tokio::test(start_paused = true)]
async fn a_finished_call_does_not_move_a_paused_clock() {
    let start = Instant::now();
    quick_call(ms(30_000)).await;
    let (done, wait) = oneshot::channel();
    thread::spawn(|| {
        thread::sleep(ms(20));
        done.send(())
    });
    wait.await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[test]
fn a_dropped_runtime_is_freed() {
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        // The runtime's hooks are freed with its descriptors.
        let alive = Arc::new(());
        let held = alive.clone();
        let runtime = builder.enable_all().on_thread_park(move || _ = &held).build().unwrap();
        runtime.block_on(quick_call(ms(30_000)));
        runtime.block_on(runtime.spawn(quick_call(ms(30_000)))).unwrap();
        drop((builder, runtime));
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}
