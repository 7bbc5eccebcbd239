use std::cell::RefCell;

use dryserve_calibrate::DeviceTimer;

use crate::FakeStream;

#[test]
fn intervals_are_reported_in_order_and_only_a_flush_waits() {
    let queue = FakeStream::default();
    let reports = RefCell::new(Vec::new());
    let mut timer = DeviceTimer::new(&queue, |time, name| {
        reports.borrow_mut().push((name, time.as_micros()))
    });
    timer.wrap("prefill", || queue.push(30.0)).unwrap();
    queue.push(1000.0);
    timer.wrap("decode", || queue.push(5.0)).unwrap();
    assert_eq!((timer.pending(), reports.borrow().len()), (2, 0));

    // The second interval has begun but not ended.
    queue.now_us.set(1032.0);
    timer.wrap("idle", || ()).unwrap();
    assert_eq!(*reports.borrow(), [("prefill", 30)]);
    timer.wrap("last", || queue.push(8.0)).unwrap();
    queue.now_us.set(1035.0);
    timer.drain().unwrap();
    assert_eq!((timer.pending(), queue.waits.get()), (1, 0));

    timer.flush().unwrap();
    assert_eq!(
        *reports.borrow(),
        [("prefill", 30), ("decode", 5), ("idle", 0), ("last", 8)]
    );
    assert_eq!((timer.pending(), queue.waits.get()), (0, 1));
}

#[test]
fn work_that_fails_is_still_timed() {
    let queue = FakeStream::default();
    let mut reports = Vec::new();
    let mut timer = DeviceTimer::new(&queue, |time, ()| reports.push(time.as_micros()));
    let outcome = timer.wrap((), || {
        queue.push(4.0);
        Err::<(), _>("out of memory")
    });
    assert_eq!(outcome.unwrap(), Err("out of memory"));
    timer.flush().unwrap();
    assert_eq!(reports, [4]);
}
