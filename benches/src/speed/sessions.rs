//! Our session store compared with actix-session's Redis store.

use std::rc::Rc;

use actix_redis_sentinel::session::Store;
use actix_session::storage::{RedisSessionStore, SessionStore};
use actix_web::cookie::time::Duration;
use anyhow::{Result, ensure};

use super::{
    meter::{self, LatencySampler, Sample},
    runtime::Runtime,
    worker::Parameters,
};
use crate::clients::ours;

const TTL: Duration = Duration::minutes(1);

pub fn run(parameters: &'static Parameters, in_flight: usize) -> Result<Sample> {
    Runtime::Actix.launch(move || async move {
        if parameters.client_kind.is_ours() {
            start_sessions(
                Store::new(ours::connect_until_ready(&parameters.target).await?),
                in_flight,
            );
        } else {
            start_sessions(
                RedisSessionStore::new(parameters.target.master.url()).await?,
                in_flight,
            );
        }
        Ok(())
    });
    meter::measure(parameters.window, parameters.cpus.servers)
}

fn start_sessions(store: impl SessionStore + 'static, users: usize) {
    let store = Rc::new(store);
    for user in 0..users {
        let store = Rc::clone(&store);
        actix::spawn(meter::report_failure(
            async move { run_session_loop(&*store, user, users).await },
        ));
    }
}

/// Does what the middleware does for each request that changes its session.
async fn run_session_loop(store: &impl SessionStore, user: usize, user_count: usize) -> Result<()> {
    let state = |visits: u64| {
        let entries = [("user", user as u64), ("visits", visits)];
        entries.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
    };
    let mut key = store.save(state(0), &TTL).await?;
    let mut sampler = LatencySampler::new(user, user_count);
    for visits in 0.. {
        let started = sampler.start_call();
        ensure!(store.load(&key).await? == Some(state(visits)), "wrong session");
        key = store.update(key, state(visits + 1), &TTL).await?;
        LatencySampler::finish_call(started)?;
    }
    Ok(())
}
