//! Steady traffic with faults on loopback, through a client's stack, a proxy and the dedupe layer.
//!
//! `SOAK_SECONDS=1200` runs the long form. This is the binary's only test, since it counts the
//! whole process's sockets.

#![cfg(target_os = "linux")]

mod system;

use std::{env, fs, time::Duration};

use system::System;
use tokio::{
    runtime::{Builder, Handle},
    time::{Instant, sleep},
};

const ROUNDS: u32 = 6;
/// Tables and pools keep the size of their busiest moment, which may come in any round.
const HEAP_SLACK: i64 = 256 << 10;

#[derive(Clone, Copy, Debug)]
struct Open {
    tasks: usize,
    descriptors: usize,
}

impl Open {
    fn now() -> Self {
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
        Self { tasks: Handle::current().metrics().num_alive_tasks(), descriptors }
    }

    /// Waits for idle connections to close. Each sweeper and each pool keeps one task.
    async fn returns_to(self) -> Self {
        let give_up = Instant::now() + Duration::from_secs(30);
        loop {
            let open = Self::now();
            if open.descriptors <= self.descriptors && open.tasks <= self.tasks + 4 {
                return open;
            }
            assert!(Instant::now() < give_up, "{open:?} are left, and the start had {self:?}");
            sleep(Duration::from_millis(20)).await;
        }
    }
}

fn resident_memory() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap().trim().into()
}

#[test]
fn memory_tasks_and_sockets_stay_flat() {
    let seconds = env::var("SOAK_SECONDS").map_or(3, |text| text.parse().expect("whole seconds"));
    let length = Duration::from_secs(seconds) / ROUNDS;
    // One thread, so that the allocator's count for it is the whole heap, timers included.
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let (mut system, at_start) = runtime.block_on(async { (System::start(), Open::now()) });

    let mut grown_since_first = 0;
    for round in 1..=ROUNDS {
        let mut open = at_start;
        let heap = allocation_counter::measure(|| {
            runtime.block_on(async {
                system.run_for(length).await;
                system.expire_records().await;
                open = at_start.returns_to().await;
            });
        });
        grown_since_first += if round > 1 { heap.bytes_current } else { 0 };
        let (resident, totals) = (resident_memory(), system.totals());
        println!(
            "{round}: heap {grown_since_first:+} B, resident {resident}, {open:?}, {totals:?}"
        );
        assert!(grown_since_first < HEAP_SLACK, "the heap grew by {grown_since_first} bytes");
        for budget in system.budgets() {
            assert_eq!((budget.waiting, budget.in_flight), (0, 0), "a permit was not returned");
        }
    }
    for what in ["succeeded", "cancelled", "replayed"] {
        assert!(system.totals().get(what) > Some(&0), "nothing was {what}");
    }
}
