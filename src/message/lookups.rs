//! A payload's commands that the table lacks, classified by the server's definitions.

use std::{sync::Arc, time::Duration};

use super::{BlockTime, Payload, PayloadFlags};
use crate::{
    command::{Command, CommandCatalog, Commands, Effect, Handling, Lookup},
    config::{Consistency, ReadFrom},
};

impl Payload {
    /// Classifies the payload again, with the definitions that `catalog` has now.
    pub(crate) fn apply_catalog(&mut self, catalog: &CommandCatalog) {
        let special = self.special.get_or_insert_default();
        let commands = Commands(&self.bytes).flatten().enumerate();
        special.lookups = commands
            .filter(|(_, command)| command.spec().is_unlisted())
            .filter_map(|(index, it)| Some((index, catalog.get_or_insert(it.get_raw_name())?)))
            .collect();
        // Read before the definitions, because a lookup can end at any time.
        special.is_provisional = special.lookups.iter().any(|(_, it)| !it.result.initialized());

        let is_transaction = self.flags.is_transaction;
        let mut flags = PayloadFlags { is_transaction, has_unlisted: true, ..Default::default() };
        self.commands()
            .filter(|command| !matches!(command.parse_handling(), Some(Handling::Session(_))))
            .for_each(|command| flags.add(command.spec()));
        self.flags = flags;

        let may_block = self.may_block_for_unknown_time();
        let special = self.special.get_or_insert_default();
        if is_transaction && special.session.is_empty() {
            special.session.extend(Self::TRANSACTION_COMMANDS);
        }
        if may_block {
            // The call's timeout alone then limits it.
            special.block_time.get_or_insert(BlockTime::Limited(Duration::ZERO));
        }
    }

    /// Whether it was classified before all of its lookups had ended.
    #[inline]
    pub(crate) fn is_provisional(&self) -> bool {
        self.special.as_ref().is_some_and(|special| special.is_provisional)
    }

    pub(crate) fn iter_pending_lookups(&self) -> impl Iterator<Item = &Arc<Lookup>> {
        let lookups = self.special.iter().flat_map(|special| &special.lookups);
        lookups.map(|(_, lookup)| lookup).filter(|lookup| !lookup.result.initialized())
    }

    /// Inside a transaction, blocking commands return at once.
    pub(crate) fn may_block_for_unknown_time(&self) -> bool {
        !self.flags.is_transaction && self.commands().any(|it| it.may_block_for_unknown_time())
    }

    pub(crate) fn set_replica_read_options(
        &mut self,
        read_from: ReadFrom,
        consistency: Consistency,
    ) {
        self.special.get_or_insert_default().replica_read_options = Some((read_from, consistency));
    }

    /// Returns those options if its lookups have shown that it only reads.
    pub(crate) fn get_replica_read_options(&self) -> Option<(ReadFrom, Consistency)> {
        let is_read_only = |command: Command<'_>| {
            command.spec().is_repeatable
                || matches!(command.parse_handling(), Some(Handling::Session(_)))
        };
        self.special.as_ref()?.replica_read_options.filter(|_| self.commands().all(is_read_only))
    }

    /// As `flags.writes`, but includes the lookups that have ended since it was classified.
    pub(crate) fn has_write_command(&self) -> bool {
        self.commands().any(|command| command.effect() == Effect::Write)
    }
}
