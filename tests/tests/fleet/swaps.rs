//! Compare-and-swap and fresh reads, on which all else rests.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use hotcell_e2e::eventually;
use hotcell_e2e::fleet::Nats;
use hotcell_fleet::{KvTable, NatsSettings, Swap};

async fn records(servers: &Nats) -> KvTable {
    let settings = NatsSettings {
        urls: servers.urls("127.0.0.1"),
        credentials: None,
        authority: None,
        identity: None,
        replicas: None,
        stream_bytes: None,
    };
    let nats = hotcell_fleet::Nats::connect(settings).await.unwrap();
    KvTable::open(&nats, "hotcell-records").await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_is_behind_hides_no_write() {
    // With five, the cluster still has a majority when the stream has none.
    let mut servers = Nats::start(5, "");
    let table = records(&servers).await;
    table.put("early", "1".into()).await.unwrap();
    table.last_revision().await.unwrap();
    let [leader, follower, behind] = servers.keepers()[..] else {
        panic!("it has no three replicas")
    };
    servers.kill(behind);
    let confirmed = table.put("late", "2".into()).await.unwrap();
    servers.kill(leader);
    servers.kill(follower);
    servers.revive_one(behind);
    let its_own = eventually("it answers without a leader", || {
        servers.request("$JS.API.STREAM.INFO.KV_hotcell-records", "")?["state"]["last_seq"].as_u64()
    });
    assert!(its_own < confirmed);
    let told = tokio::time::timeout(Duration::from_secs(4), table.last_revision()).await;
    assert!(!matches!(told, Ok(Ok(_))), "{told:?}");
}

/// Writers add to one list, each a line of its own, while the leader is killed again and again.
#[tokio::test]
async fn no_write_is_lost_among_rivals_or_with_a_server() {
    let mut servers = Nats::start(3, "");
    let table = records(&servers).await;
    let (confirmed, is_over) = (RefCell::new(Vec::new()), Cell::new(false));
    let writer = async |name: char| {
        for line in (0..).map(|count| format!("{name}{count}\n")).take_while(|_| !is_over.get()) {
            let Ok(entry) = table.get("list").await else { continue };
            let (list, revision) =
                entry.map(|it| (it.value.unwrap(), it.revision)).unwrap_or_default();
            let longer = [&list, line.as_bytes()].concat();
            if let Ok(Swap::Done(_)) = table.swap("list", Some(longer.into()), revision).await {
                confirmed.borrow_mut().push(line);
            }
        }
    };
    let killer = async {
        for round in 0..4 {
            let goal = confirmed.borrow().len() + 200;
            for waited in 0.. {
                assert!(waited < 6000, "writes have stopped in round {round}");
                tokio::time::sleep(Duration::from_millis(20)).await;
                if confirmed.borrow().len() >= goal {
                    break;
                }
            }
            servers.revive();
            if round < 3 {
                let leader = servers.leader();
                servers.kill(leader);
            }
        }
        is_over.set(true);
    };
    tokio::join!(writer('a'), writer('b'), writer('c'), killer);
    let list = table.get("list").await.unwrap().unwrap().value.unwrap();
    let list: std::collections::HashSet<_> =
        str::from_utf8(&list).unwrap().split_inclusive('\n').collect();
    let lost: Vec<_> =
        confirmed.take().into_iter().filter(|line| !list.contains(line.as_str())).collect();
    assert_eq!(lost, [""; 0]);
}
