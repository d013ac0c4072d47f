//! The session store, and its compatibility with actix-session's Redis store.

use std::{cell::Cell, sync::Arc};

use actix_redis_sentinel::{
    Client, Health,
    redis::Cmd,
    session::Store,
    testing::{Lab, Proxy},
};
use actix_session::{
    Session, SessionMiddleware,
    storage::{LoadError, RedisSessionStore, SessionKey, SessionStore},
};
use actix_web::{
    App,
    cookie::{Key, time::Duration},
    test::{self, TestRequest},
    web::{self, Path},
};
use serde_json::{Map, Value, json};

use crate::support::{
    count_calls, nodes::start_standalone_server, query_server, run_command, run_off_runtime,
    wait_until,
};

const HOUR: Duration = Duration::HOUR;

fn build_state(user: &str) -> Map<String, Value> {
    let state = json!({"user": user, "v": 7, "state": {"cart": [1, 2.5, null]}, "note": "é\"\n"});
    state.as_object().unwrap().clone()
}

fn build_key(text: &str) -> SessionKey {
    text.to_owned().try_into().unwrap()
}

async fn start_standalone_store() -> (Lab, Store) {
    let (lab, _) = start_standalone_server();
    let client = Client::connect(lab.config().unwrap()).await.unwrap();
    (lab, Store::new(client))
}

/// Alternates operations between stores `a` and `b`. Returns the value that `a` stored.
async fn alternate_stores(
    lab: &Lab,
    prefix: &str,
    a: &impl SessionStore,
    b: &impl SessionStore,
) -> String {
    let master = lab.master().unwrap();
    let id = a.save(build_state("ada"), &HOUR).await.unwrap();
    let redis_key = format!("{prefix}{}", id.as_ref());
    let hours_left = || (run_command::<u64>(lab, &master, &format!("TTL {redis_key}")) + 60) / 3600;
    let stored = run_command(lab, &master, &format!("GET {redis_key}"));
    assert_eq!((id.as_ref().len(), hours_left()), (64, 1));
    assert_eq!(b.load(&id).await.unwrap(), Some(build_state("ada")));

    assert_eq!(
        b.update(build_key(id.as_ref()), build_state("bob"), &(2 * HOUR)).await.unwrap(),
        id
    );
    assert_eq!((a.load(&id).await.unwrap(), hours_left()), (Some(build_state("bob")), 2));
    b.update_ttl(&id, &(3 * HOUR)).await.unwrap();
    assert_eq!(hours_left(), 3);

    b.delete(&id).await.unwrap();
    let successor = b.update(build_key(id.as_ref()), build_state("eve"), &HOUR).await.unwrap();
    assert_eq!((a.load(&id).await.unwrap(), b.load(&id).await.unwrap()), (None, None));
    assert_eq!(a.load(&successor).await.unwrap(), Some(build_state("eve")));
    stored
}

#[actix_web::test]
async fn sessions_are_interchangeable_with_the_actix_session_store() {
    let (lab, store) = start_standalone_store().await;
    let reference = RedisSessionStore::new(lab.url()).await.unwrap();
    let stored = alternate_stores(&lab, "", &store, &reference).await;
    assert_eq!(stored, alternate_stores(&lab, "", &reference, &store).await);

    let keygen = |key: &str| format!("shop:{key}");
    let store = store.cache_keygen(keygen);
    let reference =
        RedisSessionStore::builder(lab.url()).cache_keygen(keygen).build().await.unwrap();
    alternate_stores(&lab, "shop:", &store, &reference).await;
    alternate_stores(&lab, "shop:", &reference, &store).await;
}

#[actix_web::test]
async fn legacy_and_corrupt_sessions_load_as_in_actix_session_and_errors_omit_data() {
    let (lab, store) = start_standalone_store().await;
    let reference = RedisSessionStore::new(lab.url()).await.unwrap();
    let (master, id) = (lab.master().unwrap(), build_key("secret-id"));
    for (stored, is_valid) in [
        (r#"{"user":"\"ada\"","visits":"3"}"#, true),
        (r#"{"user":"ada","visits":3}"#, true),
        (r#"{"v":"1","state":{}}"#, true),
        (r#"{"v":1,"state":2}"#, true),
        ("{}", true),
        (r#"{"v":2,"state":{"user":"secret"}}"#, false),
        (r#"{"v":1.5,"state":{"user":"secret"}}"#, false),
        (r#"{"secret":"secret"}"#, false),
        (r#""secret""#, false),
        ("secret", false),
    ] {
        query_server::<()>(&lab, &master, &Cmd::set(id.as_ref(), stored)).unwrap();
        match (store.load(&id).await, reference.load(&id).await) {
            (Ok(store), Ok(reference)) if is_valid => assert_eq!(store, reference),
            (Err(LoadError::Deserialization(error)), Err(LoadError::Deserialization(_))) => {
                assert!(!is_valid && !format!("{error:#}").contains("secret"), "{error:#}");
            }
            outcomes => panic!("{stored}: {outcomes:?}"),
        }
    }

    run_command::<()>(&lab, &master, "RPUSH secret-list secret");
    let error = format!("{:?}", store.load(&build_key("secret-list")).await.unwrap_err());
    assert!(error.contains("WRONGTYPE") && !error.contains("secret"), "{error}");
}

#[actix_web::test]
async fn new_session_never_overwrites_another() {
    let (_lab, store) = start_standalone_store().await;
    let store = store.session_keygen(|| build_key("secret"));
    let id = store.save(build_state("ada"), &HOUR).await.unwrap();
    let error = format!("{:?}", store.save(build_state("eve"), &HOUR).await.unwrap_err());
    assert!(error.contains("keygen") && !error.contains("secret"), "{error}");
    assert_eq!(store.load(&id).await.unwrap(), Some(build_state("ada")));
}

#[actix_web::test]
async fn lost_reply_fails_no_operation() {
    let (lab, _) = start_standalone_store().await;
    let proxy = Proxy::start(&lab.master().unwrap()).unwrap();
    let client = Client::connect(format!("redis://{}", proxy.address()).parse().unwrap());
    let store = Store::new(client.await.unwrap());
    let initial_connection_count = proxy.accepted();

    proxy.cut_after_request("\r\nNX\r\n");
    let id = store.save(build_state("ada"), &HOUR).await.unwrap();
    proxy.cut_after_request("\r\nXX\r\n");
    assert_eq!(store.update(build_key(id.as_ref()), build_state("bob"), &HOUR).await.unwrap(), id);
    proxy.cut_after_request("EXPIRE");
    store.update_ttl(&id, &HOUR).await.unwrap();
    assert_eq!(store.load(&id).await.unwrap(), Some(build_state("bob")));
    proxy.cut_after_request("\r\nDEL\r\n");
    store.delete(&id).await.unwrap();
    assert_eq!(store.load(&id).await.unwrap(), None);
    assert!(proxy.accepted() >= initial_connection_count + 5);
}

#[actix_web::test]
async fn loads_use_the_master_regardless_of_read_from() {
    let lab = Lab::start().unwrap();
    let config = lab.config_with("read_from=replicas_only&consistency=eventual").unwrap();
    let client = Client::connect(config).await.unwrap();
    wait_until("replicas in use", async || client.health() == Health::Ready).await;
    let store = Store::new(client);
    for _ in 0..20 {
        assert_eq!(store.load(&build_key("absent")).await.unwrap(), None);
    }
    assert_eq!(count_calls(&lab, &lab.master().unwrap(), "get"), 20);
}

#[actix_web::test]
async fn logins_before_and_during_a_planned_failover_survive_it() {
    let lab = Arc::new(Lab::start().unwrap());
    let client = Client::connect(lab.config().unwrap()).await.unwrap();
    let log_in =
        async |session: Session, user: Path<u32>| session.insert("user", *user).map(|()| "welcome");
    let get_user = async |session: Session| format!("{:?}", session.get::<u32>("user").unwrap());
    let app = App::new()
        .wrap(SessionMiddleware::new(Store::new(client.clone()), Key::generate()))
        .route("/{user}", web::post().to(log_in))
        .route("/", web::get().to(get_user));
    let app = test::init_service(app).await;

    let is_finished = Cell::new(false);
    let failover = async {
        let new_master = run_off_runtime(&lab, |lab| lab.fail_over().unwrap()).await;
        wait_until("the switch", async || client.topology().master() == Some(&new_master)).await;
        is_finished.set(true);
    };
    let logins = async {
        let mut cookies = Vec::new();
        while !is_finished.get() {
            let request = TestRequest::post().uri(&format!("/{}", cookies.len()));
            let response = test::call_service(&app, request.to_request()).await;
            cookies.push(response.response().cookies().next().unwrap().into_owned());
        }
        cookies
    };
    let (cookies, ()) = tokio::join!(logins, failover);

    for (user, cookie) in cookies.into_iter().enumerate() {
        let request = TestRequest::get().cookie(cookie).to_request();
        assert_eq!(test::call_and_read_body(&app, request).await, format!("Some({user})"));
    }
}
