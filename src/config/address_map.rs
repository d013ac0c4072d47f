//! Maps the addresses that Sentinel announces to addresses that this process can reach.

use std::{
    collections::BTreeMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use super::build_config_error;
use crate::{address::Address, error::Error};

type Mapper = Arc<dyn Fn(&Address) -> Option<Address> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct AddressMap {
    pub(super) entries: BTreeMap<Address, Address>,
    pub(super) callback: Option<Mapper>,
}

impl AddressMap {
    /// Where to dial in order to reach `announced`.
    pub(crate) fn map_address(&self, announced: &Address) -> Result<Address, Error> {
        let mapped = match (self.entries.get(announced), &self.callback) {
            (None, Some(map)) => catch_unwind(AssertUnwindSafe(|| map(announced)))
                .map_err(|_| build_config_error("the `address_mapper` callback panicked"))?,
            (listed, _) => listed.cloned(),
        };
        Ok(mapped.unwrap_or_else(|| announced.clone()))
    }
}

impl fmt::Debug for AddressMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut map = f.debug_map();
        map.entries(&self.entries);
        if self.callback.is_some() { map.finish_non_exhaustive() } else { map.finish() }
    }
}
