//! Tests both ends of the link over connections that break, and the host's end against garbage.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use hotcell_protocol::{Channel, LinkError, Reply, Request, guest, host};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, duplex, empty, sink, split};
use tokio::task::{LocalSet, spawn_local, yield_now};

fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    LocalSet::new().block_on(&runtime, test)
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

/// Reconnects the two ends each time a connection breaks. Each connection breaks after its budget
/// of bytes to the host or to the guest, except for the last, which has no limit.
fn connect(
    host: &host::Link,
    budgets: Vec<(u64, u64)>,
    mut handle: impl FnMut(Request, guest::Responder) + 'static,
) {
    let (host, guest) = (host.clone(), guest::Link::default());
    spawn_local(async move {
        for (to_host, to_guest) in budgets.into_iter().chain([(u64::MAX, u64::MAX)]) {
            let (near, far) = duplex(4096);
            let ((near_in, near_out), (far_in, far_out)) = (split(near), split(far));
            let error = tokio::select! {
                error = host.serve(near_in.take(to_host), near_out) => error,
                result = guest.serve(far_in.take(to_guest), far_out, &mut handle) => {
                    result.expect_err("a connection ends only by breaking")
                }
            };
            if error != LinkError::Disconnected {
                host.close(error);
            }
        }
    });
}

fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0x1_1111);
    ProptestConfig { cases: 48, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn broken_connections_lose_and_repeat_nothing(
        budgets in vec((prop_oneof![0..200u64, 0..400_000u64], 0..60u64), 0..12),
        lengths in vec(prop_oneof![0..10usize, 0..700_000usize], 1..4),
    ) {
        run(async {
            let host = host::Link::default();
            let handled = Rc::new(Cell::new(0));
            let (count, sizes) = (handled.clone(), lengths.clone());
            connect(&host, budgets, move |_, responder| {
                let bytes = pattern(sizes[count.replace(count.get() + 1)]);
                spawn_local(async move {
                    responder.stream(Channel::Main).write(&bytes).await.unwrap();
                    responder.reply(Reply::Done);
                });
            });
            host.connected().await.unwrap();
            let calls: Vec<_> = lengths.iter().map(|_| host.call(Request::Ping)).collect();
            for (call, length) in calls.into_iter().zip(&lengths) {
                let mut received = Vec::new();
                while let Some(bytes) = call.read(Channel::Main).await.unwrap() {
                    received.extend(bytes);
                }
                assert!(received == pattern(*length));
                assert_eq!(call.reply().await, Ok(Reply::Done));
            }
            assert_eq!(handled.get(), lengths.len());
        });
    }

    #[test]
    fn no_frames_from_a_guest_make_the_host_panic_or_wait(
        frames in vec(vec(prop_oneof![0..3u8, any::<u8>()], 0..12), 0..6),
    ) {
        let mut wire = WELCOME.to_vec();
        for frame in frames {
            wire.extend((frame.len() as u32).to_le_bytes());
            wire.extend(frame);
        }
        let error = serve_after_one_call(&wire);
        prop_assert!(matches!(error, LinkError::Violation(_) | LinkError::Disconnected));
    }
}

const WELCOME: [u8; 7] = [3, 0, 0, 0, 1, 0, 0];

fn serve_after_one_call(wire: &[u8]) -> LinkError {
    run(async {
        let host = host::Link::default();
        host.serve(WELCOME.chain(empty()), sink()).await;
        let _call = host.call(Request::Ping);
        host.serve(wire, sink()).await
    })
}

#[test]
fn each_protocol_violation_is_named() {
    let framed = |body: &[u8]| [&WELCOME, &(body.len() as u32).to_le_bytes()[..], body].concat();
    let past_the_window = [&[1, 1, 0, 0, 0x80, 0x80, 0x20][..], &vec![0; 1 << 19], &[0]].concat();
    for (wire, complaint) in [
        ([&WELCOME[..], &[0xff; 4]].concat(), "past the limit"),
        (framed(&[9, 9, 9]), "malformed"),
        (framed(&[0, 2, 0]), "never sent"),
        (framed(&[1, 1, 0, 5, 1, b'x', 0]), "gap"),
        (framed(&past_the_window), "window"),
        (vec![3, 0, 0, 0, 2, 0, 0], "version 2"),
    ] {
        let error = serve_after_one_call(&wire).to_string();
        assert!(error.contains(complaint), "{error:?} should say {complaint:?}");
    }
}

#[test]
fn a_reader_that_pauses_pauses_the_writer() {
    run(async {
        let host = host::Link::default();
        let written = Rc::new(Cell::new(0));
        let progress = written.clone();
        connect(&host, Vec::new(), move |_, responder| {
            let progress = progress.clone();
            spawn_local(async move {
                let stream = responder.stream(Channel::Main);
                while stream.write(&[0; 1024]).await.is_ok() {
                    progress.set(progress.get() + 1024);
                }
            });
        });
        host.connected().await.unwrap();
        let _unread = host.call(Request::Ping);
        for _ in 0..10_000 {
            yield_now().await;
        }
        assert_eq!(written.get(), 256 << 10);
    });
}

#[test]
fn deferred_frames_are_sent_with_the_next_urgent_one() {
    run(async {
        let (host, held) = (host::Link::default(), Rc::new(RefCell::new(Vec::new())));
        let responders = held.clone();
        connect(&host, Vec::new(), move |_, responder| responders.borrow_mut().push(responder));
        let run_until_idle = || async {
            for _ in 0..100 {
                yield_now().await;
            }
        };
        let responder = |index: usize| held.borrow()[index].clone();
        host.connected().await.unwrap();
        host.defer_releases();
        let [quiet, corked, long] = [(); 3].map(|()| host.call(Request::Ping));
        run_until_idle().await;

        responder(0).reply_lazily(Reply::Done);
        run_until_idle().await;
        let cork = responder(1).cork();
        responder(1).reply(Reply::Done);
        run_until_idle().await;
        assert_eq!([quiet.try_reply(), corked.try_reply()], [None, None]);
        drop(cork);
        run_until_idle().await;
        assert_eq!([quiet.try_reply(), corked.try_reply()], [Some(Reply::Done), Some(Reply::Done)]);

        let (_cork, stream) = (responder(2).cork(), responder(2).stream(Channel::Main));
        stream.write(&pattern(40_000)).await.unwrap();
        assert!(long.read(Channel::Main).await.unwrap().is_some());

        let released =
            [0, 2].map(responder).map(|it| spawn_local(async move { it.released().await }));
        drop((quiet, long));
        run_until_idle().await;
        assert_eq!(released.each_ref().map(|it| it.is_finished()), [false, true]);
        let _next = host.call(Request::Ping);
        run_until_idle().await;
        assert!(released[0].is_finished());
    });
}
