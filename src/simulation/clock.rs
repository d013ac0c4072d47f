//! The virtual clock, and the actions that are scheduled on it.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use rand::RngExt;

use super::Simulation;

pub(super) type Action = Box<dyn FnOnce(&mut Simulation)>;

/// Actions that are due at the same time run in the order in which they were scheduled.
#[derive(Default)]
pub(super) struct EventQueue {
    actions: BTreeMap<(Instant, u64), Action>,
    last_id: u64,
}

pub(super) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

impl Simulation {
    /// A number that nothing else in this simulation has.
    pub(super) fn generate_id(&mut self) -> u64 {
        self.events.last_id += 1;
        self.events.last_id
    }

    pub(super) fn sample_millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.rng.random_range(range.start * 1000..range.end * 1000))
    }

    pub(super) fn schedule_at(&mut self, at: Instant, action: impl FnOnce(&mut Self) + 'static) {
        let key = (at.max(self.now), self.generate_id());
        self.events.actions.insert(key, Box::new(action));
    }

    pub(super) fn schedule(&mut self, delay: Duration, action: impl FnOnce(&mut Self) + 'static) {
        self.schedule_at(self.now + delay, action);
    }

    /// Runs `action` once per `interval`, starting at a random phase.
    pub(super) fn repeat(&mut self, interval: Duration, action: impl Fn(&mut Self) + 'static) {
        fn run(
            sim: &mut Simulation,
            interval: Duration,
            action: impl Fn(&mut Simulation) + 'static,
        ) {
            action(sim);
            sim.schedule(interval, move |sim| run(sim, interval, action));
        }
        let phase = interval.mul_f64(self.rng.random());
        self.schedule(phase, move |sim| run(sim, interval, action));
    }

    pub(super) fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(entry) = self.events.actions.first_entry().filter(|it| it.key().0 <= end) {
            self.now = entry.key().0;
            entry.remove()(self);
        }
        self.now = end;
    }
}
