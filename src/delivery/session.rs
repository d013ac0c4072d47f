//! The state that a lease's borrower has put on its connection.

use crate::command::SessionCommand;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct SessionState {
    is_watching: bool,
    is_in_multi: bool,
    /// Changed permanently, or in an unknown way.
    is_dirty: bool,
}

impl SessionState {
    pub(super) fn apply(&mut self, command: SessionCommand) {
        match command {
            SessionCommand::Multi => self.is_in_multi = true,
            SessionCommand::Exec | SessionCommand::Discard if self.is_in_multi => {
                (self.is_watching, self.is_in_multi) = (false, false);
            }
            SessionCommand::Watch => self.is_watching = true,
            SessionCommand::Unwatch if !self.is_in_multi => self.is_watching = false,
            SessionCommand::Exec | SessionCommand::Discard | SessionCommand::Unwatch => {}
            SessionCommand::Configure
            | SessionCommand::Subscribe
            | SessionCommand::ChangeReplyMode => self.mark_dirty(),
        }
    }

    pub(super) fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    /// Whether the server queues commands for `EXEC` instead of executing them.
    pub(super) fn is_in_multi(self) -> bool {
        self.is_in_multi
    }

    pub(super) fn is_clean(self) -> bool {
        self == Self::default()
    }
}
