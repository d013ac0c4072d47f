//! What the command table says about a payload as a whole.

use crate::command::{Effect, Spec};

/// Each flag is set if it is true of any command in the payload.
#[derive(Clone, Copy, Default)]
pub(crate) struct PayloadFlags {
    pub(crate) reads: bool,
    pub(crate) writes: bool,
    /// A script that may write, or a command whose effect is unknown.
    pub(crate) is_opaque: bool,
    /// It writes no key, but a repeat or a run on a replica is observable, as with `PUBLISH`.
    pub(crate) has_side_effect: bool,
    pub(crate) has_script: bool,
    /// A command that the table lacks, whether or not a server has described it.
    pub(crate) has_unlisted: bool,
    /// The payload is exactly one `MULTI` ... `EXEC`.
    pub(crate) is_transaction: bool,
    pub(crate) cost: Cost,
}

/// How long a server may take to execute a command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cost {
    /// Redis flags it `fast`.
    #[default]
    Constant,
    /// It depends on the size of the keys that it names.
    PerKey,
    /// A script, an unknown command, or `KEYS`.
    Unbounded,
}

impl PayloadFlags {
    #[inline]
    pub(super) fn add(&mut self, spec: &Spec) {
        match spec.effect {
            Effect::Read => self.reads = true,
            Effect::Write => self.writes = true,
            Effect::Unknown => {
                self.is_opaque = true;
                self.has_unlisted |= spec.is_unlisted();
            }
            Effect::NodeLocal => self.has_side_effect |= !spec.is_repeatable,
        }
        self.has_script |= spec.is_script;
        if !spec.is_fast {
            let is_unbounded = spec.is_script
                || spec.is_unlisted()
                || spec.effect == Effect::Unknown
                || spec.name == "KEYS";
            self.cost = self.cost.max(if is_unbounded { Cost::Unbounded } else { Cost::PerKey });
        }
    }

    pub(crate) fn may_write(self) -> bool {
        self.writes || self.is_opaque
    }

    pub(crate) fn is_read_only(self) -> bool {
        !self.may_write() && !self.has_side_effect
    }
}
