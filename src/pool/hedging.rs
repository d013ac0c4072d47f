//! Moving reads away from a stalled node.

use std::time::Instant;

use super::Dispatcher;
use crate::{
    delivery::{Access, Request, Target},
    driver::ConnectionDriver,
    message::Cost,
    routing::Route,
    snapshot::Topology,
};

/// Limits the extra load on other nodes, per check of one connection.
const MAX_HEDGES_PER_CHECK: usize = 512;

/// Reroutes the unsent reads that another node can take, and hedges those in flight.
pub(super) fn avoid_stalled_node(driver: &mut ConnectionDriver, dispatcher: &Dispatcher) {
    let (here, now) = (find_route(driver.state.target(), driver.topology()), driver.now());
    let get_moved_criteria = |request: &Request| match request.access {
        Access::Read(criteria) => {
            let criteria = criteria.excluding(here);
            let route = dispatcher.select_route(&criteria);
            (route != here && route != Route::Deferred).then_some(criteria)
        }
        Access::OrderedRead(..) | Access::Write(_) => None,
    };

    let state = &mut driver.state;
    if let Target::Replica(_) = state.target() {
        state.outputs.has_node_failed = true;
        state.reroute_queued(|_| true);
    } else {
        state.reroute_queued(|request| get_moved_criteria(request).is_some());
        state.outputs.needs_probe |= here == Route::Deferred && state.has_queued_requests();
    }

    let candidates = state.in_flight_requests().filter(|request| is_hedge_due(request, now));
    let hedges = candidates
        .filter_map(|request| get_moved_criteria(request).map(|criteria| request.hedge(criteria)));
    let hedges: Vec<_> = hedges.take(MAX_HEDGES_PER_CHECK).collect();
    dispatcher
        .data
        .pending_bytes
        .reserve_over_limit(hedges.iter().map(|it| it.pending_bytes()).sum());
    state.outputs.reroutes.extend(hedges);
}

/// A read may itself be what stalls its node, and a copy would then stall another.
fn is_hedge_due(request: &Request, now: Instant) -> bool {
    let payload = request.payload();
    if request.is_hedged() || request.call().is_abandoned() || payload.cursor_node().is_some() {
        return false;
    }
    match payload.get_cost() {
        Cost::Constant => true,
        Cost::PerKey => request.get_elapsed(now) >= request.call().timeout / 2,
        Cost::Unbounded => false,
    }
}

fn find_route(target: &Target, topology: &Topology) -> Route {
    match target {
        Target::Master => Route::Master,
        Target::Replica(address) => {
            let index = topology.replicas.iter().position(|replica| replica.address == *address);
            index.map_or(Route::Deferred, Route::Replica)
        }
        Target::Deferred | Target::Pinned(_) => Route::Deferred,
    }
}
