//! The limit of the fault proxy's log.

use http::{Request, Response};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{runtime::Builder, time::timeout};
use tower::service_fn;
use tower_steady_test::Proxy;

use super::{MIB, TIME_CAP, length, streamed};

#[test]
fn the_fault_proxy_keeps_16_mib_of_a_body_and_delivers_all_of_it() {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    for size in [16 * MIB, 256 * MIB] {
        let measuring = service_fn(async |request: Request<_>| {
            Response::builder().header("got", length(request.into_body()).await).body(String::new())
        });
        let upload = async {
            let proxy = Proxy::to_service(measuring, []);
            let request = Request::put(proxy.url("/")).body(streamed(size)).unwrap();
            let client = Client::builder(TokioExecutor::new()).build_http();
            let response = timeout(TIME_CAP, client.request(request)).await.unwrap().unwrap();
            assert_eq!(response.headers()["got"], size.to_string());
            assert_eq!(proxy.seen()[0].request.body().len(), 16 * MIB);
        };
        let heap = allocation_counter::measure(|| runtime.block_on(upload));
        assert!(heap.bytes_max <= 64 * MIB as u64, "{heap:?}");
    }
}
