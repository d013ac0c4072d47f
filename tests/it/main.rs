//! Tests against real servers, one module per topic. `scripts/test` runs them.

mod blocking_calls;
mod blocking_pool;
mod busy_server;
mod client;
mod compose;
mod control_replies;
mod coordination;
mod delivery;
mod demo;
mod deployment;
mod discovery;
mod durability;
mod failover;
mod lab;
mod leases;
mod lifecycle;
mod metrics;
mod monitoring;
mod protocol;
mod pubsub;
mod reads;
mod replica_membership;
mod scripts;
mod session;
mod support;
mod web;
