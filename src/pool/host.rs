//! The thread on which a pool runs.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use actix_rt::ArbiterHandle;

use super::actor::{Pool, Relocate};
use crate::mutex::lock;

/// A thread can have an arbiter that nothing drives, as after `block_on` has returned. A pool that
/// its arbiter has not started by this time runs on the data thread, until the arbiter does run.
const START_TIMEOUT: Duration = Duration::from_millis(250);

pub(super) fn start_on_data_thread(pool: Box<Pool>) {
    let data = Arc::clone(&pool.dispatcher.data);
    data.data_thread.get_arbiter().spawn_fn(|| pool.start_actor());
}

/// On its callers' own arbiter, a request crosses no thread at all.
pub(super) fn start_on_arbiter(pool: Box<Pool>, arbiter: &ArbiterHandle) {
    let (dispatcher, mailbox) = (Arc::clone(&pool.dispatcher), Arc::clone(&pool.mailbox));
    let unstarted = Arc::new(Mutex::new(Some(pool)));

    let (pool, own_arbiter) = (Arc::clone(&unstarted), arbiter.clone());
    arbiter.spawn_fn(move || {
        if !try_start(&pool)
            && let Some(actor) = mailbox.get_actor()
        {
            actor.do_send(Relocate(own_arbiter));
        }
    });

    let data = Arc::clone(&dispatcher.data);
    dispatcher.control.spawn(async move {
        tokio::time::sleep(START_TIMEOUT).await;
        if lock(&unstarted).is_some() {
            data.data_thread.get_arbiter().spawn_fn(move || _ = try_start(&unstarted));
        }
    });
}

/// Holds the lock until the actor exists, so that the loser of the race finds its address.
fn try_start(unstarted: &Mutex<Option<Box<Pool>>>) -> bool {
    let mut unstarted = lock(unstarted);
    unstarted.take().map(Pool::start_actor).is_some()
}
